"""The options that several commands share, and the type of an argument that is JSON."""

from typing import Any

import click

from funcgraph_dist import codec
from funcgraph_dist.operations.inputs import check_config, parse
from funcgraph_dist.operations.words import printable
from funcgraph_dist.types import Config


class Json(click.ParamType):  # type: ignore[type-arg]
    """JSON itself, `@path` for a file, or `@-` for standard input."""

    name = "json"

    def __init__(self, *, secret: bool = False) -> None:
        self._secret = secret

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            source, what = (_read(value[1:]), repr(value[1:])) if value.startswith("@") else (value, "It")
            return parse(source, what, secret=self._secret)
        except OSError as error:
            self.fail(printable(f"Cannot read {value[1:]!r}: {error.strerror}."), param, ctx)
        except ValueError as error:
            hint = " To read a file, put @ before its name." if value.endswith(".json") and value[0] != "@" else ""
            self.fail(printable(f"{error}{hint}"), param, ctx)


def _read(path: str) -> bytes:
    with click.open_file(path, "rb") as file:
        data: bytes = file.read(codec.MAX_BYTES + 1)
    if len(data) > codec.MAX_BYTES:
        raise ValueError(
            f"{path} is over the limit of {codec.MAX_BYTES >> 20} MB. Pass a reference to the data instead."
        )
    return data


def _checked_config(ctx: click.Context, param: click.Parameter, config: Any) -> Config:
    try:
        return check_config(config)
    except ValueError as error:
        raise click.BadParameter(printable(str(error))) from None


without_option = click.option(
    "--without", multiple=True, metavar="NAME", help="Go on without context or a config entry that the run was given."
)
context_option = click.option("--context", type=Json(secret=True), help="The run's context, as JSON or @file.")
config_option = click.option(
    "--config", type=Json(secret=True), callback=_checked_config, help="The run's config, as JSON or @file."
)
