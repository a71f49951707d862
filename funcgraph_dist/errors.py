"""The errors that the package raises."""

from typing import Literal


class FuncgraphError(Exception):
    """Base of the package's own errors."""


class ThreadBusyError(FuncgraphError):
    """Another run is writing the thread."""


class ReplayError(FuncgraphError):
    """A resumed body made a call that contradicts its journal."""


class UnknownTaskError(FuncgraphError):
    """No worker can run the task."""


class WorkerLostError(FuncgraphError):
    """Three or more workers died while a call or a started run ran, the last time alone."""


class RunCancelledError(FuncgraphError):
    """The run, or this call of it, was cancelled."""


class SerializationError(FuncgraphError):
    """A value cannot be encoded or decoded."""


class RemoteError(FuncgraphError):
    """Stands in for an exception whose class this process has not loaded."""

    def __init__(self, type_name: str, message: str) -> None:
        super().__init__(f"{type_name}: {message}")
        self.type_name = type_name
        self.message = message


class StorageError(FuncgraphError):
    """Redis is unreachable, unfit, full, or has lost data."""


class EmptyInputError(FuncgraphError):
    """There is neither input nor anything to resume."""


class InvalidUpdateError(FuncgraphError):
    """A superstep wrote something that a channel cannot take."""


class GraphRecursionError(FuncgraphError, RecursionError):
    """A graph took more supersteps than its `recursion_limit`."""


class NodeTimeoutError(FuncgraphError):
    """An attempt ran, or sat idle, for longer than its `TimeoutPolicy` allows."""

    def __init__(
        self,
        node: str,
        elapsed: float,
        *,
        kind: Literal["idle", "run"],
        idle_timeout: float | None = None,
        run_timeout: float | None = None,
    ) -> None:
        self.node = node
        self.elapsed = elapsed
        self.kind = kind
        self.idle_timeout = idle_timeout
        self.run_timeout = run_timeout
        self.timeout = idle_timeout if kind == "idle" else run_timeout
        advice = "Call runtime.heartbeat() as it works, or raise" if kind == "idle" else "Make it quicker, or raise"
        super().__init__(
            f"'{node}' was stopped after {elapsed:.3f} s by its {kind} timeout of {self.timeout} s. "
            f"{advice} {kind}_timeout."
        )
