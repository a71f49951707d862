"""Which errors may pass if a call is tried again, and how long their server asks to be left alone.

Clients are known by the shapes and names of their errors, so none of them is imported.
"""

import contextlib
import errno
import math
import re
import socket
import time
from datetime import UTC
from email.utils import parsedate_to_datetime

from funcgraph_dist.errors import SerializationError, UnknownTaskError

MAX_RETRY_AFTER = 300.0  # In seconds. One wrong header must not stop a fleet for a day.

_LIKELY_BUGS = (
    *(ValueError, TypeError, ArithmeticError, ImportError, LookupError, NameError, SyntaxError, RuntimeError),
    *(ReferenceError, StopIteration, StopAsyncIteration, OSError, SerializationError, UnknownTaskError),
)

# These are OSErrors, and would be taken for bugs. Those of httpx, urllib3, openai and anthropic need no mention.
_CONNECTION_FAILURES = {
    "requests.ConnectionError",
    "requests.Timeout",
    "requests.ChunkedEncodingError",
    "requests.HTTPError",  # It comes this far only if it has no response.
    "aiohttp.ClientConnectionError",
    "botocore.ConnectionError",
    "botocore.HTTPClientError",
}
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)

# Most clients use the first two places. The next two are aiohttp's and urllib's, and the last is botocore's.
_STATUS_PLACES = (
    *("status_code", "response.status_code", "status", "response.status"),
    "response.ResponseMetadata.HTTPStatusCode",
)
_HEADER_PLACES = ("response.headers", "headers", "response.ResponseMetadata.HTTPHeaders")


def default_retry_on(error: Exception) -> bool:
    """Retry what may pass, such as a lost connection, a 429 or a 5xx, and not a refusal or what looks like a bug."""
    if status := _status_of(error):
        return status in (408, 409, 429) or status >= 500
    return _is_connection_failure(error) or not isinstance(error, _LIKELY_BUGS)


def retry_after(error: BaseException) -> float:
    """The seconds that the error's response asks its client to wait, up to `MAX_RETRY_AFTER`, or else 0."""
    for place in _HEADER_PLACES:
        for name, to_seconds in (("retry-after-ms", _from_milliseconds), ("retry-after", _from_seconds_or_date)):
            # The error is the user's and the text is a server's. Neither may keep the attempt from being reported.
            with contextlib.suppress(Exception):
                if 0 <= (seconds := to_seconds(_header(_find(error, place), name))) < math.inf:
                    return min(seconds, MAX_RETRY_AFTER)
    return 0


def _status_of(error: Exception) -> int | None:
    """The HTTP status that the error reports. A stream that breaks after its 200 has none that says why."""
    # Elsewhere than in Google's errors, a `code` is seldom HTTP's.
    is_googles = not _class_names(error).isdisjoint(("google.GoogleAPICallError", "google.APIError"))
    for place in ("code",) if is_googles else _STATUS_PLACES:
        if isinstance(status := _find(error, place), int) and 300 <= status < 600:
            return status
    # A response of httpx or requests cannot be stored, so a task's caller gets its repr instead.
    response = _find(error, "response")
    shown = re.match(r"<Response \[([345]\d\d)\b", response) if isinstance(response, str) else None
    return int(shown[1]) if shown else None


def _is_connection_failure(error: Exception) -> bool:
    names = _class_names(error)
    cause = _find(error, "reason") if "urllib.URLError" in names else error
    return (
        isinstance(cause, ConnectionError | TimeoutError | socket.gaierror)
        or (isinstance(cause, OSError) and cause.errno in _NO_ROUTE)
        or not names.isdisjoint(_CONNECTION_FAILURES)
    )


def _class_names(error: Exception) -> set[str]:
    """The error's class and its bases, each as "package.Class"."""
    return {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(error).__mro__}


def _find(found: object, place: str) -> object:
    """Follow a dotted path of attributes and keys. It gives None if a step is missing, or is a property that raises."""
    try:
        for step in place.split("."):
            found = found[step] if isinstance(found, dict) else getattr(found, step)
    except Exception:
        return None
    return found


def _header(headers: object, name: str) -> str:
    """A plain dict of headers may spell the name in any case."""
    items = headers.items() if hasattr(headers, "items") else ()
    return next((str(value) for key, value in items if key.lower() == name), "")


def _from_milliseconds(text: str) -> float:
    return float(text) / 1000


def _from_seconds_or_date(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        date = parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
