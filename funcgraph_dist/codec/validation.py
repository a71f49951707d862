"""pydantic's ValidationError, which keeps its state in Rust and can only be made from a list of errors."""

from typing import Any

from funcgraph_dist.codec.names import loaded
from funcgraph_dist.codec.wire import expect


def is_validation_error(cls: type) -> bool:
    return cls is loaded("pydantic_core", "ValidationError")


def take_apart(error: Any) -> list[Any]:
    """Three items for the whole and five for each error, so that an input that cannot travel spoils no other."""
    text = str(error)
    contents = [error.title, "python", "input_type=" not in text]
    for line in error.errors():
        # Only pydantic's own types of error have a URL.
        contents += ([line["type"], "url" in line], list(line["loc"]), line["msg"], line["input"], line.get("ctx"))
    # Some messages are worded differently for JSON, and the error does not say which it was given.
    if str(create(type(error), contents)) != text:
        contents[1] = "json"
    return contents


def create(cls: Any, contents: list[Any]) -> BaseException:
    title, mode, hide_input, *rest = contents
    details = [_detail(*rest[start : start + 5]) for start in range(0, len(rest), 5)]
    error: BaseException = cls.from_exception_data(title, details, mode, hide_input)
    return error


def _detail(kind: list[Any], location: list[Any], message: str, given: Any, context: Any) -> dict[str, Any]:
    name, is_builtin = expect(kind, list)
    detail = {"type": name, "loc": tuple(expect(location, list)), "input": given}
    if type(context) is dict:
        detail["ctx"] = context
    if not is_builtin or (context is not None and "ctx" not in detail):
        # The message is already complete. As a template, it could grow with each key of the context.
        usable = None if "{" in expect(message, str) else detail.get("ctx")
        detail["type"] = loaded("pydantic_core", "PydanticCustomError")(name, message, usable)
    return detail
