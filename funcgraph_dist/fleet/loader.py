"""How a worker imports its settings, and the modules that it is told to include."""

import os
import sys
from typing import Any

from celery.loaders.app import AppLoader

from funcgraph_dist.calls import registry
from funcgraph_dist.fleet.command_line import was_typed


class Loader(AppLoader):  # type: ignore[misc]
    def read_configuration(self, env: str = "CELERY_CONFIG_MODULE") -> Any:
        """Unless `--config` has set that variable, it names the settings of another app."""
        return super().read_configuration(env) if was_typed("config") else None

    def import_task_module(self, module: str) -> Any:
        # Celery would take the folder off the path again, and an import inside a task would then fail.
        if (folder := os.getcwd()) not in sys.path:
            sys.path.insert(0, folder)
        token = registry.importing.set(module)
        try:
            return super().import_task_module(module)
        finally:
            registry.importing.reset(token)
