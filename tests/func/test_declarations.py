"""What the decorators make, and what they refuse before anything runs."""

import inspect
import sys
from datetime import timedelta

import pytest

from funcgraph_dist import (
    END,
    PREVIOUS,
    START,
    CachePolicy,
    Command,
    EmptyInputError,
    EphemeralValue,
    InMemorySaver,
    LastValue,
    Limit,
    Pregel,
    RetryPolicy,
    Runtime,
    TimeoutPolicy,
    UnknownTaskError,
    entrypoint,
    interrupt,
    task,
)
from tests.flows.basic import echo
from tests.harness import run_python


def same(value):
    return value


def test_an_entrypoint_is_a_graph_of_one_node_and_three_channels():
    graph = entrypoint()(same)
    assert isinstance(graph, Pregel)
    assert {name: node.triggers for name, node in graph.nodes.items()} == {"same": [START]}
    kinds = {name: type(channel) for name, channel in graph.channels.items()}
    assert kinds == {START: EphemeralValue, END: LastValue, PREVIOUS: LastValue}
    (write,) = graph.nodes["same"].writers
    assert dict(write(entrypoint.final(value=1, save=2))) == {END: 1, PREVIOUS: 2}
    assert dict(write(None)) == {END: None, PREVIOUS: None}


def test_a_task_keeps_its_signature_and_docstring():
    def add(a: int, b: int = 1) -> int:
        """Adds."""

    made = task(name="plus")(add)
    assert (inspect.signature(made), made.__doc__, made.__name__) == (inspect.signature(add), "Adds.", "plus")


def generator(value):
    yield value


async def async_generator(value):
    yield value


def bare_final(value) -> entrypoint.final: ...
def half_final(value) -> "entrypoint.final[int]": ...


@pytest.mark.parametrize(
    ("func", "error", "says"),
    [
        (generator, NotImplementedError, "is a generator"),
        (async_generator, NotImplementedError, "is a generator"),
        (bare_final, TypeError, "Name both types"),
        (half_final, TypeError, "Too few"),
        (lambda: None, ValueError, "takes no input"),
        (lambda *, previous: None, ValueError, "takes no input"),
    ],
)
def test_functions_that_cannot_be_entrypoints(func, error, says):
    with pytest.raises(error, match=says):
        entrypoint()(func)


@pytest.mark.parametrize("annotation", ["Missing", "int[str]", "pytest.Missing", "the user's id"])
def test_an_annotation_that_cannot_be_evaluated_is_harmless(annotation):
    def flow(value): ...

    flow.__annotations__ = {"value": annotation, "return": annotation}
    assert entrypoint()(flow).get_input_jsonschema() == {"title": "flowInput"}


@pytest.mark.parametrize(
    ("declare", "error", "says"),
    [
        (lambda: entrypoint(same), TypeError, "needs parentheses"),
        (lambda: entrypoint(timeout=1)(same), ValueError, "sync function"),
        (lambda: entrypoint(checkpointer="redis://")(same), TypeError, "checkpointer cannot be a str"),
        (lambda: entrypoint(checkpointer=InMemorySaver)(same), TypeError, "Pass an instance"),
        (lambda: entrypoint(store={})(same), TypeError, "store cannot be a dict"),
        (lambda: task("name"), TypeError, "by keyword"),
        (lambda: task(timeout=TimeoutPolicy(idle_timeout=1))(same), ValueError, "sync function"),
        (lambda: task(retry_policy=3)(same), TypeError, "Use RetryPolicy"),
        (lambda: task(cache_policy=True)(same), TypeError, "Use CachePolicy"),
        (lambda: task(name="")(same), ValueError, "not empty"),
        (lambda: task(retries=3)(same), TypeError, "retries"),
        (lambda: RetryPolicy(max_attempts=0), ValueError, "max_attempts"),
        (lambda: RetryPolicy(initial_interval=-1), ValueError, "initial_interval"),
        (lambda: RetryPolicy(max_interval=float("nan")), ValueError, "max_interval"),
        (lambda: RetryPolicy(backoff_factor=0), ValueError, "backoff_factor"),
        (lambda: RetryPolicy(retry_on=[KeyError, "ValueError"]), TypeError, "retry_on"),
        (lambda: RetryPolicy(retry_on=KeyError()), TypeError, "retry_on"),
        (lambda: RetryPolicy()._replace(max_attempts=1.5), TypeError, "max_attempts"),
        (lambda: CachePolicy(ttl=0), ValueError, "ttl"),
        (lambda: CachePolicy(key_func="id"), TypeError, "key_func"),
        (lambda: TimeoutPolicy(run_timeout="1s"), TypeError, "run_timeout"),
        (lambda: TimeoutPolicy(idle_timeout=timedelta()), ValueError, "idle_timeout"),
        (lambda: TimeoutPolicy(refresh_on="write"), ValueError, "refresh_on"),
        (lambda: Limit("api"), ValueError, "limits nothing"),
        (lambda: InMemorySaver(ttl=-1), ValueError, "ttl"),
        (lambda: Command(update={"a": 1}), TypeError, "update_state"),
        (lambda: Command(resume=1, goto="node"), TypeError, "only resume="),
    ],
)
def test_bad_options_are_refused_at_declaration(declare, error, says):
    with pytest.raises(error, match=says):
        declare()


