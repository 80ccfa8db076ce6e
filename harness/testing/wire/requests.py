"""Parses an HTTP request in any provider's format, and the query and snippets in its prompt."""

import html
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from harness._utils.formatting import collapse_whitespace
from harness._utils.values import get_field
from harness.core import Job, Message, Request, Snippet

_BRACKET_LINE = re.compile(r"^[ \t]*\[([^\[\]\n]+)\](?::?[ \t]+(.*))?$", re.MULTILINE)
_RANKING_EXAMPLE = re.compile(r">\s*\[")  # what follows the first ID in "[2] > [1]"
_NOUN = r"(?:document|doc|passage|snippet|candidate|result|item|chunk)"
_ELEMENT = re.compile(rf"<({_NOUN})(\s[^<>]*)?>(.*?)</\1>", re.DOTALL | re.IGNORECASE)
_ID_ATTRIBUTE = re.compile(r"""\b(?:\w+_)?(?:id|index)\s*=\s*["']?([^"'\s]+)""", re.IGNORECASE)
_ID_CHILD = re.compile(r"<(id|index)>(.*?)</\1>", re.DOTALL | re.IGNORECASE)
_TAG = re.compile(r"</?[A-Za-z_][^<>]*>")
_LABELLED_LINE = re.compile(rf"^[ \t]*{_NOUN} #?(\d+)[:.]\s*(.*)$", re.MULTILINE | re.IGNORECASE)
_NUMBERED_LINE = re.compile(r"^[ \t]*(\d+)[.):][ \t]+(.*)$", re.MULTILINE)
_LIST_HEADING = re.compile(rf"{_NOUN}s\b.*:\s*\Z", re.IGNORECASE)
_QUERY_LINE = re.compile(r"^[ \t]*(?:search )?query:[ \t]*(.*)$", re.MULTILINE | re.IGNORECASE)
_QUERY_ELEMENT = re.compile(r"<(query|question)>(.*?)</\1>", re.DOTALL | re.IGNORECASE)
_WRITE_INSTRUCTION = re.compile(r"\nWrite only the \w+, on one line\.\Z")  # of built-in prompts
_GRADES_EXAMPLE = re.compile(r'^(?!\[|Query:).*\{"<ID>": ', re.MULTILINE)  # in a groupwise prompt
# Keyed by path suffix, so that any prefix and API version match.
_ENDPOINTS = {
    "/chat/completions": "openai",
    "/responses": "responses",
    "/messages": "anthropic",
    ":generateContent": "gemini",
    ":streamGenerateContent": "gemini",
    ":rawPredict": "anthropic",
    ":streamRawPredict": "anthropic",
    "/converse": "bedrock",
    "/api/chat": "ollama",
    "/systemone": "systemone",
    "/decisions": "decisions",
    "/rerank": "rerank",
    "/embeddings": "embeddings",
    "/api/embed": "ollama-embed",
    "/embed": "tei-embed",
}
BEDROCK_RERANK_PATH = ("rerankingConfiguration", "bedrockRerankingConfiguration")

type Json = dict[str, Any]


def find_query(text: str) -> str | None:
    if line := _QUERY_LINE.search(text):
        return line[1].strip()
    element = _QUERY_ELEMENT.search(text)
    return element and html.unescape(element[2]).strip()


def find_snippets(text: str) -> tuple[Snippet, ...]:
    """Reads `[ID] text` or XML, whichever has more items, since a document can contain the other.
    Otherwise reads `Passage 1: text`, or else `1. text`."""
    bracket_pairs = [p for p in _BRACKET_LINE.findall(text) if not _RANKING_EXAMPLE.match(p[1])]
    pairs = (
        max(bracket_pairs, _find_elements(text), key=len)
        or _LABELLED_LINE.findall(text)
        or _find_numbered_list(text)
    )
    return tuple(Snippet(name, content.strip()) for name, content in pairs)


