"""A worker or a coordinator shares its process with the user's Celery app, logging, child processes and framework."""

import os
import re
import textwrap

import pytest
import redis

from tests.cli.test_cli import as_json
from tests.fleet.test_celery import celery
from tests.harness import ROOT, run_python

MAIL = """
import os
from celery import Celery

app = Celery("shop", broker=os.environ["SHOP_BROKER"])
"""
SHOP = """
import logging, multiprocessing, os, signal, subprocess, sys, time
from celery import shared_task, signals
from celery.utils.log import get_task_logger
from funcgraph_dist import entrypoint, task
from tests.harness import Log

log = Log(os.environ["LOG"])
logging.basicConfig(level=logging.INFO, format="shop says %(message)s")
model = None

@signals.worker_process_init.connect
def load(**_):
    global model
    model = log.add("loaded")

@signals.worker_process_shutdown.connect
def unload(pid, exitcode, **_):
    log.add(f"unloaded {pid} {exitcode}")

@shared_task(queue="mail")
def mail(): ...

@task
def import_app():
    import mail_app

@task
def send():
    mail.delay()

@task
async def send_async():
    mail.delay()

@entrypoint()
def sends(_):
    import_app().result()
    for each in send, send_async:
        each().result()

@task
def predict():
    return model

@entrypoint()
def predicts(_):
    future = predict()
    return future.result(), future.async_result.state

@task
def talk():
    logging.getLogger("shop").info("order placed")
    get_task_logger("shop.tasks").info("order packed")
    print("printed")
    subprocess.run(["echo", "echoed"], stdout=sys.stdout, stderr=sys.stderr, check=True)
    sys.stdout.buffer.flush()

@task
def fork():
    codes = set()
    for _ in range(10):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
        child.terminate()
        child.join(5)
        codes.add(child.exitcode)
        child.kill()
    if codes != {-signal.SIGTERM}:
        return codes
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(abs, [-1, -2])

@entrypoint()
def call(name):
    return globals()[name]().result()
"""
SIGNALS = [
    *("celeryd_init", "worker_init", "after_setup_logger", "after_setup_task_logger"),
    *("celeryd_after_setup", "worker_process_init", "worker_ready", "worker_shutting_down", "worker_shutdown"),
]
ORDINARY = f"""
from celery import signals
from shop import log, predicts
from workers import app

def note(signal, **_):
    log.add(signal.name)

for name in {SIGNALS}:
    getattr(signals, name).connect(note)

@app.task
def invokes():
    log.add("ordinary")
    log.wait_for("ordinary", 2)
    return predicts.invoke(0)
"""


@pytest.fixture
def shop(fleet, tmp_path, log):
    """The options for a process of a project whose own Celery app uses another database."""
    for name, text in {"mail_app": MAIL, "shop": SHOP, "ordinary": ORDINARY}.items():
        (tmp_path / f"{name}.py").write_text(text)
    env = {"SHOP_BROKER": fleet.redis.url[:-1] + "5", "LOG": log.path, "PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"}
    return {"cwd": tmp_path, "env": env}


def mails(fleet):
    with redis.Redis.from_url(fleet.redis.url[:-1] + "5") as client:
        return client.llen("mail")


@pytest.mark.fleet(lease_seconds=10)
def test_a_worker_in_a_project_with_its_own_app(fleet, shop, log):
    other = shop["env"]["SHOP_BROKER"]
    (shop["cwd"] / "not_ours.py").write_text("result_serializer = 'pickle'")
    names = "BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND"
    shop["env"] |= {f"CELERY_{name}": other for name in names} | {"CELERY_CONFIG_MODULE": "not_ours"}
    env = shop["env"] | {"PYTHONUNBUFFERED": None}
    env["FUNCGRAPH_IMPORTS"] = "ordinary"  # These load before `celeryd_init`, and those of --include after it.
    worker = fleet.start_worker("-c", "2", include=["shop"], cwd=shop["cwd"], env=env)
    program = """
        from ordinary import *
        from shop import *

        print([each.get(20) for each in [invokes.delay(), invokes.delay()]], predicts.invoke(0), call.invoke("fork"))
        call.invoke("talk")
        sends.invoke(0)
        print(app.control.ping(limit=1, timeout=20) != [], type(app.backend).__name__)
        for priority in 0, 9:
            invokes.apply_async(queue="reports", priority=priority)
    """
    assert run_python(program, **shop).splitlines() == [
        "[[1, 'SUCCESS'], [1, 'SUCCESS']] (1, 'SUCCESS') [1, 2]",
        "True JournalBackend",
    ]
    assert mails(fleet) == 2
    lines = worker.output().splitlines()
    assert {"shop says order placed", "shop says order packed", "printed", "echoed"} <= set(lines)
    assert "succeeded in" not in worker.output()
    (problem,) = [each["message"] for each in as_json("doctor", code=1)["findings"] if each["level"] == "problem"]
    assert problem.startswith("2 ordinary Celery tasks waiting on the queue 'reports'")
    assert worker.terminate() == 0
    assert [line for line in log.lines() if "loaded" in line] == ["loaded", f"unloaded {worker.pid} 0"]
    assert [line for line in log.lines() if line in SIGNALS] == SIGNALS


