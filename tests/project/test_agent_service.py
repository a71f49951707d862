"""examples/agent_service, over HTTP on loopback."""

import json
import sys

import httpx
import pytest

from tests.harness import PATIENCE, Process, free_port, run_python, wait_for


class Api(Process):
    def __init__(self):
        super().__init__()
        self.port = free_port()
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}/reviews", timeout=PATIENCE, trust_env=False)

    def start(self):
        self.launch([sys.executable, "-m", "uvicorn", "examples.agent_service.app:app", "--port", self.port])
        self.wait_until(lambda: "Uvicorn running" in self.output(), "the API was ready")


class Reader:
    """A client that does what the example's README asks."""

    def __init__(self, api, name):
        self.api, self.name, self.seen, self.texts = api, name, [], {}

    def follow(self):
        headers = {"Last-Event-ID": self.seen[-1]["id"]} if self.seen else {}
        with self.api.http.stream("GET", f"{self.name}/events", headers=headers) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            event = {}
            for line in response.iter_lines():
                field, _, value = line.partition(": ")
                if field:
                    event[field] = json.loads(value) if field == "data" else value
                elif event:
                    self.take(event)
                    yield event
                    event = {}

    def take(self, event):
        self.seen.append(event)
        if event["event"] == "begin":
            self.texts[event["data"]["document"]] = ""
        elif event["event"] == "token":
            self.texts[event["data"]["document"]] += event["data"]["text"]

    def last(self):
        *_, event = self.follow()
        return event["event"], event["data"]


@pytest.fixture
def api(fleet):
    fleet.start_worker(include=["tests.agent_model"], wait=False)
    with Api() as api, api.http:
        api.start()
        yield api
        print(api.output())


@pytest.mark.fleet(lease_seconds=10)
def test_a_review_streams_survives_the_api_and_waits_for_approval(api, log):
    documents = {"slow": f"{log.path}|one |WAIT|two", "shaky": f"{log.path}|three |STUMBLE|four"}
    summaries = {"slow": "one two", "shaky": "three four"}
    started = api.http.put("a", json=documents)
    assert started.status_code == 202

    # A token arrives while its model is still at work, and then the API dies under an open stream.
    reader = Reader(api, "a")
    stream = reader.follow()
    next(event for event in stream if reader.texts.get("slow") == "one ")
    assert api.http.post("a/approval", json={"approved": True}).status_code == 409
    api.kill()
    with pytest.raises(httpx.TransportError):
        list(stream)
    log.add("go")
    log.wait_for("three ", times=2)
    api.start()

    assert api.http.put("a", json=documents).json() == started.json()
    assert reader.last() == ("approval", {"summaries": summaries})
    assert reader.texts == summaries
    assert [event["data"] for event in reader.seen].count({"document": "shaky", "text": "three "}) == 2
    assert reader.seen == list(Reader(api, "a").follow())

    assert api.http.get("a").json() == {"status": "paused", "result": None}
    assert api.http.post("a/approval", json={"approved": True}).status_code == 202
    assert [(event["event"], event["data"]) for event in reader.follow()] == [("done", {"published": summaries})]
    assert api.http.get("a").json() == {"status": "done", "result": {"published": summaries}}
    assert api.http.post("a/approval", json={"approved": False}).status_code == 409
    assert (log.count("one "), log.count("three ")) == (1, 2)


@pytest.mark.fleet(lease_seconds=10)
def test_refusals_failures_and_bad_requests(api, log):
    api.http.put("refused", json={"a": f"{log.path}|text"})
    wait_for(lambda: api.http.get("refused").json()["status"] == "paused")
    api.http.post("refused/approval", json={"approved": False})
    assert Reader(api, "refused").last() == ("done", {"published": {}})

    api.http.put("broken", json={"a": f"{log.path}|BREAK"})
    assert Reader(api, "broken").last() == ("failed", {"error": "ValueError"})

    assert "event: failed" in api.http.get("refused/events", headers={"Last-Event-ID": "nonsense"}).text
    assert api.http.get("unknown/events").status_code == 404
    assert api.http.put("empty", json={}).status_code == 422


def test_the_environment_chooses_the_model():
    snippet = """
        from examples.agent_service.agent import load_model

        print(load_model().invoke("Hello").text)
    """
    assert run_python(snippet, env={"AGENT_MODEL": "fake"}) == "A fake model read this.\n"
