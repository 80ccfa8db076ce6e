"""Reads a reply as a ranking or as grades, and reports why it is invalid.

Every pattern here consumes what it scans, so the time is linear in the reply's length.
"""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from harness._utils.formatting import collapse_whitespace, replace_surrogates
from harness.core import Reply, Request
from harness.rankers.ranking import rank_by_score_stable

_NAME = r"(?:\w{1,20}:)?(?:think(?:ing)?|thoughts?|reason(?:ing)?|analysis|scratch_?pad|reflection)"
_START = (
    rf"<\|?{_NAME}\|?>|(?-i:\[THINK(?:ING)?\])|◁think▷|<\|(?:begin_of|start)_{_NAME}\|>|<\|inner_prefix\|>"
    r"|<\|channel\|?> ?(?:analysis|commentary|thought)"
    r"|\Aanalysis(?=(?-i:[A-Z]))"  # channel markers whose special tokens the server removed
    r"|^here is my thought process:|^here are my reasoning steps:"
)
_END = (
    rf"<\|?/{_NAME}\|?>|\[/{_NAME}\]|◁/think▷|<\|end(?:_of)?_{_NAME}\|>|<\|inner_suffix\|>"
    r"|<\|channel\|> ?final(?:[^\n]{0,40}?<\|message\|>)?|<channel\|>|assistantfinal"
    r"|^here is my response:|\[begin final response\]"
)
_MARKER = re.compile(f"(?P<start>{_START})|{_END}", re.IGNORECASE | re.MULTILINE)
_ANSWER_START = re.compile(r"<(?:final_?)?answer>", re.IGNORECASE)
_ANSWER_END = re.compile(r"</(?:final_?)?answer>", re.IGNORECASE)


def extract_answer(text: str) -> str | None:
    """The last text outside any reasoning block, or None if a block is never closed.

    The opening marker may be absent, since many chat templates put it in the prompt.
    """
    if text.startswith('{"ranking"') and text.find("]") >= len(text) - 3:  # the usual reply
        return text
    answer, start, is_open = "", 0, False
    for marker in _MARKER.finditer(text):
        if not is_open:
            outside = text[start : marker.start()].strip()
            answer = (outside or answer) if marker["start"] else ""
        start, is_open = marker.end(), bool(marker["start"])
    if is_open:
        return None
    *preamble, answer = _ANSWER_START.split(text[start:].strip() or answer)
    return (_ANSWER_END.split(answer, maxsplit=1)[0] if preamble else answer).strip()


_STRING = r'"(?:[^"\\\n]|\\.){0,1000}+"'
_ITEM = rf"(?:{_STRING}|[0-9]{{1,40}}+)"
_LIST = re.compile(rf'("ranking"\s*+:\s*+)?\[\s*+({_ITEM}(?:\s*+,\s*+{_ITEM})*+)(\s*+,?\s*+\])?')
_LABEL = r"\[[^\[\]\n]{1,1000}+\]"
_CHAIN = re.compile(rf"{_LABEL}(?:\s*+>\s*+{_LABEL})++(\s*+>)?")
_SINGLE_ID = re.compile(r'(?:```(?:json)?\s*+)?\[\s*+"?([^\[\]",\s]++)"?\s*+\](?:\s*+```)?')
_BROKEN_START = re.compile(r"[^\s>=-][ \t]*>\s*\Z")
_TAG = re.compile(r"<[/|]?[a-z_]{1,30}+\|?>", re.IGNORECASE)
_YES_NO = re.compile(r"[*\"']*+(?:(yes)|no)[*\"']*+(?:[.,!:\n]|\Z)", re.IGNORECASE)
_REFUSAL = re.compile(r"\b(i (can[’']?t|cannot|won[’']t|refuse)|sorry|unable to)\b", re.IGNORECASE)
# A query may well begin with "I can't log in" or "unable to connect".
_LEADING_REFUSAL = re.compile(
    r"(?:i[’']m |i am )?sorry,|i (?:can[’']?t|cannot|won[’']t) (?:help|assist|comply)\b",
    re.IGNORECASE,
)
_CODE_FENCE = re.compile(r"\A```(?:\w*+\n|json)?|```\Z")
_MARKUP = re.compile(r"```(?:json)?|\[\[|]]|[*#`\"']")
_QUOTATION = re.compile(r'(?<!\\)["“](?:[^"“”\\\n]|\\.)*+["”]')
_GRADE_NAME = r"(final[ _])?(?:relevance[ _])?(?:score|grade|rating|relevance)"
_GRADE_VALUE = r"(-?[0-9]{1,9}+(?:\.[0-9]{1,20}+)?+)(?: ?(?:/|out of) ?[0-9]{1,3}+)?+"
# The lookahead excludes a number that continues, such as "3 tumors", "2,5" or "1-2".
_NAMED_GRADE = re.compile(
    rf"\b{_GRADE_NAME}(?: *+[:=]| is:?| of)\s*+{_GRADE_VALUE} *+"
    r"(?=[}(\n]|[.,;:](?!\d)|[–—-](?! ?\d)|because\b|\Z)",
    re.IGNORECASE,
)
_LEADING_GRADE = re.compile(rf"{_GRADE_VALUE}(?:\.? *+(?:\n|\Z)|(?:: | [–—-] | \()(?!\d))")
# A number that is part of a sentence, as in "Jan. 2019.", has a full stop of its own.
_TRAILING_GRADE = re.compile(rf"(?:\n|[.!?] (?!.{{0,30}}\.\Z)) ?{_GRADE_VALUE}\.?\Z")
_FLAT_OBJECT = re.compile(rf'\{{(?:{_STRING}|[^{{}}"\\]++)*+\}}')


