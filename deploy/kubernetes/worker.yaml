apiVersion: apps/v1
kind: Deployment
metadata:
  name: funcgraph-worker
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app: funcgraph-worker}
  template:
    metadata:
      labels: {app: funcgraph-worker, funcgraph-client: "true"}
    spec:
      securityContext: {runAsNonRoot: true}
      terminationGracePeriodSeconds: 600 # longer than your longest task: one that is cut off runs again
      containers:
        - name: worker
          image: funcgraph-dist
          args: [celery, -A, workers, worker, --loglevel, WARNING]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: funcgraph, key: redis-password}
            - {name: FUNCGRAPH_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@funcgraph-redis:6379/0"}
            - name: FUNCGRAPH_ENCRYPTION_KEYS
              valueFrom:
                secretKeyRef: {name: funcgraph, key: encryption-keys}
            - {name: FUNCGRAPH_IMPORTS, value: examples.digest}
          # No liveness probe: a worker that is waiting for Redis holds results, and must not be restarted.
          readinessProbe:
            exec:
              command: [sh, -c, "funcgraph workers --name celery@$HOSTNAME"]
            periodSeconds: 15
            timeoutSeconds: 10
          resources:
            requests: {cpu: 250m, memory: 256Mi}
