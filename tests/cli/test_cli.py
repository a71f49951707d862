"""The `funcgraph` command, on the shared fleet. Most tests call it in this process, which is quicker than a new one."""

import json
import re
import shlex
import signal
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from funcgraph_dist import Command, InMemorySaver, RedisSaver, ReplayError, entrypoint, interrupt
from funcgraph_dist.cli import main
from tests.flows import cli as flows
from tests.harness import Process, Python, new_thread, run_python, unique, wait_for

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e[/bold]:smile:\r"
# A shell's background jobs, which these tests may be, start with Ctrl-C ignored.
IN_THE_FOREGROUND = "import signal; signal.signal(2, signal.default_int_handler); import funcgraph_dist.cli.__main__"


def funcgraph(*args, code=0, input=None):
    result = CliRunner().invoke(main, [str(each) for each in args], input=input, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def as_json(*args, **options):
    return json.loads(funcgraph(*args, "--json", **options).stdout)


def name_of(config):
    return config["configurable"]["thread_id"]


def test_help_loads_no_server_library():
    loaded = run_python("""
        import sys
        from funcgraph_dist.cli import main
        main(["--help"], standalone_mode=False)
        print(sorted({"celery", "kombu", "flask", "fakeredis", "watchfiles"} & set(sys.modules)))
    """)
    assert "doctor" in loaded
    assert loaded.endswith("[]\n")


# run


def test_run_prints_only_the_result_and_counts_calls(mode):
    result = funcgraph("run", "tests.flows.cli:unsaved", "[1, 2, 3]")
    assert result.stdout == "12\n"
    assert "chatter" in result.stderr
    assert "3 done, 0 running, 0 retrying" in result.stderr


def test_run_asks_until_the_answer_is_json(distributed):
    item = unique()
    result = funcgraph("run", "tests.flows.cli:order", json.dumps(item), "--json", input="oops\nFalse\nfalse\n")
    assert json.loads(result.stdout)["output"] == {
        "receipt": {"__class__": "tests.flows.cli.Receipt", "item": item, "cents": 250},
        "approved": False,
    }
    assert "The answer is not valid JSON" in result.stderr
    assert "Did you mean false?" in result.stderr
    assert "7 done" in result.stderr


def test_run_asks_again_when_the_schema_refuses_the_answer(distributed):
    result = funcgraph("run", "tests.flows.cli:wants_a_number", "0", input='"many"\n7\n')
    assert result.stdout == "7\n"
    assert "The answer was refused" in result.stderr


def test_run_stays_paused_when_its_input_ends(distributed, thread):
    report = as_json("run", "tests.flows.cli:two_questions", "0", "--thread", name_of(thread), input="1\n", code=3)
    assert [each["value"] for each in report["questions"]] in (["first?"], ["second?"])
    assert len(flows.two_questions.get_state(thread).interrupts) == 1


def test_run_shows_the_users_frames_of_a_failure_and_null_carries_on(distributed, thread, log):
    job = json.dumps({"log": log.path, "message": "broken"})
    error = funcgraph("run", "tests.flows.cli:fragile", job, "--thread", name_of(thread), code=1).stderr
    assert re.findall(r'File ".*", line \d+, in (\w+)', error) == ["fragile", "fail_once"]
    assert "ValueError: broken" in error
    assert funcgraph("run", "tests.flows.cli:fragile", "null", "--thread", name_of(thread)).stdout == "mended\n"


def test_the_bar_counts_running_and_retrying_calls_and_ctrl_c_frees_the_thread(distributed, thread, log):
    command = ["run", "tests.flows.cli:busy", json.dumps(log.path), "--thread", name_of(thread)]
    with Process() as process:
        env = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"}
        process.launch([sys.executable, "-c", IN_THE_FOREGROUND, *command], env)
        process.wait_until(lambda: "1 done, 1 running, 1 retrying" in process.output(), "the bar showed the calls")
        process.signal(signal.SIGINT)
        assert process.wait() == 130
        assert "failed" not in process.output()
    log.add("go")
    assert as_json("cancel", name_of(thread))["status"] == "failed"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_input_from_a_file(embedded, tmp_path, encoding):
    (tmp_path / "in.json").write_bytes('{\r\n"name": "Zoë"\r\n}'.encode(encoding))
    assert as_json("run", "tests.flows.cli:echo", f"@{tmp_path}/in.json")["output"] == {"name": "Zoë"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{\n"a": 1\n"b": 2}', "line 3, column 1: Expecting ',' delimiter"),
        (b'{\n"a": "Zo\xeb"}', "line 2 is not UTF-8"),
        (b'{"a": 1, "a": 2}', "the key 'a' twice"),
        (b"[" * 100_000, "nested too deeply"),
        (b"ship", "Text needs double quotes"),
        (b"no", "write true or false without quotes"),
        (b'{"a": True}', "the bare words are true, false and null"),
        (b"", "It is empty"),
        (b"[1,", "It is cut short"),
        (b"```json\n1\n```", "Remove the code fence"),
        (b"[\n1 // one\n]", "line 2, column 3: Expecting ',' delimiter, at '// one'. JSON has no comments"),
        (b'{"a": 1,\n}', " comma "),
    ],
    ids=["comma", "latin-1", "twice", "deep", "bare", "no", "python", "empty", "cut", "fence", "comment", "trailing"],
)
def test_malformed_input_names_the_cause(embedded, data, message):
    assert message in funcgraph("run", "tests.flows.cli:echo", "@-", input=data, code=2).stderr


