# An example: it makes a digest of the docs on the workers, and exits. Put your own program here.
apiVersion: batch/v1
kind: Job
metadata:
  name: funcgraph-example
spec:
  template:
    metadata:
      labels: {funcgraph-client: "true"}
    spec:
      securityContext: {runAsNonRoot: true}
      restartPolicy: OnFailure
      containers:
        - name: coordinator
          image: funcgraph-dist
          args: [python, -m, examples.digest]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: funcgraph, key: redis-password}
            - {name: FUNCGRAPH_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@funcgraph-redis:6379/0"}
            - name: FUNCGRAPH_ENCRYPTION_KEYS
              valueFrom:
                secretKeyRef: {name: funcgraph, key: encryption-keys}
