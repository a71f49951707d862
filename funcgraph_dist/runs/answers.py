"""Matching answers with the questions that are pending. Threads, LangGraph's nodes and the command share the rule."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from funcgraph_dist.storage.blobs.payloads import encode


class Answers(NamedTuple):
    by_question: dict[str, Any]
    unknown: list[object]  # These keys of a dict of answers name no pending question.
    has_ids: bool

    def encoded(self) -> dict[str, bytes]:
        return {id: encode(answer, "the answer to an interrupt") for id, answer in self.by_question.items()}


def is_question_id(key: object) -> bool:
    return isinstance(key, str) and re.fullmatch("[0-9a-f]{32}", key) is not None


def question_for(id: str | None, pending: Sequence[str]) -> str | None:
    """The pending question that an answer goes to, if any. One without an id goes only to an only question."""
    if id is None:
        return pending[0] if len(pending) == 1 else None
    return id if id in pending else None


def match_answers(resume: Any, pending: Sequence[str], asker: str) -> Answers:
    """Read the `resume` of a `Command`. `asker` begins the error, as in "The thread 'a'"."""
    # One id is enough to make it a dict of answers. Otherwise a mistyped id would turn the whole dict into one answer.
    if isinstance(resume, dict) and any(map(is_question_id, resume)):
        known = {id: answer for id, answer in resume.items() if id in pending}
        return Answers(known, unknown=[key for key in resume if key not in known], has_ids=True)
    question = question_for(None, pending)
    if pending and not question:
        raise RuntimeError(
            f"{asker} is waiting for {len(pending)} answers, so this one is ambiguous. "
            "Pass Command(resume={interrupt.id: answer, ...})."
        )
    return Answers({question: resume} if question else {}, unknown=[], has_ids=False)