@pytest.mark.parametrize(
    ("target", "input", "message"),
    [
        ("flows.py", "1", "as in shop.orders:checkout"),
        ("no_such_module:flow", "1", "There is no module 'no_such_module'"),
        ("tests.flows.cli:double", "1", "It has: crowd, inner, unsaved"),
        ("tests.flows.cli:echo", "@missing.json", "Cannot read 'missing.json'"),
        ("tests.flows.cli:echo", "null", "nothing to resume"),
    ],
)
def test_run_refuses(embedded, target, input, message):
    assert message in funcgraph("run", target, input, code=2).stderr


@pytest.mark.parametrize("command", ["run tests.flows.cli:echo 1", "resume thread 1", "retry thread"])
@pytest.mark.parametrize(
    ("config", "message"),
    [("[]", "must be a JSON object"), ('{"configurable": 3}', "must be a dict"), ('{"max_concurrency": "x"}', "whole")],
)
def test_a_bad_config_is_bad_input(embedded, command, config, message):
    assert message in funcgraph(*command.split(), "--config", config, code=2).stderr


# show and runs


def test_show_gives_the_tree_without_the_users_modules(distributed, thread):
    flows.order.invoke(item := unique(), thread)
    printed = run_python(
        """
        import sys
        from funcgraph_dist.cli import main
        main(["show", sys.argv[1], "--json"], standalone_mode=False)
        assert not [name for name in sys.modules if name.startswith("tests")]
        """,
        name_of(thread),
    )
    run = json.loads(printed)
    assert [(call["depth"], call["task"].rpartition(".")[2], call["status"]) for call in run["calls"]] == [
        (0, "double_both", "done"),
        (1, "double", "done"),
        (1, "double", "done"),
        (0, "inner", "done"),
        (1, "double", "done"),
        (0, "price", "done"),
        (0, "price", "cached"),
        (0, "flaky", "done"),
        (0, "interrupt", "paused"),
    ]
    flaky = run["calls"][-2]
    first, second = flaky["attempts"]
    assert flaky["result"] == {"__class__": "tests.flows.cli.Receipt", "item": item, "cents": 250}
    assert (first["outcome"], first["error"]["message"], second["outcome"]) == ("failed", f"no line for {item}", "done")
    assert {first["worker"], second["worker"]} <= {worker.name for worker in distributed.workers}
    assert first["queued"] <= first["started"] <= first["ended"] < second["queued"] <= second["ended"]
    assert [each["value"] for each in run["questions"]] == [{"approve": item}]

    shown = funcgraph("show", run["id"]).stdout
    assert re.search(r"paused after \S+ m?s, \S+ m?s ago", shown)
    assert "│ double(2) → 4" in shown
    assert f"attempt 1 on {first['worker']}: ConnectionError: no line for {item}" in shown
    assert f"funcgraph resume {name_of(thread)} ANSWER" in shown
    short_id = re.search(r"^flaky.* (\S+) *$", shown, re.MULTILINE)[1]
    assert "raise ConnectionError" in funcgraph("show", name_of(thread), "--call", short_id).stdout


