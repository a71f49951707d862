"""Nodes: a function, the channels that start it and that it reads, and where its result is written."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from funcgraph_dist.calls import policies
from funcgraph_dist.calls.function import Function
from funcgraph_dist.errors import InvalidUpdateError
from funcgraph_dist.storage.journal.value import Value
from funcgraph_dist.types import CachePolicy, RetryPolicy, Seconds, TimeoutPolicy

PASSTHROUGH: Any = object()
# Choosing one channel gives its value or None, and choosing a list of them gives a dict of those that have a value.
Selected: TypeAlias = Value | dict[str, Value] | None


class ChannelWriteEntry(NamedTuple):
    channel: str
    value: Any = PASSTHROUGH  # By default the node's result is written.
    skip_none: bool = False
    mapper: Callable[[Any], Any] | None = None


class ChannelWrite:
    def __init__(self, writes: Sequence[ChannelWriteEntry], *, tags: Sequence[str] | None = None) -> None:
        self.writes = list(writes)
        self.tags = tags
        for entry in self.writes:
            policies.expect(entry, ChannelWriteEntry, "An entry of a ChannelWrite")

    def __call__(self, result: Any) -> Iterator[tuple[str, Any]]:
        for entry in self.writes:
            value = result if entry.value is PASSTHROUGH else entry.value
            value = entry.mapper(value) if entry.mapper else value
            if value is not None or not entry.skip_none:
                yield entry.channel, value


class PregelNode:
    def __init__(
        self,
        *,
        channels: str | Sequence[str],
        triggers: Sequence[str],
        mapper: Callable[[Any], Any] | None = None,
        writers: Sequence[ChannelWrite] | None = None,
        tags: Sequence[str] | None = None,
        metadata: Mapping[str, Any] | None = None,
        bound: Any = None,
        retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None,
        cache_policy: CachePolicy | None = None,
        timeout: Seconds | TimeoutPolicy | None = None,
    ) -> None:
        policies.expect(cache_policy, CachePolicy, "cache_policy")
        self.channels = channels
        self.triggers = list(names(triggers))
        self.mapper = mapper
        self.writers = list(writers or ())
        for writer in self.writers:
            policies.expect(writer, ChannelWrite, "A writer of a node")
        self.tags, self.metadata = tags, metadata
        self.bound = bound
        self.function = Function(_callable_of(bound), timeout=timeout)
        self.retry_policy = policies.retry_policies(retry_policy)
        self.cache_policy = cache_policy
        self.timeout = self.function.timeout

    def writes(self, name: str, result: Any) -> dict[str, Value]:
        values: dict[int, Value] = {}  # One object that is written to two channels is encoded once.
        writes: dict[str, Value] = {}
        for writer in self.writers:
            for channel, item in writer(result):
                if channel in writes:
                    raise InvalidUpdateError(f"The node {name!r} writes the channel {channel!r} twice. Drop one write.")
                writes[channel] = values.setdefault(id(item), Value(item, f"the result of '{name}'"))
        return writes


def _callable_of(bound: Any) -> Any:
    if hasattr(bound, "afunc") and not hasattr(bound, "func"):  # This is a RunnableLambda of an async function.
        return bound.ainvoke
    return getattr(bound, "invoke", bound) or (lambda value: value)


def names(channels: str | Sequence[str]) -> Sequence[str]:
    return [channels] if isinstance(channels, str) else channels


def select(values: Mapping[str, Value], channels: str | Sequence[str]) -> Selected:
    if isinstance(channels, str):
        return values.get(channels)
    return {name: values[name] for name in channels if name in values}


def unwrap(selected: Selected, read: Callable[[Value], Any] = Value.get) -> Any:
    """The same, with the user's objects in place of `Value`s."""
    if isinstance(selected, dict):
        return {name: read(value) for name, value in selected.items()}
    return None if selected is None else read(selected)
