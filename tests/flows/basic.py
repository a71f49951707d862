"""Small tasks that many tests share."""

import os

from funcgraph_dist import get_stream_writer, interrupt, task


class Declined(Exception):
    def __init__(self, code):
        super().__init__(f"declined with {code}")
        self.code = code


@task
def echo(value):
    return value


@task
async def aecho(value):
    return value


@task
def logged(log, value):
    log.add(value)
    return value


@task
def pid():
    return os.getpid()


@task
def decline(code):
    raise Declined(code) from KeyError("card")


@task
def ask(question):
    return interrupt(question)


@task
def held(log, value):
    """Writes a chunk, then runs until the test logs "go"."""
    get_stream_writer()(value)
    log.add("held")
    log.wait_for("go")
    log.add("released")
    return value


@task
def unencodable():
    return (number for number in range(3))


@task
def extend(items):
    items.append("worker")
    return items
