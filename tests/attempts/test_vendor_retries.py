"""What the default retry policy makes of real clients' errors, and what a Retry-After holds up.

The large SDKs are not in the test extra, so their cases are skipped until they are installed:
`pip install openai anthropic aiohttp botocore google-api-core google-genai`.
"""

import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from funcgraph_dist import RetryPolicy, entrypoint
from funcgraph_dist.calls.policies import retry_delay
from tests.flows import policies, vendors
from tests.flows.faults import later
from tests.flows.policies import quick
from tests.harness import PATIENCE, free_port, unique, wait_for

RAISING_FOR_STATUS = [name for name in vendors.CLIENTS if name != "urllib3"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        vendor = self.server
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        vendor.times.append(time.time())
        status, headers = vendor.answers.pop(0) if len(vendor.answers) > 1 else vendor.answers[0]
        if status == "silence":
            vendor.is_over.wait(PATIENCE)
        if isinstance(status, int):
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", "Content-Length": "2", **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"{}")

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def vendor():
    """It gives its `answers` in turn, repeats the last, and keeps the `times` of the requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.times, server.is_over = f"http://127.0.0.1:{server.server_port}", [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.is_over.set()
        server.shutdown()


def error_of(client, url, **options):
    pytest.importorskip(client)
    try:
        vendors.send(client, url, **options)
    except Exception as error:
        return error
    pytest.fail(f"{client} raised nothing.")


def delay_after(error, **options):
    return retry_delay([RetryPolicy(**{"initial_interval": 1, "jitter": False} | options)], error, 1)


def refusal(status=429, headers=None):
    error = Exception()
    error.response = SimpleNamespace(status_code=status, headers=headers)
    return error


@pytest.mark.parametrize("client", RAISING_FOR_STATUS)
def test_only_a_status_that_may_pass_is_retried(vendor, client):
    expected = dict.fromkeys((400, 401, 403, 404, 422)) | dict.fromkeys((408, 409, 429, 500, 503, 529), 1)
    vendor.answers = [(status, {}) for status in expected]
    assert {status: delay_after(error_of(client, vendor.url)) for status in expected} == expected


@pytest.mark.parametrize("client", RAISING_FOR_STATUS)
def test_retry_after_is_read_from_each_client(vendor, client):
    vendor.answers = [(429, {"Retry-After": "8"})]
    assert delay_after(error_of(client, vendor.url)) == 8


@pytest.mark.parametrize("client", vendors.CLIENTS)
def test_a_refused_dropped_or_silent_connection_is_retried(vendor, client):
    vendor.answers = [("hang up", {}), ("silence", {})]
    errors = [error_of(client, url, timeout=0.2) for url in (f"http://127.0.0.1:{free_port()}", *[vendor.url] * 2)]
    assert [delay_after(error) for error in errors] == [1, 1, 1], errors


@pytest.mark.parametrize("client", ["requests", "urllib.request"])
def test_a_bad_url_is_not_retried(client):
    assert delay_after(error_of(client, "nonsense://127.0.0.1")) is None


@pytest.mark.parametrize("client", RAISING_FOR_STATUS)
@pytest.mark.parametrize(("status", "requests"), [(401, 1), (503, 4)])
def test_a_task_and_its_caller_judge_an_error_alike(embedded, vendor, client, status, requests):
    vendor.answers = [(status, {})]
    kind = type(error_of(client, vendor.url))
    vendor.times.clear()
    with pytest.raises(kind):
        entrypoint(retry_policy=quick(max_attempts=2))(lambda _: vendors.ask(client, vendor.url).result()).invoke(0)
    assert len(vendor.times) == requests


@pytest.mark.parametrize(
    ("headers", "delay"),
    [
        ({"retry-after": " 2.5 "}, 2.5),
        ({"RETRY-AFTER": 8}, 8),
        ({"Retry-After": "8", "retry-after-ms": "7500"}, 7.5),
        ({"Retry-After": "8", "retry-after-ms": "nan"}, 8),
        ({"Retry-After": "200"}, 200),
        ({"Retry-After": "1e300"}, 300),
        ({"Retry-After": "Fri, 31 Dec 9999 23:59:59 GMT"}, 300),
        *[({"Retry-After": text}, 1) for text in ("0.2", "", "soon", "nan", "inf", "-5", None, formatdate(0))],
        *[(headers, 1) for headers in (None, 7, "Retry-After: 8", {1: 2})],
    ],
)
def test_the_delay_is_the_longer_of_the_backoff_and_a_bounded_retry_after(headers, delay):
    assert delay_after(refusal(headers=headers)) == delay


@pytest.mark.parametrize("spell", [lambda at: formatdate(at, usegmt=True), lambda at: time.asctime(time.gmtime(at))])
def test_retry_after_may_be_a_date(spell):
    assert 50 < delay_after(refusal(headers={"Retry-After": spell(time.time() + 60)})) <= 60


def test_retry_after_holds_for_any_retry_on_and_adds_no_attempt():
    error = refusal(403, {"Retry-After": "8"})
    assert delay_after(error, retry_on=Exception) == 8
    assert delay_after(error, retry_on=Exception, max_attempts=1) is None
    assert delay_after(error) is None


@pytest.mark.parametrize("status", [200, None, "failed", True, 1006])
def test_an_error_whose_status_names_no_failure_is_judged_by_its_class(status):
    assert delay_after(refusal(status)) == 1


def test_an_error_whose_properties_raise_is_still_retried_and_reported(embedded, log):
    class Touchy(Exception):
        status_code = response = headers = property(lambda _: 1 / 0)

    assert entrypoint()(lambda _: policies.retried(log, [Touchy(), Touchy()]).result()).invoke(0) == 3


@pytest.mark.parametrize("send", [lambda *args: vendors.ask(*args).result(), vendors.send], ids=["task", "body"])
def test_the_next_attempt_waits_for_retry_after(mode, vendor, send):
    vendor.answers = [(429, {"Retry-After": "0.4"}), (200, {})]
    entrypoint(retry_policy=quick())(lambda _: send("httpx", vendor.url)).invoke(0)
    first, second = vendor.times
    assert second - first >= 0.39


@pytest.mark.parametrize("policy", [None, quick(max_attempts=1), quick()], ids=["no policy", "gives up", "retries"])
def test_retry_after_holds_the_rate_of_its_key_for_other_runs(mode, vendor, policy):
    vendor.answers = [(429, {"Retry-After": "1.5"}), (200, {})]
    held, free = unique(), unique()

    @entrypoint()
    def others(_):
        calls = [vendors.ask_for(tenant, vendor.url) for tenant in (held, free)]
        return [call.result() for call in calls]

    @entrypoint()
    def flow(_):
        call = vendors.ask_for.with_options(retry_policy=policy)(held, vendor.url)
        wait_for(lambda: call.async_result.state in ("RETRY", "FAILURE"))
        began = later(others.invoke, 0).result(PATIENCE)
        call.exception()
        return began

    of_held, of_free = flow.invoke(0)
    assert of_held >= vendor.times[0] + 1.49
    assert of_free < of_held
