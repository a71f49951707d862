"""Where Redis is and how to use it: `configure()` first, then the environment."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

EMBEDDED_URL = "memory://"
DEFAULT_QUEUE = "celery"
_BLOB_THRESHOLD, _HIGHEST_BLOB_THRESHOLD = 2**20, 128 * 2**20


@dataclass(frozen=True)
class Settings:
    # Both may hold a password, so neither is ever printed.
    redis_url: str | None = field(repr=False)
    redis_options: Mapping[str, Any] = field(repr=False)
    namespace: str
    lease_seconds: float
    encryption_keys: Sequence[str] = field(default=(), repr=False, kw_only=True)
    blob_url: str | None = field(default=None, repr=False)  # This may hold credentials too.
    blob_threshold: int = _BLOB_THRESHOLD

    @property
    def embedded(self) -> bool:
        return self.redis_url in (None, EMBEDDED_URL)


_configured: dict[str, Any] = {}
on_change: list[Callable[[], None]] = []


def configure(
    *,
    redis_url: str | None = None,
    redis_options: Mapping[str, Any] | None = None,
    namespace: str | None = None,
    lease_seconds: float | None = None,
    encryption_keys: str | Sequence[str] | None = None,
    blob_url: str | None = None,
    blob_threshold: int | None = None,
) -> None:
    """Set what the `FUNCGRAPH_*` variables would. Call it at start-up: a change closes the connections in use.

    `redis_options` are keyword arguments for redis-py's connections, such as `ssl_ca_certs` or `password`.
    """
    given = {
        "redis_url": redis_url,
        "redis_options": redis_options,
        "namespace": namespace,
        "lease_seconds": lease_seconds,
        "encryption_keys": encryption_keys,
        "blob_url": blob_url,
        "blob_threshold": blob_threshold,
    }
    merged = _configured | {name: value for name, value in given.items() if value is not None}
    _build(merged)
    if merged != _configured:
        _configured.update(merged)
        for callback in on_change:
            callback()


def current() -> Settings:
    return _build(_configured)


def has_url() -> bool:
    return bool(_configured.get("redis_url") or os.environ.get("FUNCGRAPH_REDIS_URL", "").strip())


def has_bucket() -> bool:
    return bool(_configured.get("blob_url", os.environ.get("FUNCGRAPH_BLOB_URL", "").strip()))


def imports() -> list[str]:
    """The modules that a worker loads to find its tasks."""
    return os.environ.get("FUNCGRAPH_IMPORTS", "").replace(",", " ").split()


def _build(configured: Mapping[str, Any]) -> Settings:
    def setting(name: str, default: str) -> Any:
        return configured.get(name, os.environ.get(f"FUNCGRAPH_{name.upper()}", "").strip() or default)

    namespace = setting("namespace", "funcgraph")
    if not isinstance(namespace, str) or not re.fullmatch(r"[A-Za-z0-9_.:-]+", namespace):
        raise ValueError(
            f"The namespace {namespace!r} cannot start Redis keys. "
            "Set FUNCGRAPH_NAMESPACE to letters, digits and any of _ . : -"
        )
    lease = setting("lease_seconds", "10")
    try:
        seconds = float(lease)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0.1 <= seconds < math.inf:
        raise ValueError(f"The lease {lease!r} is not usable. Set FUNCGRAPH_LEASE_SECONDS to a number, 0.1 or more.")
    return Settings(
        setting("redis_url", "") or None,
        dict(configured.get("redis_options", {})),
        namespace,
        seconds,
        encryption_keys=_keys(setting("encryption_keys", "")),
        blob_url=_blob_url(setting("blob_url", "")),
        blob_threshold=_blob_threshold(setting("blob_threshold", str(_BLOB_THRESHOLD))),
    )


def _blob_url(url: object) -> str | None:
    if url == "":
        return None
    # A login with a bare slash would pass for a bucket and a path, and be shown as one.
    shape = r"(s3://([^/?#@:]+:[^/?#@]+@)?|gs://|az://)[\w.-]+(/[^?#@]*)?(\?[^#]*)?|file:///[^?#]+"
    if not isinstance(url, str) or not re.fullmatch(shape, url):
        raise ValueError(
            "The bucket's URL is not usable. Set FUNCGRAPH_BLOB_URL to s3://bucket/prefix, gs://bucket/prefix, "
            "az://container/prefix or file:///folder, and percent-encode any of / ? # @ in its credentials."
        )
    return url


def _blob_threshold(size: object) -> int:
    if not re.fullmatch("[0-9]+", str(size)) or int(str(size)) > _HIGHEST_BLOB_THRESHOLD:
        raise ValueError(
            f"The threshold {size!r} is not usable. "
            f"Set FUNCGRAPH_BLOB_THRESHOLD to a whole number of bytes, at most {_HIGHEST_BLOB_THRESHOLD}."
        )
    return int(str(size))


def _keys(given: object) -> tuple[str, ...]:
    if isinstance(given, str):
        given = [key.strip() for key in given.split(",")] if given else []
    keys = tuple(given) if isinstance(given, list | tuple) else (given,)
    for number, key in enumerate(keys, 1):
        if not isinstance(key, str) or not re.fullmatch(r"[0-9a-fA-F]{64}", key):
            raise ValueError(
                f"Encryption key number {number} is not 64 hex digits. "
                "Set FUNCGRAPH_ENCRYPTION_KEYS to keys from `funcgraph keygen`, with commas between them."
            )
    return keys