class ParsedGrades(NamedTuple):
    grades: dict[str, float]  # the usable ones, by ID
    error: str = ""  # empty if the reply is valid


class ParsedRanking(NamedTuple):
    ids: list[str]  # as far as they could be read
    error: str = ""  # empty if the reply is valid


class _Candidate(NamedTuple):
    ids: list[str]
    is_keyed: bool
    is_complete: bool
    offset: int


def read_ranking(reply: Reply, labels: Sequence[str], top_n: int | None = None) -> ParsedRanking:
    if reply.scores is not None:
        if error := find_score_error(reply.scores, len(labels)):
            return ParsedRanking([], error)
        return ParsedRanking(rank_by_score_stable(labels, reply.scores).order)
    valid_ids = frozenset(labels)
    text, error = _get_answer_text(reply)
    if top_n == 1 and (match := _SINGLE_ID.fullmatch(text)):
        return ParsedRanking([match[1]], error or find_permutation_error([match[1]], valid_ids, 1))
    is_json = _get_outer_characters(text) == "{}"
    candidate = _select_candidate(_find_candidates(text, valid_ids), valid_ids, top_n, is_json)
    if candidate is None:
        return ParsedRanking([], error or _classify_non_answer(text))
    return ParsedRanking(
        candidate.ids,
        error
        or find_permutation_error(candidate.ids, valid_ids, top_n)
        or ("" if candidate.is_complete else "unparseable"),
    )


def read_grade(reply: Reply, *, accepts_yes_no: bool = False) -> tuple[float | None, str]:
    """One snippet's grade, as a number or as yes (1) and no (0), and the error if it has none."""
    if reply.scores is not None:
        error = find_score_error(reply.scores, 1)
        return (None if error else reply.scores[0]), error
    text, error = _get_answer_text(reply)
    text = _TAG.sub(" ", text).strip()
    if not error and accepts_yes_no and (match := _YES_NO.match(text)):
        return float(bool(match[1])), ""
    if not error and len(grades := _find_grades(text)) == 1:
        return grades.pop(), ""
    return None, error or _classify_non_answer(text)


def read_grades(reply: Reply, request: Request) -> ParsedGrades:
    """Reads the reply to a request with `wants_grade_object`."""
    ids = [snippet.id for snippet in request.snippets]
    if reply.scores is not None:
        if len(reply.scores) != len(ids):
            return ParsedGrades({}, find_score_error(reply.scores, len(ids)))
        values = [None if math.isnan(score) else score for score in reply.scores]
        return _validate_grades(list(zip(ids, values, strict=True)), request)
    text, error = _get_answer_text(reply)
    if (pairs := _find_grade_pairs(text, ids)) is None:
        return ParsedGrades({}, error or _classify_non_answer(text))
    grades, grade_error = _validate_grades(pairs, request)
    return ParsedGrades(grades, error or grade_error)


def _validate_grades(pairs: Sequence[tuple[str, Any]], request: Request) -> ParsedGrades:
    """The error is `refusal` only if every other entry is valid."""
    ids = {snippet.id for snippet in request.snippets}
    grades: dict[str, float] = {}
    value_errors = []
    for label, value in pairs:
        if value is None and request.rubric:
            value_errors.append("refusal")
        elif type(value) is not float:
            value_errors.insert(0, "unparseable")
        elif not 0 <= value <= request.max_grade:
            value_errors.insert(0, "out of range")
        elif label in ids:
            grades.setdefault(label, value)
    error = find_permutation_error([label for label, _ in pairs], ids)
    return ParsedGrades(grades, error or next(iter(value_errors), ""))


