"""Reading a Redis URL and its options, as redis-py's and Celery's users write them. No error here quotes a value."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple
from urllib.parse import SplitResult, parse_qs, urlsplit

import redis
from redis.connection import parse_url

from funcgraph_dist.errors import StorageError
from funcgraph_dist.settings import EMBEDDED_URL, Settings

_SCHEMES = {  # Each is mapped to one that redis-py knows.
    **dict.fromkeys(("redis", "valkey", "redis+sentinel", "valkey+sentinel", "sentinel"), "redis"),
    **dict.fromkeys(("rediss", "valkeys", "rediss+sentinel", "valkeys+sentinel"), "rediss"),
    **dict.fromkeys(("unix", "redis+socket", "socket"), "unix"),
}
# A URL is often shared with an application's own client. These say how that client wants its replies and its pool.
_IGNORED = ("decode_responses", "encoding", "encoding_errors", "protocol", "max_connections", "timeout")
_SENTINEL_ONLY = ("master_name", "sentinel_username", "sentinel_password", "sentinel_kwargs")


class Target(NamedTuple):
    options: dict[str, Any]  # These are for a pool, and with sentinels include `_SENTINEL_ONLY`.
    sentinels: list[tuple[str, int]]


def address(settings: Settings) -> str:
    """The URL without its login or options."""
    if settings.embedded:
        return EMBEDDED_URL
    try:
        parts = _split(settings.redis_url or "")
    except ValueError:
        return "a malformed URL"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def read(settings: Settings) -> Target:
    try:
        parts = _split(settings.redis_url or "")
    except ValueError:  # The parser's own message may quote part of the password.
        raise StorageError(
            "The Redis URL is malformed. Set FUNCGRAPH_REDIS_URL to redis://[user:password@]host:port/db, with "
            "special characters in the password percent-encoded. The other schemes are rediss://, unix://, "
            "redis+sentinel:// and memory://."
        ) from None
    options = _from_query(parts) | dict(settings.redis_options)
    scheme, netloc, path, sentinels = _SCHEMES[parts.scheme], parts.netloc, parts.path, []
    if str(options.pop("ssl", "")).lower() in ("true", "1", "yes") and scheme == "redis":
        scheme = "rediss"
    if "sentinel" in parts.scheme:
        sentinels = [(each.hostname or "localhost", each.port or 26379) for each in _hosts(parts)]
        netloc = "".join(netloc.rpartition("@")[:2])
        service, path = _service_and_db(parts)
        if not options.setdefault("master_name", service):
            raise StorageError(
                "The Sentinel URL does not say which primary to ask for. Add ?master_name=NAME to FUNCGRAPH_REDIS_URL."
            )
    if "virtual_host" in options:
        if not (db := str(options.pop("virtual_host")).strip("/") or "0").isdecimal():
            raise _bad_option("'virtual_host'")
        options.setdefault("db", int(db))
    if isinstance(demand := options.get("ssl_cert_reqs"), str):
        options["ssl_cert_reqs"] = demand.lower().removeprefix("ssl.").removeprefix("cert_")
    options = parse_url(f"{scheme}://{netloc}{path}") | options
    options = {name: value for name, value in options.items() if name not in _IGNORED}
    _check(options, _SENTINEL_ONLY if sentinels else (), parts)
    return Target(options, sentinels)


def _split(url: str) -> SplitResult:
    """Raise `ValueError` wherever an unescaped password could be taken for a host, a path or an option."""
    first, *others = map(urlsplit, re.split(r";(?=sentinel://)", url))
    for parts in (first, *others):
        if parts.scheme not in _SCHEMES or ("@" in parts.query + parts.fragment and "@" not in parts.netloc):
            raise ValueError
        if _SCHEMES[parts.scheme] != "unix":
            service, db = _service_and_db(parts) if "sentinel" in parts.scheme else ("", parts.path)
            ports = [each.port for each in _hosts(parts)]
            if "@" in service or not (db.strip("/") or "0").isdecimal():
                raise ValueError
            if len(ports) > 1 and "sentinel" not in parts.scheme:
                raise ValueError
    # Celery gives each sentinel a URL of its own.
    return first._replace(
        netloc=",".join([first.netloc, *(each.netloc.rpartition("@")[2] for each in others)]),
        path=next((each.path for each in (first, *others) if each.path), ""),
        query="&".join(each.query for each in (first, *others) if each.query),
    )


def _hosts(parts: SplitResult) -> list[SplitResult]:
    return [urlsplit(f"//{host}") for host in parts.netloc.rpartition("@")[2].split(",")]


def _service_and_db(parts: SplitResult) -> tuple[str, str]:
    if parts.scheme == "sentinel":
        return "", parts.path
    service, slash, db = parts.path.strip("/").partition("/")
    return service, slash + db


def _from_query(parts: SplitResult) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for pair in reversed(parts.query.split("&")):  # the first of two wins, as in redis-py
        try:
            options |= parse_url(f"redis://?{pair}")
        except ValueError:
            raise _bad_option(_title(next(iter(parse_qs(pair))), parts)) from None
    return options


def _check(options: dict[str, Any], exempt: Collection[str], parts: SplitResult) -> None:
    """Make a connection object with each option alone, which opens nothing, to find the one that is refused."""
    kind = options.get("connection_class", redis.Connection)
    for name in [name for name in options if name not in (*exempt, "connection_class")]:
        try:
            kind(**{name: options[name]})
        except (ValueError, TypeError, redis.RedisError):
            raise _bad_option(_title(name, parts)) from None


def _title(name: str, parts: SplitResult) -> str:
    """What follows a password in the URL may be the rest of it, if it has a character that was not escaped."""
    if name in parse_qs(parts.query.partition("password=")[2]) or "@" in parts.query:
        return "that follows the password"
    return repr(name)


def _bad_option(title: str) -> StorageError:
    return StorageError(
        f"The Redis option {title} is not one that redis-py takes for this kind of URL, or has a value that it "
        "refuses. Correct or remove it in FUNCGRAPH_REDIS_URL or redis_options. TLS options need rediss://."
    )
