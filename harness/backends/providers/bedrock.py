"""Amazon Bedrock: Converse for chat models, and Rerank for a model with "rerank" in its ID."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace

from harness._utils.values import get_field
from harness.backends.pricing import estimate_tokens, parse_count, parse_tier
from harness.backends.providers import wire
from harness.backends.providers.wire import Json, Provider, Route, omit_none, read_count
from harness.backends.settings import BackendSettings
from harness.core import InputError, Reply, Request, Usage

_REGION = r"[a-z]{2}(?:-[a-z]+)+-[0-9]+"
_CHUNKS_PER_UNIT = 100
_TOKENS_PER_CHUNK = 512


def find_region(settings: BackendSettings) -> str | None:
    """From `region`, the host of `base_url`, the model's ARN or the environment, in that order."""
    match = re.search(rf"[.:]({_REGION})[.:]", f"{settings.base_url} {settings.model}")
    return settings.region or (match[1] if match else None) or _read_region_variable()


def require_region(settings: BackendSettings) -> str:
    if region := find_region(settings):
        return region
    raise InputError('region is required, such as region = "us-east-1", unless AWS_REGION is set')


def _read_region_variable() -> str | None:
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or ""
    return region if re.fullmatch(_REGION, region) else None  # it becomes part of a host name


def _encode_chat_request(request: Request, settings: BackendSettings) -> Json:
    schema = wire.get_response_schema(request, settings)
    system = wire.join_messages("system", request)
    structure = {"jsonSchema": {"name": "ranking", "schema": json.dumps(schema)}}
    return omit_none(
        system=system and [{"text": system}],
        messages=[{"role": "user", "content": [{"text": wire.join_messages("user", request)}]}],
        inferenceConfig=omit_none(maxTokens=settings.max_tokens, temperature=settings.temperature),
        outputConfig=schema and {"textFormat": {"type": "json_schema", "structure": structure}},
    )


def _decode_chat_reply(body: Json, headers: Mapping[str, str]) -> Reply:
    blocks, usage = get_field(body["output"], "message", "content") or (), body.get("usage")
    read_tokens = read_count(usage, "cacheReadInputTokens")
    written_tokens = read_count(usage, "cacheWriteInputTokens")
    uncached_tokens = parse_count(get_field(usage, "inputTokens"))
    return wire.build_chat_reply(
        "".join(block.get("text") or "" for block in blocks),
        finish_reason=body.get("stopReason"),
        reasoning={"reasoningContent": any("reasoningContent" in block for block in blocks)},
        usage=Usage(
            input=0 if uncached_tokens is None else uncached_tokens + read_tokens + written_tokens,
            output=read_count(usage, "outputTokens"),
            cache_read=read_tokens,
            cache_write=written_tokens,
            cache_write_1h=sum(
                read_count(detail, "inputTokens")
                for detail in get_field(usage, "cacheDetails") or ()
                if get_field(detail, "ttl") == "1h"
            ),
            service_tier=parse_tier(body.get("serviceTier")),
        ),
        model="",
    )


def _encode_rerank_request(request: Request, settings: BackendSettings) -> Json:
    model_arn = settings.model
    if not model_arn.startswith("arn:") and (region := find_region(settings)):
        model_arn = f"arn:aws:bedrock:{region}::foundation-model/{model_arn}"
    documents = [
        {"type": "TEXT", "textDocument": {"text": text}} for text in wire.get_snippet_texts(request)
    ]
    return {
        "queries": [{"type": "TEXT", "textQuery": {"text": request.query}}],
        "sources": [{"type": "INLINE", "inlineDocumentSource": document} for document in documents],
        "rerankingConfiguration": {
            "type": "BEDROCK_RERANKING_MODEL",
            "bedrockRerankingConfiguration": {
                "numberOfResults": len(documents),
                "modelConfiguration": {"modelArn": model_arn},
            },
        },
    }


def _decode_rerank_reply(body: Json, headers: Mapping[str, str]) -> Reply:
    return Reply(scores=wire.order_by_index(body["results"], "relevanceScore"))


def _count_search_units(request: Request) -> int:
    """A document is billed as one chunk for each 512 tokens, including those of the query."""
    chunk_count = sum(
        math.ceil(estimate_tokens(request.query + text) / _TOKENS_PER_CHUNK)
        for text in wire.get_snippet_texts(request)
    )
    return math.ceil(chunk_count / _CHUNKS_PER_UNIT)


def _configure_provider(settings: BackendSettings) -> Provider:
    provider, service = BEDROCK, "bedrock-runtime"
    if "rerank" in settings.model.lower():  # this service accepts no API key
        provider = replace(provider, routes={"score": _RERANK}, key_env=None)
        service = "bedrock-agent-runtime"
    if settings.base_url:
        return provider
    return replace(provider, url=f"https://{service}.{require_region(settings)}.amazonaws.com")


_CHAT = Route("/model/{model_segment}/converse", _encode_chat_request, _decode_chat_reply)
_RERANK = Route(
    "/rerank",
    _encode_rerank_request,
    _decode_rerank_reply,
    page_key="nextToken",
    count_units=_count_search_units,
)
BEDROCK = Provider(
    wire.create_chat_routes(_CHAT),
    key_env="AWS_BEARER_TOKEN_BEDROCK",
    # Not every subdomain of amazonaws.com: any AWS customer can own one.
    host_pattern=rf"bedrock(-agent)?-runtime(-fips)?\.{_REGION}\.amazonaws\.com",
    price_id="aws",
    auth="aws",
    configure=_configure_provider,
    description='Amazon Bedrock: Converse, or Rerank for a model with "rerank" in its ID.',
)
