"""What a batched task may look like, and how it may be called. `attempts/batches.py` runs it."""

from collections.abc import Mapping, Sequence

from funcgraph_dist.calls.function import Function, signature_of


def check_function(function: Function) -> None:
    if name := next(iter(function.injected), None):
        raise TypeError(
            f"The batched task '{function.name}' serves many runs at once, so it cannot be given {name!r}. "
            "Remove that parameter, and put what the function needs into the item."
        )
    if function.timeout and function.timeout.idle_timeout:
        raise ValueError(
            f"The batched task '{function.name}' cannot have an idle_timeout, since it has no way to show progress. "
            "Give it a run_timeout."
        )
    try:
        signature_of(function.func).bind([])
    except ValueError:  # Some builtins have no signature.
        return
    except TypeError:
        raise TypeError(
            f"The batched task '{function.name}' must take one positional argument, the list of items. "
            "To pass several values with a call, make the item a tuple or a dataclass."
        ) from None


def check_call(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    if len(args) != 1 or kwargs:
        raise TypeError(
            f"The batched task '{function.name}' is called with one item, by position, as in {function.name}(item). "
            "To pass several values, make the item a tuple or a dataclass."
        )
