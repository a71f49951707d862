"""A short chaos run, and proof that its checker can fail. `make chaos` is the long one."""

import json

import hiredis
import pytest

from tests.chaos import checker, driver, notes, terms
from tests.harness import run_python


def doctor(folder):
    """Add to a sound run's evidence what a broken engine would have left, and return the rules that this breaks."""
    evidence = checker.Evidence(folder)
    # The latest, so that Redis has not been emptied since. These make no call, so their tokens for a child are unused.
    leaves = [each for each in evidence.accepted if each.step.startswith(("link", "first", "seated"))]
    done = max(leaves, key=lambda each: each.time)
    run, _, call = done.call.partition("-")
    journal = f"{{funcgraph}}:journal:{run}"
    running = json.dumps({"status": "running", "started": done.time * 1000})
    writes = [
        ("HSET", journal, f"{call}:outcome", terms.token(done.attempt, "child")),
        ("HSET", "{funcgraph}:processes", "late", json.dumps({"worker": {"pid": 1}})),
        ("MULTI",),
        ("HSET", journal, f"{call}:state", running),
        ("XADD", "{funcgraph}:inbox:late", "1-0", "job", f"{done.call}#9", "", "", "", ""),
        ("EXEC",),
    ]
    (folder / "aof" / "appendonly.aof.999999.incr.aof").write_bytes(b"".join(map(hiredis.pack_command, writes)))
    notes.note("value", folder, thread=done.thread, value="wrong")
    return {"stale attempt wrote", "granted after success", "outcome changed after success", "wrong value"}


def broken_rules(folder):
    return {text.partition(":")[0] for text in checker.check(folder, orphans=[]).violations}


@pytest.mark.timeout(300)
def test_the_promises_hold_through_random_faults_and_the_checker_would_see_if_not(tmp_path):
    report = driver.run(tmp_path, seed=1, count=20)
    assert not report.violations, f"{report}\nLogs are in {tmp_path}."
    assert report.counts["runs"] >= 10

    expected = doctor(tmp_path)
    assert broken_rules(tmp_path) >= expected

    for file in (tmp_path / "aof").iterdir():
        file.unlink()
    assert "result seen but not recorded" in broken_rules(tmp_path)


def test_the_checker_loads_nothing_of_the_engine():
    assert run_python("import sys, tests.chaos.checker; print('funcgraph_dist' in sys.modules)") == "False\n"
