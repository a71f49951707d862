"""`funcgraph dashboard` and `dev`. Both need the `dashboard` extra, so they import it only when they run."""

import contextlib
import importlib.util
import os
import secrets
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

import click

from funcgraph_dist import settings
from funcgraph_dist.cli.terminal import json_option, say, say_json

if TYPE_CHECKING:
    from funcgraph_dist.dashboard import Server

_TOKEN = "FUNCGRAPH_DASHBOARD_TOKEN"
_SHORTEST_TOKEN = 16
_EXTRA = ("flask", "waitress", "watchfiles", "prometheus_client")

port_option = click.option(
    "--port", type=click.IntRange(0, 65535), default=8765, show_default=True, help="The dashboard's; 0 for any."
)


@click.command(short_help="Serve the dashboard.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@port_option
@click.option("--no-token", is_flag=True, help="Let every user of this machine in. Only on a loopback address.")
@json_option
def dashboard(host: str, port: int, no_token: bool, as_json: bool) -> None:
    """Serve the dashboard. Its token is FUNCGRAPH_DASHBOARD_TOKEN, or else a new one in the link that is printed."""
    _need_extra()
    from funcgraph_dist.dashboard.guard import is_loopback

    if no_token and not is_loopback(host):
        raise ValueError(f"Without a token, anyone who can reach {host} could act on runs. Drop --no-token.")
    server, url = _listen(host, port, no_token=no_token)
    with _until_stopped():
        say_json({"dashboard": url}) if as_json else say(f"Dashboard: {url}")
        server.run()


@click.command(short_help="Start a local Redis, a worker that reloads on edits, and the dashboard.")
@click.argument("modules", nargs=-1)
@click.option("-Q", "--queues", help="Serve only these, with commas. By default the worker serves every queue.")
@click.option(
    "--data", type=click.Path(file_okay=False, path_type=Path), default=".funcgraph", show_default=True, help="Redis's."
)
@port_option
@json_option
def dev(modules: tuple[str, ...], queues: str | None, data: Path, port: int, as_json: bool) -> None:
    """Start a Redis, a worker that has MODULES, and the dashboard. Ctrl-C stops them all.

    The worker restarts when a Python file under the current folder changes. Runs are kept for the next time.
    """
    _need_extra()
    from funcgraph_dist.cli import local

    if not (modules or settings.imports()):
        raise click.UsageError("Name the modules that hold your tasks, or set FUNCGRAPH_IMPORTS.")
    with _until_stopped(), local.redis_server(data.resolve()) as (redis, redis_url):
        server, url = _listen("127.0.0.1", port, no_token=False)
        threading.Thread(target=server.run, name="funcgraph-dashboard", daemon=True).start()
        if as_json:
            say_json({"dashboard": url, "redis_url": redis_url})
        else:
            say(f"Dashboard: {url}\nIn another terminal: export FUNCGRAPH_REDIS_URL={redis_url}")
        local.keep_worker(redis, redis_url, modules, queues)


def _need_extra() -> None:
    if missing := [name for name in _EXTRA if not importlib.util.find_spec(name)]:
        raise ValueError(f"This needs {', '.join(missing)}. Install funcgraph-dist with its extra [dashboard].")


@contextlib.contextmanager
def _until_stopped() -> Iterator[None]:
    """For a server, being told to stop is success."""

    def stop(number: int, frame: FrameType | None) -> None:
        for each in numbers:
            signal.signal(each, signal.SIG_IGN)  # A second Ctrl-C would cut the clean-up short, and leave orphans.
        raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    for number in numbers:
        signal.signal(number, stop)
    with contextlib.suppress(KeyboardInterrupt):
        yield


def _listen(host: str, port: int, *, no_token: bool) -> tuple["Server", str]:
    from funcgraph_dist.dashboard import Server

    given = os.environ.get(_TOKEN, "").strip()
    if given and len(given) < _SHORTEST_TOKEN:
        raise ValueError(f"{_TOKEN} is short enough to guess. Use {_SHORTEST_TOKEN} characters or more.")
    token = None if no_token else given or secrets.token_urlsafe(24)
    try:
        server = Server(host, port, token)
    except OSError as error:
        raise ValueError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port.") from None
    # A token from the environment is a lasting secret, so it stays out of the log.
    return server, server.url + (f"?token={token}" if token and not given else "")
