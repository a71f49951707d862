"""Which errors may pass if a call is tried again."""

import sys

from funcgraph_dist.errors import SerializationError, UnknownTaskError

_LIKELY_BUGS = (
    *(ValueError, TypeError, ArithmeticError, ImportError, LookupError, NameError, SyntaxError, RuntimeError),
    *(ReferenceError, StopIteration, StopAsyncIteration, OSError, SerializationError, UnknownTaskError),
)


def default_retry_on(error: Exception) -> bool:
    """Retry what may pass, such as a lost connection or an HTTP 5xx, and not what looks like a bug."""
    for module, name in (("httpx", "HTTPStatusError"), ("requests", "HTTPError")):
        if isinstance(error, getattr(sys.modules.get(module), name, ())):
            return 500 <= getattr(getattr(error, "response", None), "status_code", 500) < 600
    return isinstance(error, ConnectionError) or not isinstance(error, _LIKELY_BUGS)
