"""The object store that `FUNCGRAPH_BLOB_URL` names, through obstore. No error from here shows a credential."""

import contextlib
import functools
import logging
import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

from funcgraph_dist.errors import StorageError

if TYPE_CHECKING:
    from obstore.store import ObjectStore

T = TypeVar("T")
logger = logging.getLogger("funcgraph_dist")

_SECONDS_BETWEEN_WARNINGS = 15
_first_user: int | None = None  # obstore starts its threads once, so in a fork of this process it would hang.


def open_bucket(url: str, is_closed: Callable[[], bool]) -> "Bucket":
    return (Bucket if _first_user in (None, os.getpid()) else _BucketAfterFork)(url, is_closed)


class Bucket:
    """Its methods block, and wait out an outage until `is_closed` says to stop."""

    def __init__(self, url: str, is_closed: Callable[[], bool]) -> None:
        try:
            import obstore  # noqa: F401
        except ImportError:
            raise StorageError("FUNCGRAPH_BLOB_URL needs obstore. Run: pip install 'funcgraph-dist[blobs]'") from None
        parts = urlsplit(url)
        # This names the bucket in Redis and in messages, so it has neither the login nor the options.
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        self._folder = Path(url2pathname(parts.path)) if parts.scheme == "file" else None
        pairs = (pair.partition("=") for pair in parts.query.split("&") if pair)
        self._options: dict[str, Any] = {name: unquote(value) for name, _, value in pairs}
        if parts.username and parts.password:
            self._options |= {"access_key_id": unquote(parts.username), "secret_access_key": unquote(parts.password)}
        self._url, self._is_closed = url, is_closed
        self._next_warning = 0.0

    def put(self, path: str, data: bytes) -> None:
        # The parts of a multipart upload would outlast a crash, where no deletion finds them.
        self._patiently(lambda: self._store.put(path, data, use_multipart=False))

    def get(self, path: str) -> bytes | None:
        def download() -> bytes | None:
            with contextlib.suppress(FileNotFoundError):
                return bytes(self._store.get(path).bytes())
            return None

        return self._patiently(download)

    def delete(self, paths: Sequence[str]) -> None:
        def delete(path: str) -> None:
            if self._folder:  # obstore writes this file first and then renames it, so a crash may have left it.
                (self._folder / f"{path}#1").unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                self._store.delete(path)

        for path in paths:
            self._patiently(functools.partial(delete, path))

    @functools.cached_property
    def _store(self) -> "ObjectStore":
        from obstore import store

        global _first_user
        _first_user = os.getpid()
        if self._folder:
            return store.LocalStore(self._folder, mkdir=True)
        endpoints = [value for name, value in (self._options | os.environ).items() if "endpoint" in name.lower()]
        client: Any = {"timeout": "120s", "read_timeout": "10s"}
        if any(each.startswith("http://") for each in endpoints):
            client["allow_http"] = True
        return store.from_url(self.address, client_options=client, retry_config={"max_retries": 0}, **self._options)

    def _patiently(self, action: Callable[[], T]) -> T:
        from obstore.exceptions import GenericError

        delay = 0.05
        while True:
            try:
                return action()
            except Exception as error:
                problem = f"Cannot use the bucket {self.address}: {self._describe(error)}."
                # A refusal or a missing bucket has a class of its own. Lost connections and 5xx replies have this one.
                if not isinstance(error, GenericError) or self._is_closed():
                    raise StorageError(f"{problem} Check FUNCGRAPH_BLOB_URL and its credentials.") from None
            if time.monotonic() >= self._next_warning:
                self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
                logger.warning("%s Waiting for it to come back.", problem)
            time.sleep(delay)
            delay = min(2 * delay, 1)

    def _describe(self, error: Exception) -> str:
        """A request's query may hold a signature, and a server's reply may repeat a key."""
        text = re.sub(r"\?\S+", "", str(error).partition("\n")[0])
        inherited = [each for each in os.environ.items() if each[0].startswith(("AWS_", "AZURE_", "GOOGLE_"))]
        for name, value in [*self._options.items(), *inherited]:
            if value and re.search("key|secret|token|sas", name.lower()):
                text = text.replace(value, "***")
        return text[:400]


class _BucketAfterFork(Bucket):
    """Has a new interpreter make each request, which is slow."""

    def put(self, path: str, data: bytes) -> None:
        self._delegate("put", path, data)

    def get(self, path: str) -> bytes | None:
        data: bytes | None = self._delegate("get", path)
        return data

    def delete(self, paths: Sequence[str]) -> None:
        self._delegate("delete", paths)

    def _delegate(self, method: str, *arguments: object) -> Any:
        command = [sys.executable, "-P", "-c", f"import {__name__} as bucket; bucket._serve()"]
        request = pickle.dumps((self._url, os.getpid(), method, arguments))  # A command line would show the login.
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        ended = subprocess.run(command, input=request, stdout=subprocess.PIPE, env=env)
        if ended.returncode:
            raise StorageError(f"The process that reaches {self.address} for this one ended with {ended.returncode}.")
        if isinstance(reply := pickle.loads(ended.stdout), StorageError):
            raise reply
        return reply


def _serve() -> None:
    url, parent, method, arguments = pickle.load(sys.stdin.buffer)
    try:
        reply = getattr(Bucket(url, lambda: os.getppid() != parent), method)(*arguments)
    except StorageError as error:
        reply = error
    pickle.dump(reply, sys.stdout.buffer)
