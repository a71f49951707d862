"""What pip installs, from a wheel or from git, is whole and runs away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.harness import ROOT

PACKAGES = ("funcgraph_dist", "workers")
APP = """
import os
import sys

import funcgraph_dist
from funcgraph_dist import Command, RedisSaver, entrypoint, interrupt, task


@task
def where(name):
    return os.getpid(), sys.modules[name].__file__


@entrypoint(checkpointer=RedisSaver())
def flow(names):
    places = [future.result() for future in [where(name) for name in names]]
    return places if interrupt("Go on?") else []


if __name__ == "__main__":
    config = {"configurable": {"thread_id": "1"}}
    assert "__interrupt__" in flow.invoke(["funcgraph_dist", "workers"], config)
    print(funcgraph_dist.__file__)
    for pid, file in flow.invoke(Command(resume=True), config):
        print(pid, file)
"""


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(verb, *args):
    run(sys.executable, "-m", "pip", verb, "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", *args)


def files(folder):
    paths = (path for package in PACKAGES for path in (folder / package).rglob("*"))
    return {str(path.relative_to(folder)) for path in paths if path.suffix in (".py", ".lua", ".typed", ".html")}


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, so that the test sees changes that are not committed yet."""
    folder = tmp_path / "source"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ROOT.iterdir():
        if file.is_file() and file.name != ".git":
            shutil.copy(file, folder)
    return folder


def as_wheel(source):
    pip("wheel", "--wheel-dir", source.parent, source)
    return next(source.parent.glob("*.whl"))


def as_git_url(source):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}  # nobody's hooks, signing key or index
    for command in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *command, cwd=source, env=env)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_copy_runs_a_workflow_on_a_worker(package, source, tmp_path, fleet):
    site, project = tmp_path / "site", tmp_path / "project"
    pip("install", "--no-compile", "--target", site, package(source))
    assert files(site) == files(source) >= {"funcgraph_dist/py.typed", "funcgraph_dist/storage/redis/lua/batch.lua"}

    project.mkdir()
    (project / "app.py").write_text(APP)
    env = {"PYTHONPATH": str(site)}
    worker = fleet.start_worker(include=["app"], env=env, cwd=project)
    assert run(sys.executable, "app.py", cwd=project, env=os.environ | env).splitlines() == [
        str(site / "funcgraph_dist" / "__init__.py"),
        *(f"{worker.pid} {site / name / '__init__.py'}" for name in PACKAGES),
    ]
