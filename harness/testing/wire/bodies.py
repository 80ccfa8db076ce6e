"""Encodes a reply as each provider's JSON body."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from harness._utils.values import get_field
from harness.core import Reply, Usage
from harness.testing.wire.requests import (
    BEDROCK_RERANK_PATH,
    Call,
    Json,
    list_levels,
    list_questions,
)

_CALL_ID = "call_mock"
_ERROR_NAMES = {
    400: "Validation",
    403: "AccessDenied",
    404: "ResourceNotFound",
    408: "ModelTimeout",
    424: "ModelError",
    429: "Throttling",
    503: "ServiceUnavailable",
}


def get_error_name(status: int) -> str:
    return _ERROR_NAMES.get(status, "InternalServer" if status >= 500 else "Client") + "Exception"


def _encode_converse(call: Call, reply: Reply, usage: Usage) -> dict[str, Any]:
    tier = {"standard": "default"}.get(usage.service_tier, usage.service_tier)
    written_tokens = {"5m": usage.cache_write - usage.cache_write_1h, "1h": usage.cache_write_1h}
    return {
        "output": {"message": {"role": "assistant", "content": [{"text": reply.text}]}},
        "stopReason": _select_finish_reason(reply, "end_turn", "max_tokens", "content_filtered"),
        "usage": {
            "inputTokens": usage.input - usage.cache_read - usage.cache_write,
            "outputTokens": usage.output,
            "totalTokens": usage.input + usage.output,
            "cacheReadInputTokens": usage.cache_read,
            "cacheWriteInputTokens": usage.cache_write,
            "cacheDetails": [
                {"ttl": ttl, "inputTokens": count} for ttl, count in written_tokens.items() if count
            ],
        },
        "metrics": {"latencyMs": 0},
    } | ({"serviceTier": {"type": tier}} if tier else {})


def _encode_logprobs(call: Call, reply: Reply) -> list[dict[str, Any]]:
    """Returns the logprobs in the format of OpenAI and Ollama, if the call requested any."""
    entries = [
        {"token": token, "logprob": logprob, "bytes": list(token.encode())}
        for token, logprob in _sort_alternatives(call, reply)
    ]
    limit = call.body.get("top_logprobs") or 0
    return [entry | {"top_logprobs": entries[:limit]} for entry in entries[:1]]


def _encode_gemini_logprobs(call: Call, reply: Reply) -> dict[str, Any]:
    """Returns the logprob fields of a Gemini candidate."""
    entries = [
        {"token": token, "logProbability": logprob}
        for token, logprob in _sort_alternatives(call, reply)
    ]
    if not entries:
        return {}
    positions = [{"candidates": entries[: call.body["generationConfig"].get("logprobs") or 0]}]
    return {"logprobsResult": {"topCandidates": positions, "chosenCandidates": entries[:1]}}


def _sort_alternatives(call: Call, reply: Reply) -> list[tuple[str, float]]:
    logprobs = reply.logprobs if call.request.wants_logprobs else None
    return sorted((logprobs or {}).items(), key=lambda pair: -pair[1])


def _select_finish_reason(reply: Reply, stop: str, length: str, refusal: str) -> str:
    return {"stop": stop, "length": length, "refusal": refusal}.get(reply.finish, "other")


def _encode_openai(call: Call, reply: Reply, usage: Usage) -> Json:
    text_field = "refusal" if reply.finish == "refusal" else "content"
    message = {"role": "assistant", "content": None, "refusal": None, text_field: reply.text}
    finish = _select_finish_reason(
        reply, "stop", "length", "stop" if reply.text else "content_filter"
    )
    positions = _encode_logprobs(call, reply)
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
    part["logprobs"] = _encode_logprobs(call, reply)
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
        "usage": _encode_responses_usage(usage),
    }


def _encode_responses_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input,
        "output_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
        "input_tokens_details": {
            "cached_tokens": usage.cache_read,
            "cache_write_tokens": usage.cache_write,
        },
        "output_tokens_details": {"reasoning_tokens": usage.thinking},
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
        "candidates": [candidate | _encode_gemini_logprobs(call, reply)],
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
        "logprobs": _encode_logprobs(call, reply) or None,
    }


def _read_grades(call: Call, reply: Reply) -> dict[str, float | None]:
    """A decision API cannot send other text than grades, so such text answers no question."""
    if reply.finish == "refusal":
        return dict.fromkeys(list_questions(call.body))
    try:
        return dict(json.loads(reply.text))
    except ValueError, TypeError:
        return {}


def _encode_answer(call: Call, name: str, grade: float | None) -> Json:
    """Returns one question's answer, with probabilities whose expected level is `grade`."""
    questions = list_questions(call.body)
    question = questions.get(name) or next(iter(questions.values()))
    if grade is None:
        return {"type": "refusal"}
    if question["type"] in ("noul", "predicate"):
        return {
            "type": question["type"],
            "noul" if call.api == "systemone" else "probability": grade,
        }
    if question["type"] != "score":
        raise ValueError(f"a question's type must be score, noul or predicate: {question['type']}")
    levels = dict(enumerate(list_levels(question)))
    probabilities = {index: max(0.0, 1 - abs(index - grade)) for index in levels}
    answer = {"type": "score", "score": grade, "confidence": max(probabilities.values())}
    if call.api == "systemone":
        return answer | {"legend": levels, "probabilities": probabilities}
    entries = [{"value": i, "label": levels[i], "probability": p} for i, p in probabilities.items()]
    return answer | {"probabilities": entries}


