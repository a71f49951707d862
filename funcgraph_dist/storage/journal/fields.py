"""The names of a journal's fields, and what each holds. A journal is one hash.

A caller's records are numbered under its scope id, and the field that holds a record's `Spec` is the record's name.
The Lua library builds some of these names too, and stored journals have them all, so none may change.
"""

RUN = "run"  # This is a `RunRecord`, as JSON.
OUTCOME = "outcome"  # This `Outcome` says how the latest leg ended.
PROGRESS = "progress"  # This holds the run's input at first, and then its current checkpoint.
GIVEN = "given"  # This JSON names the context and config that the run was given, and holds the settings that it keeps.
KEPT = "kept"  # With keys, this is its context and config, sealed, until it is done or cancelled.
TRACE = "trace"  # With OpenTelemetry, this is the span that the run's next leg hangs from.


def length(scope_id: str) -> str:
    """How many records a caller has made."""
    return f"{scope_id}.length"


def record(scope_id: str, number: int) -> str:
    """The `Spec` of one of a caller's records."""
    return f"{scope_id}.{number}"


def state(name: str) -> str:
    """A record's `CallState`, in a form that `states.py` reads."""
    return f"{name}:state"


def outcome(name: str) -> str:
    """The result, error or questions of a call, unless its state holds them, or the error of an earlier attempt."""
    return f"{name}:outcome"


def attempt(name: str, number: int) -> str:
    """How an earlier attempt of a call ended, with its worker and times, as JSON."""
    return f"{name}:{number}"


def surroundings(scope_id: str) -> str:
    """What a node shares with its calls."""
    return f"{scope_id}:frame"


def node_outcome(scope_id: str) -> str:
    """The `Outcome` of a node."""
    return f"{scope_id}:node"


def chunk_count(scope_id: str, author: str) -> str:
    """How many chunks a node of a started run has written."""
    return f"{scope_id}:said:{author}"


def answer(question_id: str) -> str:
    """The answer to a question."""
    return f"{question_id}:answer"


def answer_used(question_id: str) -> str:
    """This is set once the asker has acted on the answer."""
    return f"{question_id}:used"


def nested_start(name: str) -> str:
    """The channels that a nested entrypoint with `checkpointer=True` started from."""
    return f"{name}:start"


def stream_source(name: str) -> str:
    """The name of the record of the nested entrypoint that a stream is of."""
    return f"{name}:of"


def stream_page(name: str, number: int) -> str:
    """Events that a caller has read from a nested stream, and must read again on replay."""
    return f"{name}:page:{number}"


def stream_held(name: str) -> str:
    """The chunks of a nested body's last try, which are held back until it has got as far again."""
    return f"{name}:held"
