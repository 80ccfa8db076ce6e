"""OpenAI's chat and embeddings APIs, which many other servers implement."""

import re
from collections.abc import Mapping

from harness._utils.json_values import get_field
from harness.backends.costs.tiers import parse_tier
from harness.backends.providers import logprobs, rerank, wire
from harness.backends.providers.finish import build_chat_reply
from harness.backends.providers.wire import (
    Json,
    Provider,
    Route,
    create_chat_routes,
    omit_none,
    read_count,
)
from harness.backends.settings import BackendSettings
from harness.core import Job, Reply, Request, Usage

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_GPT_VERSION = re.compile(r"(?:ft:)?gpt-([0-9]{1,3})(?:\.([0-9]{1,3}))?")


def _encode_chat_request(request: Request, settings: BackendSettings) -> Json:
    schema = wire.get_response_schema(request, settings)
    json_schema = {"name": "ranking", "strict": True, "schema": schema}
    is_hosted = settings.max_tokens_field == "max_completion_tokens" or settings.api == "openrouter"
    logprobs_limit = logprobs.HOSTED_TOKEN_LIMIT if is_hosted else 1
    token_limit = logprobs.get_token_limit(request, settings, logprobs_limit)
    return omit_none(
        model=settings.model,
        messages=wire.encode_messages(request),
        temperature=settings.temperature,
        response_format=schema and {"type": "json_schema", "json_schema": json_schema},
        logprobs=request.wants_logprobs or None,
        top_logprobs=logprobs.ALTERNATIVE_COUNT if request.wants_logprobs else None,
        **{settings.max_tokens_field or "max_tokens": token_limit},
    )


def _decode_chat_reply(body: Json, headers: Mapping[str, str]) -> Reply:
    choice = (body["choices"] or [{}])[0]
    message = choice.get("message") or {}
    content = message.get("content") or ""
    reasoning = {name: message.get(name) for name in _REASONING_FIELDS}
    if isinstance(content, list):
        reasoning["thinking"] = any(part.get("thinking") for part in content)
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    return build_chat_reply(
        str(content or message.get("refusal") or ""),
        finish_reason="refusal" if message.get("refusal") else choice.get("finish_reason"),
        reasoning=reasoning,
        usage=_decode_usage(body),
        model=body.get("model") or "",
        logprobs=logprobs.decode_logprobs(get_field(choice, "logprobs", "content")),
    )


def _decode_usage(body: Json) -> Usage:
    usage = body.get("usage")
    input_tokens = read_count(usage, "prompt_tokens")
    # Some compatible servers count reasoning tokens only in `total_tokens`.
    non_input_tokens = input_tokens and read_count(usage, "total_tokens") - input_tokens
    return Usage(
        input=input_tokens,
        output=max(read_count(usage, "completion_tokens"), non_input_tokens),
        cache_read=read_count(usage, "prompt_tokens_details", "cached_tokens"),
        cache_write=read_count(usage, "prompt_tokens_details", "cache_write_tokens"),
        thinking=read_count(usage, "completion_tokens_details", "reasoning_tokens"),
        service_tier=parse_tier(body.get("service_tier")),
    )


def _encode_embedding_request(request: Request, settings: BackendSettings) -> Json:
    return {
        "model": settings.model,
        "input": wire.get_snippet_texts(request),
        "encoding_format": "float",
    }


def _decode_embedding_reply(body: Json, headers: Mapping[str, str]) -> Reply:
    items = body["data"]
    if all(item.get("index") is None for item in items):  # then they are in the request's order
        vectors = [item["embedding"] for item in items]
    else:
        vectors = wire.order_by_index(items, "embedding")
    return Reply(vectors=vectors, usage=_decode_usage(body), model=body.get("model") or "")


def disable_caching(routes: Mapping[Job, Route], settings: BackendSettings) -> Mapping[Job, Route]:
    """From GPT-5.6, OpenAI by default writes each long prompt to its cache, at a surcharge.
    A ranking prompt is not sent twice, so the write is never read."""
    match = _GPT_VERSION.match(settings.model)
    is_supported = match and (int(match[1]), int(match[2] or 0)) >= (5, 6)
    if not is_supported or any(key.startswith("prompt_cache") for key in settings.extra):
        return routes
    fields = routes["rank"].fixed_fields | {"prompt_cache_options": {"mode": "explicit"}}
    return {**routes, **create_chat_routes(routes["rank"]._replace(fixed_fields=fields))}


CHAT = Route("/chat/completions", _encode_chat_request, _decode_chat_reply, has_logprobs=True)
EMBEDDINGS = Route(
    "/embeddings", _encode_embedding_request, _decode_embedding_reply, max_batch_size=32
)
ROUTES: dict[Job, Route] = {**create_chat_routes(CHAT), "embed": EMBEDDINGS, "score": rerank.ROUTE}
PROVIDER = Provider(
    ROUTES,
    url="https://api.openai.com/v1",
    key_env="OPENAI_API_KEY",
    host="api.openai.com",
    host_aliases=(".api.openai.com",),
    price_id="openai",
    max_tokens_field="max_completion_tokens",
)