def test_show_says_why_each_call_waits(distributed, thread, log):
    run = flows.stuck.start(log.path, thread)
    try:
        log.wait_for("held", 2)
        wait_for(lambda: as_json("show", run.id)["counts"] == {"done": 1, "running": 3, "queued": 3, "delayed": 1})
        shown = as_json("show", run.id)
        reasons = [(call["task"].rpartition(".")[2], call["waiting_for"]) for call in shown["calls"]]
        rate, _, seconds = reasons[3][1].partition(", which allows the next in ")
        assert 3500 < float(seconds.removesuffix(" s)").replace(",", "")) <= 3600
        assert [*reasons[:3], ("hourly", rate), *reasons[4:]] == [
            ("hourly", None),
            ("hold_permit", None),
            ("hold_permit", f"a permit of the Limit 'cli-one' (1 of 1 in use: 1 by hold_permit in run {run.id})"),
            ("hourly", "the rate of the Limit 'cli-hourly' (1 per 3600 s"),
            ("unserved", "a worker on the queue 'cli-nowhere', which has none: start one with -Q cli-nowhere"),
            ("backs_off", "its next attempt"),
            ("holds_a_child", "1 call that it made"),
            ("hold", None),
            ("sleep", "the end of a sleep"),
        ]
        assert "1 call of hold, running" in shown["waiting_for"]
        assert "waiting for its next attempt, in 1 min" in funcgraph("show", run.id).stdout
        assert "-Q cli-nowhere" in funcgraph("doctor", code=1).stdout
        assert "still busy" in funcgraph("retry", run.id, code=5).stderr
        assert as_json("cancel", name_of(thread))["status"] == "cancelled"
    finally:
        run.cancel()
        log.add("go")


def test_show_of_a_large_run_leads_with_what_went_wrong(distributed, thread, log):
    with pytest.raises(ValueError, match="the last one"):
        flows.wide.invoke({"calls": 100, "log": log.path}, thread)
    shown = funcgraph("show", name_of(thread), "--limit", 3).stdout
    assert re.search(r"^fail_once.* failed", shown, re.MULTILINE)
    assert "and 98 more" in shown
    assert len(as_json("show", name_of(thread))["calls"]) == 101


def test_a_large_value_is_shown_only_when_its_call_is_asked_for(distributed, thread):
    flows.order.invoke(item := unique() * 1000, thread)
    call = as_json("show", name_of(thread))["calls"][5]
    assert call["args"][0]["__class__"] == "LargeValue"
    assert as_json("show", name_of(thread), "--call", call["id"])["args"] == [item]


def test_users_text_is_never_a_terminal_code(distributed, log):
    name = f"{unique()}{HOSTILE}"
    job = json.dumps({"log": log.path, "message": HOSTILE})
    outputs = [
        funcgraph("run", "tests.flows.cli:fragile", job, "--thread", name, code=1).output,
        funcgraph("show", name).output,
        funcgraph("runs").output,
        funcgraph("run", "tests.flows.cli:echo", json.dumps(HOSTILE + "\ud800")).output,
    ]
    for output in outputs:
        assert r"\x1b]0;title\x07\x1b[2J\x9b31m\u202e[/bold]:smile:\r" in output
        assert output.replace("\n", "").isprintable()


def test_runs_filters_and_pages(distributed):
    since, threads = time.strftime("%Y-%m-%dT%H:%M:%S"), [new_thread() for _ in range(3)]
    for each in threads:
        flows.wants_a_number.invoke(0, each)
    flows.echo.invoke(1, new_thread())
    filters = ["runs", "--entrypoint", "tests.flows.cli.wants_a_number", "--status", "paused", "--since", since]
    first = as_json(*filters, "--limit", 2)
    second = as_json(*filters, "--limit", 1, "--cursor", first["cursor"])
    assert [run["thread_id"] for run in first["runs"] + second["runs"]] == [name_of(each) for each in threads[::-1]]
    assert first["runs"][0]["id"] in funcgraph(*filters).stdout
    assert "in full" in funcgraph("runs", "--entrypoint", "wants_a_number").stdout
    assert "No runs match" in funcgraph("runs", "--until", "2001-01-01").stdout


