"""Comparing and showing the arguments of calls whose encoded forms differ."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from funcgraph_dist import codec
from funcgraph_dist.replay import message_ids
from funcgraph_dist.storage.journal.records import Record, Spec, short_name


def in_order(args: list[bytes], kwargs: dict[str, bytes]) -> list[bytes]:
    """A call's arguments as one list, with keywords sorted."""
    return [*args, *(kwargs[name] for name in sorted(kwargs))] if kwargs else args


class Alike(NamedTuple):
    pile: list[Record]  # These differ from a call only where it has the made-up id of a message.
    uuids: list[str]  # These are the ones in the call's arguments.


class Views:
    def __init__(self, load: Callable[[bytes], bytes], made_up_ids: Callable[[], message_ids.MessageIds]) -> None:
        self._load = load
        self._made_up_ids = made_up_ids
        self._uuids: dict[str, list[str]] = {}  # The key is the name of a record.
        # Records are grouped by their arguments without UUIDs, and then by the UUIDs that were not made up.
        self._by_text: dict[Hashable, dict[str, list[Record]]] = {}
        self._by_rest: dict[Hashable, dict[tuple[str, ...], list[Record]]] = {}

    def alike(self, key: Hashable, records: list[Record], spec: Spec, values: list[bytes]) -> Alike | None:
        """`key` names the records, which are indexed once, so that a replay of many branches stays linear."""
        if key not in self._by_text:
            self._by_text[key] = defaultdict(list)
            for record in records:
                text, self._uuids[record.name] = message_ids.split(self._view(record.spec))
                self._by_text[key][text].append(record)
        text, uuids = message_ids.split(self._view(spec, values))
        made_up = self._made_up_ids()
        fixed = tuple(index for index, each in enumerate(uuids) if each not in made_up)
        if (piles := self._by_rest.get((key, text, fixed))) is None:
            piles = self._by_rest[key, text, fixed] = defaultdict(list)
            for record in self._by_text[key][text]:
                piles[tuple(self._uuids[record.name][index] for index in fixed)].append(record)
        pile = piles.get(tuple(uuids[index] for index in fixed))
        return Alike(pile, uuids) if pile else None

    def restore(self, record: Record, alike: Alike) -> bool:
        """Give the call's messages the ids that they have in the record, if that can be done."""
        return self._made_up_ids().restore(self._uuids[record.name], alike.uuids)

    def show(self, spec: Spec, values: list[bytes] | None = None) -> str:
        args, kwargs = self._view(spec, values)
        arguments = [*(f"{value!r:.200}" for value in args), *(f"{key}={item!r:.200}" for key, item in kwargs.items())]
        return f"{short_name(spec.task)}({', '.join(arguments):.600})"

    def _view(self, spec: Spec, values: list[bytes] | None = None) -> list[Any]:
        """A call that is not recorded yet brings its `values`, since the large ones are not stored."""
        names = sorted(spec.kwargs)
        payloads = values or in_order(spec.args, spec.kwargs)
        views = [codec.plain(self._load(payload)) for payload in payloads]
        return [views[: len(spec.args)], dict(zip(names, views[len(spec.args) :], strict=True))]
