"""The store: items, searches, namespaces and expiry, in both modes."""

import asyncio
import gc
import random
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import uuid4

import pytest

from funcgraph_dist import InMemoryStore, RedisStore, SerializationError, StorageError, entrypoint
from tests.flows.store import copy_item
from tests.harness import run_python, unique, wait_for

SECOND = 1 / 60  # a ttl is in minutes
NOTES = ("notes",)


@pytest.fixture
def store(mode):
    return InMemoryStore()


def keys(items):
    return [item.key for item in items]


def fill(store, places):
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda place: store.put(*place, {"key": place[1]}), places))


def store_keys(fleet):
    return fleet.redis.client.keys("*:store*")


def test_put_replaces_and_delete_removes(store):
    assert store.get(NOTES, "k") is None
    before = datetime.now(UTC)
    store.put(NOTES, "k", {"old": 1})
    first = store.get(NOTES, "k")
    store.put(NOTES, "k", {"new": 2})
    item = store.get(NOTES, "k")
    assert (item.namespace, item.key, item.value) == (NOTES, "k", {"new": 2})
    assert before <= first.created_at == item.created_at < item.updated_at <= datetime.now(UTC)
    assert store.search(NOTES) == [item]
    assert store.search(NOTES)[0].dict() == item.dict() | {"score": None}

    store.put(NOTES, 7, {})
    assert store.get(NOTES, "7").value == {}
    store.put(NOTES, 7, None)
    store.delete(NOTES, "k")
    store.delete(NOTES, "never there")
    assert (store.get(NOTES, "k"), store.search(()), store.list_namespaces()) == (None, [], [])


def test_values_keep_their_types(store):
    value = OrderedDict(pair=(1, 2.0), price=Decimal("1.10"), id=uuid4(), day=date(2024, 2, 29), raw=b"\0\xff" * 10**6)
    store.put(NOTES, "k", value)
    assert repr(store.get(NOTES, "k").value) == repr(value)


def test_search_goes_by_whole_labels_and_gives_the_oldest_first(store):
    for namespace, key in [(("a", "deep"), "3"), (("a",), "z"), (("ab",), "4"), (("a",), "b"), (("a",), "z")]:
        store.put(namespace, key, {})
    assert keys(store.search(("a",))) == ["z", "b", "3"]
    assert keys(store.search((), limit=2, offset=2)) == ["3", "4"]
    assert store.search(("*",)) == store.search((), limit=0) == store.search((), offset=4) == []


def test_filters(store):
    store.put(NOTES, "a", {"n": 1, "by": {"name": "x", "age": 30}, "tags": ["p", "q"], "day": date(2024, 1, 1)})
    store.put(NOTES, "b", {"n": 2.5, "by": {"name": "y", "age": 40}, "tags": ("p",), "iso": "2024-06-01"})
    store.put(NOTES, "c", {"n": "10", "by": "z", "big": 2**70 + 1})
    store.put(NOTES, "d", {"n": "many"})
    for filter, expected in [
        ({}, "abcd"),
        ({"n": 1}, "a"),
        ({"n": {"$eq": 2.5}}, "b"),
        ({"n": {"$ne": 1}}, "bcd"),
        ({"n": {"$gt": 1}}, "bc"),
        ({"n": {"$gte": 1, "$lt": 10}}, "ab"),
        ({"n": {"$lte": "9"}}, "ab"),
        ({"by": {"name": "x"}}, "a"),
        ({"by": {"age": {"$gt": 35}}}, "b"),
        ({"by": {"name": "x"}, "n": 2.5}, ""),
        ({"tags": ["p"]}, "b"),
        ({"tags": None}, "cd"),
        ({"day": {"$lt": date(2025, 1, 1)}}, "a"),
        ({"iso": {"$gt": "2024-05-31"}}, "b"),
        ({"big": {"$gt": 2**70}}, "c"),
    ]:
        assert "".join(keys(store.search(NOTES, filter=filter))) == expected, filter
    assert keys(store.search(NOTES, filter={"n": {"$ne": 1}}, offset=1, limit=1)) == ["c"]


