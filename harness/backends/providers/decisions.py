"""The decision APIs of TypeSafe, OpenRouter and OpenAI.

The rendered prompt is the shared state, and each snippet has one question on the request's rubric.
The answers become the text that a chat model would write: a JSON object from each ID to its grade.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from harness.backends.providers import openai
from harness.backends.providers.wire import Json, Provider, Route, TokenLimits
from harness.backends.settings import BackendSettings
from harness.core import Reply, Request

_QUESTION = "Which level best describes the snippet [{id}] as a result for the query?"
_JEV_TOKEN_LIMITS = TokenLimits(state=32_768, request=65_536)


def _format_state(request: Request) -> str:
    return "\n\n".join(message.content for message in request.messages)


def _create_question(snippet_id: str) -> Json:
    return {"type": "score", "instructions": _QUESTION.format(id=snippet_id)}


def _decode_grade(answer: Json) -> Any:
    """The expected level, or None if the model refused the question."""
    if answer.get("type") == "refusal":
        return None
    score = answer.get("score")
    # A rounding error can exceed the highest level.
    return round(score, 12) if isinstance(score, int | float) else "no score"


def _encode_typesafe_request(request: Request, settings: BackendSettings) -> Json:
    questions = {
        snippet.id: _create_question(snippet.id) | {"criteria": list(request.rubric)}
        for snippet in request.snippets
    }
    return {"model": settings.model, "state": _format_state(request), "questions": questions}


def _decode_typesafe_reply(body: Json, headers: Mapping[str, str]) -> Reply:
    grades = {name: _decode_grade(answer) for name, answer in body["answers"].items()}
    return _create_reply(body, json.dumps(grades))


def _encode_openai_request(request: Request, settings: BackendSettings) -> Json:
    levels = [{"label": level} for level in request.rubric]
    questions = [
        _create_question(snippet.id) | {"name": snippet.id, "levels": levels}
        for snippet in request.snippets
    ]
    return {"model": settings.model, "input": _format_state(request), "questions": questions}


def _decode_openai_reply(body: Json, headers: Mapping[str, str]) -> Reply:
    answers = body["answers"]
    if not all(answer.get("name") for answer in answers):  # they keep the questions' order
        return replace(_create_reply(body), scores=list(map(_decode_grade, answers)))
    # Not a dict, which would hide a duplicate name.
    entries = [json.dumps({answer["name"]: _decode_grade(answer)})[1:-1] for answer in answers]
    return _create_reply(body, "{" + ", ".join(entries) + "}")


def _create_reply(body: Json, text: str = "") -> Reply:
    return Reply(text, usage=openai.decode_responses_usage(body), model=body.get("model") or "")


_SYSTEM_ONE = Route(
    "/systemone", _encode_typesafe_request, _decode_typesafe_reply, token_limits=_JEV_TOKEN_LIMITS
)
TYPESAFE = Provider(
    {"grade": _SYSTEM_ONE},
    url="https://api.typesafe.ai",
    version="/v1",
    key_env="TYPESAFE_API_KEY",
    host="api.typesafe.ai",
    price_id="typesafe",
    description="TypeSafe's decision API, for Jev.",
)
# Its limits vary by model. These are Jev's on tokens, and Luna's on questions.
_OPENROUTER_ROUTE = _SYSTEM_ONE._replace(path="/decisions", max_batch_size=200)


def _configure_openrouter(settings: BackendSettings) -> Provider:
    """Under `/api/v1`, the `base_url` of its chat API, the endpoint has TypeSafe's name."""
    if not (settings.base_url or "").rstrip("/").endswith("/v1"):
        return OPENROUTER
    route = OPENROUTER.routes["grade"]._replace(path=_SYSTEM_ONE.path)
    return replace(OPENROUTER, routes={"grade": route})


OPENROUTER = replace(
    openai.OPENROUTER,
    routes={"grade": openai.add_reported_cost(_OPENROUTER_ROUTE)},
    url="https://openrouter.ai",
    version="/api/alpha",
    configure=_configure_openrouter,
    description="OpenRouter's decision API.",
)
_OPENAI_ROUTE = Route(
    "/decisions", _encode_openai_request, _decode_openai_reply, max_batch_size=400
)
OPENAI = replace(
    openai.OPENAI,
    routes={"grade": _OPENAI_ROUTE},
    version="/v1",
    price_id="openai-decisions",
    description="OpenAI's decision API.",
)
