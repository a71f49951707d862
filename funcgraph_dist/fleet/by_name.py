"""A Celery message that names an entrypoint or a task, as from `send_task`, `celery call` or beat."""

from collections.abc import Sequence
from typing import Any, NoReturn

from celery.exceptions import Ignore

from funcgraph_dist.calls import registry
from funcgraph_dist.runs.config import merge
from funcgraph_dist.runs.graph import Pregel
from funcgraph_dist.types import CONF

# These act when the job ends, and it ends when the run begins.
_CANVAS = {"callbacks": "link", "errbacks": "link_error", "chain": "a chain", "chord": "a chord"}


def receive(task: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> NoReturn:
    """Start the run, and leave the job's result to it."""
    request, backend = task.request, task.backend
    request.ignore_result = False  # A refusal has no journal to be recorded in, so Celery must store it.
    graph = registry.find("run", task.name)
    if not isinstance(graph, Pregel):
        raise TypeError(
            f"'{task.name}' is a task, which only a workflow can call. "
            "Call it from an @entrypoint, and send that entrypoint's name."
        )
    if len(args) != 1 or kwargs.keys() - {"config", "context"}:
        raise TypeError(
            f"'{task.name}' is an entrypoint. Send it one argument, its input, and no keywords but config and context."
        )
    for field, feature in _CANVAS.items():
        if request.get(field):
            raise TypeError(
                f"'{task.name}' is an entrypoint, and cannot be sent with {feature}. "
                "Put the steps that follow it in an entrypoint, and send that."
            )
    if backend.subject_of(request.id) is None:
        config = merge({CONF: {"thread_id": request.id}}, kwargs.get("config"))
        # The key covers a worker that dies between these two steps, and two copies of the message at once.
        run = graph.start(args[0], config, context=kwargs.get("context"), idempotency_key=request.id)
        backend.point_at_run(request.id, run.id)
    raise Ignore
