"""Exceptions, taken apart into records and put together without running their constructors.

The remote traceback is a note on the exception, which Python prints and which leaves `args`, `str()` and `__cause__`
alone. Each hop puts its own frames in front of those that it received, so there is one note, reading as one stack.
"""

import contextlib
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from funcgraph_dist.codec import objects, validation
from funcgraph_dist.codec.names import display_name, reference, type_name
from funcgraph_dist.codec.standard import Repr
from funcgraph_dist.codec.wire import expect
from funcgraph_dist.errors import RemoteError

_HEADING = "Traceback (most recent call last):\n"
_NOTE = "Remote traceback (most recent call last):\n"
_MAX_TEXT = 100_000

# Keys in an exception's __dict__: the record that a RemoteError stands for, and a fixed str().
_ORIGINAL, _MESSAGE = "__original__", "__message__"

_fixed_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class Record(NamedTuple):
    """One exception. The items of `args`, `attributes` and `contents` are each encoded on their own, leniently."""

    ref: str
    message: str
    traceback: str | None
    args: list[Any]
    attributes: dict[str, Any]
    contents: list[Any]  # What must be known to create it: a group's members, or pydantic's errors.
    notes: list[str]
    cause: Any
    context: Any
    suppress_context: bool
    fix_message: bool  # Whether `str()` must be fixed to `message`, as the class could no longer work it out.

    def with_values(self, convert: Callable[[Any], Any]) -> "Record":
        return self._replace(
            args=[convert(value) for value in self.args],
            attributes={name: convert(value) for name, value in self.attributes.items()},
            contents=[convert(value) for value in self.contents],
        )


def read_record(node: Any) -> Record:
    """A stored record, checked, with its values still to be decoded."""
    record = Record(*expect(node, list))
    expect(record.traceback, str, type(None))
    for text in (record.ref, record.message, *expect(record.notes, list)):
        expect(text, str)
    expect(record.args, list)
    expect(record.attributes, dict)
    expect(record.contents, list)
    return record


def remote_traceback(error: BaseException) -> str | None:
    """The traceback that an exception had in the processes it came from, or None if it was raised here."""
    for note in _notes(error):
        if note.startswith(_NOTE):
            return _HEADING + note.removeprefix(_NOTE)
    return None


def text_of(value: Any, show: Callable[[Any], str] = repr) -> str:
    """`repr` or `str` that cannot fail and is of bounded length."""
    try:
        text = str.__str__(show(value))
    except Exception:
        return f"<unprintable {type_name(type(value))}>"
    return text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "..."


def full_traceback(error: BaseException) -> str | None:
    """The remote traceback, with the frames of this process added."""
    import traceback

    earlier = remote_traceback(error)
    if error.__traceback__ is None:
        return earlier
    if earlier is None:
        earlier = f"{type_name(type(error))}: {text_of(error, str)[:1000]}".removesuffix(": ")
    frames = "".join(traceback.format_tb(error.__traceback__, -200))
    return _HEADING + (frames + earlier.removeprefix(_HEADING))[-_MAX_TEXT:]


def outline(error: BaseException) -> Record:
    """The least that says what went wrong."""
    message = text_of(error, str)
    return Record(reference(_class_of(error)), message, None, [Repr(message)], {}, [], [], None, None, False, True)


def take_apart(error: BaseException) -> Record:
    """The record of an exception, with its values still to be encoded and without a traceback."""
    record = vars(error).get(_ORIGINAL) or _own_record(error)
    return record._replace(
        notes=[note for note in _notes(error) if not note.startswith(_NOTE)],
        cause=error.__cause__,
        context=error.__context__,
        suppress_context=error.__suppress_context__,
    )


def _own_record(error: BaseException) -> Record:
    cls = _class_of(error)
    descriptors = objects.slots(cls)
    attributes = objects.state(error)
    for name, descriptor in descriptors.items():
        with contextlib.suppress(AttributeError):
            value = descriptor.__get__(error)
            # An OSError prints a filename that was set to None, but not one that was never set.
            if value is not None or descriptor.__objclass__.__module__ != "builtins":
                attributes[name] = value
    contents: list[Any] = []
    if isinstance(error, BaseExceptionGroup):
        contents = [attributes.pop("message"), *attributes.pop("exceptions")]
    elif validation.is_validation_error(cls):
        contents, attributes = validation.take_apart(error), objects.state(error)
    elif isinstance(error, AttributeError) and "obj" not in vars(error):
        attributes.pop("obj", None)  # Set by Python to whatever lacked the attribute: perhaps a client or settings.
    attributes.pop("__notes__", None)
    fixed = attributes.pop(_MESSAGE, None) is not None
    attributes = {name: value for name, value in attributes.items() if type(name) is str}
    args = list(vars(BaseException)["args"].__get__(error))
    return outline(error)._replace(args=args, attributes=attributes, contents=contents, fix_message=fixed)