def _encode_decisions(call: Call, reply: Reply, usage: Usage) -> Json:
    grades = _read_grades(call, reply)
    answers: Any = {name: _encode_answer(call, name, grade) for name, grade in grades.items()}
    if call.api == "decisions":
        answers = [answer | {"name": name} for name, answer in answers.items()]
    return {"model": reply.model, "answers": answers, "usage": _encode_responses_usage(usage)}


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
    "bedrock": _encode_converse,
    "bedrock-rerank": lambda call, reply, usage: {
        "results": _encode_scores(call, reply, "relevanceScore")
    },
    "systemone": _encode_decisions,
    "decisions": _encode_decisions,
    "rerank": _encode_rerank,
    "tei-rerank": lambda call, reply, usage: _encode_scores(call, reply, "score"),
    "embeddings": _encode_embeddings,
    "ollama-embed": _encode_ollama_embed,
    "tei-embed": lambda call, reply, usage: reply.vectors,
}


@dataclass(frozen=True, slots=True)
class ToolCall(Reply):
    """`text` holds the arguments."""

    name: str = ""


def create_tool_call(name: str, arguments: Mapping[str, Any] | str) -> Reply:
    """Creates an answer that calls a tool.

    Args:
        name: The name of the tool.
        arguments: Its arguments. In OpenAI's formats, text may be invalid JSON.
    """
    return ToolCall(arguments if isinstance(arguments, str) else json.dumps(arguments), name=name)


def find_forced_tool(request_body: Json) -> str | None:
    """Returns the tool that the model must call: the named tool, or else the first."""
    choice = request_body.get("tool_choice")
    bedrock_config = request_body.get("toolConfig") or {}
    bedrock_choice = bedrock_config.get("toolChoice") or {}
    gemini_config = bedrock_config.get("functionCallingConfig") or {}
    tools = request_body.get("tools") or bedrock_config.get("tools") or []
    is_any = choice == "required" or get_field(choice, "type") == "any" or "any" in bedrock_choice
    if is_any or gemini_config.get("mode") == "ANY":
        choice = tools[0] if tools else None
    names = (
        *(gemini_config.get("allowedFunctionNames") or ()),
        get_field(bedrock_choice, "tool", "name"),
        *(get_field(choice, *path, "name") for path in ((), ("function",), ("toolSpec",))),
        *(tool["name"] for tool in get_field(choice, "functionDeclarations") or ()),
    )
    return next(filter(None, names), None)


def insert_tool_call(api: str, body: Json, name: str, arguments: str) -> None:
    """Replaces the text in a response `body` by the call."""
    match api:
        case "openai":
            function = {"name": name, "arguments": arguments}
            calls = [{"id": _CALL_ID, "type": "function", "function": function}]
            body["choices"][0]["message"] |= {"content": None, "tool_calls": calls}
            body["choices"][0]["finish_reason"] = "tool_calls"
        case "responses":
            item = {"id": "fc_mock", "type": "function_call", "status": "completed"}
            body["output"] = [item | {"call_id": _CALL_ID, "name": name, "arguments": arguments}]
        case "anthropic":
            block = {"type": "tool_use", "id": "toolu_mock", "name": name}
            body |= {
                "content": [block | {"input": json.loads(arguments)}],
                "stop_reason": "tool_use",
            }
        case "gemini":
            part = {"functionCall": {"name": name, "args": json.loads(arguments)}}
            body["candidates"][0]["content"]["parts"] = [part]
        case "ollama":
            calls = [{"function": {"name": name, "arguments": json.loads(arguments)}}]
            body["message"] |= {"content": "", "tool_calls": calls}
        case "bedrock":
            use = {"toolUseId": _CALL_ID, "name": name, "input": json.loads(arguments)}
            body["output"]["message"]["content"] = [{"toolUse": use}]
            body["stopReason"] = "tool_use"
        case _:
            raise ValueError(f"a tool call needs a chat endpoint, got '{api}'")
