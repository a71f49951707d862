"""Sharing a process with another Celery app, which keeps its `@shared_task`s and its `CELERY_*` variables."""

from typing import Any

from celery import Celery, _state
from celery.app.utils import Settings
from celery.local import Proxy


class _OwnSettings(Settings):  # type: ignore[misc]
    """Celery lets the environment win over any setting, in every app of the process."""

    @property
    def broker_url(self) -> Any:
        return self["broker_url"]

    broker_read_url = broker_write_url = broker_url

    @property
    def result_backend(self) -> Any:
        return self["result_backend"]


class App(Celery):  # type: ignore[misc]
    """It is Celery's current app, which `@shared_task` sends through, only while the process has no other."""

    _usual_default: Any = None

    def on_init(self) -> None:
        object.__setattr__(self._conf, "__class__", _OwnSettings)  # Plain assignment would store a setting.

    def set_default(self) -> None:
        share_current_app()
        if not _has_own_default():
            # The choice is made at each use, since a task may be the first to import the user's app.
            _state.set_default_app(Proxy(lambda: _users_app() or self))

    def set_current(self) -> None:
        """A worker calls this once it has imported the user's modules. From then on all its threads agree."""
        self.set_default()
        _state._set_current_app(None)
        self._usual_default = _state.default_app

    def restore_default(self, **_: Any) -> None:
        """A child of the prefork pool makes this the default without asking it."""
        if _state.default_app is self:
            _state.set_default_app(self._usual_default)


def share_current_app() -> None:
    """An app is current only on the thread that made it. As the default, it is also current on the threads of tasks."""
    if (current := _state._tls.current_app) is not None and not _has_own_default():
        _state.set_default_app(current)


def _has_own_default() -> bool:
    default = _state.default_app
    if default is None or type(default) is Proxy or isinstance(default, App):
        return False
    return bool(default.set_as_current or default.main != "default")  # Celery makes that one when it finds none.


def _users_app() -> Any:
    """One that would have been current, or that Celery's support for Django would have made the default."""
    apps = [app for app in list(_state._apps) if not isinstance(app, App) and (app.set_as_current or any(app._fixups))]
    return min(apps, key=lambda app: str(app.main), default=None)