def test_any_text_keeps_to_itself_and_listings_agree_with_a_plain_model(store):
    rng = random.Random(1)
    labels = [
        "a",
        "a.b",
        "a:b",
        "{a}",
        "*",
        "[a]?",
        "a\n",
        "\0",
        "a\0",
        "\0\0",
        "\1",
        "\1\1",
        "\1\2",
        "é",
        "\ud800",
        "😀",
    ]
    places = {(tuple(rng.choices(labels, k=rng.randint(1, 3))), rng.choice(["", *labels])) for _ in range(250)}
    fill(store, places)
    namespaces = sorted({namespace for namespace, _ in places})

    def fits(part, pattern):
        return len(part) == len(pattern) and all(want in ("*", got) for got, want in zip(part, pattern, strict=True))

    for prefix in [(), *((label,) for label in labels), *namespaces[::20]]:
        found = sorted((item.namespace, item.value["key"], item.key) for item in store.search(prefix, limit=999))
        assert found == sorted((where, key, key) for where, key in places if where[: len(prefix)] == prefix)
    assert store.list_namespaces(limit=999) == namespaces
    for _ in range(100):
        prefix, suffix = (tuple(rng.choices(labels + ["*"] * 12, k=rng.randint(0, 2))) for _ in range(2))
        depth, offset, limit = rng.choice([None, 0, 1, 2, 5]), rng.choice([0, 0, 3]), rng.choice([4, 999])
        matches = [
            n for n in namespaces if fits(n[: len(prefix)], prefix) and fits(n[::-1][: len(suffix)], suffix[::-1])
        ]
        listed = store.list_namespaces(prefix=prefix, suffix=suffix, max_depth=depth, offset=offset, limit=limit)
        assert listed == sorted({each[:depth] for each in matches})[offset : offset + limit]


def test_async_forms(store):
    async def use():
        await asyncio.gather(*(store.aput(NOTES, key, {"n": n}) for n, key in enumerate("abc")))
        await store.adelete(NOTES, "a")
        found = await store.asearch(NOTES, filter={"n": {"$lt": 2}})
        return (await store.aget(NOTES, "c")).value, keys(found), await store.alist_namespaces()

    assert asyncio.run(use()) == ({"n": 2}, ["b"], [NOTES])


@pytest.mark.parametrize("kind", [RedisStore, InMemoryStore])
@pytest.mark.slow
def test_a_task_uses_its_entrypoints_store_with_its_default_ttl(mode, kind):
    store, namespace = kind(ttl={"default_ttl": SECOND, "refresh_on_read": False}), (unique(),)
    store.put(namespace, "source", {"pair": (1, 2)}, ttl=None)

    @entrypoint(store=store)
    def flow(target):
        return copy_item(namespace, "source", target).result()

    source, copy = flow.invoke("copy")
    assert (source, copy.key, copy.value) == (store.get(namespace, "source"), "copy", {"pair": (1, 2)})
    wait_for(lambda: keys(store.search(namespace)) == ["source"])


def test_items_expire(mode):
    store = InMemoryStore(ttl={"default_ttl": SECOND / 5, "refresh_on_read": False})
    store.put(NOTES, "reprieved", {})
    store.put(NOTES, "reprieved", {}, ttl=None)
    store.put(NOTES, "longer", {}, ttl=60)
    store.put(("brief",), "k", {})
    wait_for(lambda: store.get(("brief",), "k") is None)
    assert keys(store.search((), limit=2)) == ["reprieved", "longer"]
    assert store.list_namespaces() == [NOTES]


@pytest.mark.slow
def test_reads_refresh_the_ttl_unless_told_not_to(store):
    for key in ("got", "found", "not refreshed"):
        store.put(NOTES, key, {"key": key}, ttl=1.5 * SECOND)

    def read():
        assert store.get(NOTES, "got")
        assert store.search(NOTES, filter={"key": "found"})
        return store.get(NOTES, "not refreshed", refresh_ttl=False) is None

    wait_for(read)
    assert keys(store.search(NOTES)) == ["got", "found"]


