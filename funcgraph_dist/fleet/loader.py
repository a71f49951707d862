"""How a worker imports the modules that it is told to include."""

import os
import sys
from typing import Any

from celery.loaders.app import AppLoader

from funcgraph_dist.calls import registry


class Loader(AppLoader):  # type: ignore[misc]
    def import_task_module(self, module: str) -> Any:
        # Celery would take the folder off the path again, and an import inside a task would then fail.
        if (folder := os.getcwd()) not in sys.path:
            sys.path.insert(0, folder)
        token = registry.importing.set(module)
        try:
            return super().import_task_module(module)
        finally:
            registry.importing.reset(token)