# resume, retry, cancel and delete


def test_resume_hands_the_run_to_workers_and_keeps_its_ttl(distributed, thread):
    flows.order.invoke(unique(), thread)
    assert "paused at a question" in funcgraph("retry", name_of(thread), code=5).stderr
    assert as_json("resume", name_of(thread), "null", "--wait")["output"]["approved"] is None
    assert as_json("show", name_of(thread))["body"]["attempts"][0]["worker"].endswith("@test")
    assert distributed.redis.client.zscore("{funcgraph}:timers", f"thread main:{name_of(thread)}")
    for command in (["resume", name_of(thread), "1"], ["retry", name_of(thread)], ["cancel", name_of(thread)]):
        assert "done" in funcgraph(*command, code=5).stderr


def test_resume_answers_one_of_several_questions(distributed, thread):
    first, second = sorted(flows.two_questions.invoke(0, thread)["__interrupt__"], key=lambda each: each.value)
    assert first.id in funcgraph("resume", name_of(thread), "1", code=2).stderr
    assert "first?" in funcgraph("resume", name_of(thread), "2", "--id", second.id, "--wait", code=3).stdout
    assert "answered" in funcgraph("resume", name_of(thread), "9", "--id", second.id, code=5).stderr
    assert as_json("resume", name_of(thread), "1", "--wait")["output"] == [1, 2]


def test_context_and_config_reach_the_run_and_are_never_shown(distributed):
    thread = new_thread(region="secret-region") | {"metadata": {"key": "secret-metadata"}}
    flows.uses_context.invoke(0, thread, context={"key": "secret-key"})
    assert "secret" not in funcgraph("show", name_of(thread), "--json").output
    options = ["--context", '{"key": "12345"}', "--config", '{"configurable": {"region": "eu"}}', "--wait"]
    assert as_json("resume", name_of(thread), "true", *options)["output"] == [5, "eu"]


@pytest.mark.parametrize("command", ["resume {} true", "run tests.flows.cli:reports_what_it_has null --thread {}"])
def test_what_a_resume_lacks_is_named_with_the_flags_that_go_on_without(distributed, command):
    thread = new_thread(region="eu")
    flows.reports_what_it_has.invoke(0, thread, context={"env": "staging"})
    assert as_json("show", name_of(thread))["needs"] == ["context", "context.env", "configurable.region"]
    assert "context.env, configurable.region" in funcgraph("show", name_of(thread)).stdout
    command = [*command.format(name_of(thread)).split(), "--context", '{"env": "staging"}']
    flags = funcgraph(*command, code=5).stderr.rpartition("go on without:")[2].split()
    assert flags == ["--without", "configurable.region"]
    funcgraph(*command, *flags, input="true\n")
    result = flows.reports_what_it_has.attach(thread).result(30)
    assert (result["context"], result["own"]) == ({"env": "staging"}, {})


@pytest.mark.parametrize("text", ["no", " No. ", "FALSE", "'no'", '"false"', "null", "yes", "0"])
def test_resume_sends_text_that_reads_as_a_choice_only_when_told_to(distributed, thread, text):
    flows.gives_its_answer.invoke(0, thread)
    assert "Did you mean" in funcgraph("resume", name_of(thread), json.dumps(text), code=2).stderr
    assert as_json("resume", name_of(thread), json.dumps(text), "--text", "--wait")["output"] == [text]


@pytest.mark.parametrize(
    ("schema", "typed", "answer"),
    [
        (0, '"no"\nfalse\n', False),
        (0, "no\nno\nfalse\n", False),
        (0, '"no"\ntext\n', "no"),
        (0, '"no rush"\n', "no rush"),
        ({"type": "string"}, '"no"\n', "no"),
        ({"enum": ["yes", "no"]}, "no\n", "no"),
        ({"anyOf": [{"type": "string"}, {"type": "boolean"}]}, '"no"\nfalse\n', False),
    ],
)
def test_the_prompt_asks_which_is_meant_unless_the_schema_says(embedded, schema, typed, answer):
    assert as_json("run", "tests.flows.cli:gives_its_answer", json.dumps(schema), input=typed)["output"] == [answer]


