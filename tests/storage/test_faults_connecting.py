"""Servers that are refused, and the ways to reach one that is not: TLS, an ACL user, Sentinel."""

import socket
import subprocess
import tempfile

import pytest
import redis

from funcgraph_dist import RedisStore, StorageError, configure, settings
from funcgraph_dist.storage.redis import connect
from tests.flows import faults
from tests.flows.faults import at_once, later, outcomes
from tests.harness import PATIENCE, Process, RedisServer, free_port, run_python, wait_for
from tests.proxy import Proxy

ECHO = [(faults.echo, 1)]


def refusal(url):
    configure(redis_url=url)
    with pytest.raises(StorageError) as raised:
        outcomes.invoke(ECHO)
    return str(raised.value)


def test_an_unfit_redis_is_refused_naming_the_setting(fleet):
    client, url = fleet.redis.client, fleet.redis.url
    with RedisServer("--cluster-enabled", "yes", "--cluster-port", free_port()) as cluster:
        assert "cluster-enabled" in refusal(cluster.url)
    with Proxy(fleet.redis) as proxy:
        version = f"redis_version:{client.info()['redis_version']}".encode()
        proxy.on_reply = lambda _, reply: reply.replace(version, b"redis_version:6.2.".ljust(len(version), b"1"))
        assert "redis_version is 6.2" in refusal(proxy.url)
    client.set(faults.key(fleet, "format"), 1000)
    assert "storage format 1000" in refusal(url)
    for policy in ("allkeys-lru", "volatile-ttl"):
        client.config_set("maxmemory-policy", policy)
        assert f"maxmemory-policy is {policy}" in refusal(url)
    worker = faults.start_worker(fleet, wait=False)
    assert worker.wait() != 0
    assert "set maxmemory-policy noeviction" in worker.output()


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@127.0.0.1:{port}/0",
        "redis://:hunter2@127.0.0.1:{closed}/0",
        "redis://:hunter2/x@127.0.0.1:{port}/0",
        "redis://:hunter2#x@127.0.0.1:{port}/0",
        "redis://127.0.0.1:{port}/0?password=hunter2&unheard_of=1",
        "redis+sentinel://:hunter2@127.0.0.1:{closed}/main?sentinel_password=hunter2",
        "redis+sentinel://:hunter2@127.0.0.1:{closed}/main?unheard_of=1",
        "redis+sentinel://:hunter2@127.0.0.1:{closed}",
        "sentinel://:hunter2@127.0.0.1:{closed};sentinel://:hunter2@127.0.0.1:{closed}",
        "sentinel://:hunter2@127.0.0.1:{closed}?master_name=main;sentinel://:hunter2@127.0.0.1:{closed}",
        "amqp://guest:hunter2@127.0.0.1:{closed}",
    ],
)
def test_a_url_that_does_not_work_is_explained_without_its_password(fleet, url, caplog):
    message = refusal(url.format(port=fleet.redis.port, closed=free_port()))
    assert "FUNCGRAPH_REDIS_URL" in message
    assert "hunter2" not in message + caplog.text


@pytest.mark.parametrize(
    ("query", "named"),
    [
        ("unheard_of=hunter2", "'unheard_of'"),
        ("socket_timeout=hunter2", "'socket_timeout'"),
        ("ssl_cert_reqs=CERT_NONE", "'ssl_cert_reqs'"),
        ("ssl=true&ssl_cert_reqs=hunter2", "'ssl_cert_reqs'"),
        ("virtual_host=hunter2", "'virtual_host'"),
        ("password=half&hunter2=x", "follows the password"),
    ],
)
def test_a_bad_option_is_named_without_its_value(fleet, query, named):
    message = refusal(f"{fleet.redis.url}?{query}")
    assert named in message
    assert "hunter2" not in message


def test_urls_work_as_the_users_of_celery_and_redis_py_write_them(fleet):
    with tempfile.TemporaryDirectory() as folder, RedisServer("--unixsocket", f"{folder}/r") as server:
        urls = [
            f"redis://127.0.0.1:{server.port}/1?decode_responses=True&encoding=utf-16&max_connections=1",
            f"redis://127.0.0.1:{server.port}/2?protocol=3&retry_on_timeout=true&health_check_interval=1",
            f"valkey://127.0.0.1:{server.port}/3",
            f"redis://:{server.port}/4",
            f"redis+socket://{folder}/r?virtual_host=5",
            f"unix://{folder}/r?db=6",
        ]
        for db, url in enumerate(urls, 1):
            configure(redis_url=url)
            RedisStore().put(("é",), "key", {"db": db})
            assert RedisStore().get(("é",), "key").value == {"db": db}
            assert f"db{db}" in server.client.info("keyspace")
        configure(redis_url=urls[0])
        worker = faults.start_worker(fleet, wait=False, env={"FUNCGRAPH_REDIS_URL": urls[0]})
        assert outcomes.invoke(ECHO) == [1]
        worker.kill()
        configure(**fleet.settings)


def configured_echo(url, options):
    configure(redis_url=url, redis_options=options)
    return outcomes.invoke(ECHO)


