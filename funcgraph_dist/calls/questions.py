"""One caller's interrupts, and those of the calls below it: which have answers, and which are still to be asked."""

from typing import Any

from funcgraph_dist import codec
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.storage.blobs.payloads import encode
from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import Question, Record, question_id, unpack_questions


class Questions:
    def __init__(self, journal: Journal, past: list[Record]) -> None:
        self.pending: dict[str, Question] = {}
        self.has_new_answer = False  # The caller has been given an answer for the first time.
        self._journal = journal
        self._unmarked: list[str] = []
        ids = [question_id(journal.run_id, record.name) for record in past if record.spec.kind == "question"]
        for record in past:
            if record.state.get("status") == "paused":
                ids += (question.id for question in unpack_questions(record.outcome))
        values = journal.get([field for id in ids for field in (fields.answer(id), fields.answer_used(id))])
        self._answers = {id: answer for id, answer in zip(ids, values[::2], strict=True) if answer}
        self._used = {id for id, used in zip(ids, values[1::2], strict=True) if used}

    def any_answered(self, outcome: bytes) -> bool:
        """Whether a paused call has a reason to run again."""
        return any(question.id in self._answers for question in unpack_questions(outcome))

    def given_to(self, name: str) -> bytes | None:
        """The encoded answer to the question with this record."""
        return self._answers.get(question_id(self._journal.run_id, name))

    def answer(self, name: str, value: bytes, schema: Any) -> Any:
        """The answer to the question with this record. Raises `Paused` if it has none that fits."""
        id = question_id(self._journal.run_id, name)
        refusal = b""
        adapter = None
        if schema is not None and not isinstance(schema, dict):
            from pydantic import TypeAdapter  # It is optional, and only a schema given as a type needs it.

            adapter = TypeAdapter(schema)
        if payload := self._answers.get(id):
            answer = self._journal.load(payload, "the answer to an interrupt")
            try:
                answer = adapter.validate_python(answer) if adapter else answer
            except ValueError as error:
                # The question is asked again, and whoever gave this answer gets the error.
                self._journal.delete(fields.answer(id))
                refusal = self._journal.cipher.seal(codec.dumps_error(error))
            else:
                if id not in self._used:
                    self._unmarked.append(id)
                    self.has_new_answer = True
                return answer
        published = encode(adapter.json_schema() if adapter else schema, "the response_schema of an interrupt")
        raise Paused([Question(id, value, self._journal.cipher.seal(published), refusal)])

    def mark_used(self) -> None:
        """A `ReplayError` takes back only the answers that nobody has acted on."""
        while self._unmarked:
            self._journal.put(fields.answer_used(self._unmarked.pop()), 1)
