"""Tasks that call a vendor through real clients, each with its own retries off and no proxy."""

import asyncio
import importlib
import time

from funcgraph_dist import Limit, task
from tests.flows.policies import quick

CHAT = {"model": "mock", "max_tokens": 1, "messages": [{"role": "user", "content": "hello"}]}


def with_httpx(httpx, url, timeout):
    httpx.get(url, timeout=timeout, trust_env=False).raise_for_status()


def with_requests(requests, url, timeout):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url, timeout=timeout).raise_for_status()


def with_urllib(request, url, timeout):
    request.build_opener(request.ProxyHandler({})).open(url, timeout=timeout).close()


def with_urllib3(urllib3, url, timeout):
    urllib3.request("GET", url, timeout=timeout, retries=False)


def with_aiohttp(aiohttp, url, timeout):
    async def post():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout), raise_for_status=True) as session:
            await session.post(url)

    asyncio.run(post())


def with_openai(openai, url, timeout):
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=url, api_key="mock", max_retries=0, timeout=timeout, http_client=http) as client:
        client.chat.completions.create(**CHAT)


def with_anthropic(anthropic, url, timeout):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=url, api_key="mock", max_retries=0, timeout=timeout, http_client=http) as client:
        client.messages.create(**CHAT)


def with_botocore(session, url, timeout):
    from botocore.config import Config

    config = Config(retries={"total_max_attempts": 1}, read_timeout=timeout, proxies={}, defaults_mode="legacy")
    login = {"aws_access_key_id": "mock", "aws_secret_access_key": "mock"}
    client = session.get_session().create_client("bedrock-runtime", "mock", endpoint_url=url, config=config, **login)
    client.invoke_model(modelId="mock", body=b"{}")


def with_google_core(exceptions, url, timeout):
    import requests

    try:
        with_requests(requests, url, timeout)
    except requests.HTTPError as error:
        raise exceptions.from_http_response(error.response) from None


def with_gemini(genai, url, timeout):
    options = {"base_url": url, "timeout": round(timeout * 1000), "retry_options": {"attempts": 1}}
    options["client_args"] = {"trust_env": False}
    with genai.Client(vertexai=False, api_key="mock", http_options=options) as client:
        client.models.generate_content(model="mock", contents="hello")


CLIENTS = {
    "httpx": with_httpx,
    "requests": with_requests,
    "urllib.request": with_urllib,
    "urllib3": with_urllib3,
    "aiohttp": with_aiohttp,
    "openai": with_openai,
    "anthropic": with_anthropic,
    "botocore.session": with_botocore,
    "google.api_core.exceptions": with_google_core,
    "google.genai": with_gemini,
}


def send(client, url, timeout=20):
    CLIENTS[client](importlib.import_module(client), url, timeout)


@task(retry_policy=quick(max_attempts=2))
def ask(client, url):
    send(client, url)


@task(limit=Limit("vendor", rate=1000, key=lambda tenant, url: tenant))
def ask_for(tenant, url):
    began = time.time()
    send("urllib.request", url)
    return began
