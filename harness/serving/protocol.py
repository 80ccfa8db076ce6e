"""The Cohere rerank protocol: parses a request, and formats a `Ranking` as its response.

No error message quotes the request, since clients log the errors that they get.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NoReturn

from harness.core import InputError
from harness.data.readers import as_text
from harness.rankers.ranking import Ranking

MAX_BODY_BYTES = 10_000_000
MAX_DOCUMENTS = 1000
MAX_NESTING_DEPTH = 32
_NESTING_MESSAGE = f"the body's nesting is past the limit of {MAX_NESTING_DEPTH} levels"
# OpenSearch and Elasticsearch keep scores as 32-bit floats, which must represent both of these.
_MAX_SCORE = 1e38
_RELATIVE_SCORE_STEP = 2**-22
_MIN_QUOTE_LENGTH = 40  # a message quotes a whole value, or at least this many of its characters
_QUOTED_TAIL = re.compile(r"(?s), got '.*|(?<=list): .*")  # it can be a part of a serialized value

type Json = dict[str, Any]


@dataclass(frozen=True)
class RerankRequest:
    body: Json
    records: list[Json]  # the documents, each with a distinct id
    index_by_id: dict[str | int, int]

    def format_response(self, request_id: str, ranking: Ranking) -> Json:
        indices = [self.index_by_id[document] for document in ranking.order]
        scores = compute_relevance_scores(indices, ranking.scores)
        results: list[Json] = [
            {"index": index, "relevance_score": score}
            for index, score in zip(indices, scores, strict=True)
        ][: self.body.get("top_n")]
        for result in results if self.body.get("return_documents") else ():
            result["document"] = {"text": self.records[result["index"]].get("text") or ""}
        token_count = sum(call.usage.input + call.usage.output for call in ranking.calls)
        return {
            "id": request_id,
            "results": results,
            "fell_back": ranking.fell_back,
            "kept": len(results[: ranking.kept_count]),
            "usage": {"total_tokens": token_count},
        }

    def redact_message(self, message: str) -> str:
        """Removes the request's values from a reader's message, which was written for files."""
        message = _QUOTED_TAIL.sub("", message)
        for values in _iter_levels(self.body):
            for text in (value.strip() for value in values if type(value) is str):
                if len(text) > 3 and text[:_MIN_QUOTE_LENGTH] in message:
                    message = message.replace(text, "...").replace(text[:_MIN_QUOTE_LENGTH], "...")
        return message


def parse_request(
    content: bytes, find_id_key: Callable[[tuple[str, ...]], str], *, requires_ids: bool
) -> RerankRequest:
    """Raises InputError for a malformed request. Nulls and unknown fields are ignored.

    Args:
        content: The HTTP body.
        find_id_key: Returns the key that holds the id of a record with the given keys.
        requires_ids: Whether each document must have an id of its own.
    """
    body = _parse_json(content)
    for name, expected_type, description in (
        ("query", str, "a string"),
        ("documents", list, "a list"),
        ("top_n", int | None, "an integer"),
        ("return_documents", bool | None, "true or false"),
        ("tenant", str | int | None, "a string"),
        ("groups", list | str | None, "a list"),
        ("query_fields", dict | None, "an object"),
    ):
        value = body.get(name)
        is_boolean_as_integer = type(value) is bool and name != "return_documents"
        if is_boolean_as_integer or not isinstance(value, expected_type):
            raise InputError(f"{name} must be {description}")
    documents, top_n = body["documents"], body.get("top_n")
    if len(documents) > MAX_DOCUMENTS:
        raise InputError(f"{len(documents):,} documents are past the limit of {MAX_DOCUMENTS:,}")
    if top_n is not None and top_n < min(1, len(documents)):
        raise InputError("top_n must be at least 1")
    records = [_create_record(index, document) for index, document in enumerate(documents)]
    id_keys = list(map(cache(find_id_key), map(tuple, records)))
    ids = _assign_ids([r.get(key) for r, key in zip(records, id_keys, strict=True)], requires_ids)
    for record, key, document_id in zip(records, id_keys, ids, strict=True):
        record[key] = document_id
    return RerankRequest(body, records, {document: index for index, document in enumerate(ids)})


def _parse_json(content: bytes) -> Json:
    def reject_constant(name: str) -> NoReturn:
        raise InputError(f"the body is not valid JSON: {name} is not a JSON value")

    try:
        # Other threads can take the GIL only in Python code, such as this `object_hook`.
        text = content.decode("utf-8-sig")
        body = json.loads(text, parse_constant=reject_constant, object_hook=lambda item: item)
    except UnicodeDecodeError as error:
        raise InputError(f"the body is not valid JSON: byte {error.start} is not UTF-8") from None
    except ValueError as error:  # its message has a position, and no content
        raise InputError(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise InputError(_NESTING_MESSAGE) from None
    if any(depth > MAX_NESTING_DEPTH for depth, _ in enumerate(_iter_levels(body), 1)):
        raise InputError(_NESTING_MESSAGE)
    if not isinstance(body, dict):
        raise InputError("the body must be a JSON object with query and documents")
    return body


def _iter_levels(root: object) -> Iterator[list[Any]]:
    """Yields the items of all lists and objects at each nesting depth, outermost first."""
    values: list[Any] = [root]
    while containers := [value for value in values if type(value) in (dict, list)]:
        values = []
        for container in containers:
            values += container.values() if isinstance(container, dict) else container
        yield values


def _create_record(index: int, document: object) -> Json:
    if isinstance(document, str):
        return {"text": document}
    if isinstance(document, dict) and isinstance(document.get("text"), str | None):
        return document
    raise InputError(f"documents[{index}] must be a string, or an object whose text is a string")


def _assign_ids(given_ids: Sequence[Any], requires_ids: bool) -> list[str | int]:
    """Keeps the given ids, which a system may read, and replaces missing and repeated ones."""
    names = [as_text(document).strip() for document in given_ids]
    used_names, seen_names, ids = set(names), {""}, list(given_ids)
    for index, name in enumerate(names):
        if given_ids[index] is not None and type(given_ids[index]) not in (str, int):
            raise InputError(f"the id of documents[{index}] must be a string or an integer")
        if name in seen_names:
            if requires_ids:
                cause = "repeats an earlier id" if name else "has no id"
                raise InputError(
                    f"documents[{index}] {cause}. In shadow mode, each document must be an object "
                    "with a distinct id, since the log holds no text"
                )
            new_id = f"{name}#{index}" if name else str(index)
            while new_id in used_names:
                new_id += "#"
            ids[index] = new_id
        seen_names.add(name)
    return ids


def compute_relevance_scores(
    indices: Sequence[int], scores: Sequence[float | None] | None
) -> list[float]:
    """Returns finite scores that never increase, and from which a stable sort of the request's
    documents recovers the order: many clients sort by score and ignore the order of the results.

    Args:
        indices: The documents' indices in the request, best first.
        scores: The system's scores, aligned with `indices`, or None if it gave none.
    """
    values = _interpolate_scores(scores or (), len(indices))
    for rank in range(1, len(values)):
        if values[rank] >= (previous := values[rank - 1]):
            step = max(abs(previous), 0.001) * _RELATIVE_SCORE_STEP
            values[rank] = previous if indices[rank] > indices[rank - 1] else previous - step
    return values


def _interpolate_scores(scores: Sequence[float | None], count: int) -> list[float]:
    """Spaces the missing scores evenly between their neighbours, within 0 to 1 where they fit."""
    points = [
        (rank, max(-_MAX_SCORE, min(_MAX_SCORE, float(score))))
        for rank, score in enumerate(scores)
        if score is not None and not math.isnan(score)
    ] or [(0, 1.0)]
    first, last = points[0][1], points[-1][1]
    if points[0][0] > 0:
        points.insert(0, (0, 1.0 if first < 1 else first + 1))
    points.append((count, 0.0 if last > 0 else last - 1))
    return [
        start_score + (end_score - start_score) * (rank - start) / (end - start)
        for (start, start_score), (end, end_score) in pairwise(points)
        for rank in range(start, end)
    ]
