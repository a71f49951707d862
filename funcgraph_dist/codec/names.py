"""References: how a class is named in data, and found again without importing or calling anything.

A reference is `module:qualified.name`. A class that cannot be reached by that name, such as one defined in a function,
gets `module:qualified.name#n`, where n counts the classes of that name which this process has encoded.
"""

import itertools
import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from funcgraph_dist.errors import SerializationError

_MAIN = ("__main__", "__mp_main__")
# Users' data may hold these modules' classes, and replay compares encoded arguments, so the stored names never change.
_STORED_AS = {
    "funcgraph_dist.storage.store.items": "funcgraph_dist.storage.items",
    "funcgraph_dist.storage.run_index": "funcgraph_dist.storage.index",
}
_MOVED_TO = {stored: module for module, stored in _STORED_AS.items()}

_local_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_local_references: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_local_counts: dict[str, Iterator[int]] = {}


def module_name(name: str) -> str:
    """The name by which other processes know a module: a script's is the one they would import it by."""
    if name not in _MAIN:
        return name
    script = _namespace(sys.modules.get(name))
    if script.get("__spec__") is not None:
        return str(script["__spec__"].name)
    path = script.get("__file__")
    if not path or path.startswith("<"):
        return "__main__"
    return str(os.path.splitext(os.path.basename(path))[0])


def reference(cls: type) -> str:
    """Name a class for `find_class`."""
    module, home = module_name(cls.__module__), sys.modules.get(cls.__module__)
    name = f"{_STORED_AS.get(module, module)}:{cls.__qualname__}"
    if _member(home, cls.__qualname__) is cls:
        return name
    if "<locals>" not in name:
        # As in `Point = namedtuple("P", "x y")`.
        for alias, member in list(_namespace(home).items()):
            if member is cls and alias.isidentifier():
                return f"{module}:{alias}"
    if cls not in _local_references:
        numbered = f"{name}#{next(_local_counts.setdefault(name, itertools.count()))}"
        _local_classes[numbered] = _local_classes[name] = cls
        _local_references.setdefault(cls, numbered)
    return _local_references[cls]


def find_class(ref: str) -> type:
    """The loaded class that a reference names. The caller must check that data may make one."""
    name, local, _ = ref.partition("#")
    module, _, path = name.partition(":")
    module = _MOVED_TO.get(module, module)
    if local:
        # Once the original is gone, its function has been run again, and the newest class of that name succeeds it.
        for key in (ref, name):
            if (cls := _local_classes.get(key)) is not None:
                return cls
        raise SerializationError(
            f"Cannot decode a {display_name(ref)}: the class was defined inside a function or made at run time, so "
            "only the process that made it knows it, and only while it lasts. Define it at the top level of a module."
        )
    # A script's own classes come first, even if something has imported its file a second time.
    for home in (*(main for main in _MAIN if module_name(main) == module), module):
        if (cls := _member(sys.modules.get(home), path)) is not None:
            return cls
    raise SerializationError(
        f"Cannot decode a {display_name(ref)}: this process has not loaded that class, and data never causes an "
        f"import. Import {module[:200]!r} here first (on a worker, add it to FUNCGRAPH_IMPORTS)."
    )


def display_name(ref: str) -> str:
    """A reference as people write it."""
    return ref.partition("#")[0].removeprefix("builtins:").replace(":", ".")


def type_name(cls: type) -> str:
    """A class as error messages name it."""
    return display_name(f"{cls.__module__}:{cls.__qualname__}")


def loaded(module: str, name: str) -> Any:
    """A member of a module, or None if the module has not been imported."""
    return _namespace(sys.modules.get(module)).get(name)


def _member(owner: object, path: str) -> type | None:
    for name in path.split("."):
        owner = _namespace(owner).get(name)
    return owner if issubclass(type(owner), type) else None  # type: ignore[return-value]


def _namespace(owner: Any) -> Mapping[str, Any]:
    # getattr, vars and isinstance can all run the code of a lazy module, a metaclass or a proxy.
    namespace: Mapping[str, Any] = {}
    if issubclass(type(owner), ModuleType):
        namespace = vars(ModuleType)["__dict__"].__get__(owner)
    elif issubclass(type(owner), type):
        namespace = vars(type)["__dict__"].__get__(owner)
    return namespace
