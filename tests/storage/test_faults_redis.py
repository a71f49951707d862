"""A Redis that restarts, drops connections, loses replies or data, or runs out of memory."""

import asyncio
import itertools
import socket
import time

import pytest

from funcgraph_dist import FuncgraphError, InMemorySaver, RedisSaver, RedisStore, StorageError, configure, entrypoint
from funcgraph_dist.fleet import app
from funcgraph_dist.storage import namespace
from tests.flows import faults
from tests.flows.faults import at_once, in_turn, key, keys, later, outcomes, step
from tests.harness import PATIENCE, new_thread, wait_for
from tests.proxy import Proxy


@pytest.mark.fleet("--appendonly", "yes", "--appendfsync", "always")
def test_a_crash_of_several_leases_and_cut_connections_lose_and_repeat_nothing(fleet, log, thread, caplog):
    workers = faults.start_two_workers(fleet, "-E")
    gates = {"a": "down", "b": "down", "c": "up", "d": "up"}
    run = later(at_once.invoke, [(log, name, gate) for name, gate in gates.items()], thread)
    for name in gates:
        log.wait_for(name)
    fleet.redis.kill()
    log.add("down")
    made_meanwhile = later(in_turn.invoke, [(log, "e")], new_thread())
    log.wait_for("a ended")
    time.sleep(2.5 * fleet.lease_seconds)
    assert "Waiting for it to come back" in caplog.text
    assert all("Waiting for it to come back" in worker.output() for worker in workers)
    fleet.redis.start()
    assert made_meanwhile.result(PATIENCE) == ["e"]

    names = [f"cut {n}" for n in range(40)]
    cut = later(in_turn.invoke, [(log, name) for name in names], new_thread())
    for name in names[::5]:
        log.wait_for(name)
        fleet.redis.client.client_kill_filter(_type="normal")
        fleet.redis.client.client_kill_filter(_type="pubsub")
    assert cut.result(PATIENCE) == names
    faults.wait_leases(fleet, 1)
    log.add("up")
    assert run.result(PATIENCE) == list(gates)
    assert {log.count(name) for name in (*gates, "e", *names)} == {1}
    assert all(worker.alive and "DeprecationWarning" not in worker.output() for worker in workers)


@pytest.mark.fleet(lease_seconds=5)
def test_lost_replies_and_late_copies_of_a_write_act_once(fleet, log, thread):
    seen, lost, turn = set(), [], itertools.count()

    def lose_each_reply_once(request, reply):
        is_write = b"FCALL" in request and request not in seen and not reply.startswith(b"-")
        if is_write and any(verb in request for verb in (b"open_run", b"submit", b"finish", b"close_run")):
            seen.add(request)
            lost.append(request)
            return None
        is_delivery = b"XREAD" in request and reply != b"*-1\r\n"
        return None if is_delivery and next(turn) % 2 else reply

    with Proxy(fleet.redis) as proxy:
        proxy.on_reply = lose_each_reply_once
        configure(redis_url=proxy.url)
        faults.start_worker(fleet, env={"FUNCGRAPH_REDIS_URL": proxy.url})

        @entrypoint(checkpointer=RedisSaver())
        def flow(names):
            results = [step(log, name).result() for name in names]
            # What was thought lost in a dead connection arrives after all.
            with socket.create_connection(("127.0.0.1", fleet.redis.port)) as late:
                late.sendall(b"".join(lost) + b"QUIT\r\n")
                while late.recv(65536):
                    pass
            return [*results, step(log, "last").result()]

        assert flow.invoke(["a", "b", "c"], thread) == ["a", "b", "c", "last"]
        assert [log.count(name) for name in ("a", "b", "c", "last")] == [1, 1, 1, 1]
        assert len(lost) >= 9
        assert len(list(flow.get_state_history(thread))) == 2
        configure(**fleet.settings)


