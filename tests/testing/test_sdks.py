"""Tests the mock with the official SDKs."""

import asyncio
import time
from contextlib import suppress

import anyio
import pytest

from harness.testing import perfect_judge

with suppress(ModuleNotFoundError):  # collection precedes deselection by marker
    import anthropic
    import openai

pytestmark = pytest.mark.requires("anthropic", "openai")
TEXT = '{"ranking": ["b", "a"]} é'
MESSAGES = [{"role": "user", "content": "Query: tea\n[a] coffee\n[b] green tea"}]
CHAT_ARGUMENTS = {"model": "m", "messages": MESSAGES}


@pytest.fixture(autouse=True)
def assert_no_backoff(mock_llm, monkeypatch):
    delays, sleep = [], anyio.sleep
    monkeypatch.setattr(time, "sleep", delays.append)
    monkeypatch.setattr(anyio, "sleep", lambda seconds: (delays.append(seconds), sleep(0))[1])
    mock_llm.redirect_sdks()
    yield
    assert max(delays, default=0) <= 0.001


def create_chat(**options):
    with openai.OpenAI(**options) as client:
        return client.chat.completions.create(**CHAT_ARGUMENTS).choices[0].message.content


def stream_chat():
    with openai.OpenAI() as client:
        chunks = client.chat.completions.create(**CHAT_ARGUMENTS, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


async def create_chat_async():
    async with openai.AsyncOpenAI() as client:
        return (await client.chat.completions.create(**CHAT_ARGUMENTS)).choices[0].message.content


async def stream_chat_async():
    options = {"stream_options": {"include_usage": True}}
    async with (
        openai.AsyncOpenAI() as client,
        client.chat.completions.stream(**CHAT_ARGUMENTS, **options) as stream,
    ):
        final = await stream.get_final_completion()
    assert final.usage.completion_tokens > 0
    return final.choices[0].message.content


def create_response():
    with openai.OpenAI() as client:
        return client.responses.create(model="m", input=MESSAGES[0]["content"]).output_text


def stream_response():
    with openai.OpenAI() as client, client.responses.stream(model="m", input=MESSAGES) as stream:
        text = "".join(
            event.delta for event in stream if event.type == "response.output_text.delta"
        )
        assert stream.get_final_response().output_text == text
    return text


def create_message(**options):
    with anthropic.Anthropic(**options) as client:
        return client.messages.create(**CHAT_ARGUMENTS, max_tokens=50).content[0].text


def stream_message():
    with (
        anthropic.Anthropic() as client,
        client.messages.stream(**CHAT_ARGUMENTS, max_tokens=50) as stream,
    ):
        assert stream.get_final_message().stop_reason == "end_turn"
        return stream.get_final_text()


async def create_message_async():
    async with anthropic.AsyncAnthropic() as client:
        return (await client.messages.create(**CHAT_ARGUMENTS, max_tokens=50)).content[0].text


async def stream_message_async():
    async with anthropic.AsyncAnthropic() as client:
        events = await client.messages.create(**CHAT_ARGUMENTS, max_tokens=50, stream=True)
        return "".join(
            [event.delta.text async for event in events if event.type == "content_block_delta"]
        )


OPENAI_CALLS = [
    create_chat,
    stream_chat,
    create_chat_async,
    stream_chat_async,
    create_response,
    stream_response,
]
ANTHROPIC_CALLS = [create_message, stream_message, create_message_async, stream_message_async]


def get_reply_text(sdk_call):
    answer = sdk_call()
    return asyncio.run(answer) if asyncio.iscoroutine(answer) else answer


@pytest.mark.parametrize("sdk_call", OPENAI_CALLS + ANTHROPIC_CALLS)
def test_sdk_receives_replies_errors_and_timeouts(mock_llm, sdk_call):
    sdk = openai if sdk_call in OPENAI_CALLS else anthropic
    mock_llm.status(429, retry_after=30).disconnect().reply(TEXT)
    assert get_reply_text(sdk_call) == TEXT
    assert [call.messages for call in mock_llm.calls] == [MESSAGES] * 3
    mock_llm.timeout()
    with pytest.raises(sdk.APITimeoutError):
        get_reply_text(sdk_call)
    mock_llm.status(401, "wrong key")
    with pytest.raises(sdk.AuthenticationError, match="wrong key"):
        get_reply_text(sdk_call)
    mock_llm.judge = perfect_judge()
    assert get_reply_text(sdk_call) == '{"ranking": ["b", "a"]}'


@pytest.mark.parametrize("sdk_call", [create_chat, create_message])
def test_responses_pass_strict_sdk_validation(mock_llm, sdk_call):
    mock_llm.reply(TEXT)
    assert sdk_call(base_url=mock_llm.base_url, _strict_response_validation=True) == TEXT


def test_embeddings_need_no_queued_answer():
    with openai.OpenAI() as client:
        first, second = client.embeddings.create(model="m", input=["green tea", "Tea, green"]).data
    assert first.embedding == second.embedding
    assert sum(number**2 for number in first.embedding) == pytest.approx(1)
