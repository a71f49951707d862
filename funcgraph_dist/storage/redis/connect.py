"""Opening connections, refusing a Redis that cannot keep the promises, and waiting out one that is away."""

import contextlib
import copy
import functools
import logging
import math
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError, SentinelManagedConnection

from funcgraph_dist import async_bridge
from funcgraph_dist.errors import StorageError
from funcgraph_dist.settings import Settings
from funcgraph_dist.storage.redis import urls
from funcgraph_dist.storage.redis.keys import FORMAT, Keys
from funcgraph_dist.storage.redis.urls import address as address

T = TypeVar("T")
logger = logging.getLogger("funcgraph_dist")

_SENTINEL_SECONDS = 0.25
_DEFAULTS = {"protocol": 2, "socket_connect_timeout": 2, "socket_timeout": 15, "socket_keepalive": True}


@functools.cache
def _embedded_server() -> Any:
    import fakeredis  # It is slow to import, and not needed beside a real Redis.

    return fakeredis.FakeServer()


async_bridge.after_fork(_embedded_server.cache_clear)  # Another thread may have held its lock.


def new_pool(settings: Settings, **overrides: Any) -> redis.ConnectionPool:
    """A pool that never retries by itself: only the caller knows what is safe to send twice."""
    if settings.embedded:
        import fakeredis

        return fakeredis.FakeRedis(server=_embedded_server(), protocol=2).connection_pool
    given, sentinels = urls.read(settings)
    options = {**_DEFAULTS, **given, **overrides, "retry": Retry(NoBackoff(), 0)}
    if "path" in options:
        del options["socket_keepalive"]
    return _sentinel_pool(sentinels, options) if sentinels else redis.ConnectionPool(**options)


