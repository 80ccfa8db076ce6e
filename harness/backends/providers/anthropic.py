"""Anthropic's Messages API."""

from collections.abc import Mapping

from harness._utils.values import get_field
from harness.backends.pricing import parse_count, parse_tier
from harness.backends.providers import wire
from harness.backends.providers.wire import Json, Provider, Route, omit_none, read_count
from harness.backends.settings import BackendSettings
from harness.core import Reply, Request, Usage


def _encode_request(request: Request, settings: BackendSettings) -> Json:
    schema = wire.get_response_schema(request, settings)
    return omit_none(
        model=settings.model,
        max_tokens=settings.max_tokens,
        system=wire.join_messages("system", request),
        messages=[{"role": "user", "content": wire.join_messages("user", request)}],
        temperature=settings.temperature,
        output_config=schema and {"format": {"type": "json_schema", "schema": schema}},
    )


def _decode_reply(body: Json, headers: Mapping[str, str]) -> Reply:
    usage = body.get("usage")
    read_tokens, written_tokens = (
        read_count(usage, f"cache_{kind}_input_tokens") for kind in ("read", "creation")
    )
    uncached_tokens = parse_count(get_field(usage, "input_tokens"))
    blocks = body["content"] or ()
    return wire.build_chat_reply(
        "".join(block["text"] for block in blocks if block["type"] == "text"),
        finish_reason=body.get("stop_reason"),
        reasoning={"thinking": any(block.get("thinking") for block in blocks)},
        usage=Usage(
            input=0 if uncached_tokens is None else uncached_tokens + read_tokens + written_tokens,
            output=read_count(usage, "output_tokens"),
            cache_read=read_tokens,
            cache_write=written_tokens,
            cache_write_1h=read_count(usage, "cache_creation", "ephemeral_1h_input_tokens"),
            thinking=read_count(usage, "output_tokens_details", "thinking_tokens"),
            service_tier=parse_tier(get_field(usage, "speed")),
        ),
        model=body.get("model") or "",
    )


CHAT = Route("/messages", _encode_request, _decode_reply)
ANTHROPIC = Provider(
    wire.create_chat_routes(CHAT),
    url="https://api.anthropic.com",
    version="/v1",
    key_env="ANTHROPIC_API_KEY",
    host="api.anthropic.com",
    key_header="x-api-key",
    headers={"anthropic-version": "2023-06-01"},  # the later version rejects `temperature`
    price_id="anthropic",
    description="Anthropic's Messages API.",
)
