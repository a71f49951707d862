"""The command that makes encryption keys, and tells them apart."""

import click

from funcgraph_dist import settings
from funcgraph_dist.storage import encryption


@click.command()
@click.option("--ids", is_flag=True, help="Print the id of each key in FUNCGRAPH_ENCRYPTION_KEYS instead, in order.")
def keygen(ids: bool) -> None:
    """Print a new key for FUNCGRAPH_ENCRYPTION_KEYS."""
    if not ids:
        return click.echo(encryption.new_key())
    if not (keys := settings.current().encryption_keys):
        raise click.UsageError("There are no keys to name. Set FUNCGRAPH_ENCRYPTION_KEYS.")
    for key in keys:
        click.echo(encryption.id_of(key))
