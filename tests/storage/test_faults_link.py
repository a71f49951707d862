"""The way to Redis: an address that fails over, half-open connections, slow links and hosts that cap requests."""

import os
import threading
import time

import pytest

from funcgraph_dist import (
    FuncgraphError,
    RedisSaver,
    RedisStore,
    SerializationError,
    StorageError,
    configure,
    entrypoint,
    task,
)
from funcgraph_dist.storage import namespace
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.reader import Reader
from tests.flows import faults
from tests.flows.faults import keys, later, outcomes
from tests.harness import PATIENCE, RedisServer, free_port, wait_for
from tests.proxy import Proxy

MB = 2**20


@task(local=True)
def same(value):
    return value


@entrypoint()
def round_trip(sizes):
    values = [os.urandom(size) for size in sizes]
    return [call.result() for call in [same(value) for value in values]] == values


@pytest.fixture
def proxy(fleet, request):
    with Proxy(fleet.redis, getattr(request, "param", None)) as proxy:
        configure(redis_url=proxy.url)
        yield proxy
        configure(**fleet.settings)


@pytest.mark.fleet("--repl-diskless-sync-delay", "0", lease_seconds=10)
def test_no_read_is_answered_by_a_demoted_primary(fleet, proxy):
    store, reader = RedisStore(), Reader()
    replica = fleet.enter_context(RedisServer("--replicaof", "127.0.0.1", fleet.redis.port))
    store.put(("a",), "key", {"turn": 1})
    assert store.get(("a",), "key").value == {"turn": 1}
    assert reader.ask(("GET", "mark")) == [None]
    wait_for(lambda: replica.client.keys("*store_index*"))

    replica.client.replicaof("NO", "ONE")
    replica.client.delete(*replica.client.keys("*store*"))
    replica.client.set("mark", 1)
    proxy.server = replica
    fleet.redis.client.replicaof("127.0.0.1", free_port())  # it keeps its connections, and never catches up
    assert store.get(("a",), "key") is None
    assert reader.ask(("GET", "mark")) == [b"1"]
    assert round_trip.invoke([50_000])
    reader.close()


@pytest.mark.fleet(lease_seconds=2)
def test_half_open_connections_cost_one_timeout_together(fleet, proxy):
    store, together = RedisStore(), threading.Barrier(6)
    store.put(("a",), "key", {})

    def hold_reads(request):
        if b"HMGET" in request:
            together.wait(PATIENCE)
        return request

    proxy.on_request = hold_reads
    reads = [later(store.get, ("a",), "key") for _ in range(6)]
    assert all(read.result(PATIENCE) for read in reads)
    proxy.on_request = lambda request: request
    proxy.freeze()
    start = time.monotonic()
    assert round_trip.invoke([50_000])
    assert time.monotonic() - start < 2 * fleet.lease_seconds

    proxy.on_request, start = hold_reads, time.monotonic()
    reads = [later(store.get, ("a",), "key") for _ in range(6)]
    assert all(read.result(PATIENCE) for read in reads)
    assert time.monotonic() - start < fleet.lease_seconds / 2


def test_an_upload_of_many_leases_gets_through_and_keeps_its_lease(fleet, proxy):
    faults.start_worker(fleet)  # which would reap this process, and cancel its run
    proxy.on_request = lambda data: time.sleep(len(data) / (4 * MB)) or data

    @entrypoint()
    def flow(size):
        value = os.urandom(size)
        return faults.echo(value).result() == value

    assert later(flow.invoke, 20 * MB).result(PATIENCE)
    assert not keys(fleet, "staged:*")


@pytest.mark.parametrize("proxy", [MB], indirect=True)
def test_calls_of_any_size_fit_a_host_that_caps_requests(proxy):
    assert later(round_trip.invoke, [400_000] * 30).result(PATIENCE)
    assert later(round_trip.invoke, [5 * MB, 10, MB]).result(PATIENCE)


@pytest.mark.fleet("--proto-max-bulk-len", "1mb", "--client-query-buffer-limit", "1mb")
def test_a_value_fits_a_redis_that_drops_large_requests(fleet):
    assert later(round_trip.invoke, [3 * MB]).result(PATIENCE)


@pytest.mark.parametrize("proxy", [MB], indirect=True)
def test_pieces_that_redis_lost_are_sent_again(fleet, proxy):
    lost = []

    def lose_the_pieces_once(request):
        if b"\r\nstaged\r\n" in request and not lost:
            lost.append(fleet.redis.client.delete(*keys(fleet, "staged:*")))
        return request

    proxy.on_request = lose_the_pieces_once
    assert later(round_trip.invoke, [2 * MB]).result(PATIENCE)
    assert lost == [1]


@pytest.mark.parametrize("proxy", [50_000], indirect=True)
def test_a_value_that_can_never_fit_fails_only_its_own_writer(fleet, proxy, log, thread):
    configure(**fleet.settings)
    namespace.current()  # loads the library, which is over the cap too
    configure(redis_url=proxy.url)
    faults.start_worker(fleet, env={"FUNCGRAPH_REDIS_URL": proxy.url})

    large, small = later(outcomes.invoke, [(faults.make_bytes, log, "x", MB), (faults.echo, 1)]).result(PATIENCE)
    assert isinstance(large, SerializationError)
    assert "max request size exceeded" in str(large)
    assert small == 1
    with pytest.raises(StorageError, match="max request size exceeded"):
        RedisStore().put(("a",), "key", {"data": os.urandom(MB)})

    @entrypoint(checkpointer=RedisSaver())
    def keep(size, *, previous=None):
        return entrypoint.final(value=len(previous or b""), save=os.urandom(size))

    keep.invoke(10, thread)
    with pytest.raises(FuncgraphError):
        keep.invoke(MB, thread)
    assert keep.invoke(10, thread) == 10


def test_large_writes_count_for_more_in_the_backlog(proxy):
    outbox, arrived, go = namespace.current().home.outbox, threading.Event(), threading.Event()
    proxy.on_request = lambda data: (b"cache_drop" in data and (arrived.set() or go.wait(PATIENCE)) and data) or data
    outbox.send(commands.cache_drop(key_space="main", entry=b"a"))
    assert arrived.wait(PATIENCE)
    outbox.send(commands.cache_drop(key_space="main", entry=b"a" * MB))
    assert outbox.backlog() > 500
    go.set()
    namespace.current().home.flush()
    wait_for(lambda: outbox.backlog() == 0)


@pytest.mark.parametrize("hook", ["on_tick", "on_listen"])
def test_a_background_thread_that_dies_fails_its_waiters_and_the_next_use_starts_afresh(fleet, hook):
    doomed, failed = namespace.current().home, threading.Event()
    doomed.on_failure.append(failed.set)
    waiter = later(outcomes.invoke, [(faults.echo, 1)])
    faults.wait_until_queued(fleet, 1)

    def die():
        raise SystemExit("out of luck")

    getattr(doomed, hook).append(die)
    assert isinstance(waiter.exception(PATIENCE), StorageError)
    assert failed.wait(PATIENCE)
    for use in (doomed.flush, doomed.read):
        with pytest.raises(StorageError, match="out of luck"):
            use()
    assert round_trip.invoke([10])