@pytest.mark.fleet(lease_seconds=10)
def test_a_write_just_before_a_process_leaves_acts_once(fleet):
    store, puts, goodbyes = RedisStore(), [], []

    def pile_up_behind_the_first_put(request):
        if b"store_put" in request:
            puts.append(request)
            wait_for(lambda: len(puts) > 1 or outbox.backlog() >= 2)
        return request

    def lose_the_reply_to_the_goodbye(request, reply):
        if b"leave" in request:
            goodbyes.append(request)
        return None if b"leave" in request and len(goodbyes) == 1 else reply

    with Proxy(fleet.redis) as proxy:
        configure(redis_url=proxy.url)
        outbox = namespace.current().home.outbox
        proxy.on_request, proxy.on_reply = pile_up_behind_the_first_put, lose_the_reply_to_the_goodbye
        later(store.put, ("n",), "first", {})
        wait_for(lambda: puts)
        second = later(store.put, ("n",), "second", {})
        wait_for(outbox.backlog)
        configure(**fleet.settings)
        second.result(PATIENCE)
    assert (len(puts), len(goodbyes)) == (2, 2)


def test_every_waiter_hears_that_redis_came_back_empty_and_the_worker_rejoins(fleet, log):
    faults.start_worker(fleet, "-c", "3")

    @entrypoint(checkpointer=InMemorySaver())
    async def awaiting(_):
        return await step(log, "awaited", "go")

    started = in_turn.start([(log, "started", "go")], new_thread())
    log.wait_for("started")
    waiters = [
        later(started.result),
        later(list, started.stream()),
        later(list, in_turn.stream([(log, "streamed", "go")], new_thread())),
        later(lambda: asyncio.run(awaiting.ainvoke(0, new_thread()))),
    ]
    log.wait_for("streamed")
    log.wait_for("awaited")
    waiters.append(later(outcomes.invoke, [(step, log, "queued")]))
    faults.wait_until_queued(fleet, 1)
    fleet.redis.restart()
    for waiter in waiters:
        error = waiter.exception(PATIENCE)
        assert isinstance(error, FuncgraphError), error
        assert "empty" in str(error) or "lost" in str(error)
    log.add("go")
    assert in_turn.invoke([(log, "afresh")], new_thread()) == ["afresh"]


@pytest.mark.fleet(lease_seconds=2)
def test_a_redis_that_lost_its_latest_writes_leaves_nothing_busy_or_waiting(fleet, log, caplog):
    ended, resumed, workers = new_thread(), new_thread(), faults.start_two_workers(fleet)

    @entrypoint(checkpointer=RedisSaver())
    def failing(_):
        if log.add("body") == 2:
            log.wait_for("saved")
        return faults.fail_once(log, "go").result()

    with pytest.raises(ConnectionError):
        failing.invoke(0, resumed)
    again, ending = later(failing.invoke, None, resumed), later(in_turn.invoke, [(log, "a", "saved")], ended)
    regranted = later(outcomes.invoke, [(faults.slow_parent, log, "p", "go")])
    log.wait_for("body", 2)
    log.wait_for("a")
    faults.wait_until_queued(fleet, 1)
    fleet.redis.client.save()

    # All this is lost: the end of a run, the request to run a failed call again, a worker's offer and a grant.
    log.add("saved")
    app.control.add_consumer("slow", destination=[workers[0].name])
    assert ending.result(PATIENCE) == ["a"]
    log.wait_for("fallible", 2)
    log.wait_for("p")
    fleet.redis.kill()
    fleet.redis.start()

    with pytest.raises(StorageError, match="Redis has lost run"):
        again.result(PATIENCE)
    assert "lost this process's latest writes" in caplog.text
    with pytest.raises(StorageError, match="lost the end of this run"):
        in_turn.attach(ended).result(PATIENCE)
    assert in_turn.invoke(None, ended) == ["a"]
    log.add("go")
    assert regranted.result(PATIENCE) == [f"child {log.count('p')}"]
    assert failing.invoke(None, resumed) == "fallible"


def test_a_deleted_job_is_sent_again_for_a_call_that_shares_its_cache_entry(fleet, spawn):
    first = spawn(faults.invoke_cached)
    faults.wait_until_queued(fleet, 1)
    first.kill()
    fleet.redis.client.delete(*keys(fleet, "lane:*"))
    later(faults.invoke_cached)
    faults.wait_until_queued(fleet, 1)


