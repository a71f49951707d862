"""How rates hold as work, workers and limits grow, and what a call costs in memory and CPU."""

import subprocess
import sys
import time
import tracemalloc

import psutil

from benchmarks import flows
from benchmarks.rig import Figure, our_fleet, seconds
from funcgraph_dist import RedisSaver, entrypoint, get_runtime
from tests.harness import new_thread, run_python, wait_for


def ours(flow, name, values, rounds=5):
    flow.invoke((name, values[:50]), new_thread())
    return seconds(lambda: flow.invoke((name, values), new_thread()), values, rounds)


def large_fan_outs():
    with our_fleet():
        base = 2000 / ours(flows.fan_out, "echo", list(range(2000)))
        for count, rounds in ((20_000, 3), (200_000, 1)):
            rate = count / ours(flows.fan_out, "echo", list(range(count)), rounds)
            yield Figure(f"fan-out of {count:,}", rate, "calls/s", base, "our fan-out of 2,000")


def async_tasks():
    with our_fleet():
        took = ours(flows.async_fan_out, "anap", [1] * 1000, 3)
        yield Figure("1,000 async tasks of one second, on one worker", took, "s")


def workers():
    """Each worker gets two seconds of work."""
    rates = {}
    for count in (1, 2, 4, 8):
        with our_fleet(workers=count):
            values = [0.1] * (640 * count)
            rates[count] = len(values) / ours(flows.fan_out, "nap", values, 3)
        linear = (rates[1] * count, "linear scaling") if count > 1 else ()
        yield Figure(f"tasks that wait 100 ms, on {count} worker{'s' * (count > 1)}", rates[count], "calls/s", *linear)


def limits():
    with our_fleet():
        rate = 400 / ours(flows.fan_out, "nap_in_a_slot", [0.05] * 400, 3)
        yield Figure("tasks of 50 ms under Limit(concurrency=10)", rate, "calls/s", 200, "what the limit allows")
        values = list(range(flows.RATE * 6))
        took = seconds(lambda: flows.fan_out.invoke(("echo_at_a_rate", values), new_thread()), values, 1)
        rate = (len(values) - flows.RATE) / took  # the first second's calls all start at once
        yield Figure(f"calls under Limit(rate={flows.RATE})", rate, "calls/s", flows.RATE, "what the limit allows")


def fairness():
    with our_fleet() as fleet:
        backlog = flows.fan_out.start(("nap", [0.01] * 60_000), new_thread())
        wait_for(lambda: sum(map(fleet.redis.client.zcard, fleet.redis.client.keys("*:lane:*"))) > 50_000)
        values = [0.01] * 5
        took = seconds(lambda: flows.in_sequence.invoke(("nap", values), new_thread()), values)
        backlog.cancel()
    yield Figure("5 calls of 10 ms in sequence, behind 50,000 queued ones", took * 1000, "ms")


def started_runs():
    def start_and_finish():
        return [run.result() for run in [flows.turn.start(n, new_thread()) for n in range(500)]]

    with our_fleet():
        yield Figure("started runs of one call", 500 / seconds(start_and_finish, list(range(500)), 3), "runs/s")


def dormant_runs():
    count = 10_000
    with our_fleet() as fleet:
        client = fleet.redis.client
        before = client.info("memory")["used_memory"]
        for _ in range(count):
            flows.sleeper.start(3600, new_thread())
        wait_for(lambda: client.zcard("{funcgraph}:index:sleeping:") == count, 120)
        yield Figure("Redis memory per sleeping run", (client.info("memory")["used_memory"] - before) / count, "B")
        yield Figure(
            f"a worker with {count:,} runs asleep", psutil.Process(fleet.workers[0].pid).num_threads(), "threads"
        )


def footprint():
    count = 20_000
    with our_fleet() as fleet:
        client, (worker,) = fleet.redis.client, fleet.workers

        def redis_cpu():
            info = client.info("cpu")
            return info["used_cpu_sys"] + info["used_cpu_user"]

        def cost(flow, calls):
            before = redis_cpu()
            values = list(range(calls))
            seconds(lambda: flow.invoke(("echo", values), new_thread()), values, 1)
            return (redis_cpu() - before) / calls * 1e6

        yield Figure("Redis CPU per call, in a fan-out", cost(flows.fan_out, count), "µs")
        yield Figure("Redis CPU per call, in sequence", cost(flows.in_sequence, 2000), "µs")

        @entrypoint(checkpointer=RedisSaver())
        def outstanding(_):
            worker.freeze()
            tracemalloc.start()
            for n in range(count):
                flows.echo(n)
            run_id = get_runtime().execution_info.run_id
            wait_for(lambda: client.hlen(f"{{funcgraph}}:journal:{run_id}") > 2 * count)
            size = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
            worker.thaw()
            return size

        yield Figure("coordinator memory per outstanding call", outstanding.invoke("go", new_thread()) / count, "B")

        processes = [main := psutil.Process(worker.pid), *main.children()]
        before = sum(sum(each.cpu_times()[:2]) for each in processes)
        time.sleep(10)
        used = sum(sum(each.cpu_times()[:2]) for each in processes) - before
        yield Figure("an idle worker and its keeper", used / 10 * 100, "% of a core")


def cold_start():
    program = """
        from funcgraph_dist import entrypoint, task

        @task
        def double(number):
            return 2 * number

        print(entrypoint()(lambda number: double(number).result()).invoke(2))
    """
    took = seconds(lambda: run_python(program, env={"FUNCGRAPH_REDIS_URL": None}), "4\n")
    yield Figure("Python's start, import, a first embedded call and exit", took, "s")
    command = [sys.executable, "-m", "funcgraph_dist.cli", "--help"]
    yield Figure("funcgraph --help", seconds(lambda: subprocess.run(command, capture_output=True).returncode, 0), "s")
