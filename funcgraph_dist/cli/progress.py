"""The progress bar of a run."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from funcgraph_dist.cli import terminal
from funcgraph_dist.errors import StorageError
from funcgraph_dist.operations.progress import Tally
from funcgraph_dist.operations.words import printable

_RARER = ("waiting", "failed", "cancelled")  # These are shown only when there are any.


@contextlib.contextmanager
def progress_bar(name: str, find_tally: Callable[[], Tally | None]) -> Iterator[None]:
    """Draw on standard error, below whatever is printed. Away from a terminal, only the last state is drawn."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(24), TextColumn("{task.fields[counts]}"))
    progress = Progress(*columns, TimeElapsedColumn(), console=terminal.console(err=True))
    bar, over = progress.add_task(printable(name), total=None, counts="starting"), threading.Event()

    def draw() -> None:
        with contextlib.suppress(StorageError):  # The run reports such an error itself.
            if tally := find_tally():
                counts = tally.read()
                shown = ["done", "running", "retrying", *(word for word in _RARER if counts[word])]
                words = ", ".join(f"{counts[word]:,} {word}" for word in shown)
                progress.update(bar, completed=counts["done"], total=counts.total() or None, counts=words)

    def keep_drawing() -> None:
        while not over.wait(0.2):
            draw()
        draw()

    drawer = threading.Thread(target=keep_drawing, name="funcgraph-progress", daemon=True)
    with progress:
        drawer.start()
        try:
            yield
        finally:
            over.set()
            # The thread waits out a Redis that is away, and this may be a Ctrl-C, so the join has a limit.
            drawer.join(5)
