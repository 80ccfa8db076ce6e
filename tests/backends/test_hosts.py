import json

import pytest

from backends import wire_samples as samples
from backends.wire_samples import KEY, TEXT, send_request
from harness.backends.factory import create_connection
from harness.backends.settings import BackendSettings

AZURE_HOSTS = ["a.openai.azure.com", "a.services.ai.azure.com", "a.cognitiveservices.azure.com"]


@pytest.mark.parametrize("api", ["openai", "azure"])
@pytest.mark.parametrize("host", AZURE_HOSTS)
@pytest.mark.parametrize("path", ["", "/openai", "/openai/", "/openai/v1"])
def test_azure_hosts_get_azure_defaults(api, host, path, hosted_api_mock):
    hosted_api_mock.post(f"https://{host}/openai/v1/chat/completions").respond(
        json=samples.create_openai_reply()
    )
    call_result, cost = send_request(api=api, model="gpt-6-luna", base_url=f"https://{host}{path}")
    request = hosted_api_mock.calls.last.request
    assert (call_result.reply.text, request.headers["api-key"]) == (TEXT, KEY)
    assert json.loads(request.content)["max_completion_tokens"] == 4096
    assert cost > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"base_url": "https://eu.api.openai.com/v1"},
        {"base_url": "https://a.services.ai.azure.com/openai/v1", "api_key_env": "OPENAI_API_KEY"},
    ],
)
def test_host_alias_with_bearer_token(settings, hosted_api_mock):
    hosted_api_mock.post(f"{settings['base_url']}/chat/completions").respond(
        json=samples.create_openai_reply()
    )
    send_request(model="m", **settings)
    request = hosted_api_mock.calls.last.request
    assert request.headers["authorization"] == f"Bearer {KEY}"
    assert json.loads(request.content)["max_completion_tokens"] == 4096


@pytest.mark.parametrize(
    "base_url",
    ["https://xapi.openai.com/v1", "http://eu.api.openai.com/v1", "https://a.ai.azure.com/v1"],
)
def test_similar_hosts_get_no_default_key(base_url):
    assert (
        create_connection(BackendSettings(model="m", base_url=base_url)).settings.api_key_env
        is None
    )


# The identities that version 0.1.0 computes, with its default max_tokens for each host.
@pytest.mark.parametrize(
    ("api", "base_url", "max_tokens", "expected"),
    [
        ("openai", None, None, "4813e8729b863fa7f26ace8a2a7b5ad66ea39e8b9dbcd08b8d36c8549693432c"),
        (
            "openai",
            "https://a.openai.azure.com/openai/v1",
            None,
            "ac8b47a36c26c3ca55a77eaa3cbcb2a28502761c8ed2ef1527267be3fc761b79",
        ),
        (
            "openai",
            "https://eu.api.openai.com/v1",
            1024,
            "aa8cc069651e7079466f002a4480c2f74874687d71e9ed8ca91ac0fa795ba9a7",
        ),
        (
            "openai",
            "https://a.services.ai.azure.com/openai/v1",
            1024,
            "e667dec871aaf1f2a2904ff24b720cdaeae75a99d7d4d3623b2868bd6aac947c",
        ),
        (
            "openai",
            "https://a.services.ai.azure.com/models",
            None,
            "be278174c0e80e9d736895cebaff650eb1d371af720c3e686ff601c7f740570c",
        ),
        (
            "azure",
            "https://a.cognitiveservices.azure.com",
            1024,
            "d8f7d3952c9b08cdc42797c41a47c94527fc8dbec3055d8a041038ac5689e743",
        ),
    ],
)
def test_store_identity_is_stable(api, base_url, max_tokens, expected):
    settings = BackendSettings(
        api=api, model="gpt-6-luna", base_url=base_url, max_tokens=max_tokens
    )
    assert create_connection(settings).identity == expected
