"""The ids that LangChain and LangGraph make up for a caller's messages: the only fresh values that replay forgives."""

import re
from collections.abc import Sequence
from typing import Protocol

from funcgraph_dist.codec.view import Masked

_UUID = re.compile(r"(lc_)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Message(Protocol):
    id: str | None


class MessageIds(dict[str, list[Message]]):
    """By each id that a message has had in this execution, the live objects that are that message."""

    def add(self, message: Message) -> None:
        if message.id:
            self.setdefault(message.id, []).append(message)

    def update_id(self, message: Message) -> None:
        """A message may name another by an id that the caller copied before the recorded one was put back."""
        if same := self.get(message.id or ""):
            vars(message)["id"] = same[0].id

    def restore(self, recorded: Sequence[str], live: Sequence[str]) -> bool:
        """Give messages the ids that they have in a record, unless that would take one message for another."""
        # Each live message must stand for one recorded id, and each recorded id for one live message.
        olds: dict[int, str] = {}
        owners: dict[str, list[Message]] = {}
        for old, new in zip(recorded, live, strict=True):
            if messages := self.get(new):
                if olds.setdefault(id(messages), old) != old:
                    return False
                if owners.setdefault(old, self.get(old, messages)) is not messages:
                    return False
            elif old != new or owners.setdefault(old, []):
                return False
        for old, messages in owners.items():
            if messages:
                self[old] = messages
                for message in messages:
                    if self.get(message.id or "") is messages:  # The caller may have given it another id.
                        # To assign the id would change the encoding, which lists the fields that were set.
                        vars(message)["id"] = old
        return True


def split(view: object) -> tuple[str, list[str]]:
    """A `codec.plain` view as text without its UUIDs, and those UUIDs. One inside a longer string stays in the text."""
    uuids: list[str] = []

    def text(part: object) -> str:
        if isinstance(part, dict):
            keys = sorted(part, key=lambda key: "" if _UUID.fullmatch(key) else key)
            return "{" + ",".join(f"{text(key)}:{text(part[key])}" for key in keys) + "}"
        if isinstance(part, list):
            return "[" + ",".join(map(text, part)) + "]"
        if isinstance(part, str) and _UUID.fullmatch(part):
            uuids.append(part)
            return "*"
        return part.digest if isinstance(part, Masked) else repr(part)

    return text(view), uuids
