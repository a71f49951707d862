# printf 'REDIS_PASSWORD=%s\nDASHBOARD_TOKEN=%s\n' $(openssl rand -hex 24) $(openssl rand -hex 24) > .env
# echo ENCRYPTION_KEYS=$(funcgraph keygen) >> .env    (or $(openssl rand -hex 32); keep a copy: the data needs it)
# docker compose up --build --scale worker=3

x-funcgraph: &funcgraph
  build:
    context: .
    dockerfile: deploy/Dockerfile
  init: true
  depends_on:
    redis:
      condition: service_healthy

x-environment: &environment
  FUNCGRAPH_REDIS_URL: "redis://:${REDIS_PASSWORD:?Set REDIS_PASSWORD in .env, to letters and digits}@redis:6379/0"
  FUNCGRAPH_ENCRYPTION_KEYS: "${ENCRYPTION_KEYS:?Set ENCRYPTION_KEYS in .env, to a key from funcgraph keygen}"

services:
  redis:
    image: redis:8
    # No port is published: only these services can reach it.
    command:
      - redis-server
      - --port
      - "6379"
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    volumes:
      - redis:/data
    healthcheck:
      test: ["CMD-SHELL", "redis-cli -p 6379 ping | grep -q PONG"]
      interval: 2s
      retries: 30
    restart: unless-stopped

  worker:
    <<: *funcgraph
    command: ["celery", "-A", "workers", "worker", "--loglevel", "WARNING"]
    environment:
      <<: *environment
      FUNCGRAPH_IMPORTS: examples.digest
    healthcheck:
      test: ["CMD-SHELL", "funcgraph workers --name celery@$$(hostname)"]
      interval: 15s
      start_period: 20s
    # Longer than your longest task: one that is cut off runs again.
    stop_grace_period: 10m
    restart: unless-stopped

  dashboard:
    <<: *funcgraph
    command: ["funcgraph", "dashboard", "--host", "0.0.0.0", "--port", "8765"]
    environment:
      <<: *environment
      FUNCGRAPH_DASHBOARD_TOKEN: "${DASHBOARD_TOKEN:?Set DASHBOARD_TOKEN in .env, to 16 characters or more}"
    ports:
      - "127.0.0.1:8765:8765"
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8765/healthz')"]
      interval: 15s
      start_period: 20s
    restart: unless-stopped

  # An example: it makes a digest of the docs on the workers, and exits. Put your own program here.
  coordinator:
    <<: *funcgraph
    command: ["python", "-m", "examples.digest"]
    environment: *environment

volumes:
  redis:
