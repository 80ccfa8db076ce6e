"""OpenAI's chat, Responses and embeddings APIs, and the servers that implement them."""

import re
from collections.abc import Mapping
from dataclasses import replace

from harness._utils.values import get_field
from harness.backends.pricing import parse_cost, parse_tier
from harness.backends.providers import rerank, wire
from harness.backends.providers.wire import Json, Provider, Route, omit_none, read_count
from harness.backends.settings import BackendSettings
from harness.core import Job, Reply, Request, Usage

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_GPT_VERSION = re.compile(r"(?:ft:)?gpt-([0-9]{1,3})(?:\.([0-9]{1,3}))?")


def _encode_chat_request(request: Request, settings: BackendSettings) -> Json:
    schema = wire.get_response_schema(request, settings)
    json_schema = {"name": "ranking", "strict": True, "schema": schema}
    is_hosted = settings.max_tokens_field == "max_completion_tokens" or settings.api == "openrouter"
    logprobs_limit = wire.HOSTED_TOKEN_LIMIT if is_hosted else 1
    token_limit = wire.get_token_limit(request, settings, logprobs_limit)
    return omit_none(
        model=settings.model,
        messages=wire.encode_messages(request),
        temperature=settings.temperature,
        response_format=schema and {"type": "json_schema", "json_schema": json_schema},
        logprobs=request.wants_logprobs or None,
        top_logprobs=wire.ALTERNATIVE_COUNT if request.wants_logprobs else None,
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
    return wire.build_chat_reply(
        str(content or message.get("refusal") or ""),
        finish_reason="refusal" if message.get("refusal") else choice.get("finish_reason"),
        reasoning=reasoning,
        usage=_decode_usage(body),
        model=body.get("model") or "",
        logprobs=wire.decode_logprobs(get_field(choice, "logprobs", "content")),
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
    fields = routes["grade"].fixed_fields | {"prompt_cache_options": {"mode": "explicit"}}
    uncached_routes = wire.create_chat_routes(routes["grade"]._replace(fixed_fields=fields))
    return {job: uncached_routes.get(job, route) for job, route in routes.items()}


CHAT = Route("/chat/completions", _encode_chat_request, _decode_chat_reply, has_logprobs=True)
EMBEDDINGS = Route(
    "/embeddings", _encode_embedding_request, _decode_embedding_reply, max_batch_size=32
)
ROUTES: dict[Job, Route] = {
    **wire.create_chat_routes(CHAT),
    "embed": EMBEDDINGS,
    "score": rerank.ROUTE,
}
OPENAI = Provider(
    ROUTES,
    url="https://api.openai.com/v1",
    key_env="OPENAI_API_KEY",
    host="api.openai.com",
    host_aliases=(".api.openai.com",),
    price_id="openai",
    max_tokens_field="max_completion_tokens",
    description="OpenAI's chat and embeddings APIs, which many other servers implement.",
)


def _encode_responses_request(request: Request, settings: BackendSettings) -> Json:
    schema = wire.get_response_schema(request, settings)
    text_format = {"type": "json_schema", "name": "ranking", "strict": True, "schema": schema}
    return omit_none(
        model=settings.model,
        input=wire.encode_messages(request),
        max_output_tokens=wire.get_token_limit(request, settings, wire.HOSTED_TOKEN_LIMIT),
        temperature=settings.temperature,
        text=schema and {"format": text_format},
        include=["message.output_text.logprobs"] if request.wants_logprobs else None,
        top_logprobs=wire.ALTERNATIVE_COUNT if request.wants_logprobs else None,
    )


def _decode_responses_reply(body: Json, headers: Mapping[str, str]) -> Reply:
    status, items = body.get("status"), body["output"] or ()
    if status not in (None, "completed", "incomplete"):
        raise ValueError
    parts = [
        part
        for item in items
        if item["type"] == "message" and item.get("phase") != "commentary"
        for part in item["content"]
    ]
    finish_reason = None
    if any(part["type"] == "refusal" for part in parts):
        finish_reason = "refusal"
    elif status == "incomplete":
        is_filtered = get_field(body, "incomplete_details", "reason") == "content_filter"
        finish_reason = "refusal" if is_filtered else "length"
    return wire.build_chat_reply(
        "".join(part.get("text") or part.get("refusal") or "" for part in parts),
        finish_reason=finish_reason,
        reasoning={"reasoning": any(item["type"] == "reasoning" for item in items)},
        usage=decode_responses_usage(body),
        model=body.get("model") or "",
        logprobs=wire.decode_logprobs(parts and parts[0].get("logprobs")),
    )


def decode_responses_usage(body: Json) -> Usage:
    usage = body.get("usage")
    return Usage(
        input=read_count(usage, "input_tokens"),
        output=read_count(usage, "output_tokens"),
        cache_read=read_count(usage, "input_tokens_details", "cached_tokens"),
        cache_write=read_count(usage, "input_tokens_details", "cache_write_tokens"),
        thinking=read_count(usage, "output_tokens_details", "reasoning_tokens"),
        service_tier=parse_tier(body.get("service_tier")),
    )


# By default, OpenAI retains each request and its response for at least 30 days.
_RESPONSES = Route(
    "/responses",
    _encode_responses_request,
    _decode_responses_reply,
    {"store": False},
    has_logprobs=True,
)
OPENAI_RESPONSES = replace(
    OPENAI,
    routes={**wire.create_chat_routes(_RESPONSES), "embed": EMBEDDINGS},
    max_tokens_field=None,
    description="OpenAI's Responses API.",
)


AZURE = Provider(
    ROUTES,
    version="/openai/v1",
    key_env="AZURE_OPENAI_API_KEY",
    host=".openai.azure.com",
    host_aliases=(".services.ai.azure.com", ".cognitiveservices.azure.com"),
    key_header="api-key",
    auth="entra",
    price_id="azure",
    max_tokens_field="max_completion_tokens",
    description="Azure OpenAI.",
)


def add_reported_cost(route: Route) -> Route:
    """OpenRouter reports its charge in USD. Other hosts use `usage.cost` for other units."""

    def read_reply(body: Json, headers: Mapping[str, str]) -> Reply:
        reply, usage = route.decode_reply(body, headers), body.get("usage")
        cost = parse_cost(get_field(usage, "cost"))
        if cost is not None and get_field(usage, "is_byok"):  # then `cost` is only its fee
            upstream_cost = parse_cost(get_field(usage, "cost_details", "upstream_inference_cost"))
            cost = None if upstream_cost is None else cost + upstream_cost
        return replace(reply, usage=replace(reply.usage or Usage(), cost_usd=cost))

    return route._replace(decode_reply=read_reply)


# Without these fields, OpenRouter may select an upstream provider that ignores a parameter, or
# truncate the prompt.
_OPENROUTER_CHAT = add_reported_cost(CHAT)._replace(
    fixed_fields={
        "provider": {"require_parameters": True},
        "plugins": [{"id": "context-compression", "enabled": False}],
        "transforms": [],  # the older setting for context compression
    }
)
OPENROUTER = Provider(
    {**wire.create_chat_routes(_OPENROUTER_CHAT), "embed": add_reported_cost(EMBEDDINGS)},
    url="https://openrouter.ai/api/v1",
    key_env="OPENROUTER_API_KEY",
    host="openrouter.ai",
    price_id="openrouter",
    description="OpenRouter, an OpenAI-compatible gateway.",
)


VLLM = Provider(
    {**ROUTES, "score": rerank.ROUTE._replace(has_instruction=True)},
    url="http://localhost:8000/v1",
    version="/v1",
    description="vLLM's OpenAI-compatible server.",
)


LLAMACPP = Provider(
    ROUTES,
    url="http://localhost:8080/v1",
    version="/v1",
    description="llama.cpp's OpenAI-compatible server.",
)
