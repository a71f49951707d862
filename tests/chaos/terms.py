"""What the workflows and the checker agree on. Nothing here comes from the engine."""

import re

LEASE = 1.0
SEATS = 2
RATE, PER = 5, 1.0
TOKENS = 20  # Each tenant may also have one billed call at a time.

TOKEN = re.compile(rb"c4a05[0-9a-f]{26}[0-3]")
_SIGNED = ("result", "first chunk", "last chunk", "child")


def token(attempt, what):
    return f"c4a05{attempt}{_SIGNED.index(what)}"


def read_token(token):
    """The attempt that made it, and what it was put on."""
    return token[5:-1], _SIGNED[int(token[-1])]


def nap_seconds(n):
    return 2.2 if n % 2 else 0.4  # a started run gives up its worker for the longer one


def tenant(n):
    return n % 3


def tokens(n):
    return 1 + n % 4 * 2


def answer(question):
    return question + 100


def _squares(start, count):
    return sum(i * i for i in range(start, start + count))


RIGHT_VALUE = {
    "chain": lambda n: _squares(n, 5),
    "fan_out": lambda n: _squares(n, 20),
    "branches": lambda n: _squares(n, 4) + _squares(0, 4),
    "nested": lambda n: 7 * n * n + n + 2,
    "retries": lambda n: _squares(n, 2),
    "shared": lambda n: _squares(n, 2),
    "questions": lambda n: 2 * n * n + answer(n) + answer(1) + answer(2),
    "tenants": lambda n: (n % 3) ** 2,
    "swallows": lambda n: answer(n) ** 2,
    "nap": lambda n: 2 * n * n,
    "limited": lambda n: 2 * _squares(n, 4),
    "budgeted": lambda n: _squares(n, 4),
    "talk": lambda n: n + 6,
    "slow": lambda n: n + 1,
    "endless": lambda n: "cancelled",
    "exits": lambda n: n + n * n,
    "hog": lambda n: n,
    "poison": lambda n: n,
}
# The others are faults, which the driver orders.
EVERYDAY = [name for name in RIGHT_VALUE if name not in ("hog", "poison")]