@pytest.mark.parametrize("way", ["invoke", "start", "command"])
def test_a_renamed_entrypoint_resumes_through_its_alias(distributed, thread, log, way):
    before_the_deploy = """
        import sys
        from funcgraph_dist import RedisSaver, entrypoint, interrupt
        from tests.flows.basic import logged
        from tests.harness import Log

        def old_name(path):
            return [logged(Log(path), "once").result(), interrupt("Go on?")]

        flow = entrypoint(checkpointer=RedisSaver())(old_name)
        flow.identity = "gone.old_name"
        flow.invoke(sys.argv[1], {"thread_id": sys.argv[2]})
    """
    run_python(before_the_deploy, log.path, name_of(thread))
    with pytest.raises(ReplayError, match=r"aliases=\['gone\.old_name'\]"):
        flows.echo.invoke(Command(resume=True), thread)
    if way == "command":
        run_python("from funcgraph_dist.cli import main; main()", "resume", name_of(thread), "true")
    else:
        getattr(flows.new_name, way)(Command(resume=True), thread)
    assert flows.new_name.attach(thread).result(30) == ["once", True]
    assert log.count("once") == 1


def test_retry_runs_only_what_failed(distributed, thread, log):
    with pytest.raises(ValueError, match="broken"):
        flows.fragile.invoke({"log": log.path, "message": "broken"}, thread)
    assert funcgraph("retry", name_of(thread), "--wait").stdout == "mended\n"
    attempts = [[each["outcome"] for each in call["attempts"]] for call in as_json("show", name_of(thread))["calls"]]
    assert attempts == [["done"], ["failed", "done"]]


def test_wait_says_what_the_run_is_waiting_for(distributed, thread, log):
    flows.asks_then_holds.invoke(log.path, thread)
    program = "from funcgraph_dist.cli import acting, main; acting._QUIET_SECONDS = 0.1; main()"
    with Python(program, "resume", name_of(thread), "1", "--wait") as process:
        process.wait_until(lambda: "Waiting for 1 call of hold, running" in process.output(), "it said why")
        log.add("go")
        assert process.result() == "null\n"


def test_a_replay_error_comes_with_the_option_that_gets_past_it(distributed, thread, log):
    flows.unsteady.invoke(log.path, thread)
    shown = funcgraph("resume", name_of(thread), "true", "--wait", code=3).stdout
    option = shlex.split(shown.rpartition("To set that, add:")[2].replace("CHOICE", "rerun"))
    assert as_json("resume", name_of(thread), "true", "--wait", *option)["output"] == 6


def test_an_earlier_run_cannot_be_retried(distributed, thread, log):
    with pytest.raises(ValueError, match="broken"):
        flows.fragile.invoke({"log": log.path, "message": "broken"}, thread)
    earlier = flows.fragile.attach(thread).id
    with pytest.raises(ValueError, match="again"):
        flows.fragile.invoke({"log": str(Path(log.path).with_name("other")), "message": "again"}, thread)
    assert "moved on" in funcgraph("retry", earlier, code=5).stderr
    assert flows.fragile.attach(thread).status == "failed"


@pytest.mark.parametrize(("saver", "message"), [(RedisSaver, "FUNCGRAPH_IMPORTS"), (InMemorySaver, "InMemorySaver")])
def test_resume_refuses_what_no_worker_could_carry_on(distributed, thread, saver, message):
    @entrypoint(checkpointer=saver())
    def private(_):
        return interrupt("Well?")

    private.invoke(0, thread)
    assert message in funcgraph("resume", name_of(thread), "1", code=5).stderr
    assert [each.value for each in private.get_state(thread).interrupts] == ["Well?"]


def test_delete_needs_consent(distributed, thread):
    flows.echo.invoke(1, thread)
    assert "--yes" in funcgraph("delete", name_of(thread), code=5).stderr
    assert as_json("delete", name_of(thread), "--yes") == {"thread_id": name_of(thread), "deleted": True}
    assert "There is no thread or run" in funcgraph("show", name_of(thread), code=4).stderr


@pytest.mark.parametrize("command", ["runs", "workers", "doctor", "show x", "cancel x"])
def test_looking_needs_a_real_redis(embedded, command):
    assert "FUNCGRAPH_REDIS_URL" in funcgraph(*command.split(), code=6).stderr
