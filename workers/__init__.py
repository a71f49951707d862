"""The app for `celery -A workers worker`. Name your modules with `--include` or `FUNCGRAPH_IMPORTS`."""

from funcgraph_dist.fleet.app import app

app.set_default()

__all__ = ["app"]
