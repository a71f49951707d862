"""Celery's `task_routes`, for the calls that name no queue."""

from typing import Any

from celery.app.routes import Router

from funcgraph_dist.calls.queueing import check_queue

# On Redis the last two only ever lead to the queue.
_UNDERSTOOD = {"queue", "exchange", "routing_key"}


def queue_for(app: Any, identity: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    routes = app.amqp.routes
    if not routes or not (route := Router(routes).lookup_route(identity, args, kwargs, {})):
        return None
    if isinstance(route, str):
        route = {"queue": route}
    if not route.get("queue") or route.keys() - _UNDERSTOOD:
        raise ValueError(
            f"task_routes gives '{identity}' the options {sorted(route)}, and can only choose its queue. "
            "Give the route a queue alone, and set the rest with @task(...)."
        )
    queue: str = getattr(route["queue"], "name", route["queue"])
    check_queue(queue)
    return queue