def test_tls_with_an_acl_user_who_may_not_use_config(fleet, tmp_path, thread, log):
    certificate, secret, port = tmp_path / "certificate.pem", tmp_path / "key.pem", free_port()
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", secret, "-out", certificate]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    client = fleet.redis.client
    tls = {"tls-cert-file": certificate, "tls-key-file": secret, "tls-auth-clients": "no", "tls-port": port}
    client.execute_command("CONFIG SET", *(str(part) for pair in tls.items() for part in pair))
    rules = "~{funcgraph}:* allchannels +@all -@dangerous +info"  # as in docs/guarantees.md
    client.execute_command("ACL SETUSER", "app", "on", ">p@ss/word", *rules.split())

    url = f"rediss://app:p%40ss%2Fword@127.0.0.1:{port}/0"
    assert "certificate" in refusal(url)
    assert "certificate" in refusal(f"{url}?ssl_cert_reqs=CERT_REQUIRED")
    configure(redis_url=f"valkeys{url.removeprefix('rediss')}?ssl_cert_reqs=CERT_NONE")
    assert RedisStore().get(("a",), "key") is None
    url += f"?ssl_ca_certs={certificate}"
    configure(redis_url=url)
    worker = faults.start_worker(fleet, "-E", "-l", "debug", env={"FUNCGRAPH_REDIS_URL": url})
    assert at_once.invoke([(log, "a")], thread) == ["a"]
    options = {"username": "app", "password": "p@ss/word", "ssl_ca_certs": certificate}
    assert run_python(configured_echo, f"rediss://127.0.0.1:{port}", options) == [1]

    assert client.acl_log() == []
    assert [each["user"] for each in client.client_list()].count("default") == 1  # this test's own
    assert "p@ss" not in worker.output()
    assert "p%40ss" not in worker.output()


def add_sentinel(fleet):
    """Returns the replica, the sentinel's port and the URL, which names a sentinel that is down first."""
    primary, port = fleet.redis, free_port()
    replica = fleet.enter_context(RedisServer("--replicaof", "127.0.0.1", primary.port))
    wait_for(lambda: primary.client.info("replication").get("slave0", {}).get("state") == "online")
    sentinel = fleet.enter_context(Process())
    (sentinel.folder / "sentinel.conf").write_text(
        f"bind 127.0.0.1\nport {port}\nrequirepass watch\nsentinel monitor main 127.0.0.1 {primary.port} 1\n"
        "sentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 2000\n"
    )
    sentinel.launch([primary.binary, sentinel.folder / "sentinel.conf", "--sentinel"])
    sentinel.wait_until(lambda: "+slave" in sentinel.output(), "Sentinel found the replica")

    url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{port}/main/0?sentinel_password=watch"
    configure(redis_url=url)
    return replica, port, url


@pytest.mark.fleet("--repl-diskless-sync-delay", "0")
def test_writes_follow_a_planned_failover_before_the_old_primary_is_told(fleet):
    replica, port, _ = add_sentinel(fleet)
    store = RedisStore()
    store.put(("a",), "key", {})
    as_in_celery = f"sentinel://127.0.0.1:{free_port()}/0;sentinel://127.0.0.1:{port}/0"
    configure(redis_url=f"{as_in_celery}?master_name=main&sentinel_password=watch")
    assert store.get(("a",), "key").value == {}
    with redis.Redis(port=port, host="127.0.0.1", password="watch") as sentinel:
        wait_for(lambda: sentinel.sentinel_slaves("main")[0]["master-link-status"] == "ok")
        sentinel.execute_command("SENTINEL FAILOVER", "main")
    wait_for(lambda: store.put(("a",), "key", {}) or "cmdstat_fcall" in replica.client.info("commandstats"))
    assert fleet.redis.client.info("replication")["role"] == "master"
    configure(redis_url="memory://")


@pytest.mark.fleet("--repl-diskless-sync-delay", "0")
def test_threads_that_ask_at_once_all_reach_the_live_sentinel(fleet):
    _, port, _ = add_sentinel(fleet)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(PATIENCE)
        url = f"redis+sentinel://127.0.0.1:{mute.getsockname()[1]},127.0.0.1:{port}/main/0?sentinel_password=watch"
        configure(redis_url=url)
        pool = connect.new_pool(settings.current())
        overtaken = later(pool.get_master_address)
        with mute.accept()[0]:
            overtaking = later(pool.get_master_address)
            mute.accept()[0].close()
            assert overtaking.result(PATIENCE) == ("127.0.0.1", fleet.redis.port)
    assert overtaken.result(PATIENCE) == ("127.0.0.1", fleet.redis.port)
    configure(redis_url="memory://")


@pytest.mark.fleet("--repl-diskless-sync-delay", "0", lease_seconds=2)
def test_a_sentinel_failover_loses_and_repeats_nothing_that_was_replicated(fleet, log, thread):
    primary, (replica, _, url) = fleet.redis, add_sentinel(fleet)
    worker = faults.start_worker(fleet, env={"FUNCGRAPH_REDIS_URL": url})
    run = later(faults.in_turn.invoke, [(log, "before"), (log, "during", "go"), (log, "after")], thread)
    log.wait_for("during")
    with redis.Redis(port=primary.port, host="127.0.0.1", single_connection_client=True) as client:
        client.set("mark", 1)
        assert client.wait(1, PATIENCE * 1000) == 1
    primary.kill()
    log.add("go")
    assert run.result(PATIENCE) == ["before", "during", "after"]
    assert [log.count(name) for name in ("before", "during", "after")] == [1, 1, 1]
    assert replica.client.info("replication")["role"] == "master"
    assert worker.alive
    configure(redis_url="memory://")  # while the new primary is still there to take the goodbye
