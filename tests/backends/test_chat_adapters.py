import json
from dataclasses import replace

import pytest

import harness
from backends import wire_samples as samples
from backends.wire_samples import CHATS, KEY, RANK, TEXT, send_request
from harness.core import InputError, Usage

parametrize_chat_apis = pytest.mark.parametrize("api", CHATS)


@pytest.fixture
def send_with_reply(hosted_api_mock):
    def send_mocked_request(api, reply, request=RANK, **settings):
        hosted_api_mock.post(CHATS[api].url).respond(json=reply)
        return send_request(request, api=api, **CHATS[api].settings | settings)

    return send_mocked_request


def get_request_body(hosted_api_mock):
    return json.loads(hosted_api_mock.calls.last.request.content)


@parametrize_chat_apis
def test_request_and_reply(api, send_with_reply, hosted_api_mock):
    chat = CHATS[api]
    call_result, _ = send_with_reply(api, chat.reply())
    headers = hosted_api_mock.calls.last.request.headers
    assert get_request_body(hosted_api_mock) == chat.body
    key_headers = [(name, value) for name, value in headers.items() if KEY in value]
    assert key_headers == ([chat.key[1:]] if chat.key else [])
    assert ("anthropic-version" in headers) == (api == "anthropic")
    assert (call_result.reply.text, call_result.reply.finish, call_result.reply.model) == (
        TEXT,
        "stop",
        "served",
    )
    details = {} if api == "ollama" else {"cache_read": 400, "thinking": 60}
    assert call_result.usage == Usage(1000, 100, **details)


@parametrize_chat_apis
def test_length_and_unknown_finish_reasons(api, send_with_reply):
    assert send_with_reply(api, CHATS[api].reply(CHATS[api].cut_off))[0].reply.finish == "length"
    assert send_with_reply(api, CHATS[api].reply("something_new"))[0].reply.finish == "other"


@pytest.mark.parametrize(
    ("api", "reply"),
    [
        ("openai", samples.create_openai_reply(content=None, refusal="No.")),
        ("azure", samples.create_openai_reply("content_filter", content=None)),
        ("anthropic", samples.create_anthropic_reply("refusal") | {"content": []}),
        ("gemini", {"candidates": [{"finishReason": "SAFETY"}]}),
        ("gemini", {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}),
    ],
)
def test_refusal(api, reply, send_with_reply):
    assert send_with_reply(api, reply)[0].reply.finish == "refusal"


@parametrize_chat_apis
@pytest.mark.parametrize("reply", [{}, [], "", "<html>", {"status": "ok"}])
def test_reply_with_unexpected_schema_is_an_error(api, reply, send_with_reply):
    assert send_with_reply(api, reply)[0].failure == "error"


@parametrize_chat_apis
def test_temperature_and_extra_are_sent_and_schema_is_optional(
    api, send_with_reply, hosted_api_mock
):
    send_with_reply(api, CHATS[api].reply(), temperature=0, structured=False, extra={"seed": 7})
    body = get_request_body(hosted_api_mock)
    assert (body.get("generationConfig") or body.get("options") or body)["temperature"] == 0
    assert body["seed"] == 7
    assert "properties" not in json.dumps(body)


@parametrize_chat_apis
def test_request_without_system_message_or_json_schema(api, send_with_reply, hosted_api_mock):
    send_with_reply(
        api, CHATS[api].reply(), replace(RANK, messages=RANK.messages[1:], wants_json=False)
    )
    assert not any(
        word in json.dumps(get_request_body(hosted_api_mock))
        for word in ("system", "null", "properties")
    )


def test_extra_is_merged_with_provider_safeguards(send_with_reply, hosted_api_mock):
    extra = {"plugins": [{"id": "web"}], "provider": {"sort": "price"}}
    send_with_reply("openrouter", samples.create_openai_reply(), extra=extra)
    assert get_request_body(hosted_api_mock)["plugins"] == [
        {"id": "context-compression", "enabled": False},
        {"id": "web"},
    ]
    assert get_request_body(hosted_api_mock)["provider"] == {
        "require_parameters": True,
        "sort": "price",
    }


@pytest.mark.parametrize(
    ("api", "rates"),  # USD per million tokens: input, cached input, output
    [
        ("openai", (0.10, 0.01, 0.50)),
        ("anthropic", (0.10, 0.01, 0.50)),
        ("gemini", (0.30, 0.03, 2.50)),
    ],
)
def test_published_and_declared_prices_count_cached_and_thinking_tokens(
    api, rates, send_with_reply
):
    expected = pytest.approx((600 * rates[0] + 400 * rates[1] + 100 * rates[2]) / 1e6)
    assert send_with_reply(api, CHATS[api].reply())[1] == expected
    price = dict(
        zip(("input", "cached_input", "output"), (2 * rate for rate in rates), strict=True)
    )
    assert send_with_reply(api, CHATS[api].reply(), price=price)[1] / 2 == expected


