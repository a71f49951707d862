# Name the image that you built from deploy/Dockerfile and pushed, then: kubectl apply -k deploy/kubernetes
resources: [redis.yaml, worker.yaml, dashboard.yaml, coordinator.yaml]
images:
  - {name: funcgraph-dist, newName: registry.example.com/funcgraph-dist, newTag: "0.1.0"}
