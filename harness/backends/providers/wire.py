"""The definition of a provider, and shared functions that encode requests and decode replies."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness._utils.values import get_field
from harness.backends.pricing import parse_count
from harness.backends.settings import BackendSettings
from harness.core import Finish, Job, Reply, Request, Usage

Json = dict[str, Any]


class TokenLimits(NamedTuple):
    """A decision model's limits on input tokens."""

    state: int  # with the longest question
    request: int  # with all questions


class Route(NamedTuple):
    path: str  # may contain {model}, or {model_segment} to escape its slashes too
    encode_request: Callable[[Request, BackendSettings], Json]
    decode_reply: Callable[[Any, Mapping[str, str]], Reply]  # from the body and the headers
    fixed_fields: Json = {}  # noqa: RUF012 - fields that every request carries; never changed
    max_batch_size: int = 1000  # the maximum number of snippets per request
    has_logprobs: bool = False
    page_key: str = ""  # the field, in a reply and in the next request, that continues `results`
    count_units: Callable[[Request], int] | None = None  # if a reply lacks the billed units
    token_limits: TokenLimits | None = None
    has_instruction: bool = False  # a field of the request, apart from the query


@dataclass(frozen=True)
class Provider:
    routes: Mapping[Job, Route]
    description: str = ""  # for the reference
    url: str | None = None
    version: str = ""  # appended to a base_url that has no version
    key_env: str | None = None  # sent by default to `host` and `host_aliases` only
    host: str = ""
    host_aliases: tuple[str, ...] = ()
    host_pattern: str = ""  # a regular expression, for hosts that vary by region
    key_header: str = "authorization"
    headers: Mapping[str, str] = field(default_factory=dict)
    price_id: str | None = None  # in genai-prices
    max_tokens_field: str | None = None  # if it is not "max_tokens"
    auth: str | None = None  # the cloud credentials that its hosts accept
    # Returns the provider to use, if its URL or routes depend on the settings.
    configure: Callable[[BackendSettings], Provider] | None = None

    @property
    def is_decision_model(self) -> bool:
        return self.routes.keys() == {"grade"}


def create_chat_routes(route: Route) -> dict[Job, Route]:
    return {"rank": route, "grade": route, "write": route}


def omit_none(**fields: Any) -> Json:
    """Providers reject null where they accept an absent field."""
    return {key: value for key, value in fields.items() if value is not None}


def merge_fields(base: Any, override: Any) -> Any:
    """Merges dicts and concatenates lists, so that `extra` does not remove a route's fixed
    fields.
    """
    if isinstance(base, dict) and isinstance(override, dict):
        return base | {key: merge_fields(base.get(key), value) for key, value in override.items()}
    return base + override if isinstance(base, list) and isinstance(override, list) else override


def get_response_schema(request: Request, settings: BackendSettings) -> Json | None:
    """Some providers compile a grammar for each new schema, so a ranking's schema lists no IDs.
    Strict mode allows an object no unlisted keys, and Anthropic allows a number no range."""
    if not (request.wants_json and settings.structured):
        return None
    properties: Json = {"ranking": {"type": "array", "items": {"type": "string"}}}
    if request.wants_grade_object:
        properties = {snippet.id: {"type": "integer"} for snippet in request.snippets}
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def encode_messages(request: Request) -> list[Json]:
    return [{"role": role, "content": content} for role, content in request.messages]


def join_messages(role: str, request: Request) -> str | None:
    return (
        "\n\n".join(message.content for message in request.messages if message.role == role) or None
    )


def get_snippet_texts(request: Request) -> list[str]:
    return [snippet.text or "-" for snippet in request.snippets]  # providers reject empty text


def read_count(json_value: Any, *path: str) -> int:
    """A token count. It is 0, and later estimated, if it is absent or invalid."""
    return parse_count(get_field(json_value, *path)) or 0


def order_by_index(items: list[Json], key: str) -> list[Any]:
    """Sorts results by `index`. Returns an empty list if an index is missing or duplicated."""
    # Servers that serialize protocol buffers omit an index of 0.
    values = {item.get("index") or 0: item[key] for item in items}
    indices = range(len(items))
    return [values[index] for index in indices] if values.keys() == set(indices) else []


REASONING_ONLY = "empty, with text in "  # followed by the name of the reasoning field

_REASONS: dict[Finish, set[str]] = {
    "stop": {"", "stop", "end_turn", "stop_sequence", "eos", "eos_token"},
    "length": {
        "length",
        "max_tokens",
        "max_output_tokens",
        "model_length",
        "model_context_window_exceeded",
        "continuation",
    },
    "refusal": {
        "refusal",
        "content_filter",
        "content_filtered",
        "guardrail_intervened",
        "sensitive",
        "safety",
        "recitation",
        "prohibited_content",
        "blocklist",
        "spii",
        "model_armor",
    },
}
_FAILURE_REASONS = {
    "error",
    "abort",
    "repetition",
    "insufficient_system_resource",
    "network_error",
    "schema_enforcement_failed",
    "pause_turn",
    "language",
    "malformed_function_call",
    "malformed_model_output",
    "malformed_response",
    "malformed_tool_use",
    "unexpected_tool_call",
}


def build_chat_reply(
    text: str,
    *,
    finish_reason: object,
    reasoning: Mapping[str, object],
    usage: Usage,
    model: str,
    logprobs: dict[str, float] | None = None,
) -> Reply:
    """`reasoning` maps field names to their content, which is never used as the answer."""
    reason = str(finish_reason or "").lower()
    finish: Finish = next((key for key, names in _REASONS.items() if reason in names), "other")
    reasoning_field = next((name for name, value in reasoning.items() if value), None)
    invalid_reason = ""
    if reason in _FAILURE_REASONS:
        invalid_reason = reason
    elif reasoning_field and not text.strip():
        invalid_reason = REASONING_ONLY + reasoning_field
    return Reply(
        text,
        usage=usage,
        finish=finish,
        model=model,
        invalid_reason=invalid_reason,
        logprobs=logprobs,
    )


ALTERNATIVE_COUNT = 20  # the maximum at OpenAI and Ollama, and vLLM's default maximum
HOSTED_TOKEN_LIMIT = 16  # the minimum of the Responses API. Hosted chat APIs can refuse 1 too


def get_token_limit(request: Request, settings: BackendSettings, logprobs_limit: int) -> int | None:
    """Never above `settings.max_tokens`, for which the spend cap reserves."""
    if request.wants_logprobs:
        return min(logprobs_limit, settings.max_tokens or logprobs_limit)
    return settings.max_tokens


def decode_logprobs(
    positions: Any, list_key: str = "top_logprobs", value_key: str = "logprob"
) -> dict[str, float] | None:
    """Reads the alternatives at the first of `positions`. None if there are none."""
    logprobs: dict[str, float] = {}
    is_present = positions and isinstance(positions, list) and isinstance(positions[0], dict)
    for entry in positions[0].get(list_key) or () if is_present else ():
        # Servers that serialize protocol buffers omit an empty token and a value of 0.
        token, value = entry.get("token") or "", entry.get(value_key, 0)
        if isinstance(value, int | float) and math.isfinite(value):
            if token in logprobs:  # different tokens can decode to the same text
                low, high = sorted((value, logprobs[token]))
                value = high + math.log1p(math.exp(low - high))
            logprobs[token] = float(value)
    return logprobs or None
