"""API keys are never written to a file or a message, or sent to another host."""

import gzip
import json
from pathlib import Path

import pytest

import harness
from backends.loopback import Server
from backends.wire_samples import KEY, create_openai_reply, send_request
from harness.core import InputError
from helpers import run_cli

API_KEY_SETTING = 'api_key_env = "MY_API_KEY"'


@pytest.fixture(autouse=True)
def api_keys(isolated, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", f" {KEY}\n")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


@pytest.fixture
def other_server():
    with Server() as running_server:
        yield running_server


def test_api_key_echoed_by_server_is_never_written(write_experiment, server):
    def respond_with_api_key(exchange):
        message = f"You sent {exchange.headers['authorization']}"
        reply = create_openai_reply(content=message) | {"model": message}
        exchange.send_json(200, reply) if exchange.number % 3 == 0 else exchange.send_api_error(
            (400, 500)[exchange.number % 3 - 1], message
        )

    server.script = respond_with_api_key
    path = write_experiment(f"{API_KEY_SETTING}\nretries = 0")
    command_results = [run_cli("run", path, "--out", "out"), run_cli("show", "out", "q0")]
    server.script = lambda exchange: exchange.send_api_error(403, f"{KEY} may not")
    command_results.append(run_cli("run", path, "--out", "out"))
    assert [command_result.status for command_result in command_results] == [3, 0, 2]
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert KEY not in str(command_results)
    for file in filter(Path.is_file, Path().rglob("*")):
        content = file.read_bytes()
        assert KEY.encode() not in (gzip.decompress(content) if file.suffix == ".gz" else content)


@pytest.mark.parametrize(
    "setting",
    [f'api_key_env = "{KEY}"', f'api_key = "{KEY}"', 'api_key_env = "hf_0123456789abcdef"'],
)
def test_api_key_in_experiment_file_is_refused_and_not_printed(setting, write_experiment):
    command_result = run_cli("run", write_experiment(setting), "--out", "out")
    assert command_result.status == 2
    assert "0123456789" not in command_result.err


@pytest.mark.parametrize(
    "address",
    [f"me:{KEY}@127.0.0.1/v1", *(f"127.0.0.1/v1{mark}{KEY}" for mark in ("?key=", "?", "#"))],
)
def test_api_key_in_url_is_refused_and_not_printed(address, hosted_api_mock):
    with pytest.raises(InputError) as error_info:
        harness.rerank("q", ["a", "b"], {"model": "m", "base_url": f"http://{address}"})
    assert KEY not in str(error_info.value)


def test_api_key_in_extra_is_not_saved(write_experiment):
    result = harness.run(write_experiment(f'extra = {{ upstream = {{ api_key = "{KEY}" }} }}'))
    assert KEY not in f"{result.summary} {result.run}"


@pytest.mark.parametrize("value", ["", "two words", "clé"])
def test_missing_or_malformed_api_key_stops_run_before_any_call(
    value, write_experiment, server, monkeypatch
):
    monkeypatch.setenv("MY_API_KEY", value)
    with pytest.raises(InputError, match="MY_API_KEY"):
        harness.run(write_experiment(API_KEY_SETTING))
    assert not server.requests


@pytest.mark.parametrize(
    "url",
    [
        "https://api.openai.com.example.test/v1",
        "https://notopenai.azure.com.example.test/v1",
        "http://api.openai.com/v1",
        "http://127.0.0.1:8080/v1",
    ],
)
def test_default_api_key_is_sent_only_to_provider_host(url, hosted_api_mock):
    hosted_api_mock.post(f"{url}/chat/completions").respond(json=create_openai_reply())
    send_request(model="m", base_url=url)
    assert KEY not in str(hosted_api_mock.calls.last.request.headers.raw)


def test_redirect_is_not_followed(write_experiment, server, other_server):
    server.script = lambda exchange: exchange.send_json(
        307, headers={"location": other_server.url + exchange.path}
    )
    with pytest.raises(InputError, match="HTTP 307"):
        harness.run(write_experiment(API_KEY_SETTING))
    assert not other_server.requests


def test_loopback_request_ignores_proxy(write_experiment, other_server, monkeypatch):
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, other_server.url)
    assert harness.run(write_experiment(API_KEY_SETTING)).complete
    assert not other_server.requests


def test_invalid_proxy_error_omits_password(hosted_api_mock, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"gopher://me:{KEY}@127.0.0.1:1")
    with pytest.raises(InputError, match="proxy") as error_info:
        send_request(model="m")
    assert KEY not in str(error_info.value)


@pytest.mark.parametrize("options", [("--out", "out"), ("--out", "out", "--offline")])
@pytest.mark.parametrize("key", ["ABCDEF0123456789ABCDEF0123456789", "AKIA0123456789ABCDEF"])
def test_upper_case_key_in_api_key_env_is_neither_printed_nor_saved(key, options, write_experiment):
    command_result = run_cli("run", write_experiment(f'api_key_env = "{key}"'), *options)
    assert command_result.status == (3 if "--offline" in options else 2)
    assert key not in str(command_result)
    assert "--offline" not in options or key not in str(harness.load("out").run)


@pytest.mark.parametrize("slash", ["\\/", "\\u002f", "\\u002F", "\\\\\\/", "%2F"])
def test_escaped_key_in_a_reply_is_masked(slash, hosted_api_mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret/01234/56789")
    body = json.dumps(create_openai_reply() | {"model": "ECHO"})
    respond_with_api_key = slash.join(["secret", "01234", "56789"])
    hosted_api_mock.post("https://api.openai.com/v1/chat/completions").respond(
        content=body.replace("ECHO", respond_with_api_key)
    )
    assert send_request(model="m")[0].reply.model == "***"
