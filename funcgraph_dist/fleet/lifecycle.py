"""The default pool's one process does for its tasks what a child of the prefork pool does."""

import os
import signal
import threading
from typing import Any

from celery import bootsteps, signals

from funcgraph_dist import settings
from funcgraph_dist.attempts.process import IS_INITIALISING
from funcgraph_dist.fleet.pool import Pool

_HANDLED = [each for each in signal.Signals if each.name[3:] in ("INT", "TERM", "QUIT", "HUP", "USR1", "USR2")]


class ProcessStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """It starts before the consumer, so no job arrives until the receivers of `worker_process_init` have returned."""

    def include_if(self, worker: Any) -> bool:
        return issubclass(worker.pool_cls, Pool)

    def start(self, worker: Any) -> None:
        if not settings.current().embedded:  # There the process, and its signal handlers, are the user's.
            _start_children_clean()
            signals.worker_shutdown.connect(_announce_shutdown, sender=worker)
        token = IS_INITIALISING.set(True)
        try:
            signals.worker_process_init.send(sender=worker.hostname)
        finally:
            IS_INITIALISING.reset(token)


def _announce_shutdown(sender: Any, **_: Any) -> None:
    signals.worker_process_shutdown.send(sender=sender.hostname, pid=os.getpid(), exitcode=sender.exitcode or 0)


def _start_children_clean() -> None:
    """A forked child would keep Celery's handlers, and so outlive the SIGTERM with which `multiprocessing` ends it.

    The signals are blocked during the fork, since Python drops one that reaches the child before it is set up.
    """
    worker_pid, forking = os.getpid(), threading.local()

    def block() -> None:
        # A child's own children inherit whatever handlers it has chosen.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED) if os.getpid() == worker_pid else None

    def unblock() -> None:
        if forking.mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def reset() -> None:
        if forking.mask is not None:
            signal.set_wakeup_fd(-1)  # The keeper would take the child's signals for the worker's.
            for number in _HANDLED:
                signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        unblock()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)
