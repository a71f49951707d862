"""The JSON-ready view of encoded bytes, which the dashboard shows and replay compares."""

import json
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import numpy as np

from funcgraph_dist.codec import (
    dumps,
    plain,
)
from tests.samples import DeclinedError, Frozen, User


def test_the_plain_view():
    value = {"id": UUID(int=1), "at": datetime(2024, 1, 2, tzinfo=UTC), "box": Frozen((1, 2))}
    assert plain(dumps(value)) == {
        "id": "00000000-0000-0000-0000-000000000001",
        "at": "2024-01-02T00:00:00+00:00",
        "box": {"__class__": "tests.samples.Frozen", "value": [1, 2]},
    }


def test_different_content_gives_different_views():
    values = [
        *(b"a", "a", bytes(99), bytes(98) + b"a", np.zeros(99), np.ones(99), np.zeros(99, int), 2**9999, 2**9999 + 1),
        *({1: 0}, {"1": 0}, float("nan"), "nan", Frozen(1), plain(dumps(Frozen(1))), Decimal(1), "1"),
        *(User(name="a"), User(name="a", more=1), DeclinedError(1, detail=1), DeclinedError(1, detail=2)),
    ]
    assert len({json.dumps(plain(dumps(value))) for value in values}) == len(values)
