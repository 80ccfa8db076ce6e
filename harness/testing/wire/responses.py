"""Encodes a reply or an error as an HTTP response in a provider's format."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

from harness.core import Reply, Usage
from harness.testing.wire import bedrock
from harness.testing.wire.bodies import BODY_ENCODERS
from harness.testing.wire.calls import Call, Json
from harness.testing.wire.streams import STREAM_ENCODERS
from harness.testing.wire.tools import ToolCall, find_forced_tool, insert_tool_call


class Response(NamedTuple):
    status: int
    headers: dict[str, str]
    content: bytes


TIMEOUT_HEADER = "x-mock-llm-timeout"
# The declared body is never sent, so a client with an unpatched transport reaches its own timeout.
STALLED_RESPONSE = Response(200, {TIMEOUT_HEADER: "1", "content-length": "1"}, b"")


def encode_reply(call: Call, reply: Reply) -> Response:
    if reply.logprobs and not reply.text:
        reply = replace(reply, text=max(reply.logprobs, key=reply.logprobs.__getitem__))
    input_text = call.prompt or " ".join(text for _, text in call.request.snippets)
    usage = reply.usage or Usage(len(input_text.split()), len(reply.text.split()))
    body = BODY_ENCODERS[call.api](call, replace(reply, model=reply.model or call.model), usage)
    is_object = reply.finish == "stop" and reply.text.startswith("{") and _is_json(reply.text)
    if isinstance(reply, ToolCall):
        insert_tool_call(call.api, body, reply.name, reply.text)
    elif is_object and (tool_name := find_forced_tool(call.body)):
        insert_tool_call(call.api, body, tool_name, reply.text)
    if call.api in STREAM_ENCODERS and (call.body.get("stream") or ":stream" in call.path):
        events = "".join(STREAM_ENCODERS[call.api](body, call.body))
        return Response(200, {"content-type": "text/event-stream"}, events.encode())
    return create_json_response(200, body, {"x-compute-tokens": str(usage.input)})


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def encode_error(api: str, status: int, message: str, headers: dict[str, str]) -> Response:
    error_types = {401: "authentication", 403: "permission", 404: "not_found", 429: "rate_limit"}
    error_type = error_types.get(status, "api" if status >= 500 else "invalid_request") + "_error"
    bodies: dict[str, Json] = {
        "anthropic": {"type": "error", "error": {"type": error_type, "message": message}},
        "gemini": {"error": {"code": status, "message": message, "status": error_type.upper()}},
        "ollama": {"error": message},
        "tei": {"error": message, "error_type": error_type},
        "rerank": {"message": message, "detail": message},
        "bedrock": {"message": message},
    }
    if api.startswith("bedrock"):
        headers = {"x-amzn-errortype": bedrock.get_error_name(status)} | headers
    openai_body = {"error": {"message": message, "type": error_type, "param": None, "code": None}}
    return create_json_response(status, bodies.get(api.partition("-")[0], openai_body), headers)


def create_json_response(status: int, body: Any, headers: dict[str, str]) -> Response:
    # The newline makes the body a valid stream too, for Ollama, which streams by default.
    text = body if isinstance(body, str) else json.dumps(body) + "\n"
    return Response(status, {"content-type": "application/json"} | headers, text.encode())
