"""The peer: stock Celery on Redis, tuned for speed as far as late acknowledgement allows. Its workers import this."""

import gc

from celery import Celery, signals

from benchmarks.payloads import reply_to

# One worker of each kind stands by on a queue of its own. Prefetch never runs out on any of them.
POOLS = {
    "solo": ["-P", "solo", "--prefetch-multiplier", "256"],
    "4 threads": ["-P", "threads", "-c", "4", "--prefetch-multiplier", "64"],
    "32 threads": ["-P", "threads", "-c", "32", "--prefetch-multiplier", "8"],
    "prefork": ["-P", "prefork", "-c", "2", "--prefetch-multiplier", "128"],
}


def echo(value):
    return reply_to(value)


def make_app(broker=None, backend=None, shared_backend=True):
    """An app with a task for each pool, under the pool's name."""
    app = Celery("stock", broker=broker, backend=backend, set_as_current=False)
    app.conf.update(
        task_acks_late=True,
        task_serializer="msgpack",
        result_serializer="msgpack",
        accept_content=["msgpack"],
        result_backend_thread_safe=shared_backend,
        # There is one for each calling thread. None would not lift the limit, but connect anew for every call.
        broker_pool_limit=200,
        broker_transport_options={"priority_steps": [0]},
        worker_disable_rate_limits=True,
        worker_enable_remote_control=False,
    )
    for pool in POOLS:
        app.task(echo, name=pool, queue=pool, shared=False, typing=False, trail=False)
    return app


@signals.worker_init.connect
def freeze(sender, **_):
    """Our worker spares the collector what it has imported, so this one does too."""
    gc.freeze()


app = make_app()