def create(cls: Any, message: str, contents: list[Any], fix_message: bool) -> BaseException:
    """An empty exception of a class, which `fill` completes."""
    if validation.is_validation_error(cls):
        return validation.create(cls, contents)
    fix_message = fix_message and has_own_str(cls) and _can_extend_quietly(cls)
    if fix_message:
        cls = _with_fixed_message(cls)
    arguments = (contents[0], contents[1:]) if issubclass(cls, BaseExceptionGroup) else ()
    for base in cls.__mro__:
        if base.__module__ == "builtins" and issubclass(base, BaseException):
            # With several built-in bases, only the one that decides the layout accepts.
            with contextlib.suppress(TypeError):
                error: BaseException = base.__new__(cls, *arguments)
                objects.restore(error, {}, {_MESSAGE: message} if fix_message else {})
                return error
    raise TypeError(f"{type_name(cls)} cannot be created without its constructor")


def stand_in(record: Record) -> RemoteError:
    """What arrives in place of an exception whose class is missing."""
    return RemoteError(display_name(record.ref), record.message)


def remember(error: BaseException, original: Record) -> None:
    """Have a RemoteError encoded as the exception that it stands for."""
    vars(error)[_ORIGINAL] = original


def fill(error: BaseException, record: Record) -> None:
    """Give an exception from `create` its arguments and attributes."""
    args, attributes = record.args, dict(record.attributes)
    if len(args) == 1 and type(args[0]) is Repr and not has_own_str(type(error)) and not isinstance(error, KeyError):
        args[0].text = record.message
    vars(BaseException)["args"].__set__(error, args)
    if isinstance(error, UnicodeDecodeError | UnicodeEncodeError | UnicodeTranslateError):
        # Their __str__ reads memory by these fields without checking them.
        kind, start = bytes if isinstance(error, UnicodeDecodeError) else str, attributes.get("start", 0)
        if type(attributes.get("object")) is not kind or type(start) is not int or start < 0:
            attributes.pop("object", None)
    for name in (_ORIGINAL, _MESSAGE, "__notes__"):
        attributes.pop(name, None)
    descriptors = objects.slots(type(error))
    for name, value in attributes.items():
        with contextlib.suppress(AttributeError, TypeError, OverflowError):  # A field that is read-only or typed.
            objects.restore(error, descriptors, {name: value})


def link(error: BaseException, record: Record) -> None:
    """Give an exception its chain and its notes."""
    fields = vars(BaseException)
    fields["__cause__"].__set__(error, record.cause)
    fields["__context__"].__set__(error, record.context)
    fields["__suppress_context__"].__set__(error, record.suppress_context)
    notes = record.notes + ([_NOTE + record.traceback.removeprefix(_HEADING)] if record.traceback else [])
    if notes:
        objects.restore(error, {}, {"__notes__": notes})


def has_own_str(cls: type) -> bool:
    """Whether `str()` of an instance runs Python code, which may need an attribute that became a repr."""
    return type(next(vars(base)["__str__"] for base in cls.__mro__ if "__str__" in vars(base))) is FunctionType


def prints_the_same(error: BaseException, record: Record) -> bool:
    """Whether an exception rebuilt from a record would have the original's `str()`."""
    if not has_own_str(type(error)):
        return True
    try:
        copy = create(type(error), record.message, record.contents, False)
        fill(copy, record)
    except Exception:
        return False
    return text_of(copy, str) == record.message


def _can_extend_quietly(cls: type) -> bool:
    return type(cls) is type and not any("__init_subclass__" in vars(base) for base in cls.__mro__[:-1])


def _fixed_str(error: BaseException) -> str:
    message = vars(error).get(_MESSAGE)
    return _class_of(error).__str__(error) if message is None else str(message)


def _with_fixed_message(cls: type) -> type:
    fixed = _fixed_classes.get(id(cls))
    if fixed is None:
        namespace = {"__str__": _fixed_str, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
        fixed = _fixed_classes[id(cls)] = type(cls.__name__, (cls,), namespace)
    return fixed


def _class_of(error: BaseException) -> type[BaseException]:
    cls = type(error)
    return cls.__bases__[0] if vars(cls).get("__str__") is _fixed_str else cls


def _notes(error: BaseException) -> list[str]:
    notes = vars(error).get("__notes__")
    return [text_of(note, str) if type(note) is not str else note for note in notes] if type(notes) is list else []
