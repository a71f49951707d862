"""The peer: stock Celery on Redis, tuned for speed as far as late acknowledgement allows."""

import os

from celery import Celery

url = os.environ["BENCH_STOCK_URL"]
app = Celery("stock", broker=url, backend=url, set_as_current=False)
app.conf.update(
    task_acks_late=True,
    task_serializer="msgpack",
    result_serializer="msgpack",
    accept_content=["msgpack"],
    result_backend_thread_safe=True,
    broker_pool_limit=None,
)


@app.task(name="echo")
def echo(value):
    return value
