"""What a graph is made of, and what the engine asks of it. `Pregel` adds what users do with one."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from funcgraph_dist.calls import policies
from funcgraph_dist.errors import InvalidUpdateError
from funcgraph_dist.pregel import unsupported
from funcgraph_dist.pregel.channels import LastValue, json_schema
from funcgraph_dist.pregel.nodes import PregelNode, names
from funcgraph_dist.storage.cache import RedisCache
from funcgraph_dist.storage.journal.records import scope_of
from funcgraph_dist.storage.journal.value import Value
from funcgraph_dist.storage.saver import RedisSaver
from funcgraph_dist.storage.store.store import BaseStore
from funcgraph_dist.types import AnyConfig, CachePolicy, RetryPolicy, StreamMode


class Graph:
    def __init__(
        self,
        *,
        nodes: Mapping[str, PregelNode],
        channels: Mapping[str, LastValue],
        input_channels: str | Sequence[str],
        output_channels: str | Sequence[str],
        stream_channels: str | Sequence[str] | None = None,
        stream_mode: StreamMode = "values",
        stream_eager: bool = False,
        checkpointer: RedisSaver | bool | None = None,
        store: BaseStore | None = None,
        cache: RedisCache | None = None,
        retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None,
        cache_policy: CachePolicy | None = None,
        context_schema: type | None = None,
        config: AnyConfig | None = None,
        name: str = "Pregel",
        debug: bool | None = None,
        auto_validate: bool = True,
        **others: Any,
    ) -> None:
        unsupported.refuse_options("Pregel", others)
        policies.expect(None if isinstance(checkpointer, bool) else checkpointer, RedisSaver, "checkpointer")
        policies.expect(store, BaseStore, "store")
        policies.expect(cache, RedisCache, "cache")
        policies.expect(cache_policy, CachePolicy, "cache_policy")
        self.nodes = dict(nodes)
        self.channels = dict(channels)
        self.input_channels = input_channels
        self.output_channels = output_channels
        self.stream_channels = stream_channels or list(channels)
        self.stream_mode = stream_mode
        self.stream_eager = stream_eager
        self.checkpointer = checkpointer
        self.store = store
        self.cache = cache
        self.retry_policy = policies.retry_policies(retry_policy)
        self.cache_policy = cache_policy
        self.context_schema = context_schema
        self.config = config
        self.name = self.identity = name
        self.debug = bool(debug)
        if auto_validate:
            self.validate()

    def validate(self) -> None:
        used = [self.input_channels, self.output_channels, self.stream_channels]
        for name, channel in self.channels.items():
            policies.expect(channel, LastValue, f"The channel {name!r}")
        for name, node in self.nodes.items():
            policies.expect(node, PregelNode, f"The node {name!r}")
            used += [node.channels, node.triggers, [entry.channel for each in node.writers for entry in each.writes]]
        if unknown := [name for group in used for name in names(group) if name not in self.channels]:
            raise ValueError(
                f"The graph {self.name!r} uses the channel {unknown[0]!r}, which it lacks. Add it to channels=."
            )
        if not any(name in node.triggers for node in self.nodes.values() for name in names(self.input_channels)):
            raise ValueError(f"Input would start no node of {self.name!r}. Add an input channel to a node's triggers=.")

    def get_name(self) -> str:
        return self.name

    def get_input_jsonschema(self, config: AnyConfig | None = None) -> dict[str, Any]:
        return json_schema(f"{self.name}Input", self.channels, self.input_channels)

    def get_output_jsonschema(self, config: AnyConfig | None = None) -> dict[str, Any]:
        return json_schema(f"{self.name}Output", self.channels, self.output_channels)

    def get_context_jsonschema(self) -> dict[str, Any] | None:
        return json_schema("Context", {"": LastValue(self.context_schema)}, "") if self.context_schema else None

    # The rest is for the engine.

    def coerce_context(self, context: Any) -> Any:
        """A dict becomes an instance of `context_schema`, if that is a dataclass or a pydantic model."""
        schema = self.context_schema
        if schema is None or not isinstance(context, dict):
            return context
        is_class = dataclasses.is_dataclass(schema) or hasattr(schema, "model_fields")
        return schema(**context) if is_class else context

    def input_writes(self, input: Any) -> dict[str, Value]:
        what = f"the input of '{self.name}'"
        if isinstance(self.input_channels, str):
            return {self.input_channels: Value(input, what)}
        if not isinstance(input, Mapping) or not input or not set(input) <= set(self.input_channels):
            raise InvalidUpdateError(
                f"The input of '{self.name}' must be a dict with keys among {self.input_channels}."
            )
        return {name: Value(item, what) for name, item in input.items()}

    @property
    def is_async(self) -> bool:
        return any(node.function.is_async for node in self.nodes.values())

    def cache_owner(self, node: str) -> str:
        return f"{self.nodes[node].function.cache_owner} {self.name} {node}"

    def node_scope_id(self, record: str, step: int, node: str) -> str:
        """Where a node files its records. `record` is the name of a nested graph's own record, and otherwise ""."""
        # An only node's name is left out, so that a renamed entrypoint can still be resumed.
        label = node if len(self.nodes) > 1 else ""
        return scope_of(f"{record}/{step}/{label}")