def _sentinel_pool(sentinels: list[tuple[str, int]], options: dict[str, Any]) -> redis.ConnectionPool:
    service = options.pop("master_name")
    options["ssl"] = options.pop("connection_class", None) is not None
    # The sentinels share the primary's TLS options, but have a login of their own.
    theirs = {name: value for name, value in options.items() if name.startswith("ssl") or name in ("retry", "protocol")}
    theirs |= {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    theirs |= {"socket_timeout": 1, "socket_connect_timeout": 1, **options.pop("sentinel_kwargs", {})}
    manager = _Sentinels(sentinels, sentinel_kwargs=theirs)
    return redis.SentinelConnectionPool(service, manager, **options)


class _Sentinels(redis.Sentinel):
    _next_question = 0.0

    def follow(self, connection: Any) -> None:
        """Leave a primary that has been replaced. A live one takes writes for ten more seconds, and loses them."""
        pool = connection.connection_pool

        def ask() -> None:
            with contextlib.suppress(redis.RedisError):
                pool.get_master_address()
            self._next_question = time.monotonic() + _SENTINEL_SECONDS

        if time.monotonic() >= self._next_question:
            self._next_question = math.inf
            async_bridge.in_thread(ask, "funcgraph-sentinel")  # a sentinel that is down must not hold up writes
        if pool.master_address != (connection.host, connection.port):
            connection.disconnect()

    def discover_master(self, service_name: str) -> Any:
        # redis-py reorders the list that it walks, so a thread that shared it could miss the one live sentinel.
        own = copy.copy(self)
        own.sentinels = list(self.sentinels)
        try:
            primary = redis.Sentinel.discover_master(own, service_name)
        except MasterNotFoundError:  # Its text lists the options of each connection, passwords included.
            raise MasterNotFoundError(
                f"No sentinel names a primary for {service_name!r}: they are down, are electing, or refuse the login"
            ) from None
        self.sentinels = own.sentinels  # The one that answered is asked first next time.
        return primary


def exchange(connection: Any, action: Callable[[], T]) -> T:
    """Use a connection that is kept for good. Left to reconnect by itself, it would not ask Sentinel where to."""
    if isinstance(connection, SentinelManagedConnection):
        connection.connection_pool.sentinel_manager.follow(connection)
    try:
        connection.connect()
        return action()
    except redis.RedisError:
        connection.disconnect()
        raise


def unfitness(info: dict[str, Any]) -> list[str]:
    """Why the server that gave this INFO cannot be used. Hosts that forbid CONFIG still answer INFO."""
    reasons = []
    if int(str(info["redis_version"]).split(".")[0]) < 7:
        reasons.append(f"its redis_version is {info['redis_version']}; upgrade to Redis 7 or later, or to Valkey")
    if info.get("cluster_enabled"):
        reasons.append("it has cluster-enabled yes; use a single primary, with Sentinel for failover")
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        reasons.append(f"its maxmemory-policy is {policy}, which can drop results; set maxmemory-policy noeviction")
    return reasons


def check_server(settings: Settings) -> None:
    """Raise `StorageError`, within a few seconds, unless Redis is there and fit for use."""
    keys = Keys(settings.namespace)
    pool = new_pool(settings, socket_timeout=2)
    client = redis.Redis(connection_pool=pool)
    try:
        reasons = unfitness(client.info())
        stored = None if reasons else client.get(keys("format"))
        if stored and int(stored) > FORMAT:
            reasons.append(f"it holds storage format {int(stored)}, newer than {FORMAT}; upgrade funcgraph_dist")
    except redis.RedisError as error:
        raise unusable(settings, error) from None
    finally:
        pool.disconnect()
    if reasons:
        raise StorageError(f"Redis at {address(settings)} cannot be used: {'; and '.join(reasons)}.")


class TurnedAwayError(StorageError):
    """Redis will take no more batches from this partition."""


def is_turned_away(error: Exception) -> bool:
    return str(error).startswith("ENCRYPTED")


def unusable(settings: Settings, error: Exception) -> StorageError:
    if is_turned_away(error):
        return TurnedAwayError(
            f"The namespace {settings.namespace!r} has been encrypted since this process joined it. Restart the "
            "process with the FUNCGRAPH_ENCRYPTION_KEYS that the others have."
        )
    # Some errors, such as "unknown command", go on to quote the arguments that were sent.
    cause = str(error).partition("with args")[0].rstrip(". ,")
    advice = "Check that it is running, and the address and login in FUNCGRAPH_REDIS_URL."
    if isinstance(error, redis.OutOfMemoryError):
        advice = "It is out of memory: raise its maxmemory."
    elif is_too_large(error):
        advice = "Raise that limit of its host, or keep large values elsewhere and pass their names."
    return StorageError(f"Cannot use Redis at {address(settings)}: {cause}. {advice}")


def is_too_large(error: Exception) -> bool:
    """Whether the server refused something for its size. Each host has its own words for that."""
    words = r"(?i)size (limit )?exceeded|exceeds? .*size|too (large|big)|invalid (multi)?bulk length"
    return isinstance(error, redis.ResponseError) and bool(re.search(words, str(error)))


def _is_lasting(error: redis.RedisError) -> bool:
    """Whether waiting cannot help. A script that broke off has also made some writes, so it must not be sent again."""
    if isinstance(error, redis.DataError) or is_too_large(error) or is_turned_away(error):
        return True
    return str(error).startswith("WRONGTYPE") or "user_function:" in str(error)


class Patience:
    """Repeats an action for as long as Redis is away, and says so now and then."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._next_warning = 0.0
        self.exhausted = False

    def __call__(self, action: Callable[[], T]) -> T:
        delay = 0.01
        while True:
            try:
                return action()
            except redis.RedisError as error:
                if self.exhausted or _is_lasting(error):
                    raise unusable(self._settings, error) from None
                if time.monotonic() >= self._next_warning:
                    self._next_warning = time.monotonic() + 15
                    logger.warning("%s Waiting for it to come back.", unusable(self._settings, error))
            time.sleep(delay)
            delay = min(2 * delay, 0.25, self._settings.lease_seconds / 10)
