"""Generated programs, stopped and resumed at random points, keep to the path that they first took.

REPLAY_SEEDS=500 tries more of them. A seed fixes the program and the stops; the timing of its tasks stays random.
"""

import os
import random
from collections import Counter

import pytest

from funcgraph_dist import Command, RedisCache, RedisSaver, entrypoint
from tests.flows.programs import Crash, arun, generate, run

SEEDS = int(os.environ.get("REPLAY_SEEDS", 12))


def nodes(node):
    yield node
    for child in node[2]:
        yield from nodes(child)


def leg(flow, command, thread, chunks):
    """Run until it pauses, fails or ends, or walk away after that many chunks."""
    try:
        if chunks is None:
            flow.invoke(command, thread)
        else:
            stream = flow.stream(command, thread)
            for _ in zip(range(chunks), stream, strict=False):
                pass
            stream.close()
    except* Crash:
        pass


@pytest.mark.parametrize("seed", range(SEEDS))
def test_program_keeps_its_path_and_repeats_no_finished_call(seed, distributed, log, thread, caplog):
    rng = random.Random(seed)
    program = generate(rng)

    def body(_):
        return run(log, program)

    async def async_body(_):
        return await arun(log, program)

    flow = entrypoint(checkpointer=RedisSaver(), cache=RedisCache())(async_body if seed % 3 else body)
    command, answers, stops = "go", {}, rng.choice([0, 3])
    for _ in range(100):
        stop = stops > 0 and rng.random() < 0.5
        stops -= stop
        leg(flow, command, thread, rng.randint(1, 8) if stop else None)
        state = flow.get_state(thread)
        if not state.next:
            break
        asked = sorted(state.interrupts, key=lambda each: each.value)
        chosen = rng.sample(asked, rng.randint(0, len(asked)))
        assert not {each.value for each in chosen} & answers.keys(), "a question was asked again"
        answers |= {each.value: rng.random() for each in chosen}
        command = Command(resume={each.id: answers[each.value] for each in chosen}) if chosen else None
    else:
        pytest.fail(f"The program never ended: {state}")

    seen = {}
    for _, label, value in {tuple(line.split(" ", 2)) for line in log.lines() if line.startswith("saw ")}:
        assert seen.setdefault(label, value) == value, f"{label} took another path"
    assert str(state.values) == seen["p"]
    assert {label: seen[label] for label in answers} == {label: str(answer) for label, answer in answers.items()}
    twins = [seen[label] for kind, label, _ in nodes(program) if kind == "twin"]
    assert len(set(twins)) == len(twins), "two calls shared a result"
    assert {line: n for line, n in Counter(log.lines()).items() if n > 1 and line.startswith("ran ")} == {}
    assert "no longer gives up" not in caplog.text
