"""The Celery app, and what `celery -A workers worker` does beyond the stock."""

import functools
import itertools
import warnings
from typing import Any

import click
from celery import signals
from celery.concurrency import get_implementation
from celery.concurrency.prefork import TaskPool as Prefork

from funcgraph_dist import settings
from funcgraph_dist.attempts.executors import SYNC_SLOTS
from funcgraph_dist.calls import hooks
from funcgraph_dist.errors import StorageError
from funcgraph_dist.fleet import databases, flags, keeper, logs, revoking, routing, starting
from funcgraph_dist.fleet.command_line import was_typed
from funcgraph_dist.fleet.lifecycle import ProcessStep
from funcgraph_dist.fleet.neighbours import App
from funcgraph_dist.fleet.pool import Pool
from funcgraph_dist.fleet.worker import WorkerStep
from funcgraph_dist.storage import namespace
from funcgraph_dist.storage.blobs import objects


def new_app(transport: str, **options: Any) -> Any:
    made = App(
        "funcgraph_dist",
        backend="funcgraph_dist.fleet.backend:JournalBackend",
        control=revoking.Control,
        loader="funcgraph_dist.fleet.loader:Loader",
        log="funcgraph_dist.fleet.logs:Logging",
        set_as_current=False,
        **options,
    )
    made.conf.update(
        broker_url="redis://funcgraph",  # only a label: connections are made from our settings
        broker_transport=transport,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        result_backend_thread_safe=True,
        result_backend_always_retry=True,
        task_default_queue=settings.DEFAULT_QUEUE,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
    )
    made.steps["worker"].update((WorkerStep, ProcessStep))
    return made


app = new_app("funcgraph_dist.fleet.transport:Transport")
app.conf.update(imports=settings.imports(), worker_log_format=logs.FORMAT, worker_task_log_format=logs.FORMAT)
app.user_options["worker"].add(flags.ASYNC_CONCURRENCY)


def _prepare_worker(sender: Any, **_: Any) -> None:
    """Runs once the user's modules, which may call `configure()`, are loaded."""
    if sender.app is not app:
        return
    if was_typed("broker") or was_typed("result_backend"):
        raise SystemExit("--broker and --result-backend do not apply: one Redis is both. Set FUNCGRAPH_REDIS_URL.")
    databases.look_after_django(app, embedded=False)
    try:
        if settings.current().embedded:
            raise StorageError("A worker needs a real Redis. Set FUNCGRAPH_REDIS_URL, as in redis://localhost:6379/0.")
        keeper.describe(settings.current())
        _choose_pool(sender)
        namespace.current()
    except (StorageError, ValueError) as error:
        raise SystemExit(str(error)) from None  # Celery would only log any other exception, and go on


def _choose_pool(sender: Any) -> None:
    # A pool named in the settings would win even over `-P prefork`, so the default is put in here.
    command = click.get_current_context(silent=True)
    chosen = command and command.get_parameter_source("pool") is not click.core.ParameterSource.DEFAULT
    if not chosen and get_implementation(sender.pool_cls) is Prefork:
        sender.pool_cls = Pool
        if not (command and command.params.get("concurrency")) and not app.conf.worker_concurrency:
            sender.concurrency = SYNC_SLOTS
    if get_implementation(sender.pool_cls) is Prefork:
        objects.leave_sweeping_to_children()
    flags.refuse_unsupported(sender)
    flags.refuse_rate_limits()
    flags.refuse_elections()


def _quieten(**_: Any) -> None:
    """At each lost connection Celery warns of a default that the app has set. An earlier filter would be overridden."""
    warnings.filterwarnings("ignore", "(?s).*worker_cancel_long_running_tasks_on_connection_loss")


def _forget_connections() -> None:
    """Celery keeps connections, and key prefixes with them. kombu shares its pools by URL, so the label changes too."""
    app.conf.broker_url = f"redis://funcgraph-{next(_labels)}"
    app._pool = app._backend_cache = app.amqp._producer_pool = None
    vars(app).pop("control", None)


_labels = itertools.count()
starting.exit_on_sigterm()
settings.on_change.append(_forget_connections)
hooks.route.append(functools.partial(routing.queue_for, app))
signals.worker_init.connect(_prepare_worker)
signals.worker_process_init.connect(app.restore_default)
signals.celeryd_after_setup.connect(_quieten)
signals.after_setup_logger.connect(logs.add_context)
signals.after_setup_task_logger.connect(logs.add_context)
