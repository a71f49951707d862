# First: kubectl create secret generic funcgraph --from-literal=encryption-keys=$(funcgraph keygen) \
#   --from-literal=redis-password=$(openssl rand -hex 24) --from-literal=dashboard-token=$(openssl rand -hex 24)
apiVersion: v1
kind: Service
metadata:
  name: funcgraph-redis
spec:
  clusterIP: None
  selector: {app: funcgraph-redis}
  ports: [{port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: funcgraph-redis
spec:
  serviceName: funcgraph-redis
  selector:
    matchLabels: {app: funcgraph-redis}
  template:
    metadata:
      labels: {app: funcgraph-redis}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999}
      containers:
        - name: redis
          image: redis:8
          args: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction, --requirepass, $(REDISCLI_AUTH)]
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: funcgraph, key: redis-password}
          ports: [{containerPort: 6379}]
          readinessProbe:
            exec:
              command: [sh, -c, "redis-cli ping | grep -q PONG"]
            periodSeconds: 2
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: funcgraph-redis
spec:
  podSelector:
    matchLabels: {app: funcgraph-redis}
  ingress:
    - from:
        - podSelector:
            matchLabels: {funcgraph-client: "true"}
      ports: [{port: 6379}]
