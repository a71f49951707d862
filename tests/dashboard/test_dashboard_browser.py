"""`funcgraph dashboard` in headless Chromium. The environment variable CHROMIUM names a browser that is not on PATH."""

import os
import re
import shutil
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.flows import cli as flows
from tests.harness import PATIENCE, Process, unique

pytestmark = pytest.mark.tools

FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync"
)
HOSTILE = "</pre></textarea><img src=x onerror=\"document.title='owned'\">"

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def link(shared_fleet):
    with Process() as server:
        server.launch([sys.executable, "-m", "funcgraph_dist.cli", "dashboard", "--port", "0"], shared_fleet.env)
        server.wait_until(lambda: "token=" in server.output(), "it printed its link")
        yield re.search(r"http://127\.0\.0\.1:\S+", server.output())[0]
        assert server.terminate() == 0
        assert "Traceback" not in server.output()


@pytest.fixture(scope="module")
def browser():
    names = [os.environ.get("CHROMIUM") or "chromium", "chromium-browser", "google-chrome"]
    if not (binary := next(filter(None, map(shutil.which, names)), None)):
        pytest.fail("These tests need Chromium, which was not found. Install it, or set CHROMIUM.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=binary, args=FLAGS.split())


@pytest.fixture
def page(distributed, browser, link):
    """Signed in. It fails the test on a script error, a breach of the page's policy, or a request to another site."""
    with browser.new_context() as context:
        page, trouble, home = context.new_page(), [], link.partition("?")[0]
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("request", lambda request: request.url.startswith(home) or trouble.append(request.url))
        page.goto(link)
        assert page.url == home
        yield page
    assert [each for each in trouble if "status of 400" not in str(each)] == []  # which a refused form has


def open_thread(page, config):
    page.get_by_label("Go to a thread or run").fill(config["configurable"]["thread_id"])
    page.keyboard.press("Enter")
    return page.locator("h1 .pill")


def test_a_run_is_followed_live_and_answered(page, thread, log):
    run = flows.held.start(log.path, thread)
    log.wait_for("held")
    status = open_thread(page, thread)
    expect(page.locator("#summary")).to_contain_text("1 call of hold, running")
    page.locator(".call summary").click()
    log.add("go")
    expect(status).to_have_text("paused")
    expect(page.locator(".call[open]")).to_contain_text("done on")

    page.get_by_label("Answer", exact=True).fill("two\nlines")
    page.get_by_label("Read the answer as").select_option("text")
    page.evaluate("refresh()")
    page.get_by_role("button", name="Answer").click()
    expect(status).to_have_text("done")
    assert run.result() == "two\nlines"


@pytest.mark.parametrize(("button", "answer"), [("Yes", True), ("No", False), ("Send false", False)])
def test_buttons_send_booleans(page, thread, button, answer):
    flows.gives_its_answer.invoke(0, thread)
    status = open_thread(page, thread)
    if button == "Send false":
        page.get_by_label("Answer", exact=True).fill('"no"')
        page.get_by_text("Context and config").click()
        page.get_by_label("Context", exact=True).press("Enter")
    page.get_by_role("button", name=button, exact=True).click()
    expect(status).to_have_text("done")
    assert flows.gives_its_answer.attach(thread).result()[0] is answer


def test_text_arrives_as_typed_after_a_refusal(page, thread):
    flows.gives_its_answer.invoke(0, thread, context={"env": "staging"})
    status, typed = open_thread(page, thread), f"\ntwo\n\tlines\xa0\u202e {HOSTILE}\n"
    page.get_by_label("Answer", exact=True).fill(typed)
    page.get_by_role("button", name="Answer").click()
    expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
    page.get_by_label("Read the answer as").select_option("text")
    page.get_by_label("Go on without").check()
    page.get_by_role("button", name="Answer").click()
    expect(status).to_have_text("done")
    assert flows.gives_its_answer.attach(thread).result() == [typed]


def test_the_timeline_shows_attempts_and_text_stays_text(page):
    thread = {"configurable": {"thread_id": unique() + HOSTILE}}
    flows.order.invoke(item := HOSTILE + unique(), thread)
    page.reload()
    page.get_by_role("link", name=thread["configurable"]["thread_id"]).click()
    expect(page.locator(".question pre")).to_contain_text("<img src=x")
    flaky = page.locator(".call", has_text="flaky")
    failed, done = (flaky.locator(f"rect.{kind}").bounding_box() for kind in ("failed", "done"))
    assert failed["x"] < done["x"]
    expect(flaky.locator(".note")).to_contain_text(f"ConnectionError: no line for {item}")
    flaky.locator("summary").click()
    expect(flaky.get_by_text("raise ConnectionError")).to_be_visible()
    expect(page.locator(".call circle.cached")).to_have_count(1)
    expect(page.locator(".call circle.paused")).to_have_count(1)
    expect(page.locator(".call:has(.name i)")).to_have_count(3)
    expect(page.locator("main img")).to_have_count(0)

    page.once("dialog", lambda dialog: dialog.dismiss())
    page.get_by_role("button", name="Cancel run").click()
    assert flows.order.attach(thread).status == "paused"
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Cancel run").click()
    expect(page.locator("h1 .pill")).to_have_text("cancelled")


def test_a_failed_run_is_retried_and_workers_are_listed(page, distributed, thread, log):
    with pytest.raises(ValueError, match="broken"):
        flows.fragile.invoke({"log": log.path, "message": "broken"}, thread)
    status = open_thread(page, thread)
    expect(page.locator("#summary")).to_contain_text("in fail_once")
    page.get_by_role("button", name="Retry").click()
    expect(status).to_have_text("done")
    expect(page.locator("#summary")).to_contain_text("mended")

    page.get_by_role("link", name="Queues and workers").click()
    for worker in distributed.workers:
        expect(page.locator("#workers tr", has_text=worker.name)).to_contain_text("live")
