"""The dashboard's pages and forms."""

import time
from collections import Counter
from typing import Any, get_args

from flask import Blueprint, Flask, current_app, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue
from markupsafe import Markup
from werkzeug.exceptions import HTTPException

from funcgraph_dist.dashboard import guard
from funcgraph_dist.dashboard.timeline import Timeline
from funcgraph_dist.errors import FuncgraphError, StorageError, ThreadBusyError
from funcgraph_dist.operations import actions, answers, inputs, words
from funcgraph_dist.operations.fleet_view import read_fleet
from funcgraph_dist.operations.metrics import exposition
from funcgraph_dist.operations.run_values import add_outcome, add_values
from funcgraph_dist.operations.run_view import NotFoundError, count_runs, find_run, get_run, pick, read_run
from funcgraph_dist.operations.waits import add_waits, no_taker
from funcgraph_dist.runs.given import LackingError
from funcgraph_dist.storage.journal.records import short_name
from funcgraph_dist.storage.redis.reader import Reader
from funcgraph_dist.storage.run_index import list_runs
from funcgraph_dist.types import RunStatus

_CALLS_PER_PAGE = 200
_LARGEST_VALUE = 2**20
_CODES = {NotFoundError: 404, actions.RefusedError: 409, ThreadBusyError: 409, StorageError: 503}

pages = Blueprint("pages", __name__)


def create_app(token: str | None) -> Flask:
    app = Flask(__package__)
    reader = app.extensions["reader"] = Reader()
    app.jinja_options = {"finalize": _as_text, "trim_blocks": True, "lstrip_blocks": True}
    app.jinja_env.globals.update(
        words=words, answers=answers, short_name=short_name, namespace_name=reader.settings.namespace
    )
    app.jinja_env.filters["number"] = "{:,}".format
    guard.protect(app, token)
    app.register_blueprint(pages)
    for kind in (FuncgraphError, ValueError, HTTPException):
        app.register_error_handler(kind, _error_page)
    return app


def _as_text(value: Any) -> Any:
    """Applied before escaping. A lone surrogate could not be sent, and a direction override would garble the page."""
    return words.printable(value, keep="\n\t") if isinstance(value, str) and not isinstance(value, Markup) else value


def _reader() -> Reader:
    reader: Reader = current_app.extensions["reader"]
    return reader


def _code_of(error: Exception) -> int:
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), 400)


def _error_page(error: Exception) -> ResponseReturnValue:
    if isinstance(error, HTTPException):
        return render_template("error.html", message=error.description), error.code or 500
    return render_template("error.html", message=str(error)), _code_of(error)


@pages.get("/healthz")
def health() -> ResponseReturnValue:
    try:
        _reader().ask(["PING"])
    except StorageError:  # The error has Redis's address in it, and this page needs no token.
        return {"ok": False}, 503
    return {"ok": True}


@pages.get("/metrics")
def metrics() -> ResponseReturnValue:
    return exposition(_reader()), {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


@pages.get("/")
def runs() -> ResponseReturnValue:
    if thread := request.args.get("thread"):
        return redirect(url_for(".run", id=find_run(_reader(), thread)["id"]))
    status: Any = request.args.get("status") or None
    entrypoint = request.args.get("entrypoint") or None
    # The counts come first, since reading them fails at once if Redis is away, where the list would wait for it.
    counts = count_runs(_reader(), get_args(RunStatus), entrypoint or "")
    page = list_runs(status=status, entrypoint=entrypoint, cursor=request.args.get("cursor"))
    return render_template("runs.html", page=page, counts=counts, status=status, entrypoint=entrypoint, now=time.time())


@pages.get("/workers")
def workers() -> ResponseReturnValue:
    fleet = read_fleet(_reader())
    missing = {
        queue.name: sorted({reason for task in queue.tasks if (reason := no_taker(fleet, queue.name, task))})
        for queue in fleet.queues
    }
    return render_template("workers.html", fleet=fleet, missing=missing)


@pages.get("/runs/<id>")
def run(id: str, problem: str = "", meant: str = "") -> str:
    """Without `page` or `status`, a large run shows the calls that most need a look."""
    reader = _reader()
    view = read_run(reader, get_run(reader, id))
    add_waits(reader, view)
    add_outcome(reader, view, _LARGEST_VALUE)
    status = request.args.get("status") or None
    page = max(0, request.args.get("page", 1 if status else 0, type=int))
    matching = [call for call in view.calls if status in (None, call.status)]
    calls = matching[(page - 1) * _CALLS_PER_PAGE : page * _CALLS_PER_PAGE] if page else pick(view, _CALLS_PER_PAGE)
    add_values(reader, view, [*calls, *filter(None, [view.body_job])])
    return render_template(
        "run.html",
        run=view,
        calls=calls,
        counts=Counter(call.status for call in view.calls),
        timeline=Timeline(view, calls),
        status=status,
        page=page,
        first=max(0, page - 1) * _CALLS_PER_PAGE,
        total=len(matching),
        problem=problem,
        meant=meant,
        typed_answer=_typed_answer(),
    )


@pages.post("/runs/<id>")
def act(id: str) -> ResponseReturnValue:
    reader, form = _reader(), request.form
    record = get_run(reader, id)
    try:
        if form["action"] == "cancel":
            actions.cancel(reader, record)
        elif form["action"] == "retry":
            actions.retry(reader, record, **_given())
        else:
            actions.resume(reader, record, _answer(), question=form["question"], as_text="as_text" in form, **_given())
    except answers.UnclearAnswerError as error:
        return run(id, str(error), error.meaning), 400
    except LackingError as error:
        return run(id, f"{error.cause} Fill them in, or tick the box to go on without."), 409
    except (FuncgraphError, ValueError) as error:
        return run(id, str(error)), _code_of(error)
    return redirect(url_for(".run", id=id), 303)


def _given() -> dict[str, Any]:
    context, config = (
        inputs.parse(request.form.get(name, "").strip() or "null", f"The {name}", secret=True)
        for name in ("context", "config")
    )
    return {"context": context, "config": inputs.waiving(inputs.check_config(config), "without" in request.form)}


def _typed_answer() -> str:
    return request.form.get("answer", "").replace("\r\n", "\n")  # Browsers send every line break as CRLF.


def _answer() -> Any:
    if "choice" in request.form:
        return inputs.parse(request.form["choice"], "The choice")
    return _typed_answer() if request.form.get("format") == "text" else inputs.parse_answer(_typed_answer())