@pytest.mark.fleet(lease_seconds=10)
def test_prefork_sends_to_the_users_app_and_logging_flags_still_apply(fleet, shop, tmp_path):
    flags = "-P", "prefork", "-c", "1", "-l", "INFO", "-f", tmp_path / "worker.log"
    two_apps = "from mail_app import *; app.set_default(); later = Celery('other', broker='memory://')"
    (tmp_path / "two_apps.py").write_text(two_apps)
    worker = fleet.start_worker(*flags, include=["two_apps", "shop"], **shop)
    run_python("from shop import *; sends.invoke(0); call.invoke('talk')", **shop)
    assert mails(fleet) == 2
    assert "shop says order placed" in worker.output()
    written = (tmp_path / "worker.log").read_text()
    assert re.search(r"task=shop.talk .* order packed", written)
    assert "succeeded in" in written


@pytest.mark.parametrize("imports", ["mail_app", "mail_app, workers", "workers, mail_app"])
def test_an_embedded_worker_sends_to_the_users_app_and_loads_once(fleet, shop, imports):
    shop["env"]["FUNCGRAPH_REDIS_URL"] = "memory://"
    program = f"import {imports}; from shop import *; sends.invoke(0); print(predicts.invoke(0))"
    assert run_python(program, **shop) == "(1, 'SUCCESS')\n"
    assert mails(fleet) == 2


def test_a_local_task_sends_to_the_users_app(fleet, shop):
    program = """
        import mail_app
        from shop import entrypoint, mail, task

        entrypoint()(lambda _: task(local=True)(lambda: mail.delay().id)().result()).invoke(0)
    """
    run_python(program, **shop)
    assert mails(fleet) == 1


def test_with_no_other_app_a_shared_task_is_ours(fleet, shop):
    assert run_python("import workers, shop; print(shop.mail.app is workers.app)", **shop) == "True\n"


def test_a_broker_on_the_command_line_is_refused(fleet):
    code, output = celery("-b", fleet.redis.url, "worker")
    assert code != 0
    assert "--broker and --result-backend do not apply" in output


def write_recipe(title, folder):
    """Save the manual's files, whose first line names them, and return the arguments of its worker."""
    section = (ROOT / "docs" / "celery.md").read_text("utf-8").split(f"### {title}\n")[1].split("\n##")[0]
    for name, code in re.findall(r"```py\n# (\S+)\n(.*?)```", section, re.DOTALL):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(code)
    *variables, command = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1].splitlines()
    return dict(each.removeprefix("export ").split("=") for each in variables), command.split("--include ")[1:]


DJANGO = {
    "mysite/__init__.py": "from mail_app import app",
    "mysite/settings.py": """
        INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth"]
        DATABASES = {"default": {"ENGINE": "mysite.server", "NAME": "db.sqlite3"}}
    """,
    "mysite/tasks.py": """
        from celery import shared_task

        @shared_task(queue="mail")
        def send_welcome(address): ...
    """,
    # This is SQLite behaving as a server does: a restart, which the file marks, breaks the connections from before it.
    "mysite/server/base.py": """
        import os
        from django.db.backends.sqlite3 import base

        class DatabaseWrapper(base.DatabaseWrapper):
            def connect(self):
                self.era = os.path.exists("restarted")
                super().connect()

            def is_usable(self):
                return self.era == os.path.exists("restarted")

            def create_cursor(self, name=None):
                if not self.is_usable():
                    raise base.Database.OperationalError("server closed the connection unexpectedly")
                return super().create_cursor(name)
    """,
}


@pytest.mark.fleet(lease_seconds=10)
def test_the_django_recipe_outlives_a_restart_of_the_database(fleet, shop, tmp_path):
    for name, text in DJANGO.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
    env, include = write_recipe("Django", tmp_path)
    shop["env"] |= env
    fleet.start_worker(include=include, **shop)
    program = """
        import os, django
        django.setup()
        from django.contrib.auth.models import User
        from django.core.management import call_command
        from django.db import connection, transaction
        from mysite.flows import welcome

        call_command("migrate", verbosity=0)
        user, _ = User.objects.get_or_create(username="ann", email="ann@example.com")
        with transaction.atomic():
            print(welcome.invoke(user.pk), User.objects.count())
        open("restarted", "w").close()
        print(welcome.invoke(user.pk))
    """
    assert run_python(program, **shop).split() == ["ann@example.com", "1", "ann@example.com"]
    (tmp_path / "restarted").unlink()
    shop["env"]["FUNCGRAPH_REDIS_URL"] = "memory://"
    assert run_python(program, **shop).split() == ["ann@example.com", "1", "ann@example.com"]
    assert mails(fleet) == 4


@pytest.mark.fleet(lease_seconds=10)
def test_the_flask_recipe(fleet, shop, tmp_path):
    _, include = write_recipe("Flask", tmp_path)
    fleet.start_worker(include=include, **shop)
    program = """
        from web import app, greeting

        thread_id = app.test_client().post("/greetings/Ann").json["thread"]
        print(greeting.attach({"configurable": {"thread_id": thread_id}}).result(20))
    """
    assert run_python(program, **shop) == "Hello, Ann\n"
