"""Config and context on their way to workers. An entry that cannot make the trip fails only where it is read."""

import copy
import dataclasses
from typing import Any, NoReturn, Self

from funcgraph_dist import codec
from funcgraph_dist.codec.names import loaded
from funcgraph_dist.errors import SerializationError
from funcgraph_dist.storage.journal.records import pack, unpack
from funcgraph_dist.types import CONF, Config


class Unavailable:
    """Stands in for such an entry, and fails at any use."""

    def __init__(self, reason: str, flat: list[Any] | None = None) -> None:
        self._reason = reason
        self._flat = flat  # An entry whose class this process lacks can still be handed on to one that has it.

    def fail(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SerializationError(f"{self._reason} Create it inside the task, or use @task(local=True).")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.fail()

    __call__ = __getitem__ = __iter__ = __bool__ = __str__ = __eq__ = __enter__ = __aenter__ = fail
    __hash__ = object.__hash__


class Guarded(dict[Any, Any]):
    def __getitem__(self, key: Any) -> Any:
        value = super().__getitem__(key)
        return value.fail() if isinstance(value, Unavailable) else value

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def copy(self) -> Self:
        return type(self)(self)


def _fields(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if hasattr(type(value), "model_fields"):  # A model often keeps its client in a private attribute.
        return {**vars(value), "__pydantic_private__": getattr(value, "__pydantic_private__", None)}
    return None


def _flatten(value: Any, where: str, *, split: int = 0, depth: int = 0) -> list[Any]:
    """["whole" or "secret", bytes], ["missing", why], or ["parts", a hollow copy, [[a key, flattened], ...]]."""
    if isinstance(value, Unavailable):
        return value._flat or ["missing", value._reason]
    # Without keys, a secret is sent only here, and never in arguments or results, which are kept and shown.
    if type(value) is loaded("pydantic.types", "SecretStr"):
        return ["secret", codec.dumps(value.get_secret_value())]
    fields = _fields(value) if depth < 3 else None
    if split <= 0 or fields is None:
        try:
            return ["whole", codec.dumps(value)]
        except SerializationError as error:
            if fields is None:
                return ["missing", f"{where} cannot be sent to a worker: {error}"]
    try:
        hollow = {} if isinstance(value, dict) else _fill(copy.copy(value), dict.fromkeys(fields))
        parts = [
            [codec.dumps(key), _flatten(item, f"{where}[{key!r}]", split=split - 1, depth=depth + 1)]
            for key, item in fields.items()
        ]
        return ["parts", codec.dumps(hollow), parts]
    except SerializationError as error:
        return ["missing", f"{where} cannot be sent to a worker: {error}"]


def _fill(target: Any, fields: dict[Any, Any]) -> Any:
    for name, value in fields.items():
        object.__setattr__(target, name, value)
    return target


def rebuild(flat: list[Any]) -> Any:
    if flat[0] == "missing":
        return Unavailable(flat[1])
    try:
        value = codec.loads(flat[1])
    except SerializationError as error:
        return Unavailable(f"Part of the config or context cannot be read on this worker: {error}", flat)
    if flat[0] == "whole":
        return value
    if flat[0] == "secret":
        from pydantic import SecretStr

        return SecretStr(value)
    fields = {codec.loads(key): rebuild(part) for key, part in flat[2]}
    if not isinstance(value, dict):
        return _fill(value, fields)
    return Guarded(fields) if any(isinstance(each, Unavailable) for each in fields.values()) else fields


def seal(config: Config, context: Any) -> bytes:
    # Callbacks belong to the process that made them, and the engine's own entries are made anew for each task.
    public = {key: value for key, value in config.items() if key != "callbacks"}
    public[CONF] = {key: value for key, value in config[CONF].items() if not str(key).startswith("__pregel_")}
    return pack([_flatten(public, "config", split=2), _flatten(context, "context")])


def unseal(data: bytes) -> tuple[Config, Any]:
    config, context = unpack(data)
    return rebuild(config), rebuild(context)


def split(data: bytes) -> tuple[dict[str, dict[Any, list[Any]]], list[Any] | None]:
    """The sealed form of each entry of `configurable` and `metadata`, and of the context unless that is None."""

    def entries(flat: list[Any]) -> dict[Any, list[Any]]:
        return {codec.loads(key): part for key, part in flat[2]} if flat[0] == "parts" else {}

    config, context = unpack(data)
    parts = {name: entries(part) for name, part in entries(config).items() if name in (CONF, "metadata")}
    return parts, None if context == _flatten(None, "") else context


def is_whole(flat: list[Any]) -> bool:
    return all(is_whole(part) for _, part in flat[2]) if flat[0] == "parts" else flat[0] != "missing"
