"""Flows for the tests of the command and the dashboard."""

from dataclasses import dataclass

from funcgraph_dist import (
    CachePolicy,
    Limit,
    RedisCache,
    RedisSaver,
    RetryPolicy,
    entrypoint,
    get_config,
    get_runtime,
    interrupt,
    sleep,
    task,
)
from tests.flows.basic import logged
from tests.harness import Log

QUICKLY = RetryPolicy(initial_interval=0.01, jitter=False, retry_on=ConnectionError)


@dataclass
class Receipt:
    item: str
    cents: int


@dataclass
class Account:
    key: str


@task
def double(n):
    return 2 * n


@task
def double_both(a, b):
    return [future.result() for future in (double(a), double(b))]


@task(retry_policy=QUICKLY)
def flaky(item):
    if get_runtime().execution_info.node_attempt == 1:
        raise ConnectionError(f"no line for {item}")
    return Receipt(item, 250)


@task(cache_policy=CachePolicy())
def price(item):
    return len(item)


@task
def fail_once(path, message):
    if Log(path).add("tried") == 1:
        raise ValueError(message)
    return "mended"


@task
def hold(path):
    Log(path).add("held")
    Log(path).wait_for("go")


@task(limit=Limit("cli-one", concurrency=1))
def hold_permit(path):
    hold.function.func(path)


@task(limit=Limit("cli-hourly", rate=1, per=3600))
def hourly(n):
    return n


@task(queue="cli-nowhere")
def unserved():
    pass


@task(retry_policy=RetryPolicy(initial_interval=100, retry_on=OSError))
def backs_off():
    raise OSError("later")


@task
def holds_a_child(path):
    return hold(path).result()


@task
def needs_unserved():
    return unserved().result()


@entrypoint(checkpointer=RedisSaver())
def crowd(size):
    return [future.result() for future in [needs_unserved() for _ in range(size)]]


@entrypoint()
def inner(n):
    return double(n).result()


@entrypoint()
def unsaved(numbers):
    print("chatter")
    return sum(future.result() for future in [double(n) for n in numbers])


@entrypoint(checkpointer=RedisSaver())
def echo(value):
    return value


@entrypoint(checkpointer=RedisSaver(ttl=3600), cache=RedisCache())
def order(item):
    double_both(1, 2).result()
    inner.invoke(3)
    price(item).result()
    price(item).result()
    receipt = flaky(item).result()
    return {"receipt": receipt, "approved": interrupt({"approve": item})}


@entrypoint(checkpointer=RedisSaver())
def fragile(job):
    double(1).result()
    return fail_once(job["log"], job["message"]).result()


@entrypoint(checkpointer=RedisSaver())
def stuck(path):
    hourly(0).result()
    futures = [hold_permit(path), hold_permit(path), hourly(1), unserved(), backs_off(), holds_a_child(path), sleep(99)]
    return [future.result() for future in futures]


@entrypoint(checkpointer=RedisSaver())
def held(path):
    hold(path).result()
    return interrupt("And now?")


@entrypoint(checkpointer=RedisSaver())
def asks_then_holds(path):
    interrupt("Ready?")
    hold(path).result()


@entrypoint(checkpointer=RedisSaver())
def unsteady(path):
    doubled = double(Log(path).add("began")).result()
    interrupt("Go on?")
    return doubled


@task
def ask(question):
    return interrupt(question)


@entrypoint(checkpointer=RedisSaver())
def two_questions(_):
    return [future.result() for future in (ask("first?"), ask("second?"))]


@entrypoint(checkpointer=RedisSaver())
def wants_a_number(_):
    return interrupt("How many?", response_schema=int)


@entrypoint(checkpointer=RedisSaver(), context_schema=Account)
def uses_context(_):
    double(1).result()
    interrupt("Go on?")
    return [len(get_runtime().context.key), get_config()["configurable"].get("region")]


@entrypoint(checkpointer=RedisSaver())
def wide(job):
    futures = [double(n) for n in range(job["calls"])]
    return [fail_once(job["log"], "the last one").result(), len(futures)]


@entrypoint(checkpointer=RedisSaver())
def busy(path):
    return [future.result() for future in (double(1), hold(path), backs_off())]


@task
def what_it_has(config, runtime):
    own = {key: config["configurable"][key] for key in ("region", "resume_without") if key in config["configurable"]}
    settings = {key: config.get(key) for key in ("max_concurrency", "recursion_limit", "tags")}
    settings["metadata"] = {"team": config["metadata"].get("team")}
    return {"context": runtime.context, "own": own, "settings": settings}


@entrypoint(checkpointer=RedisSaver())
def reports_what_it_has(_):
    interrupt("Go on?")
    return what_it_has().result()


@entrypoint(checkpointer=RedisSaver())
def gives_its_answer(schema):
    return [interrupt("Publish?", response_schema=schema or None)]


@entrypoint(checkpointer=RedisSaver(), aliases=["gone.old_name"])
def new_name(path):
    return [logged(Log(path), "once").result(), interrupt("Go on?")]
