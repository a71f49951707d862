"""The deployment files. No image is built: their commands run as plain processes, on loopback."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import redis
import yaml

from tests.harness import ROOT, Process, free_port, wait_for

SECRETS = {
    "REDIS_PASSWORD": "compose0password",
    "DASHBOARD_TOKEN": "0123456789abcdef0123",
    "ENCRYPTION_KEYS": "ab" * 32,
}
MANIFESTS = ROOT / "deploy" / "kubernetes"


def compose_services(redis_port=6379, dashboard_port=8765):
    """The file as Compose would read it, with its hosts and ports moved to this machine."""
    text = (ROOT / "docker-compose.yml").read_text()
    text = re.sub(r"\$\{(\w+)[^}]*\}", lambda found: SECRETS[found[1]], text).replace("$$", "$")
    moves = {"@redis:": "@127.0.0.1:", "0.0.0.0": "127.0.0.1", "6379": redis_port, "8765": dashboard_port}
    return yaml.safe_load(re.sub("|".join(map(re.escape, moves)), lambda found: str(moves[found[0]]), text))["services"]


def environment(service):
    """What the Dockerfile's ENV and the service give a process."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return {"PATH": path, "PYTHONPATH": str(ROOT), **service["environment"]}


def is_healthy(service):
    form, *command = service["healthcheck"]["test"]
    command = ["sh", "-c", *command] if form == "CMD-SHELL" else command
    return subprocess.run(command, env=os.environ | environment(service), capture_output=True).returncode == 0


def test_the_compose_files_commands_run_the_example_and_stop_cleanly():
    port = free_port()
    services = compose_services(port, free_port())
    with contextlib.ExitStack() as stack:

        def up(name, *extra):
            process = stack.enter_context(Process())
            process.launch([*services[name]["command"], *extra], environment(services[name]))
            return process

        server = up("redis", "--bind", "127.0.0.1")
        server.wait_until(lambda: is_healthy(services["redis"]), "Redis was healthy")
        assert not is_healthy(services["worker"])
        others = {name: up(name) for name in ("worker", "dashboard")}
        for name, process in others.items():
            process.wait_until(lambda name=name: is_healthy(services[name]), f"the {name} was healthy")

        coordinator = up("coordinator")
        assert coordinator.wait(60) == 0, coordinator.output()
        assert "On resume: 0. Run twice: 0." in coordinator.output()

        with pytest.raises(redis.AuthenticationError):
            redis.Redis("127.0.0.1", port, protocol=2).ping()
        info = redis.Redis("127.0.0.1", port, password=SECRETS["REDIS_PASSWORD"]).info()
        assert redis.Redis("127.0.0.1", port, password=SECRETS["REDIS_PASSWORD"]).exists("{funcgraph}:digest_key")
        assert (info["aof_enabled"], info["maxmemory_policy"]) == (1, "noeviction")
        assert [process.terminate() for process in others.values()] == [0, 0]
        wait_for(lambda: not is_healthy(services["worker"]))


def test_compose_publishes_only_the_dashboard_and_only_on_loopback():
    ports = {name: service["ports"] for name, service in compose_services().items() if "ports" in service}
    assert ports == {"dashboard": ["127.0.0.1:8765:8765"]}


@pytest.mark.tools
def test_docker_compose_accepts_the_file_and_insists_on_a_password(tmp_path):
    (no_secrets := tmp_path / "env").touch()  # in place of a developer's own .env

    def config(secrets):
        command = ["docker-compose", "--env-file", no_secrets, "config"]
        return subprocess.run(
            command, cwd=ROOT, env={"PATH": os.environ["PATH"], **secrets}, capture_output=True, text=True
        )

    accepted = config(SECRETS)
    assert accepted.returncode == 0, accepted.stderr
    assert set(yaml.safe_load(accepted.stdout)["services"]) == {"redis", "worker", "dashboard", "coordinator"}
    refused = config(SECRETS | {"REDIS_PASSWORD": ""})
    assert refused.returncode != 0
    assert "REDIS_PASSWORD" in refused.stderr


def test_kubernetes_manifests_fit_the_schema_and_run_what_compose_runs():
    files = yaml.safe_load((MANIFESTS / "kustomization.yaml").read_text())["resources"]
    commands = {}
    for resource in (each for name in files for each in yaml.safe_load_all((MANIFESTS / name).read_text())):
        kubernetes_validate.validate(resource, "1.34", strict=True)
        if pod := resource["spec"].get("template"):
            assert pod["spec"]["securityContext"]["runAsNonRoot"]
            commands |= {container["name"]: container["args"] for container in pod["spec"]["containers"]}
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    for name in ("worker", "dashboard", "coordinator"):
        assert commands[name] == services[name]["command"]