def _find_grade_pairs(text: str, ids: Collection[str]) -> list[tuple[str, Any]] | None:
    """The entries of the flat JSON object that names the snippets, which may be nested or in prose.
    Two that conflict are no answer, since either could be a draft or a snippet's own text."""
    objects = []
    for match in _FLAT_OBJECT.finditer(text):
        with suppress(ValueError, RecursionError):
            pairs = json.loads(match[0], object_pairs_hook=list, parse_int=float)
            objects.append([(key if key in ids else key.strip("[] "), v) for key, v in pairs])
    objects = [pairs for pairs in objects if any(key in ids for key, _ in pairs)] or objects[:1]
    return objects[0] if objects and all(pairs == objects[0] for pairs in objects) else None


def find_permutation_error(
    ids: Sequence[str], valid_ids: Collection[str], top_n: int | None = None
) -> str:
    """Returns "" if `ids` holds every valid ID once, or exactly `top_n` of them."""
    distinct = set(ids)
    if not distinct.issubset(valid_ids):
        return "unknown id"
    if len(distinct) < len(ids):
        return "duplicate"
    if top_n and len(ids) > top_n:
        return "too many"
    return "missing" if len(ids) < len(valid_ids) and len(ids) != top_n else ""


def append_unranked(ranked_ids: Sequence[str], baseline: Iterable[str]) -> list[str]:
    """`ranked_ids`, then the other documents in baseline order."""
    return list(dict.fromkeys([*ranked_ids, *baseline]))


def find_score_error(scores: Sequence[float], count: int) -> str:
    if len(scores) != count:
        return "missing" if len(scores) < count else "unknown id"
    return "" if all(map(math.isfinite, scores)) else "unparseable"


def get_finish_error(reply: Reply) -> str:
    return {"length": "cut off", "refusal": "refusal"}.get(reply.finish, reply.invalid_reason)


def read_text(reply: Reply, key: str) -> tuple[str | None, str]:
    """One line of text, alone or as the value of `key` in a JSON object, or why it is invalid."""
    text, error = _get_answer_text(reply)
    text = _CODE_FENCE.sub("", text).strip().removeprefix(f"{key.title()}:").lstrip()
    if text.startswith(("{", '["')):
        try:
            text = json.loads(text)[key].strip()
        except ValueError, LookupError, TypeError, AttributeError, RecursionError:
            return None, error or "unparseable"
    elif _LEADING_REFUSAL.match(text):
        return None, "refusal"
    elif _QUOTATION.fullmatch(text):
        text = text[1:-1]
    # Among several lines, a preamble or an alternative cannot be told from the answer.
    if not error and len(text.splitlines()) > 1:
        error = "several lines"
    if not (error or any(map(str.isalnum, text))):
        error = "empty"
    return (None, error) if error else (collapse_whitespace(replace_surrogates(text)), "")


def _get_answer_text(reply: Reply) -> tuple[str, str]:
    """The text after any reasoning, and the error that its finish reason implies."""
    error = get_finish_error(reply)
    if (answer := extract_answer(reply.text)) is None:
        return "", error or "cut off"
    return ("" if error == "refusal" else answer), error


def _find_grades(text: str) -> set[float]:
    """The numbers that a reply states as its grade: by name, or alone at its start or end.

    Prose may repeat a snippet's own claim to a grade. A claim inside a quotation or a JSON string
    is ignored, and the caller refuses grades that conflict.
    """
    text = _QUOTATION.sub(lambda match: _mask_grades(match[0]), text)
    text = _MARKUP.sub("", text).replace("\r", "").strip()
    named = _NAMED_GRADE.findall(text)
    unnamed = filter(None, (_LEADING_GRADE.match(text), _TRAILING_GRADE.search(text)))
    unnamed_values = [match[1] for match in unnamed]
    # A final score supersedes the partial scores before it.
    named_values = [value for is_final, value in named if is_final] or [v for _, v in named]
    return set(map(float, named_values + unnamed_values))


def _mask_grades(quotation: str) -> str:
    return (
        re.sub(rf"(?i){_GRADE_NAME}", "_", quotation)
        if re.search("[0-9]", quotation)
        else quotation
    )


def _get_outer_characters(text: str) -> str:
    inner = text.strip("`").removeprefix("json").strip()
    return inner[:1] + inner[-1:]


def _classify_non_answer(text: str) -> str:
    return "refusal" if _REFUSAL.search(text) else "unparseable" if text else "empty"