def _find_elements(text: str) -> list[tuple[str, str]]:
    """An element with no ID gets its position, from 1."""
    pairs = []
    for number, (_, attributes, content) in enumerate(_ELEMENT.findall(text), 1):
        attribute, child = _ID_ATTRIBUTE.search(attributes), _ID_CHILD.search(content)
        name = attribute[1] if attribute else child[2].strip() if child else str(number)
        words = _TAG.sub(" ", _ID_CHILD.sub(" ", content)).split()
        pairs.append((html.unescape(name), html.unescape(" ".join(words))))
    return pairs


def _find_numbered_list(text: str) -> list[tuple[str, str]]:
    """Instructions are often numbered too, so a list under a heading such as "Passages:" is
    preferred, and otherwise the longest."""
    lists: list[tuple[bool, list[tuple[str, str]]]] = []
    previous_end = 0
    for line in _NUMBERED_LINE.finditer(text):
        if not lists or int(line[1]) != int(lists[-1][1][-1][0]) + 1:
            lists.append((bool(_LIST_HEADING.search(text[previous_end : line.start()])), []))
        lists[-1][1].append((line[1], line[2]))
        previous_end = line.end()
    return max(reversed(lists), key=lambda item: (item[0], len(item[1])), default=(False, []))[1]


@dataclass(frozen=True)
class Call:
    """One request that the mock received."""

    api: str
    """The format that the path selected."""
    path: str
    """The URL's path."""
    headers: Mapping[str, str]
    """The request's headers, with names in lower case."""
    body: dict[str, Any]
    """The request's JSON."""
    messages: list[dict[str, str]]
    """Each message's `role` and `content`, the system text first, alike for every provider."""
    request: Request
    """The `Request` that a backend would receive."""

    @property
    def model(self) -> str:
        """The model that the body or the path names."""
        path_match = re.search(r"/models/([^:]+):|/model/(.+)/converse", self.path)
        path_model = unquote(path_match[1] or path_match[2]) if path_match else None
        model_arn = get_field(self.body, *BEDROCK_RERANK_PATH, "modelConfiguration", "modelArn")
        return str(self.body.get("model") or path_model or model_arn or "mock")

    @property
    def prompt(self) -> str:
        """The text of all messages."""
        return "\n\n".join(message["content"] for message in self.messages)

    def __repr__(self) -> str:
        """Omits the headers, which may contain a real API key."""
        return f"Call({self.path!r}, {self.body!r})"


def parse_call(path: str, headers: Mapping[str, str], body: dict[str, Any]) -> Call:
    path = path.partition("?")[0].rstrip("/")
    api = next((api for suffix, api in _ENDPOINTS.items() if path.endswith(suffix)), None)
    if api is None:
        raise ValueError(f"path must end in one of {', '.join(_ENDPOINTS)}, got {path!r}")
    messages = []
    if api == "rerank" and "sources" in body:
        api = "bedrock-rerank"
        documents = [source["inlineDocumentSource"] for source in body["sources"]]
        texts = [
            document.get("textDocument") or str(document["jsonDocument"]) for document in documents
        ]
        request = _create_indexed_request("score", body["queries"][0]["textQuery"]["text"], texts)
    elif api == "rerank":
        api = "tei-rerank" if "texts" in body else api
        request = _create_indexed_request(
            "score", body["query"], body.get("texts") or body["documents"]
        )
    elif "embed" in api:
        request = _create_indexed_request("embed", "", body.get("inputs") or body["input"])
    elif "questions" in body:
        api = "systemone" if "state" in body else api  # OpenRouter's path is OpenAI's
        messages = _parse_messages({"input": _format_state(body.get("state") or body["input"])})
        request = _parse_questions(_parse_prompt(messages), list_questions(body))
    else:
        messages = _parse_messages(body)
        request = replace(_parse_prompt(messages), wants_logprobs=_is_logprobs_request(body))
        if _is_groupwise_request(request, body):
            request = replace(request, job="grade", wants_json=True)
    headers = {name.lower(): value for name, value in headers.items()}
    return Call(api, path, headers, body, messages, request)


