"""The dashboard's guards and pages, without a browser."""

import html
import re

import pytest

from funcgraph_dist.dashboard.pages import create_app
from funcgraph_dist.dashboard.timeline import Timeline
from funcgraph_dist.operations.run_view import Attempt, Call, RunView
from tests.cli.test_cli import funcgraph
from tests.flows import cli as flows
from tests.harness import new_thread, unique

TOKEN = "a-token-for-the-tests"


@pytest.fixture
def stranger(distributed):
    return create_app(TOKEN).test_client()


@pytest.fixture
def client(distributed):
    client = create_app(TOKEN).test_client()
    assert client.get("/", query_string={"token": TOKEN}).location == "/"
    return client


def paused(flow, thread, input=0, **options):
    """The run's page, and a form that answers its question."""
    (question,) = flow.invoke(input, thread, **options)["__interrupt__"]
    return f"/runs/{flow.attach(thread).id}", {"action": "answer", "question": question.id, "answer": "7"}


def test_everything_but_health_needs_the_token(stranger, thread):
    page, form = paused(flows.wants_a_number, thread)
    for path in ("/", "/workers", "/metrics", page, "/?token=wrong", "/?token=", "/?token=é"):
        assert stranger.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert stranger.post(page, data=form).status_code == 401
    assert flows.wants_a_number.attach(thread).status == "paused"
    assert stranger.get("/healthz").json == {"ok": True}
    assert "funcgraph_" in stranger.get("/metrics", headers={"Authorization": f"Bearer {TOKEN}"}).text


def test_signing_in_keeps_the_token_out_of_the_cookie(stranger):
    response = stranger.post("/workers", data={"token": TOKEN})
    assert response.location == "/workers"
    assert "HttpOnly" in response.headers["Set-Cookie"]
    assert TOKEN not in response.headers["Set-Cookie"]
    assert stranger.get("/workers").status_code == 200
    assert stranger.post("/?thread=a%26b", data={"token": TOKEN}).location == "/?thread=a%26b"
    assert stranger.get(f"/?status=paused&token={TOKEN}").location == "/?status=paused"
    assert stranger.get(f"/%09/other.example?token={TOKEN}").location == "/%09/other.example"


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
    ],
)
def test_cross_site_posts_are_refused(client, thread, headers):
    page, form = paused(flows.wants_a_number, thread)
    assert client.post(page, data=form, headers=headers).status_code == 403
    assert flows.wants_a_number.attach(thread).status == "paused"


def test_without_a_token_only_loopback_is_served(distributed):
    client = create_app(None).test_client()
    assert client.get("/", headers={"Host": "127.0.0.1:8765"}).status_code == 200
    assert client.get("/", headers={"Host": "rebound.example"}).status_code == 403
    assert "Drop --no-token" in funcgraph("dashboard", "--host", "0.0.0.0", "--no-token", code=2).stderr


def test_a_short_token_or_a_taken_port_is_refused(distributed, monkeypatch):
    assert "Choose another --port" in funcgraph("dashboard", "--port", distributed.redis.port, code=2).stderr
    monkeypatch.setenv("FUNCGRAPH_DASHBOARD_TOKEN", "short")
    assert "16 characters" in funcgraph("dashboard", "--port", 0, code=2).stderr


def test_a_bad_answer_is_kept_but_the_context_is_never_shown(client):
    thread = new_thread(region="secret-region")
    page, form = paused(flows.uses_context, thread, context={"key": "secret-key"})
    refused = client.post(page, data=form | {"answer": "[1,\n oops]", "context": '{"key": "secret-typed"}'})
    assert refused.status_code == 400
    assert "line 2, column 2" in refused.text
    assert " oops]</textarea>" in refused.text
    malformed = client.post(page, data=form | {"context": '{"key": secret-typed}'})
    assert "The context is not valid JSON" in malformed.text
    assert "secret" not in refused.text + malformed.text

    assert "This run needs again: <code>context, context.key, configurable.region<" in refused.text
    lacking = client.post(page, data=form | {"context": '{"key": "abc"}'})
    assert (lacking.status_code, "was given configurable.region," in lacking.text) == (409, True)
    assert "must be a JSON object" in client.post(page, data=form | {"config": "[]"}).text
    assert client.post(page, data=form | {"context": '{"key": "abc"}', "without": "on"}).status_code == 303
    assert flows.uses_context.attach(thread).result(30) == [3, None]
    assert client.post(page, data=form).status_code == 409


