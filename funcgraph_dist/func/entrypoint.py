"""`@entrypoint`: a function as a `Pregel` of one node and three channels."""

import inspect
import typing
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from funcgraph_dist.calls import registry
from funcgraph_dist.calls.function import signature_of
from funcgraph_dist.calls.policies import renamed
from funcgraph_dist.pregel.channels import EphemeralValue, LastValue
from funcgraph_dist.pregel.nodes import ChannelWrite, ChannelWriteEntry, PregelNode
from funcgraph_dist.runs.graph import Pregel
from funcgraph_dist.storage.cache import RedisCache
from funcgraph_dist.storage.journal.records import short_name
from funcgraph_dist.storage.saver import RedisSaver
from funcgraph_dist.storage.store.store import BaseStore
from funcgraph_dist.types import END, PREVIOUS, START, CachePolicy, RetryPolicy, Seconds, TimeoutPolicy

R = TypeVar("R")
S = TypeVar("S")


@dataclass
class entrypoint:
    """Make a function of one input a workflow. Its tasks inherit `retry_policy` and `cache_policy`."""

    checkpointer: RedisSaver | bool | None = None
    store: BaseStore | None = None
    cache: RedisCache | None = None
    context_schema: type | None = None
    cache_policy: CachePolicy | None = None
    retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None
    timeout: Seconds | TimeoutPolicy | None = None
    _: KW_ONLY
    aliases: Sequence[str] = ()  # It had these names before, each as "module.old_name".
    retry: InitVar[RetryPolicy | Sequence[RetryPolicy] | None] = None
    config_schema: InitVar[type | None] = None

    @dataclass(frozen=True)
    class final(Generic[R, S]):
        """Return `value` to the caller, and keep `save` as the thread's next `previous`."""

        _: KW_ONLY
        value: R
        save: S

    def __post_init__(self, retry: RetryPolicy | Sequence[RetryPolicy] | None, config_schema: type | None) -> None:
        self.retry_policy = renamed("retry", retry, "retry_policy", self.retry_policy, 3)
        self.context_schema = renamed("config_schema", config_schema, "context_schema", self.context_schema, 3)
        if inspect.isfunction(self.checkpointer):
            raise TypeError(f"@entrypoint needs parentheses. Write @entrypoint() above '{self.checkpointer.__name__}'.")

    def __call__(self, func: Callable[..., Any]) -> Pregel:
        if inspect.isgeneratorfunction(func) or inspect.isasyncgenfunction(func):
            raise NotImplementedError(
                f"'{func.__name__}' is a generator, which cannot be an entrypoint. Stream with a `writer` parameter."
            )
        entries = [ChannelWriteEntry(END, mapper=_returned), ChannelWriteEntry(PREVIOUS, mapper=_saved)]
        node = PregelNode(
            bound=func, channels=START, triggers=[START], writers=[ChannelWrite(entries)], timeout=self.timeout
        )
        name = node.function.name
        input_type, output_type, save_type = _types(func, name)
        graph = Pregel(
            nodes={name: node},
            channels={
                START: EphemeralValue(input_type),
                END: LastValue(output_type, END),
                PREVIOUS: LastValue(save_type, PREVIOUS),
            },
            input_channels=START,
            output_channels=END,
            stream_channels=END,
            stream_mode="updates",
            stream_eager=True,
            checkpointer=self.checkpointer,
            store=self.store,
            cache=self.cache,
            cache_policy=self.cache_policy,
            retry_policy=self.retry_policy,
            context_schema=self.context_schema,
            name=name,
        )
        graph.function, graph.identity = node.function, node.function.identity
        registry.declare(graph.identity, self.aliases)
        if self.aliases:  # A caller that streams it has a record of that too.
            streams = [f"{each}:{short_name(each)}.stream" for each in (graph.identity, *self.aliases)]
            registry.declare(streams[0], streams[1:])
        # Only an entrypoint with a lasting checkpointer can be started.
        if isinstance(self.checkpointer, RedisSaver) and not self.checkpointer.leased:
            registry.register("run", graph, self)
        return graph


def _returned(result: Any) -> Any:
    if type(result).__qualname__ == "entrypoint.final" and type(result).__module__.startswith("langgraph"):
        raise TypeError(
            "An entrypoint returned LangGraph's entrypoint.final, which would be taken for a plain value. "
            "Change the import: entrypoint from funcgraph_dist, in place of langgraph.func."
        )
    return result.value if isinstance(result, entrypoint.final) else result


def _saved(result: Any) -> Any:
    return result.save if isinstance(result, entrypoint.final) else result


def _types(func: Callable[..., Any], name: str) -> tuple[Any, Any, Any]:
    """The types of the input, the output and the saved value."""
    signature = signature_of(func)
    first = next(iter(signature.parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        raise ValueError(f"The entrypoint '{name}' takes no input. Give it one positional parameter.")
    input_type, returns = _resolve(first.annotation, func), _resolve(signature.return_annotation, func)
    if returns is entrypoint.final:
        raise TypeError(f"'{name}' returns a bare entrypoint.final. Name both types, as in entrypoint.final[int, str].")
    if typing.get_origin(returns) is entrypoint.final:
        return input_type, typing.get_args(returns)[0], typing.get_args(returns)[1]
    return input_type, returns, returns


def _resolve(annotation: Any, func: Callable[..., Any]) -> Any:
    if annotation is inspect.Signature.empty:
        return Any
    annotated = SimpleNamespace(__annotations__={"it": annotation})
    namespace = getattr(inspect.unwrap(func), "__globals__", {})
    try:
        return typing.get_type_hints(annotated, namespace, include_extras=True)["it"]
    except Exception as error:  # The annotation is text that only type checkers, or people, can read.
        if isinstance(error, TypeError) and "entrypoint.final" in str(error):  # It has too few or too many types.
            raise
        return Any
