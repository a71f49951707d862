"""Finding out which callers have work scheduled on an event loop.

That takes a look at every timer of the loop, so the callers that ask at about the same time share one look.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context
from weakref import WeakValueDictionary

from funcgraph_dist import cpython
from funcgraph_dist.futures.roles import CALLER, Caller

_GATHERING_SECONDS = 0.02


class _Survey:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.askers: dict[Caller, Callable[[bool], None]] = {}
        self._loop = loop

    def answer(self) -> None:
        del _surveys[self._loop]
        contexts = cpython.scheduled_contexts(self._loop)
        working = {context.get(CALLER) for context in contexts or ()}
        for caller, on_answer in self.askers.items():
            on_answer(contexts is None or caller in working)


# Only its timer holds a survey, so one that is never answered goes when its loop is closed.
_surveys: WeakValueDictionary[asyncio.AbstractEventLoop, _Survey] = WeakValueDictionary()


def ask(loop: asyncio.AbstractEventLoop, caller: Caller, on_answer: Callable[[bool], None]) -> None:
    """Soon tell `on_answer` whether the caller may have a branch about to run, or a timer. Call it on the loop."""
    survey = _surveys.get(loop)
    if survey is None:
        survey = _surveys[loop] = _Survey(loop)
        loop.call_later(_GATHERING_SECONDS, survey.answer, context=Context())
    survey.askers[caller] = on_answer
