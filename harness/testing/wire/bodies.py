"""Encodes a reply as each provider's JSON body."""

from collections.abc import Callable
from typing import Any

from harness._utils.json_values import get_field
from harness.core import Reply, Usage
from harness.testing.wire import bedrock
from harness.testing.wire.calls import BEDROCK_RERANK_PATH, Call, Json
from harness.testing.wire.logprobs import encode_gemini_logprobs, encode_logprobs


def _select_finish_reason(reply: Reply, stop: str, length: str, refusal: str) -> str:
    return {"stop": stop, "length": length, "refusal": refusal}.get(reply.finish, "other")


def _encode_openai(call: Call, reply: Reply, usage: Usage) -> Json:
    text_field = "refusal" if reply.finish == "refusal" else "content"
    message = {"role": "assistant", "content": None, "refusal": None, text_field: reply.text}
    finish = _select_finish_reason(
        reply, "stop", "length", "stop" if reply.text else "content_filter"
    )
    positions = encode_logprobs(call, reply)
    logprobs = {"content": positions, "refusal": None} if positions else None
    return {
        "id": "chatcmpl-mock",
        "object": "chat.completion",
        "created": 0,
        "model": reply.model,
        "choices": [
            {"index": 0, "message": message, "finish_reason": finish, "logprobs": logprobs}
        ],
        "service_tier": {"standard": "default", "": None}.get(
            usage.service_tier, usage.service_tier
        ),
        "usage": {
            "prompt_tokens": usage.input,
            "completion_tokens": usage.output,
            "total_tokens": usage.input + usage.output,
            "prompt_tokens_details": {
                "cached_tokens": usage.cache_read,
                "cache_write_tokens": usage.cache_write,
            },
            "completion_tokens_details": {"reasoning_tokens": usage.thinking},
        },
    }


def _encode_responses(call: Call, reply: Reply, usage: Usage) -> Json:
    part: Json = {"type": "output_text", "text": reply.text, "annotations": []}
    part["logprobs"] = encode_logprobs(call, reply)
    if reply.finish == "refusal":
        part = {"type": "refusal", "refusal": reply.text}
    is_incomplete = reply.finish in ("length", "other")
    status = "incomplete" if is_incomplete else "completed"
    message = {"id": "msg_mock", "type": "message", "role": "assistant", "status": status}
    return {
        "id": "resp_mock",
        "object": "response",
        "created_at": 0,
        "model": reply.model,
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if is_incomplete else None,
        "output": [message | {"content": [part]}],
        "parallel_tool_calls": False,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": usage.input,
            "output_tokens": usage.output,
            "total_tokens": usage.input + usage.output,
            "input_tokens_details": {
                "cached_tokens": usage.cache_read,
                "cache_write_tokens": usage.cache_write,
            },
            "output_tokens_details": {"reasoning_tokens": usage.thinking},
        },
    }


def _encode_anthropic(call: Call, reply: Reply, usage: Usage) -> Json:
    return {
        "id": "msg_mock",
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": [{"type": "text", "text": reply.text}],
        "stop_reason": _select_finish_reason(reply, "end_turn", "max_tokens", "refusal"),
        "stop_sequence": None,
        "usage": {
            "input_tokens": usage.input - usage.cache_read - usage.cache_write,
            "cache_read_input_tokens": usage.cache_read,
            "cache_creation_input_tokens": usage.cache_write,
            "cache_creation": {
                "ephemeral_5m_input_tokens": usage.cache_write - usage.cache_write_1h,
                "ephemeral_1h_input_tokens": usage.cache_write_1h,
            },
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.thinking},
            "speed": usage.service_tier or None,
        },
    }


def _encode_gemini(call: Call, reply: Reply, usage: Usage) -> Json:
    content = {"role": "model", "parts": [{"text": reply.text}]}
    finish = _select_finish_reason(reply, "STOP", "MAX_TOKENS", "SAFETY").upper()
    candidate = {"index": 0, "content": content, "finishReason": finish}
    return {
        "candidates": [candidate | encode_gemini_logprobs(call, reply)],
        "modelVersion": reply.model,
        "usageMetadata": {
            "promptTokenCount": usage.input,
            "cachedContentTokenCount": usage.cache_read,
            "candidatesTokenCount": usage.output - usage.thinking,
            "thoughtsTokenCount": usage.thinking,
            "totalTokenCount": usage.input + usage.output,
        },
    }


def _encode_ollama(call: Call, reply: Reply, usage: Usage) -> Json:
    return {
        "model": reply.model,
        "message": {"role": "assistant", "content": reply.text},
        "done": True,
        "done_reason": _select_finish_reason(reply, "stop", "length", "stop"),
        "prompt_eval_count": usage.input,
        "eval_count": usage.output,
        "logprobs": encode_logprobs(call, reply) or None,
    }


def _encode_scores(call: Call, reply: Reply, key: str) -> list[Json]:
    sorted_scores = sorted(enumerate(reply.scores or ()), key=lambda pair: -pair[1])
    result_limit = call.body.get("top_n") or call.body.get("top_k")
    result_limit = result_limit or get_field(call.body, *BEDROCK_RERANK_PATH, "numberOfResults")
    return [{"index": index, key: score} for index, score in sorted_scores[:result_limit]]


def _encode_rerank(call: Call, reply: Reply, usage: Usage) -> Json:
    """Cohere, Voyage and Jina share a path, so the body has the fields of all three."""
    results = _encode_scores(call, reply, "relevance_score")
    return {
        "model": reply.model,
        "results": results,
        "data": results,
        "usage": {"total_tokens": usage.input},
        "meta": {"billed_units": {"search_units": usage.units}},
    }


def _encode_embeddings(call: Call, reply: Reply, usage: Usage) -> Json:
    vectors = enumerate(reply.vectors or ())
    return {
        "object": "list",
        "model": reply.model,
        "data": [{"object": "embedding", "index": i, "embedding": v} for i, v in vectors],
        "usage": {"prompt_tokens": usage.input, "total_tokens": usage.input},
    }


def _encode_ollama_embed(call: Call, reply: Reply, usage: Usage) -> Json:
    return {"model": reply.model, "embeddings": reply.vectors, "prompt_eval_count": usage.input}


BODY_ENCODERS: dict[str, Callable[[Call, Reply, Usage], Any]] = {
    "openai": _encode_openai,
    "responses": _encode_responses,
    "anthropic": _encode_anthropic,
    "gemini": _encode_gemini,
    "ollama": _encode_ollama,
    "bedrock": bedrock.encode_converse,
    "bedrock-rerank": lambda call, reply, usage: {
        "results": _encode_scores(call, reply, "relevanceScore")
    },
    "rerank": _encode_rerank,
    "tei-rerank": lambda call, reply, usage: _encode_scores(call, reply, "score"),
    "embeddings": _encode_embeddings,
    "ollama-embed": _encode_ollama_embed,
    "tei-embed": lambda call, reply, usage: reply.vectors,
}