def test_a_job_that_is_deleted_on_its_way_to_a_worker_runs_once_whether_or_not_it_arrives(fleet, log):
    deleted = []

    def delete_in_transit(request, reply):
        if b"XREAD" not in request or b"faults.step" not in reply or len(deleted) == 2:
            return reply
        (inbox,) = [each for each in keys(fleet, "inbox:*") if each in request]
        deleted.append(fleet.redis.client.xtrim(inbox, 0, approximate=False))
        faults.wait_leases(fleet, 0.6)  # in which the worker compares its jobs with Redis's, several times
        return reply if len(deleted) == 1 else None

    with Proxy(fleet.redis) as proxy:
        proxy.on_reply = delete_in_transit
        faults.start_worker(fleet, env={"FUNCGRAPH_REDIS_URL": proxy.url})
        assert outcomes.invoke([(step, log, "arrives")]) == ["arrives"]
        assert outcomes.invoke([(step, log, "lost")]) == ["lost"]
    assert (len(deleted), log.count("arrives"), log.count("lost")) == (2, 1, 1)


def test_deleted_jobs_are_sent_again_and_a_deleted_record_is_an_error(fleet, log, thread, caplog):
    client = fleet.redis.client
    names = [f"call {n}" for n in range(40)]
    run = later(at_once.invoke, [(log, name) for name in names], thread)
    faults.wait_until_queued(fleet, 40)
    client.delete(*keys(fleet, "lane:*"), *keys(fleet, "lanes:*"))
    faults.wait_until_queued(fleet, 40)
    assert "Sending them again" in caplog.text
    worker = faults.start_worker(fleet)
    assert run.result(PATIENCE) == names

    @entrypoint()
    def lose_the_inbox(_):
        worker.freeze()
        inbox = key(fleet, f"inbox:{worker.record()['id']}")
        client.xadd(inbox, {"news": "ends the read that it was frozen in", "": ""})
        call = step(log, "delivered")
        wait_for(lambda: keys(fleet, "held:*"))
        client.delete(inbox)
        worker.thaw()
        return call.result(PATIENCE)

    assert lose_the_inbox.invoke(0) == "delivered"
    assert {log.count(name) for name in (*names, "delivered")} == {1}

    @entrypoint()
    def lose_the_record(_):
        call = step(log, "forgotten", "go")
        log.wait_for("forgotten")
        run_id, _, name = call.async_result.id.partition("-")
        client.hdel(key(fleet, f"journal:{run_id}"), f"{name}:state")
        log.add("go")
        return call.result(PATIENCE)

    with pytest.raises(StorageError, match="Redis has lost run"):
        lose_the_record.invoke(0)


@pytest.mark.fleet(lease_seconds=2)
def test_a_full_redis_refuses_new_work_keeps_results_and_lets_the_run_resume(fleet, log, thread):
    faults.start_worker(fleet)
    client, other, old = fleet.redis.client, new_thread(), new_thread()
    in_turn.invoke([(log, "old")], old)

    @entrypoint(checkpointer=RedisSaver())
    def flow(_):
        calls = [step(log, "running", "go"), faults.parent(log, "p", "go")]
        return [*(call.result() for call in calls), len(faults.make_bytes(log, "x", 100_000).result())]

    run = later(flow.invoke, 0, thread)
    log.wait_for("running")
    log.wait_for("p")
    client.config_set("maxmemory", 1)
    with pytest.raises(StorageError, match="out of memory"):
        in_turn.invoke([(log, "refused")], other)
    with pytest.raises(StorageError, match="out of memory"):
        outcomes.invoke([(step, log, "refused")])
    assert in_turn.get_state(other).values in (None, {})
    newcomer = faults.start_worker(fleet, "-Q", "spare", wait=False)
    faults.wait_leases(fleet, 1.2)
    newcomer.wait_until(lambda: newcomer.output().count("'maxmemory'") > 1, "it had tried twice to join")
    log.add("go")
    with pytest.raises(StorageError, match="out of memory"):
        run.result(PATIENCE)
    in_turn.checkpointer.delete_thread(old["configurable"]["thread_id"])
    assert len(keys(fleet, "thread:*")) == 1

    client.config_set("maxmemory", 0)
    assert flow.invoke(None, thread) == ["running", "child 2", 100_000]
    assert [log.count(name) for name in ("running", "child 1", "child 2", "x", "refused")] == [1, 0, 1, 1, 0]
    newcomer.wait_until_ready()
    assert "Frequent restarts" not in newcomer.output()


def test_a_corrupt_counter_fails_no_call(fleet, log):
    fleet.redis.client.hset(key(fleet, "stats"), "done tests.flows.faults.locally", "not a number")
    assert later(outcomes.invoke, [(faults.locally, log)]).result(PATIENCE) == [None]
    assert log.lines() == ["ran"]
