"""Seeded garbage wherever a job passes. It may fail the call that it hits, and nothing else."""

import json
import random

import pytest

from funcgraph_dist import FuncgraphError, entrypoint
from funcgraph_dist.fleet import app
from tests.flows import faults
from tests.flows.faults import key, keys, later, outcomes
from tests.harness import PATIENCE, wait_for

SHAPES = [b"", b"0", b"null", b"[]", b"{}", b'"x"', b"\xff\xfe", b"[" * 5000, b'{"kind":"x","queue":"y"}', b"a-b#1"]
KINDS = [b"job", b"outcome", b"stop", b"audited", b"slot_back", b"news", b"policy_asked", b"policy_answered", b"\xff"]


def spoil(rng, data):
    """Noise, a wrong shape, or the data cut short, with a byte changed or with a field of another type."""
    at = rng.randrange(len(data))
    ways = [rng.randbytes(rng.randrange(1, 60)), rng.choice(SHAPES), data[:at]]
    ways.append(data[:at] + rng.randbytes(1) + data[at + 1 :])
    if data.startswith(b"{"):
        fields = json.loads(data)
        ways += [json.dumps(fields | {rng.choice(sorted(fields)): rng.choice([None, [], "x", True])}).encode()] * 3
    return rng.choice(ways)


@entrypoint()
def one_call(n):
    return faults.echo(n).result()


@pytest.mark.parametrize("seed", [2, 6])
def test_garbage_never_kills_a_worker_or_hangs_a_caller(fleet, seed):
    rng, client = random.Random(seed), fleet.redis.client
    runs = [later(one_call.invoke, n) for n in range(120)]
    faults.wait_until_queued(fleet, len(runs))
    each_lane, (lanes,) = sorted(keys(fleet, "lane:*")), keys(fleet, "lanes:*")
    lane_name, call_ids = client.zrange(lanes, 0, 0)[0], [client.zrange(lane, 0, 0)[0] for lane in each_lane]
    job = [call_ids[0] + b"#1", b"0 0 leg 0 1 0 0 ", b"main:thread", lane_name.partition(b" ")[2], b"\x9a"]

    for n, call_id in enumerate(call_ids[:90]):
        run_id, _, name = call_id.decode().partition("-")
        journal, field = key(fleet, f"journal:{run_id}"), (name, f"{name}:state", "run")[n % 3]
        client.hset(journal, field, spoil(rng, client.hget(journal, field)))
    for _ in range(40):
        client.zadd(rng.choice(each_lane), {b"x" + spoil(rng, call_ids[0]): rng.choice([0, 1, 1e6])})
        client.zadd(lanes, {spoil(rng, lane_name): rng.choice([-1, 0, 1e6])})
        client.hsetnx(key(fleet, "groups"), spoil(rng, job[3]), spoil(rng, b"1 1"))
        client.zadd(key(fleet, "timers"), {spoil(rng, b"call " + call_ids[0]): 0})
    message = {"body": "W10=", "headers": {"task": "x", "id": "y"}, "content-type": "application/json"}
    message["properties"] = {"delivery_tag": "t", "delivery_info": {}, "body_encoding": "base64"}
    client.rpush(key(fleet, "celery:celery"), *SHAPES, *(spoil(rng, json.dumps(message).encode()) for _ in range(60)))

    worker = faults.start_worker(fleet)
    for inbox in (key(fleet, f"inbox:{each.decode()}") for each in client.hkeys(key(fleet, "processes"))):
        for _ in range(60):
            fields = [spoil(rng, each) if rng.random() < 0.4 else each for each in job]
            fields[0] = b"x" + fields[0]  # a forged message about a real call is not garbage
            client.execute_command("XADD", inbox, "*", rng.choice(KINDS), *fields[: rng.choice([1, 3, 5, 5])])

    errors = [run.exception(PATIENCE) for run in runs]
    assert [error for error in errors if error and not isinstance(error, FuncgraphError)] == []
    assert 30 <= errors.count(None) < len(runs)
    wait_for(lambda: not client.exists(key(fleet, "celery:celery")), what="Celery's own queue to empty")
    assert later(outcomes.invoke, [(faults.echo, n) for n in range(50)]).result(PATIENCE) == list(range(50))
    assert app.control.ping([worker.name], timeout=PATIENCE)
    wait_for(lambda: not keys(fleet, "held:*"), what="every slot to be free")