def test_expired_and_dropped_items_leave_no_keys(fleet):
    dropped = InMemoryStore()
    dropped.put(NOTES, "k", {}, ttl=60)
    view = RedisStore.from_description(dropped.describe())
    assert view.get(NOTES, "k")
    assert store_keys(fleet)
    fill(RedisStore(ttl={"default_ttl": SECOND / 2}), [(NOTES, str(n)) for n in range(450)])
    del dropped
    gc.collect()
    with pytest.raises(StorageError, match="InMemoryStore is gone"):
        view.put(NOTES, "late", {})
    wait_for(lambda: not store_keys(fleet))


def read_note(namespace):
    return RedisStore().get(namespace, "k").value


def test_redis_stores_share_their_items_and_in_memory_stores_do_not(distributed):
    namespace, one, other = (unique(),), InMemoryStore(), InMemoryStore()
    RedisStore().put(namespace, "k", {"in": "redis"})
    one.put(namespace, "k", {"in": "one"})
    assert run_python(read_note, namespace) == {"in": "redis"}
    assert other.get(namespace, "k") is None


def test_reads_cost_what_they_need_and_not_what_the_store_holds(fleet):
    store, client = RedisStore(), fleet.redis.client
    fill(store, [(("big",), str(n)) for n in range(5200)] + [(("small",), "k")])

    def bytes_for(read):
        before = client.info("stats")["total_net_output_bytes"]
        assert read()
        return client.info("stats")["total_net_output_bytes"] - before

    assert len(set(keys(store.search(("big",), limit=6000)))) == 5200
    assert len(store.search(("big",), offset=100, limit=5050)) == 5050
    whole = bytes_for(lambda: store.search((), filter={"key": "k"}))
    assert bytes_for(lambda: store.search(("small",), filter={"key": "k"})) < whole / 50
    assert bytes_for(lambda: store.search(("big",), offset=5000)) < whole / 50
    assert bytes_for(store.list_namespaces) < whole / 50


def test_a_full_redis_refuses_puts_but_allows_reads_and_deletes(fleet):
    store = RedisStore()
    store.put(NOTES, "k", {"n": 1}, ttl=60)
    fleet.redis.client.config_set("maxmemory", 1)
    with pytest.raises(StorageError, match="out of memory"):
        store.put(NOTES, "k", {"n": 2})
    assert store.get(NOTES, "k").value == store.search(NOTES)[0].value == {"n": 1}
    store.delete(NOTES, "k")
    assert not store_keys(fleet)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda store: store.search(NOTES, query="pizza"), NotImplementedError, "no semantic search"),
        (lambda store: store.put(NOTES, "k", {}, index=["text"]), NotImplementedError, "index="),
        (lambda store: RedisStore(index={"dims": 3}), NotImplementedError, "index="),
        (lambda store: RedisStore(ttl=5), ValueError, "default_ttl"),
        (lambda store: RedisStore(ttl={"default": 5}), ValueError, "default_ttl"),
        (lambda store: RedisStore(ttl={"default_ttl": -1}), ValueError, "minutes"),
        (lambda store: store.put(NOTES, "k", {}, ttl=float("nan")), ValueError, "minutes"),
        (lambda store: store.put("notes", "k", {}), ValueError, "tuple of strings"),
        (lambda store: store.put(("notes", ""), "k", {}), ValueError, "none empty"),
        (lambda store: store.get(("notes", 7), "k"), ValueError, "tuple of strings"),
        (lambda store: store.put((), "k", {}), ValueError, "cannot be empty"),
        (lambda store: store.put(NOTES, "k" * 70000, {}), ValueError, "65536"),
        (lambda store: store.put(NOTES, "k", "text"), TypeError, "must be a dict"),
        (lambda store: store.put(NOTES, "k", {"lock": threading.Lock()}), SerializationError, "'k' of .*lock"),
        (lambda store: store.search(("empty",), filter={"n": {"$in": [1]}}), ValueError, r"no operator '\$in'"),
        (lambda store: store.search(NOTES, limit=-1), ValueError, "limit"),
        (lambda store: store.list_namespaces(max_depth=-1), ValueError, "max_depth"),
    ],
)
def test_a_mistake_is_refused_and_changes_nothing(embedded, mistake, error, words):
    store = InMemoryStore()
    store.put(NOTES, "k", {"n": 1})
    with pytest.raises(error, match=words):
        mistake(store)
    assert [item.value for item in store.search(())] == [{"n": 1}]