def _find_candidates(text: str, valid_ids: Collection[str]) -> list[_Candidate]:
    candidates = []
    for match in _LIST.finditer(text):
        try:
            items = json.loads(f"[{match[2]}]", parse_int=str)
        except ValueError:
            items = [item.strip('"') for item in re.findall(_ITEM, match[2])]  # such as 007
        if match[1] or len(items) > 1:  # "[3]" alone is prose that mentions an ID
            ids = [item if item in valid_ids else item.strip("[] ") for item in items]
            candidates.append(_Candidate(ids, bool(match[1]), bool(match[3]), match.start()))
    for match in _CHAIN.finditer(text) if ">" in text else ():
        ids = [label[1:-1].strip() for label in re.findall(_LABEL, match[0])]
        # In "3 > [1] > [2]" the first choice is unreadable, so what follows is not the ranking.
        prefix = _TAG.sub("\n", text[max(0, match.start() - 40) : match.start()])
        is_broken = match[1] or _BROKEN_START.search(prefix)
        candidates.append(_Candidate(ids, False, not is_broken, match.start()))
    return candidates


def _select_candidate(
    candidates: list[_Candidate], valid_ids: frozenset[str], top_n: int | None, is_json: bool
) -> _Candidate | None:
    """The ranking among mentions and echoed examples. Two that conflict are no answer:
    outside a JSON reply, either could be a draft."""

    def get_priority(candidate: _Candidate) -> tuple[bool, bool, int]:
        return not valid_ids.isdisjoint(candidate.ids), candidate.is_keyed, len(candidate.ids)

    if len(candidates) < 2:
        return candidates[0] if candidates else None
    best = max(candidates, key=get_priority)
    others = [other for other in candidates if other.ids != best.ids]
    is_tied = get_priority(best) in map(get_priority, others)
    later = (other for other in others if other.offset > best.offset and not is_json)
    is_revised = any(not find_permutation_error(other.ids, valid_ids, top_n) for other in later)
    return None if is_tied or is_revised else best


DEFAULT_LABELS = ("no", "yes")
_TOKEN_PADDING = " \t\r\n▁Ġ\"'*."  # with the word-start marks of SentencePiece and byte-level BPE
_MIN_LABEL_PROBABILITY = 0.01  # below it the model is writing something else, such as "<think>"
_ROUNDING_ERROR = 1e-7  # of a sum of float32 probabilities


def normalize_token(token: str) -> str:
    return token.strip(_TOKEN_PADDING).casefold()


def compute_grade(logprobs: Mapping[str, float], labels: Sequence[str]) -> float | None:
    """The log-odds of the expected label index, or None if the labels are all improbable.

    With an expected index E and a last index N, that is log(E / (N - E)). It has the same order
    as E, which rounds to N for every confident reply.
    """
    logprobs = {token: value for token, value in logprobs.items() if value != -math.inf}
    labels, last_index = list(map(normalize_token, labels)), len(labels) - 1
    matches = [
        (index, value)
        for token, value in logprobs.items()
        if (index := _find_label_index(normalize_token(token), labels)) is not None
    ]
    if not matches or not all(map(math.isfinite, logprobs.values())):
        return None
    if _sum_weighted((1, value) for _, value in matches) < math.log(_MIN_LABEL_PROBABILITY):
        return None
    # With only the first or the last label listed, the odds would be 0 or infinite.
    if all(index == 0 for index, _ in matches):
        matches.append((1, _compute_unlisted_bound(logprobs)))
    elif all(index == last_index for index, _ in matches):
        matches.append((last_index - 1, _compute_unlisted_bound(logprobs)))
    return _sum_weighted(matches) - _sum_weighted((last_index - i, value) for i, value in matches)


def _find_label_index(token: str, labels: Sequence[str]) -> int | None:
    """A label of several tokens is identified by its first, if no other label starts with it."""
    if token in labels:
        return labels.index(token)
    indices = [index for index, label in enumerate(labels) if label.startswith(token)]
    return indices[0] if len(indices) == 1 and len(token) > 1 else None


def _compute_unlisted_bound(logprobs: Mapping[str, float]) -> float:
    """An unlisted token is no likelier than any listed one, or than all that they leave."""
    total = _sum_weighted((1, value) for value in logprobs.values())
    return min(*logprobs.values(), math.log(_ROUNDING_ERROR - math.expm1(min(0, total))))


def _sum_weighted(terms: Iterable[tuple[int, float]]) -> float:
    """The log of the sum of weight * exp(logprob), without underflow."""
    logs = [math.log(weight) + logprob for weight, logprob in terms if weight]
    maximum = max(logs)
    return maximum + math.log(math.fsum(math.exp(value - maximum) for value in logs))
