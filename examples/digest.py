"""Find what each text file in a folder is about: fan out, pause for approval, resume.

    python -m examples.digest [FOLDER]

It needs no server. To run the same tasks on workers, set FUNCGRAPH_REDIS_URL for both it and this command:

    celery -A workers worker --include examples.digest
"""

import math
import os
import re
import sys
import unicodedata
import uuid
from collections import Counter
from pathlib import Path
from typing import Any

import chardet
import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table

from funcgraph_dist import (
    Command,
    FuncgraphError,
    RedisSaver,
    RedisStore,
    configure,
    entrypoint,
    get_config,
    get_store,
    interrupt,
    task,
)

SUFFIXES = (".md", ".rst", ".txt")
LARGEST_TOTAL = 50 * 2**20
ROWS_SHOWN = 20
COMMON = re.compile(
    "also|been|does|each|from|have|into|only|than|that|the[a-z]{1,3}|this|were|what|when|which|will|with|your"
)

store = RedisStore(ttl={"default_ttl": 60})


def sign_in(work: str) -> None:
    """Leave a mark each time a task's code really runs, wherever it runs. The demo counts them at the end."""
    get_store().put(("executions", get_config()["configurable"]["thread_id"]), uuid.uuid4().hex, {"work": work})


@task
def count_words(name: str, text: str) -> Counter[str]:
    sign_in(f"count {name}")
    text = unicodedata.normalize("NFKC", text).lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return Counter(re.findall(r"\w+(?:'\w+)*", text))


@task
def pick_keywords(counts: dict[str, Counter[str]]) -> dict[str, list[str]]:
    """The words that a file uses often and the other files seldom (tf-idf)."""
    sign_in("pick keywords")
    files_with = Counter(word for words in counts.values() for word in words)

    def best(words: Counter[str]) -> list[str]:
        telling = (word for word in sorted(words) if len(word) > 3 and word.isalpha() and not COMMON.fullmatch(word))
        return sorted(telling, key=lambda word: -words[word] * math.log((1 + len(counts)) / files_with[word]))[:4]

    return {name: best(words) for name, words in counts.items()}


@entrypoint(checkpointer=RedisSaver(ttl=3600), store=store)
def digest(texts: dict[str, str]) -> list[tuple[str, int, list[str]]]:
    futures = {name: count_words(name, text) for name, text in texts.items()}
    counts = {name: future.result() for name, future in futures.items()}
    keywords = pick_keywords(counts).result()
    words = sum(each.total() for each in counts.values())
    # A resume runs this body again from the top. The calls above then get their recorded results.
    approved = interrupt(f"Publish the digest (files: {len(texts):,}, words: {words:,})?")
    return [(name, counts[name].total(), keywords[name]) for name in texts] if approved else []


def read_texts(folder: Path) -> dict[str, str]:
    """Workers may be on other machines, so they get the text and not the path."""
    paths = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in SUFFIXES and path.is_file()]
    if sum(path.stat().st_size for path in paths) > LARGEST_TOTAL:
        raise click.ClickException(f"{folder} holds over {LARGEST_TOTAL >> 20} MB of text. Choose a smaller folder.")
    texts = {}
    for path in paths:
        name, data = str(path.relative_to(folder)), path.read_bytes()
        name = name if name.isprintable() else ascii(name)
        if encoding := chardet.detect(data)["encoding"]:
            texts[name] = click.unstyle(data.decode(encoding, "replace"))
        else:
            click.echo(f"Skipped {name}: it is not text.", err=True)
    if not texts:
        raise click.ClickException(f"{folder} has no text files ({', '.join(SUFFIXES)}). Choose another folder.")
    return texts


def run(texts: dict[str, str], console: Console) -> None:
    thread_id = f"digest-{uuid.uuid4().hex[:12]}"
    config: dict[str, Any] = {"configurable": {"thread_id": thread_id}}

    def executions() -> list[str]:
        return [item.value["work"] for item in store.search(("executions", thread_id), limit=10**9)]

    with Progress(*Progress.get_default_columns()[:2], MofNCompleteColumn(), console=console) as progress:
        bar = progress.add_task("Counting words", total=len(texts))
        for update in digest.stream(texts, config):
            if "count_words" in update:
                progress.advance(bar)
    console.print(f"Paused: {digest.get_state(config).interrupts[0].value}")
    before = len(executions())

    console.print("Approving, and resuming with Command(resume=True).")
    rows = digest.invoke(Command(resume=True), config)
    table = Table(Column("File", overflow="fold"), Column("Words", justify="right"), "Keywords")
    for name, words, keywords in rows[:ROWS_SHOWN]:
        table.add_row(name, f"{words:,}", ", ".join(keywords))
    table.caption = f"and {len(rows) - ROWS_SHOWN:,} more" if len(rows) > ROWS_SHOWN else None
    console.print(table)

    after = executions()
    console.print(
        f"Tasks run before the pause: {before}. On resume: {len(after) - before}. "
        f"Run twice: {len(after) - len(set(after))}."
    )


@click.command()
@click.argument(
    "folder", type=click.Path(exists=True, file_okay=False, path_type=Path), default=Path(__file__).parents[1] / "docs"
)
def main(folder: Path) -> None:
    """Make a digest of the .md, .rst and .txt files under FOLDER (default: this project's docs)."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    configure(redis_url=os.environ.get("FUNCGRAPH_REDIS_URL") or "memory://")
    try:
        run(read_texts(folder), Console(markup=False, emoji=False, highlight=False))
    except (OSError, FuncgraphError) as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
