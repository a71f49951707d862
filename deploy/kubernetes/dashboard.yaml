# Reach it with: kubectl port-forward service/funcgraph-dashboard 8765
apiVersion: v1
kind: Service
metadata:
  name: funcgraph-dashboard
spec:
  selector: {app: funcgraph-dashboard}
  ports: [{port: 8765}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: funcgraph-dashboard
spec:
  selector:
    matchLabels: {app: funcgraph-dashboard}
  template:
    metadata:
      labels: {app: funcgraph-dashboard, funcgraph-client: "true"}
    spec:
      securityContext: {runAsNonRoot: true}
      containers:
        - name: dashboard
          image: funcgraph-dist
          args: [funcgraph, dashboard, --host, 0.0.0.0, --port, "8765"]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: funcgraph, key: redis-password}
            - {name: FUNCGRAPH_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@funcgraph-redis:6379/0"}
            - name: FUNCGRAPH_ENCRYPTION_KEYS
              valueFrom:
                secretKeyRef: {name: funcgraph, key: encryption-keys}
            - name: FUNCGRAPH_DASHBOARD_TOKEN
              valueFrom:
                secretKeyRef: {name: funcgraph, key: dashboard-token}
          ports: [{containerPort: 8765}]
          readinessProbe:
            httpGet: {path: /healthz, port: 8765}
