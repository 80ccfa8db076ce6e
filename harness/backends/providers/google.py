"""Gemini's generateContent, and Vertex AI."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace

from harness._utils.values import get_field
from harness.backends.pricing import VERTEX_TIER_HEADER, parse_tier
from harness.backends.providers import anthropic, wire
from harness.backends.providers.wire import Json, Provider, Route, omit_none, read_count
from harness.backends.settings import PROJECT_PATTERN, REGION_PATTERN, BackendSettings
from harness.core import InputError, Reply, Request, Usage


def _encode_request(request: Request, settings: BackendSettings) -> Json:
    schema = wire.get_response_schema(request, settings)
    system = wire.join_messages("system", request)
    return omit_none(
        systemInstruction=system and {"parts": [{"text": system}]},
        contents=[{"role": "user", "parts": [{"text": wire.join_messages("user", request)}]}],
        generationConfig=omit_none(
            maxOutputTokens=wire.get_token_limit(request, settings, wire.HOSTED_TOKEN_LIMIT),
            temperature=settings.temperature,
            responseMimeType=schema and "application/json",
            responseJsonSchema=schema,
            responseLogprobs=request.wants_logprobs or None,
            logprobs=wire.ALTERNATIVE_COUNT if request.wants_logprobs else None,
        ),
    )


def _decode_reply(body: Json, headers: Mapping[str, str]) -> Reply:
    if not body.keys() & {"candidates", "promptFeedback", "usageMetadata"}:
        raise ValueError  # every field is optional, so any JSON would parse as an empty reply
    candidate = (body.get("candidates") or [{}])[0]
    parts = (candidate.get("content") or {}).get("parts") or ()
    usage = body.get("usageMetadata")
    is_blocked = (body.get("promptFeedback") or {}).get("blockReason")
    tiers = (
        get_field(usage, "trafficType"),  # on Vertex AI
        headers.get(VERTEX_TIER_HEADER),
        headers.get("x-gemini-service-tier"),
        get_field(usage, "serviceTier"),
    )
    return wire.build_chat_reply(
        "".join(part.get("text") or "" for part in parts if not part.get("thought")),
        usage=Usage(
            input=read_count(usage, "promptTokenCount"),
            output=read_count(usage, "candidatesTokenCount")
            + read_count(usage, "thoughtsTokenCount"),
            cache_read=read_count(usage, "cachedContentTokenCount"),
            thinking=read_count(usage, "thoughtsTokenCount"),
            service_tier=next(filter(None, map(parse_tier, tiers)), ""),
        ),
        finish_reason="refusal" if is_blocked else candidate.get("finishReason"),
        reasoning={"thought": any(part.get("thought") for part in parts)},
        model=body.get("modelVersion") or "",
        logprobs=wire.decode_logprobs(
            get_field(candidate, "logprobsResult", "topCandidates"), "candidates", "logProbability"
        ),
    )


CHAT = Route("/models/{model}:generateContent", _encode_request, _decode_reply, has_logprobs=True)
GEMINI = Provider(
    wire.create_chat_routes(CHAT),
    url="https://generativelanguage.googleapis.com",
    version="/v1beta",
    key_env="GEMINI_API_KEY",
    host="generativelanguage.googleapis.com",
    key_header="x-goog-api-key",
    price_id="google",
    description="Gemini's generateContent.",
)


_HOST = r"(?:([a-z0-9-]+)-)?aiplatform(?:\.(us|eu)\.rep)?\.googleapis\.com"


def _encode_claude_request(request: Request, settings: BackendSettings) -> Json:
    body = anthropic.CHAT.encode_request(request, settings)
    del body["model"]  # it is in the path
    return body


def _read_variable(name: str, pattern: str) -> str | None:
    value = os.environ.get(name, "").strip()
    if value and not re.fullmatch(pattern, value):  # it becomes part of the URL
        raise InputError(f"the environment variable {name} must match {pattern}")
    return value or None


def _get_host(region: str) -> str:
    if region in ("us", "eu"):
        return f"aiplatform.{region}.rep.googleapis.com"
    return ("" if region == "global" else f"{region}-") + "aiplatform.googleapis.com"


def _configure_provider(settings: BackendSettings) -> Provider:
    base_url = settings.base_url or ""
    host_match = re.search(f"//{_HOST}", base_url)
    region = (
        settings.region
        or (host_match and (host_match[1] or host_match[2] or "global"))
        or _read_variable("GOOGLE_CLOUD_LOCATION", REGION_PATTERN)
        or "global"
    )
    prefix = ""
    if "/projects/" not in base_url:
        if project := settings.project or _read_variable("GOOGLE_CLOUD_PROJECT", PROJECT_PATTERN):
            prefix = f"/projects/{project}/locations/{region}"
        elif host_match or not base_url:  # a gateway may add the project itself
            raise InputError("project is required, unless GOOGLE_CLOUD_PROJECT is set")
    route = _CLAUDE if "claude" in settings.model.lower() else _GEMINI
    routes = wire.create_chat_routes(route._replace(path=prefix + route.path))
    return replace(VERTEX, routes=routes, url=f"https://{_get_host(region)}")


_GEMINI = CHAT._replace(path="/publishers/google" + CHAT.path)
_CLAUDE = anthropic.CHAT._replace(
    path="/publishers/anthropic/models/{model}:rawPredict",
    encode_request=_encode_claude_request,
    fixed_fields={"anthropic_version": "vertex-2023-10-16"},  # later ones reject `temperature`
)
VERTEX = Provider(
    wire.create_chat_routes(_GEMINI),
    version="/v1",
    host_pattern=_HOST,
    price_id="google",
    auth="gcp",
    configure=_configure_provider,
    description='Vertex AI: Claude for a model with "claude" in its name, or else Gemini.',
)