def test_former_option_names_work_with_a_warning():
    policy = RetryPolicy()._replace(max_attempts=7)
    with pytest.warns(DeprecationWarning, match="is deprecated") as warned:
        made = task(retry=policy, local=True)(same)
        graph = entrypoint(retry=policy, config_schema=dict)(same)
    assert (made.retry_policy, graph.retry_policy, graph.context_schema) == ((policy,), (policy,), dict)
    assert [each.filename for each in warned] == [__file__] * 3
    assert RetryPolicy(**policy._asdict()) == policy


def test_a_runtime_can_be_made_for_a_unit_test():
    assert Runtime[str](context="a").override(previous=1).context == "a"


def test_two_tasks_with_one_identity_are_refused():
    task(name="twin")(same)
    task(name="twin")(same)  # the same declaration again is the same task
    with pytest.raises(ValueError, match=r"Two tasks have the identity '.*same:twin'.*name="):
        task(name="twin", retry_policy=RetryPolicy())(same)


def test_a_reloaded_module_declares_its_tasks_again():
    reload = "import importlib, tests.flows.basic as basic; print(importlib.reload(basic).echo)"
    assert run_python(reload) == "<task tests.flows.basic.echo>\n"


def test_a_task_cannot_be_called_outside_an_entrypoint():
    with pytest.raises(RuntimeError, match="'echo' was called outside an entrypoint"):
        echo(1)


def test_a_closure_runs_embedded_or_locally_but_is_not_sent_to_workers(mode):
    offset = 10

    def add(number):
        return number + offset

    assert entrypoint()(lambda number: task(add, local=True)(number).result()).invoke(1) == 11
    sent = entrypoint()(lambda number: task(add)(number).result())
    if mode == "embedded":
        assert sent.invoke(1) == 11
    else:
        with pytest.raises(UnknownTaskError, match=r"<locals>\.add.*closure.*local=True"):
            sent.invoke(1)


def test_without_a_checkpointer_nothing_is_kept(distributed, thread):
    flow = entrypoint()(lambda value, previous: interrupt("?") if value == "ask" else [previous, value])
    assert [flow.invoke(number, thread) for number in (1, 2)] == [[None, 1], [None, 2]]
    for input in ("ask", Command(resume=1)):
        with pytest.raises(RuntimeError, match="checkpointer"):
            flow.invoke(input, thread)
    with pytest.raises(ValueError, match="no checkpointer"):
        flow.get_state(thread)
    with pytest.raises(EmptyInputError):
        flow.invoke(None)


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"interrupt_before": ["same"]}, NotImplementedError, r"Call interrupt\(\)"),
        ({"output_keys": "a"}, NotImplementedError, "output_keys"),
        ({"checkpoint_during": False}, NotImplementedError, "durability"),
        ({"stream_mod": "values"}, TypeError, "stream_mod"),
        ({"stream_mode": "tools"}, ValueError, "no stream_mode 'tools'"),
        ({"durability": "never"}, ValueError, "durability"),
        ({"version": "v3"}, ValueError, "version"),
        ({"config": "thread-1"}, TypeError, "config must be a dict"),
        ({"config": {"configurable": "thread-1"}}, TypeError, "'configurable'. must be a dict"),
        ({"config": {"max_concurrency": 0}}, ValueError, "max_concurrency"),
    ],
)
def test_bad_options_of_a_run_are_refused_before_it_starts(options, error, says):
    flow = entrypoint()(lambda value: pytest.fail("It ran."))
    with pytest.raises(error, match=says):
        flow.invoke(1, **options)
    with pytest.raises(error, match=says):
        list(flow.stream(1, **options))


def test_langgraph_methods_that_are_left_out_say_so():
    with pytest.raises(AttributeError, match=r"astream_events is not supported.*astream\(\)"):
        entrypoint()(same).astream_events(1)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="older versions evaluate annotations as they define a function")
def test_annotation_may_name_what_only_type_checkers_import(embedded):
    @task
    def thread_of(order: Order, config: RunnableConfig = None) -> Receipt:  # noqa: F821
        return config["configurable"]["thread_id"]

    @entrypoint()
    def flow(order: Order) -> Receipt:  # noqa: F821
        return thread_of(order).result()

    assert flow.invoke(0, {"configurable": {"thread_id": "7"}}) == "7"
