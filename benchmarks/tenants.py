"""How tenants share workers, and how much of a keyed limit a backlog uses, with real workers."""

from benchmarks import flows
from benchmarks.rig import Figure, our_fleet, seconds
from tests.harness import new_thread, wait_for


def small_tenant():
    backlog, values = 20_000, [0.05] * 64
    took = {}
    for runs in (1, 40):
        with our_fleet() as fleet:
            client = fleet.redis.client
            for _ in range(runs):
                config = new_thread()
                config["configurable"]["fairness_key"] = "large"
                flows.async_fan_out.start(("nap", [0.05] * (backlog // runs)), config)
            wait_for(lambda client=client: sum(map(client.zcard, client.keys("*:lane:*"))) > 0.7 * backlog)
            took[runs] = seconds(lambda: flows.fan_out.invoke(("nap", values), new_thread()), values)
    measure = "64 calls of 50 ms, behind 40 runs that share a `fairness_key`"
    yield Figure(measure, took[40], "s", took[1], "the speed behind one run of the same total")


def keyed_limits():
    with our_fleet():
        flows.fan_out.invoke(("echo", [0]), new_thread())
        tenants = [n % 4 for n in range(400)]
        took = seconds(lambda: flows.fan_out.invoke(("nap_for_a_tenant", tenants), new_thread()), tenants, 1)
        measure = "tasks of 200 ms under 4 keys of Limit(concurrency=5)"
        yield Figure(measure, len(tenants) / took, "calls/s", 4 * 5 / 0.2, "what the limit allows")

        costs = [10, 20, 30, 40, 150] * (6 * flows.TOKENS // 250)
        took = seconds(lambda: flows.fan_out.invoke(("spend_tokens", costs), new_thread()), costs, 1)
        rate = (sum(costs) - flows.TOKENS) / took  # The first second's calls all start at once.
        measure = f"calls that cost 10 to 150 under Limit(rate={flows.TOKENS:,})"
        yield Figure(measure, rate, "tokens/s", flows.TOKENS, "what the limit allows")