def list_questions(body: Json) -> dict[str, Json]:
    """Returns a decision request's questions by name. An unnamed question gets its index."""
    questions = body["questions"]
    if isinstance(questions, dict):
        return questions
    return {question.get("name", str(index)): question for index, question in enumerate(questions)}


def list_levels(question: Json) -> list[Any]:
    """A yes-or-no question has two levels."""
    if question["type"] != "score":
        return ["no", "yes"]
    return question.get("criteria") or [level["label"] for level in question["levels"]]


def _format_state(state: Any) -> Any:
    """Writes a JSON state as a prompt, with a line `[key] text` for each text in it."""
    if not isinstance(state, dict):
        return state
    return "\n".join(
        str(_format_state(value))
        if isinstance(value, dict)
        else ("Query: " if key == "query" else f"[{key}] ") + collapse_whitespace(str(value))
        for key, value in state.items()
    )


def _parse_questions(prompt_request: Request, questions: Mapping[str, Json]) -> Request:
    """Each question is about the snippet that has its name."""
    texts = dict(prompt_request.snippets)
    return replace(
        prompt_request,
        snippets=tuple(Snippet(name, texts.get(name, "")) for name in questions),
        job="grade",
        wants_json=True,
        rubric=tuple(map(str, list_levels(next(iter(questions.values()))))),
    )


def _is_groupwise_request(request: Request, body: Json) -> bool:
    """A groupwise request has the built-in prompt's example, or a schema of its snippets' IDs."""
    required_ids = json.dumps({"required": [snippet.id for snippet in request.snippets]})[1:-1]
    has_schema = required_ids in json.dumps(body).replace('\\"', '"')  # Bedrock nests it as text
    has_example = any(_GRADES_EXAMPLE.search(message.content) for message in request.messages)
    return bool(request.snippets) and (has_schema or has_example)


def _is_logprobs_request(body: dict[str, Any]) -> bool:
    return bool(
        body.get("logprobs")
        or "message.output_text.logprobs" in (body.get("include") or ())
        or (body.get("generationConfig") or {}).get("responseLogprobs")
    )


def _parse_messages(body: dict[str, Any]) -> list[dict[str, str]]:
    turns = body.get("input") or body.get("contents") or body["messages"]
    if isinstance(turns, str):
        turns = [{"content": turns}]
    if system := body.get("system") or body.get("instructions") or body.get("systemInstruction"):
        turns = [{"role": "system", "content": system}, *turns]
    return [{"role": turn.get("role", "user"), "content": _extract_text(turn)} for turn in turns]


def _extract_text(content: Any) -> str:
    if isinstance(content, dict):
        return _extract_text(content.get("text") or content.get("content") or content.get("parts"))
    if isinstance(content, list):
        return "\n".join(filter(None, map(_extract_text, content)))
    return str(content or "")


def _parse_prompt(messages: list[dict[str, str]]) -> Request:
    prompt_messages = tuple(
        Message("user" if message["role"] == "user" else "system", message["content"])
        for message in messages
        if message["role"] in ("user", "system", "developer")
    )
    user_text = "\n".join(content for role, content in prompt_messages if role == "user")
    snippets = find_snippets(user_text)
    query = find_query(user_text) or find_query("\n".join(text for _, text in prompt_messages))
    job: Job = "grade" if len(snippets) == 1 else "rank"
    if _WRITE_INSTRUCTION.search(user_text):
        job = "write"
    return Request(query or "", snippets, prompt_messages, job)


def _create_indexed_request(job: Job, query: str, texts: Any) -> Request:
    items = [texts] if isinstance(texts, str) else texts
    return Request(
        query, tuple(Snippet(str(i), _extract_text(item)) for i, item in enumerate(items)), job=job
    )
