"""What was typed on the `celery` command line, as opposed to a default or a variable meant for another app."""

import click
from click.core import ParameterSource


def was_typed(parameter: str) -> bool:
    command = click.get_current_context(silent=True)
    commands = (command, command.find_root()) if command else ()
    return any(each.get_parameter_source(parameter) is ParameterSource.COMMANDLINE for each in commands)
