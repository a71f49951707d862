# Build from the top of the repository: docker build -f deploy/Dockerfile .
# For your own tasks, start FROM this image, copy your modules into /app and set FUNCGRAPH_IMPORTS.
FROM python:3.13-slim AS build
WORKDIR /src
COPY pyproject.toml README.md ./
COPY funcgraph_dist funcgraph_dist
COPY workers workers
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir '.[blobs,dashboard,demo]'

FROM python:3.13-slim
RUN useradd --uid 10001 --no-create-home funcgraph
COPY --from=build /opt/venv /opt/venv
WORKDIR /app
COPY README.md ./
COPY docs docs
COPY examples examples
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 PYTHONPATH=/app
USER 10001
CMD ["celery", "-A", "workers", "worker", "--loglevel", "WARNING"]