def test_a_form_takes_config(client):
    page, form = paused(flows.reports_what_it_has, thread := new_thread(region="eu"))
    assert client.post(page, data=form | {"config": '{"configurable": {"region": "us"}}'}).status_code == 303
    assert flows.reports_what_it_has.attach(thread).result(30)["own"] == {"region": "us"}


@pytest.mark.parametrize(
    ("typed", "format", "text"), [("no", "json", "no"), ('"no"', "json", "no"), (" False\r\n", "text", " False\n")]
)
def test_text_that_reads_as_no_is_sent_only_when_that_is_meant(client, thread, typed, format, text):
    page, form = paused(flows.gives_its_answer, thread)
    form |= {"answer": typed, "format": format}
    assert "Send false" in client.post(page, data=form).text
    assert flows.gives_its_answer.attach(thread).status == "paused"
    assert client.post(page, data=form | {"as_text": "1"}).status_code == 303
    assert flows.gives_its_answer.attach(thread).result(30) == [text]


def test_a_schema_that_asks_for_text_settles_it(client, thread):
    page, form = paused(flows.gives_its_answer, thread, {"type": "string"})
    assert ">Yes<" not in client.get(page).text
    assert client.post(page, data=form | {"answer": "no", "format": "text"}).status_code == 303
    assert flows.gives_its_answer.attach(thread).result(30) == ["no"]


def test_any_text_can_be_shown(client):
    thread = {"configurable": {"thread_id": f"{unique()}\ud800\u202e<b>"}}
    page, _ = paused(flows.order, thread, f"{unique()}\ud800\u202e<b>")
    for path in (page, "/"):
        assert r"\ud800\u202e&lt;b&gt;" in client.get(path).text


def test_a_large_run_leads_with_its_failure_and_pages_through_the_rest(client, thread, log):
    with pytest.raises(ValueError, match="the last one"):
        flows.wide.invoke({"calls": 250, "log": log.path}, thread)
    page = client.get("/", query_string={"thread": thread["configurable"]["thread_id"]}).location

    def calls(**query):
        return re.findall(r'id="call-\w+\.(\d+)"', client.get(page, query_string=query).text)

    assert (len(calls()), calls()[-1]) == (200, "250")
    assert calls(page=1) + calls(page=2) == [str(n) for n in range(251)]
    assert calls(status="failed") == ["250"]


@pytest.mark.parametrize(
    ("path", "code", "message"),
    [
        ("/runs/abc", 404, "no thread or run 'abc'"),
        ("/?status=odd", 400, "No run has the status 'odd'"),
        ("/?cursor=x", 400, "not a cursor"),
    ],
)
def test_bad_addresses_say_why(client, path, code, message):
    response = client.get(path)
    assert response.status_code == code
    assert message in html.unescape(response.text)


def test_pages_fail_at_once_while_redis_is_away(fleet):
    client = create_app(None).test_client()
    assert client.get("/").status_code == 200
    fleet.redis.stop()
    assert [client.get(path).status_code for path in ("/healthz", "/", "/workers", "/runs/a")] == [503] * 4
    fleet.redis.start()
    assert client.get("/healthz").status_code == 200


def test_the_timeline_folds_a_long_pause():
    day = 86_400_000
    before = Call("a.0", "call", "t", "done", [Attempt("done", "w", 1000, 1250, 2000)])
    after = Call("a.1", "call", "t", "done", [Attempt("done", "w", day, day, day + 1000)])
    timeline = Timeline(RunView("r", "t", "f", "done", 1000, day + 1000, {}, calls=[before, after]), [])
    (queued, ran), (gap,) = timeline.bars(before), timeline.gaps
    assert (queued.x, 3 * queued.width) == pytest.approx((0, ran.width), abs=0.05)
    assert (gap.ms, gap.width < 10) == (day - 2000, True)
    assert timeline.bars(after)[1].width == pytest.approx(queued.width + ran.width, abs=0.05)
