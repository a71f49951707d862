"""An entrypoint's policies on a worker that may not have the entrypoint.

Numbers and class names travel with the surroundings. A `retry_on` or `key_func` function cannot, so the worker consults
the process that runs the body.
"""

import itertools
import logging
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, cast

from funcgraph_dist import async_bridge, codec
from funcgraph_dist.calls import policies
from funcgraph_dist.errors import RunCancelledError
from funcgraph_dist.storage.journal.records import pack, unpack
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.messages import PolicyAnswered, PolicyAsked
from funcgraph_dist.storage.redis.partition import Partition
from funcgraph_dist.types import CachePolicy, RetryPolicy, default_retry_on, to_seconds

logger = logging.getLogger("funcgraph_dist")
_KEY_FUNC = -1  # A question has this in place of a retry policy's index.


class Policies(Protocol):
    """A body's `Surroundings` are one, and so is a `Task`."""

    retry_policy: tuple[RetryPolicy, ...]
    cache_policy: CachePolicy | None


def _name(kind: type) -> str:
    return f"{codec.module_name(kind.__module__)}.{kind.__qualname__}"


def describe(retry: tuple[RetryPolicy, ...], cache: CachePolicy | None) -> list[Any]:
    """The policies as data, for `rebuild`."""

    def retry_on(policy: RetryPolicy) -> list[str] | bool:
        """The names of the classes to retry, or else whether the body has to be consulted."""
        if policy.error_classes is None:
            return policy.retry_on is not default_retry_on
        return [_name(each) for each in policy.error_classes]

    return [
        [
            [p.initial_interval, p.backoff_factor, p.max_interval, p.max_attempts, bool(p.jitter), retry_on(p)]
            for p in retry
        ],
        cache and [cache.key_func is not None, cache.ttl and to_seconds(cache.ttl, "ttl")],
    ]


def rebuild(
    described: list[Any], consulting: "Consulting", run_id: str, author: str, surroundings_id: str
) -> tuple[tuple[RetryPolicy, ...], CachePolicy | None]:
    def consult(index: int, data: bytes) -> Any:
        return consulting.ask(run_id, author, pack([run_id, surroundings_id, index, data]))

    def retry_on(index: int, rule: list[str] | bool) -> Callable[[Exception], bool]:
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
    """Asks a body's process to apply a policy, and answers when another process asks this one."""

    def __init__(self, partition: Partition, task_of: Callable[[str], object]) -> None:
        """`task_of` gives the task of a call that a caller in this process is waiting for, or None."""
        # The key is the run and the scope id of a body that is running here.
        self.bodies: dict[tuple[str, str], Policies] = {}
        self._partition = partition
        self._task_of = task_of
        self._tickets: dict[str, Future[bytes]] = {}
        partition.subscribe(PolicyAsked, self._on_question)
        partition.subscribe(PolicyAnswered, self._on_answer)

    def ask(self, run_id: str, author: str, question: bytes) -> Any:
        ticket, question = secrets.token_hex(8), self._partition.cipher.seal(question)
        advice = self._tickets[ticket] = async_bridge.Promise()
        try:
            for tries in itertools.count():
                self._partition.send(commands.ask_policy(run_id=run_id, body=author, ticket=ticket, question=question))
                if async_bridge.wait(advice, 1):
                    break
                if tries == 5:
                    logger.warning(
                        "A task waits for the coordinator of run %s to apply a policy. Resume the run.", run_id
                    )
        finally:
            self._tickets.pop(ticket, None)
        if not advice.result():
            raise RunCancelledError(f"The body of run {run_id} has ended, so its policies cannot be applied.")
        answer = codec.loads(self._partition.cipher.open(advice.result()))
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def _on_answer(self, answered: PolicyAnswered) -> None:
        if advice := self._tickets.pop(answered.ticket, None):
            advice.set_result(answered.answer)

    def _on_question(self, asked: PolicyAsked) -> None:
        run_id, surroundings_id, index, data = unpack(self._partition.cipher.open(asked.question))

        def answer(body: Policies) -> None:
            advice = self._partition.cipher.seal(_advise(body, index, data))
            self._partition.send(commands.answer_policy(asker=asked.asker, ticket=asked.ticket, answer=advice))

        # For a policy given to `with_options`, the question names the call in place of its surroundings.
        task = cast(Policies | None, self._task_of(f"{run_id}-{surroundings_id}"))
        body = task or self.bodies.get((run_id, surroundings_id))
        if body:  # User code stays off the listener's thread.
            async_bridge.in_thread(lambda: answer(body), "funcgraph-policy")


def _advise(body: Policies, index: int, data: bytes) -> bytes:
    try:
        if index != _KEY_FUNC:
            return codec.dumps(policies.applies(body.retry_policy[index], codec.loads(data)))
        args, kwargs = codec.loads(data)
        assert body.cache_policy and body.cache_policy.key_func
        return codec.dumps(body.cache_policy.key_func(*args, **kwargs))
    except Exception as error:
        return codec.dumps_error(error)
