"""Whole programs, run as `python app.py`: embedded, on workers, and with settings that are wrong."""

import os
import signal
import socket
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from funcgraph_dist import StorageError, configure, entrypoint
from tests.harness import Process, RedisServer, free_port, run_python

APP = """
    import os
    from dataclasses import dataclass
    from funcgraph_dist import *

    @dataclass
    class Place:
        pid: int

    @task(cache_policy=CachePolicy())
    def where(place):
        get_store().put(("seen",), "pid", {"pid": os.getpid()})
        return Place(os.getpid())

    store = InMemoryStore()

    @entrypoint(checkpointer=InMemorySaver(), cache=InMemoryCache(), store=store)
    def flow(_):
        return where(Place(0)).result(), interrupt("?")

    if __name__ == "__main__":
        thread = {"configurable": {"thread_id": "1"}}
        flow.invoke(0, thread)
        place, answer = flow.invoke(Command(resume="yes"), thread)
        assert place == Place(store.get(("seen",), "pid").value["pid"])
        print(answer, "here" if place.pid == os.getpid() else "elsewhere")
"""
LATE_IMPORT = """
from funcgraph_dist import entrypoint, task

@task
def answer():
    import neighbour
    return neighbour.ANSWER

flow = entrypoint()(lambda _: answer().result())
"""
NO_URL = {"FUNCGRAPH_REDIS_URL": None}


def members_of_group(process):
    def group(each):
        try:
            return os.getpgid(each)
        except ProcessLookupError:
            return None

    return [each for each in psutil.pids() if group(each) == process.pid]


def test_without_settings_a_program_runs_embedded_and_leaves_no_process(spawn):
    program = spawn(APP, env=NO_URL)
    assert program.result() == "yes here\n"
    assert len(program.output().splitlines()) <= 1
    assert members_of_group(program) == []


@pytest.mark.fleet(lease_seconds=10)
def test_a_worker_that_includes_the_script_runs_its_tasks(fleet, tmp_path):
    (tmp_path / "app.py").write_text(textwrap.dedent(APP))
    fleet.start_worker(include=["tests.harness"], env={"FUNCGRAPH_IMPORTS": "app"}, cwd=tmp_path)
    with Process() as program:
        program.launch([sys.executable, tmp_path / "app.py"])
        assert program.wait() == 0, program.output()
        assert program.output().endswith("yes elsewhere\n")
        assert program.output().count("keeps its data in Redis") == 1


def launch_worker(process, module):
    """By the `celery` command, which unlike `python -m celery` does not put the current folder on the path."""
    process.launch([Path(sys.executable).with_name("celery"), "-A", "workers", "worker", "--include", module])


@pytest.mark.fleet(lease_seconds=10)
def test_a_task_can_import_a_module_from_the_workers_folder(fleet):
    with Process() as worker, Process() as program:
        (worker.folder / "neighbour.py").write_text("ANSWER = 42")
        (worker.folder / "app.py").write_text(LATE_IMPORT + 'if __name__ == "__main__": print(flow.invoke(0))')
        launch_worker(worker, "app")
        program.launch([sys.executable, worker.folder / "app.py"])
        assert program.wait() == 0, program.output()
        assert program.output().endswith("42\n")


def test_a_worker_refuses_a_script_that_runs_its_workflow_on_import(fleet):
    with Process() as worker:
        (worker.folder / "app.py").write_text(LATE_IMPORT + "flow.invoke(0)")
        launch_worker(worker, "app")
        assert worker.wait() != 0
        assert "while a worker was importing 'app'. Put the code that runs it under `if __name__" in worker.output()


@pytest.mark.parametrize(
    "run",
    [
        "flow.invoke(0)",
        "asyncio.run(flow.ainvoke(0))",
        "flow.batch([0, 1])",
        "entrypoint()(lambda _: stuck_async().result()).invoke(0)",
    ],
)
def test_ctrl_c_ends_an_embedded_program_whose_task_never_returns(spawn, run):
    program = spawn(f"""
        import asyncio, signal, threading
        from funcgraph_dist import entrypoint, task

        @task
        def stuck():
            print("stuck")
            threading.Event().wait()

        @task
        async def stuck_async():
            print("stuck")
            await asyncio.Event().wait()

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
        flow = entrypoint()(lambda _: stuck().result())
        {run}
    """)
    program.wait_until(program.stdout, "the task was running")
    assert psutil.Process(program.pid).net_connections("inet") == []
    program.signal(signal.SIGINT)
    assert program.wait() == -signal.SIGINT
    assert members_of_group(program) == []


def test_an_embedded_program_that_fails_while_async_tasks_run_does_not_crash(spawn):
    program = spawn("""
        import asyncio, threading
        from funcgraph_dist import entrypoint, task

        running = threading.Semaphore(0)

        @task
        async def stuck():
            running.release()
            await asyncio.Event().wait()

        @entrypoint()
        def flow(count):
            for _ in range(count):
                stuck()
                running.acquire()
            raise ValueError

        flow.invoke(20)
    """)
    assert program.wait() == 1
    assert program.output().endswith("ValueError\n")


def test_the_redis_classes_need_a_url():
    printed = run_python(
        """
        from funcgraph_dist import *

        uses = [lambda: RedisSaver().delete_thread("1"), RedisCache().clear, lambda: RedisStore().get(("a",), "b")]
        for use in uses:
            try:
                use()
            except StorageError as error:
                print(error)
        configure(redis_url="memory://")
        print([use() for use in uses])
        """,
        env=NO_URL,
    )
    *refusals, last = printed.splitlines()
    assert [line.split()[0] for line in refusals] == ["RedisSaver", "RedisCache", "RedisStore"]
    assert all("FUNCGRAPH_REDIS_URL" in line for line in refusals)
    assert last == "[None, None, None]"


def test_a_bad_url_is_reported_without_its_password():
    program = """
        import sys, traceback
        from funcgraph_dist import *

        for url in sys.argv[1:]:
            try:
                configure(redis_url=url)
                entrypoint()(print).invoke("it ran")
            except (StorageError, ValueError):
                print(traceback.format_exc(), end="\\0")
    """
    with RedisServer(password="right") as server:
        urls = [
            f"redis://:hunter2@127.0.0.1:{server.port}/0",
            f"redis://:hunter2@127.0.0.1:{free_port()}/0",
            "redis://:hunter2@127.0.0.1:port/0",
            f"reddis://:hunter2@127.0.0.1:{server.port}/0",
        ]
        *reports, rest = run_python(program, *urls).split("\0")
    assert (len(reports), rest) == (len(urls), "")
    for report in reports:
        assert "hunter2" not in report
        assert "FUNCGRAPH_REDIS_URL" in report


@pytest.mark.parametrize("server", ["refuses", "never answers", "never accepts"])
def test_a_redis_that_is_out_of_reach_is_reported_within_five_seconds(embedded, server):
    with socket.socket() as listener, socket.socket() as filler:
        listener.bind(("127.0.0.1", 0))
        host, port = listener.getsockname()
        if server != "refuses":
            listener.listen(0)
        if server == "never accepts":  # its queue is full, so packets are dropped, as by a firewall
            filler.connect((host, port))
        configure(redis_url=f"redis://:hunter2@{host}:{port}")
        began = time.monotonic()
        with pytest.raises(StorageError, match=f"Redis at redis://{host}:{port}.*FUNCGRAPH_REDIS_URL") as raised:
            entrypoint()(print).invoke(0)
        assert time.monotonic() - began < 5
    assert "hunter2" not in str(raised.value)
