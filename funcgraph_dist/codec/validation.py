"""pydantic's ValidationError, which keeps its state in Rust and can only be made from a list of errors."""

from typing import Any

from funcgraph_dist.codec.names import loaded
from funcgraph_dist.codec.wire import expect


def is_validation_error(cls: type) -> bool:
    return cls is loaded("pydantic_core", "ValidationError")


def take_apart(error: Any) -> list[Any]:
    """The title, whether inputs are hidden, and five items for each error, so that an odd input spoils no other."""
    contents = [error.title, "input_type=" not in str(error)]
    for line in error.errors():
        # Only pydantic's own types of error have a URL.
        contents += ([line["type"], "url" in line], list(line["loc"]), line["msg"], line["input"], line.get("ctx"))
    return contents


def create(cls: Any, contents: list[Any]) -> BaseException:
    title, hide_input, *rest = contents
    lines = [rest[start : start + 5] for start in range(0, len(rest), 5)]
    details = [_detail(*line) for line in lines]
    error = cls.from_exception_data(title, details, "python", hide_input)
    # Some messages are worded differently for JSON, and the error does not say which it was.
    if [line["msg"] for line in error.errors()] != [line[2] for line in lines]:
        error = cls.from_exception_data(title, details, "json", hide_input)
    return error  # type: ignore[no-any-return]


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
