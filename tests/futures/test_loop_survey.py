import asyncio
import contextvars

from funcgraph_dist import cpython
from funcgraph_dist.futures import loop_survey
from funcgraph_dist.futures.roles import CALLER


def test_many_callers_share_one_look_at_the_timers(monkeypatch):
    looks, look = [], cpython.scheduled_contexts
    monkeypatch.setattr(cpython, "scheduled_contexts", lambda loop: looks.append(loop) or look(loop))

    async def main():
        loop, answers = asyncio.get_running_loop(), []
        for number in range(8000):
            caller, context = object(), contextvars.Context()
            context.run(CALLER.set, caller)
            if number % 2:
                loop.call_later(60, int, context=context)
            answers.append(answer := loop.create_future())
            loop_survey.ask(loop, caller, answer.set_result)
        return await asyncio.gather(*answers)

    assert asyncio.run(main()) == [False, True] * 4000
    assert len(looks) == 1