def test_anthropic_cache_write_counts_as_input_and_costs_more(send_with_reply):
    without_cache_write, with_cache_write = (
        samples.create_anthropic_reply(),
        samples.create_anthropic_reply(),
    )
    with_cache_write["usage"] |= {"input_tokens": 100, "cache_creation_input_tokens": 500}
    call_result, cost = send_with_reply("anthropic", with_cache_write)
    assert (call_result.usage.input, call_result.usage.cache_write) == (1000, 500)
    assert cost > send_with_reply("anthropic", without_cache_write)[1]


@pytest.mark.parametrize("api", ["azure", "vllm", "llamacpp", "ollama"])
def test_unknown_price_gives_none_cost(api, send_with_reply):
    assert send_with_reply(api, CHATS[api].reply())[1] is None


def test_thinking_tokens_are_derived_from_total_tokens(send_with_reply):
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 610}
    assert (
        send_with_reply("vllm", samples.create_openai_reply() | {"usage": usage})[0].usage.output
        == 510
    )


@pytest.mark.parametrize("usage", [None, {}, {"prompt_tokens": None, "completion_tokens": 0}])
def test_missing_usage_is_estimated_and_marked(usage, send_with_reply):
    call_result, cost = send_with_reply("openai", samples.create_openai_reply() | {"usage": usage})
    assert call_result.usage.estimated
    assert min(call_result.usage.input, call_result.usage.output, cost) > 0


@pytest.mark.parametrize(
    ("api", "base_url", "url"),
    [
        ("openai", "https://api.openai.com/v1/chat/completions/", CHATS["openai"].url),
        ("openai", "https://openrouter.ai/api/v1", CHATS["openrouter"].url),
        ("openai", "https://acme.openai.azure.com/openai/v1/", CHATS["azure"].url),
        ("anthropic", "https://api.anthropic.com/v1", CHATS["anthropic"].url),
        ("ollama", "http://localhost:11434/v1", CHATS["ollama"].url),
        (
            "azure",
            "https://acme.openai.azure.com/openai/deployments/d?api-version=1",
            "https://acme.openai.azure.com/openai/deployments/d/chat/completions?api-version=1",
        ),
    ],
)
def test_base_url_variants_are_normalized(api, base_url, url, hosted_api_mock):
    hosted_api_mock.post(url).respond(json=CHATS[api].reply())
    assert send_request(api=api, model="m", base_url=base_url)[0].reply.text == TEXT
    assert ("plugins" in get_request_body(hosted_api_mock)) == ("openrouter" in url)


@pytest.mark.parametrize(
    ("backend", "expected_message"),
    [
        ({"base_url": "http://localhost:11434/v1"}, "cuts long prompts"),
        ({"api": "antropic"}, "Did you mean 'anthropic'"),
        ({"api": "azure"}, "needs a base_url"),
        ({"model": ""}, "model is required"),
        ({"base_url": "localhost:8080"}, "expected an HTTP URL"),
        ({"base_url": "http://localhost/\x01"}, "base_url"),
        ({"extra": {"max_tokens": 9}}, "max_tokens instead"),
        ({"extra": {"stream": True}}, "cannot be passed"),
        ({"extra": {"documents": ["x"]}}, "cannot be passed"),
        ({"options": {"seed": 1}}, "did you mean extra"),
    ],
)
def test_invalid_settings_are_refused_before_any_call(backend, expected_message, hosted_api_mock):
    with pytest.raises(InputError, match=expected_message):
        harness.rerank("q", ["one", "two"], {"model": "m", **backend})
    assert not hosted_api_mock.calls


@pytest.mark.parametrize(
    ("name", "failure", "finish", "usage"),
    [
        ("normal.http200", None, "stop", Usage(207, 40, 24)),
        ("schema.http200", None, "stop", Usage(207, 36, 183)),
        ("length_cut.http200", None, "length", Usage(207, 4, 206)),
        ("logprobs.http200", None, "length", Usage(90, 1, 25)),
        ("context_overflow.http400", "rejected", "stop", Usage(units=0)),
    ],
)
def test_replies_recorded_from_llama_server(
    name, failure, finish, usage, hosted_api_mock, public_data
):
    content = (public_data / "llama-server" / f"{name}.json").read_bytes()
    hosted_api_mock.post(CHATS["llamacpp"].url).respond(int(name[-3:]), content=content)
    call_result, _ = send_request(api="llamacpp")
    assert (call_result.failure, call_result.reply.finish, call_result.usage) == (
        failure,
        finish,
        usage,
    )
