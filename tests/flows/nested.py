from funcgraph_dist import entrypoint, interrupt, task
from tests.flows.basic import ask, logged


@entrypoint()
def review(log):
    logged(log, "drafted").result()
    return ask("publish?").result()


@task
def review_in_task(log):
    return review.invoke(log)


@task
async def areview_in_task(log):
    return await review.ainvoke(log)


@entrypoint()
def remember(key, *, store, runtime):
    store.put(("seen",), key, {"by": runtime.context})
    return key


@task
def remember_in_task(key):
    return remember.invoke(key)


@entrypoint(checkpointer=True)
def total(number, *, previous):
    return (previous or 0) + number


@task
def total_in_task(number):
    return total.invoke(number)


@task
def speak(log, words, failures=0, *, writer):
    """Each word is followed by the number of the try."""
    tries = log.add(words)
    for word in words:
        writer(f"{word}{tries}")
    if tries <= failures:
        raise ValueError(words)
    return "spoken"


@task
def speak_and_ask(writer):
    writer("a")
    return interrupt("?")


@entrypoint()
def speak_late(log, writer):
    log.add("streaming")
    log.wait_for("speak")
    writer("late")


@task
def listen(log):
    return list(speak_late.stream(log, stream_mode="custom"))
