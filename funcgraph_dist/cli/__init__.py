"""The `funcgraph` command."""

import click

from funcgraph_dist.cli import acting, doctor, keygen, listing, running, serving, showing
from funcgraph_dist.cli.terminal import Commands


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="funcgraph-dist")
def main() -> None:
    """Run, inspect and operate funcgraph_dist. It uses the Redis named by FUNCGRAPH_REDIS_URL.

    Exit codes: 0 success, 1 the run or a check failed, 2 bad input, 3 the run is paused, 4 not found, 5 refused,
    6 Redis cannot be used, 130 interrupted.
    """


for _command in (
    running.run,
    listing.runs,
    showing.show,
    acting.resume,
    acting.retry,
    acting.cancel,
    acting.delete,
    listing.workers,
    doctor.doctor,
    keygen.keygen,
    serving.dev,
    serving.dashboard,
):
    main.add_command(_command)
