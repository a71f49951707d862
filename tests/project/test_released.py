"""What a released version stored opens, whole, in today's, with no command run in between."""

from collections import Counter

import pytest
from langgraph.types import Command as GraphCommand

from funcgraph_dist import Command, list_runs
from tests import release
from tests import released_flows as flows
from tests.flows.faults import later
from tests.harness import PATIENCE, run_python, wait_for
from tests.released_flows import LARGE, Receipt, on

INCLUDE = ["tests.released_flows"]


@pytest.mark.parametrize("with_keys_and_bucket", [False, True])
def test_format_1_is_carried_on(fleet, log, tmp_path, monkeypatch, with_keys_and_bucket):
    monkeypatch.setenv("LOG", log.path)
    client, old = fleet.redis.client, release.check_out(release.FORMAT_1, tmp_path)
    worker = fleet.start_worker(include=INCLUDE, env=old)
    program = "import funcgraph_dist, tests.released_flows as f; print(funcgraph_dist.__file__); f.store_everything()"
    assert run_python(program, env=old).startswith(str(tmp_path))
    wait_for(lambda: len(fleet.redis.client.keys("*:lane:*later*")) == 2)
    worker.close()
    assert fleet.redis.client.get("{funcgraph}:format") == b"1"
    if with_keys_and_bucket:
        (tmp_path / "bucket").mkdir()
        monkeypatch.setenv("FUNCGRAPH_ENCRYPTION_KEYS", "ab" * 32)
        monkeypatch.setenv("FUNCGRAPH_BLOB_URL", (tmp_path / "bucket").as_uri())

    assert flows.sleeps.attach(on("sleeps 86400")).status == "sleeping"
    assert [each.values for each in flows.remembers.get_state_history(on("history"))][::2] == [
        ["one", LARGE, "three"],
        ["one", LARGE],
        ["one"],
    ]
    assert [chunk.data for chunk in flows.remembers.attach(on("history")).stream("custom")] == ["three"]
    assert flows.store.get(("users", "7"), "small").value == {"receipt": Receipt("kept")}
    assert [item.value for item in flows.store.search(("users",))][1] == {"text": LARGE}
    assert len(list_runs().runs) == 16

    fleet.start_worker("-Q", "celery,later", include=INCLUDE)
    assert flows.pauses.invoke(Command(resume="yes"), on("paused")) == (
        Receipt("paused" + LARGE),
        (Receipt("paused nested"), "yes"),
    )
    assert flows.keeps_an_item.invoke(Command(resume="ok"), on("item")) == {"receipt": Receipt("kept")}
    assert flows.chats.invoke(Command(resume="no"), on("chat")) == ["hello", "reply 1"]
    assert flows.remembers.invoke("four", on("history")) == ["one", LARGE, "three", "four"]
    assert flows.caches.invoke("cached", on("cached again")) == ((1, ""), (1, LARGE))
    assert flows.caches.invoke("cached", on("cached for one"), context="ann") == ((2, ""), (2, LARGE))
    assert flows.fails.invoke(None, on("failed")) == (Receipt("failed paid"), "failed")
    assert flows.graph.invoke(GraphCommand(resume="second"), on("graph")) == {
        "turns": [LARGE, "first", "again", "second"]
    }
    assert len(list(flows.graph.get_state_history(on("graph")))) == 6
    assert flows.queues.attach(on("queued")).result(30) == [1] * 7
    assert flows.is_cut_off.attach(on("cut off")).result(30) == (Receipt("cut off paid"), "cut off")
    assert flows.retries.attach(on("retried")).result(30) == "retried"
    assert flows.sleeps.attach(on("sleeps 6")).result(30) == Receipt("slept 6")
    wait_for(lambda: flows.is_abandoned.attach(on("abandoned")).status == "abandoned")
    assert client.exists("{funcgraph}:digest_key") == with_keys_and_bucket
    wait_for(lambda: not any(b"sk-abandoned" in b"".join(client.hvals(key)) for key in client.keys("*:secrets:*")))
    context = {"key": "sk-abandoned"}
    assert flows.is_abandoned.invoke(None, on("abandoned"), context=context) == Receipt("abandoned")
    repeated = {line for line, times in Counter(log.lines()).items() if times > 1}
    assert repeated == {"failed", "cut off", "retried", "abandoned leg", "cached", "cached large"}


def test_a_new_process_waits_for_the_old_ones_and_one_that_thaws_later_changes_nothing(
    fleet, log, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("LOG", log.path)
    old = fleet.start_worker(include=INCLUDE, env=release.check_out(release.FORMAT_1, tmp_path))
    run = later(flows.remembers.invoke, "one", on("history"))
    wait_for(lambda: "Waiting for them to stop" in caplog.text)
    assert not run.done()
    old.freeze()
    assert run.result(PATIENCE) == ["one"]
    old.thaw()
    wait_for(lambda: "WRONGTYPE" in old.output())
    assert old.record() is None
