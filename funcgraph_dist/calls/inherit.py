"""An entrypoint's policies on a worker that may not have the entrypoint.

Numbers and class names travel with the frame. A `retry_on` or `key_func` function cannot, so the worker consults the
process that runs the body.
"""

import itertools
import logging
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from funcgraph_dist import codec, waiting
from funcgraph_dist.calls import policies
from funcgraph_dist.errors import RunCancelledError
from funcgraph_dist.storage.journal import Journal
from funcgraph_dist.storage.link import Link
from funcgraph_dist.storage.records import pack, unpack
from funcgraph_dist.types import CachePolicy, RetryPolicy, default_retry_on, to_seconds

if TYPE_CHECKING:
    from funcgraph_dist.calls.frame import Frame

logger = logging.getLogger("funcgraph_dist")
_KEY_FUNC = -1  # in place of a retry policy's index


def _name(kind: type) -> str:
    return f"{codec.module_name(kind.__module__)}.{kind.__qualname__}"


def describe(retry: tuple[RetryPolicy, ...], cache: CachePolicy | None) -> list[Any]:
    def retry_on(policy: RetryPolicy) -> Any:
        classes = policy.error_classes
        return policy.retry_on is not default_retry_on if classes is None else [_name(each) for each in classes]

    return [
        [
            [p.initial_interval, p.backoff_factor, p.max_interval, p.max_attempts, bool(p.jitter), retry_on(p)]
            for p in retry
        ],
        cache and [cache.key_func is not None, cache.ttl and to_seconds(cache.ttl, "ttl")],
    ]


def rebuild(
    described: list[Any], journal: Journal, holder: str, frame_id: str
) -> tuple[tuple[RetryPolicy, ...], CachePolicy | None]:
    def consult(index: int, data: bytes) -> Any:
        return journal.link.part(Consulting).ask(journal.run_id, holder, pack([journal.run_id, frame_id, index, data]))

    def retry_on(index: int, rule: Any) -> Callable[[Exception], bool]:
        if isinstance(rule, list):
            return lambda error: any(_name(kind) in rule for kind in type(error).__mro__)
        return (lambda error: consult(index, codec.dumps_error(error))) if rule else default_retry_on

    def key_func(*args: Any, **kwargs: Any) -> Any:
        return consult(_KEY_FUNC, codec.dumps([args, kwargs]))

    retry, cache = described
    return (
        tuple(RetryPolicy(*fields[:5], retry_on=retry_on(index, fields[5])) for index, fields in enumerate(retry)),  # type: ignore[misc]
        CachePolicy(key_func=key_func if cache[0] else None, ttl=cache[1]) if cache else None,
    )


class Consulting:
    def __init__(self, link: Link) -> None:
        self.frames: dict[tuple[str, str], Frame] = {}  # of the bodies that are running here, by run and id
        self._link = link
        self._tickets: dict[bytes, Future[bytes]] = {}
        link.handlers |= {b"consult": self._on_consult, b"advice": self._on_advice}

    def ask(self, run_id: str, holder: str, question: bytes) -> Any:
        ticket = secrets.token_hex(8).encode()
        advice = self._tickets[ticket] = waiting.Promise()
        try:
            for tries in itertools.count():
                self._link.send(("consult", run_id, holder, ticket, question))
                if waiting.wait(advice, 1):
                    break
                if tries == 5:
                    logger.warning(
                        "A task waits for the coordinator of run %s to apply a policy. Resume the run.", run_id
                    )
        finally:
            self._tickets.pop(ticket, None)
        if not advice.result():
            raise RunCancelledError(f"The body of run {run_id} has ended, so its policies cannot be applied.")
        answer = codec.loads(advice.result())
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def _on_advice(self, ticket: bytes, _: bytes, answer: bytes) -> None:
        if advice := self._tickets.pop(ticket, None):
            advice.set_result(answer)

    def _on_consult(self, ticket: bytes, asker: bytes, question: bytes) -> None:
        run_id, frame_id, index, data = unpack(question)
        if frame := self.frames.get((run_id, frame_id)):  # user code stays off the listener's thread
            waiting.in_thread(
                lambda: self._link.send(("advise", asker, ticket, _advise(frame, index, data))), "funcgraph-policy"
            )


def _advise(frame: "Frame", index: int, data: bytes) -> bytes:
    try:
        if index != _KEY_FUNC:
            return codec.dumps(policies.applies(frame.retry_policy[index], codec.loads(data)))
        args, kwargs = codec.loads(data)
        assert frame.cache_policy and frame.cache_policy.key_func
        return codec.dumps(frame.cache_policy.key_func(*args, **kwargs))
    except Exception as error:
        return codec.dumps_error(error)
