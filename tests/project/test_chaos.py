"""A short chaos run, and proof that its checker can fail. `make chaos` is the long one."""

import shutil

import pytest

from tests.chaos import driver
from tests.harness import ROOT, run_python

pytestmark = pytest.mark.timeout(300)

ATTEMPT_CHECK = " and call.attempt == tonumber(parts[4]) and (call.worker == me.id or not me.worker)"


def test_the_promises_hold_through_random_faults(tmp_path):
    report = driver.run(tmp_path, seed=1, count=20)
    assert not report.violations, f"{report}\nLogs are in {tmp_path}."
    assert report.counts["runs"] >= 10


def test_the_checker_fails_without_the_attempt_check(tmp_path):
    engine = tmp_path / "engine"
    fences = (
        shutil.copytree(ROOT / "funcgraph_dist", engine / "funcgraph_dist") / "storage" / "redis" / "lua" / "runs.lua"
    )
    source = fences.read_text()
    assert source.count(ATTEMPT_CHECK) == 1
    fences.write_text(source.replace(ATTEMPT_CHECK, ""))
    report = driver.run(tmp_path, seed=1, count=6, only=["freeze_worker"], flows=["slow"], engine=engine)
    assert any(text.startswith("stale attempt wrote") for text in report.violations), str(report)


def test_the_checker_loads_nothing_of_the_engine():
    assert run_python("import sys, tests.chaos.checker; print('funcgraph_dist' in sys.modules)") == "False\n"
