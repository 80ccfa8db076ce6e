"""Ollama's native API. Unlike its OpenAI-compatible API, it can disable prompt truncation."""

from collections.abc import Mapping

from harness.backends.providers import wire
from harness.backends.providers.wire import Json, Provider, Route, omit_none, read_count
from harness.backends.settings import BackendSettings
from harness.core import Reply, Request, Usage

_CONTEXT_TOKENS = 16_384  # fits the default window: 20 snippets of 300 words


def _encode_chat_request(request: Request, settings: BackendSettings) -> Json:
    return omit_none(
        model=settings.model,
        messages=wire.encode_messages(request),
        format=wire.get_response_schema(request, settings),
        options=omit_none(
            num_predict=wire.get_token_limit(request, settings, 1),
            temperature=settings.temperature,
        ),
        logprobs=request.wants_logprobs or None,
        top_logprobs=wire.ALTERNATIVE_COUNT if request.wants_logprobs else None,
    )


def _decode_chat_reply(body: Json, headers: Mapping[str, str]) -> Reply:
    return wire.build_chat_reply(
        body["message"].get("content") or "",
        usage=Usage(read_count(body, "prompt_eval_count"), read_count(body, "eval_count")),
        finish_reason=body.get("done_reason"),
        reasoning={"thinking": body["message"].get("thinking")},
        model=body.get("model") or "",
        logprobs=wire.decode_logprobs(body.get("logprobs")),
    )


def _encode_embedding_request(request: Request, settings: BackendSettings) -> Json:
    return {"model": settings.model, "input": wire.get_snippet_texts(request)}


def _decode_embedding_reply(body: Json, headers: Mapping[str, str]) -> Reply:
    usage = Usage(read_count(body, "prompt_eval_count"))
    return Reply(vectors=body["embeddings"], usage=usage, model=body.get("model") or "")


_CHAT = Route(
    "/api/chat",
    _encode_chat_request,
    _decode_chat_reply,
    {"stream": False, "truncate": False, "shift": False, "options": {"num_ctx": _CONTEXT_TOKENS}},
    has_logprobs=True,
)
_EMBEDDINGS = Route(
    "/api/embed",
    _encode_embedding_request,
    _decode_embedding_reply,
    fixed_fields={"truncate": False},
    max_batch_size=32,
)
OLLAMA = Provider(
    {**wire.create_chat_routes(_CHAT), "embed": _EMBEDDINGS},
    url="http://localhost:11434",
    description="Ollama's native API, which can disable prompt truncation.",
)
