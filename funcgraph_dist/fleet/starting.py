"""What must happen before the user's modules are imported, which can take a long time."""

import os
import signal
import threading

import click


def exit_on_sigterm() -> None:
    """PID 1 is never sent a signal that it has no handler for, and Celery installs its own only after the imports."""
    is_command = click.get_current_context(silent=True) and threading.current_thread() is threading.main_thread()
    if os.getpid() == 1 and is_command and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        # The worker holds no job yet, and an exception could be swallowed by the module that is being imported.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
