"""Channels: the rules by which a superstep's writes change a graph's values. The values live in checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any

from funcgraph_dist.errors import InvalidUpdateError
from funcgraph_dist.storage.journal.value import Value


class LastValue:
    """Keeps the latest value written, and takes one write in a superstep."""

    def __init__(self, typ: Any = Any, key: str = "") -> None:
        self.typ = typ
        self.key = key

    def apply(self, name: str, current: Value | None, writes: list[Value]) -> Value | None:
        if len(writes) > 1:
            raise InvalidUpdateError(
                f"The channel {name!r} was written {len(writes)} times in one superstep, and can take only one value. "
                "Give each node a channel of its own."
            )
        return writes[0] if writes else current


class EphemeralValue(LastValue):
    """Holds a value only for the superstep after it was written. Without `guard`, the last of several writes wins."""

    def __init__(self, typ: Any = Any, guard: bool = True) -> None:
        super().__init__(typ)
        self.guard = guard

    def apply(self, name: str, current: Value | None, writes: list[Value]) -> Value | None:
        return super().apply(name, None, writes if self.guard else writes[-1:])


def json_schema(title: str, channels: Mapping[str, LastValue], chosen: str | Sequence[str]) -> dict[str, Any]:
    try:
        from pydantic import TypeAdapter, create_model
    except ImportError:
        raise ImportError("JSON schemas are made by pydantic. Install it: pip install pydantic") from None
    if isinstance(chosen, str):
        return {"title": title} | TypeAdapter(channels[chosen].typ).json_schema()
    fields: dict[str, Any] = {name: (channels[name].typ, None) for name in chosen}
    return TypeAdapter(create_model(title, **fields)).json_schema()
