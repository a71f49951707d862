"""Answers from people. Any text is true to `if`, so text such as "no" is sent only once they say that it is text."""

import json
import re
import unicodedata
from typing import Any

_WORDS = {
    "true": "true t yes y yep yeah ok okay on 1",
    "false": "false f no n nope nah nothanks never off 0 reject rejected deny denied decline declined cancel stop",
    "null": "null none nil undefined",
}
_MEANINGS = {word: meaning for meaning, words in _WORDS.items() for word in words.split()}


class UnclearAnswerError(ValueError):
    def __init__(self, text: str, meaning: str) -> None:
        self.meaning = meaning  # This is the JSON word that the text reads as.
        super().__init__(
            f"The answer {json.dumps(text.strip()[:40], ensure_ascii=False)} is text, which a workflow that expects "
            f"true or false takes for yes, whatever it says. Nothing was sent. Did you mean {meaning}?"
        )


def meaning_of(text: str) -> str | None:
    """The JSON word that this text reads as, in any case and with any spaces, quotes or punctuation."""
    return _MEANINGS.get(re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text)).casefold())


def check(answer: Any, schema: Any) -> None:
    if isinstance(answer, str) and _types(schema) - {"null"} != {"string"} and (meaning := meaning_of(answer)):
        raise UnclearAnswerError(answer, meaning)


def takes_booleans(schema: Any) -> bool:
    return bool(_types(schema) & {"boolean", "any"})


def _types(schema: Any) -> set[str]:
    """The JSON types that a schema allows, with "any" where it does not say."""
    if not isinstance(schema, dict):
        return {"any"}
    if kinds := schema.get("type"):
        return set(map(str, kinds)) if isinstance(kinds, list) else {str(kinds)}
    if isinstance(choices := schema.get("anyOf") or schema.get("oneOf"), list):
        return {kind for choice in choices for kind in _types(choice)}
    if isinstance(values := schema.get("enum"), list):
        return {"string" if isinstance(value, str) else "null" if value is None else "any" for value in values}
    return {"any"}
