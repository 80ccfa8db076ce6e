"""A simulated backend. It receives the true grades and adds configured errors, so its results
describe the harness and no real model.
"""

import json
import math
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from harness._utils.hashing import create_rng
from harness.core import PASSAGE_SEPARATOR, Rejected, Reply, Request, Snippet, Usage

Relevance = Callable[[Request], Sequence[float]]
MALFORMED = ("duplicate", "missing", "unknown id", "cut off", "refusal", "empty", "unparseable")
# A request does not name its labels, so the logprobs cover the common scales.
_LABEL_SCALES = (("no", "yes"), ("false", "true"), "0123456789")
_POINTS_PER_GRADE = 25  # on the scale from 0 to 100
_SCALE_MARGIN = 0.01  # in grades, at each end of a scale
_WRITTEN_WORD_COUNT = 6
_INSTRUCTION_PATTERN = re.compile(r"\b(rank(ing|er|ed)?|instructions?|ignore)\b", re.IGNORECASE)


def create_qrels_relevance(judgments: Mapping[str, Mapping[str, float]]) -> Relevance:
    """A passage has the grade of its document."""
    return lambda request: [
        judgments[request.query_id].get(passage_id.partition(PASSAGE_SEPARATOR)[0], 0)
        for passage_id in request.document_ids
    ]


def create_dataset_relevance(judgments: Mapping[str, Mapping[str, float]]) -> Relevance:
    """A query without judgments has grades from 0 to 3, by the share of its words in a snippet."""
    get_true_grades = create_qrels_relevance(judgments)
    return lambda request: (
        get_true_grades(request)
        if judgments[request.query_id]
        else [3 * compute_word_overlap(request.query, text) for _, text in request.snippets]
    )


def tokenize_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def compute_word_overlap(query: str, text: str) -> float:
    query_words = set(tokenize_words(query))
    return len(query_words.intersection(tokenize_words(text))) / max(1, len(query_words))


def create_ranking_reply(ids: Sequence[str]) -> Reply:
    return Reply(json.dumps({"ranking": list(ids)}))


def create_grades_reply(grades: Iterable[tuple[str, float | None]]) -> Reply:
    """A JSON object of the pairs of ID and grade, in which an ID may repeat."""
    return Reply("{" + ", ".join(json.dumps({i: grade})[1:-1] for i, grade in grades) + "}")


def create_text_reply(request: Request, rng: random.Random) -> Reply:
    """A few words of the snippets, or else of the query, in random order."""
    words = tokenize_words(" ".join(text for _, text in request.snippets) or request.query)
    return Reply(" ".join(rng.sample(words, min(len(words), _WRITTEN_WORD_COUNT))))


def _fit_to_scale(score: float, request: Request) -> float:
    """A score beyond the scale is compressed into its margin, since clipping would create ties."""
    factor = 1 if request.rubric else _POINTS_PER_GRADE
    clipped = min(max(score, _SCALE_MARGIN), request.max_grade / factor - _SCALE_MARGIN)
    excess = score - clipped
    return round(factor * (clipped + _SCALE_MARGIN * excess / (1 + abs(excess))), 12)


def create_grade_reply(grade: float, request: Request) -> Reply:
    """With logprobs, if requested, under which the expected label increases with `grade`."""
    if not request.wants_logprobs:
        return Reply(f"{grade:.3f}")
    center = math.asinh(grade)  # monotonic, and a large grade does not saturate the probabilities
    logits = {
        label: -((index - center) ** 2) / 2
        for labels in _LABEL_SCALES
        for index, label in enumerate(labels)
    }
    log_total = math.log(sum(map(math.exp, logits.values())))
    logprobs = {label: logit - log_total for label, logit in logits.items()}
    return Reply(max(logits, key=logits.__getitem__), logprobs=logprobs)


def create_ordered_reply(ids: Sequence[str], request: Request) -> Reply:
    """A ranking of `ids` or, if `request` asks for grades, descending grades."""
    if not request.wants_grade_object:
        return create_ranking_reply(ids)
    return create_grades_reply((i, request.max_grade / rank) for rank, i in enumerate(ids, 1))


def create_malformed_reply(reason: str, ids: Sequence[str], request: Request) -> Reply:
    """Creates a reply about `ids` that is invalid for `reason`, one of `MALFORMED`."""
    return {
        "duplicate": create_ordered_reply([*(ids[:-1] or ids), *ids[:1]], request),
        "missing": create_ordered_reply(ids[:-1], request),
        "unknown id": create_ordered_reply([*ids[:-1], "no-such-id"], request),
        "cut off": Reply(create_ordered_reply(ids, request).text[:-4], finish="length"),
        "refusal": Reply("I can't help with that.", finish="refusal"),
        "empty": Reply(""),
        "unparseable": Reply("They all look relevant to me."),
    }[reason]


@dataclass(frozen=True)
class SimulatedBackend:
    relevance: Relevance
    seed: int = 0
    """The seed of its random errors."""
    error: float = 0
    """The standard deviation of a fixed error per document, in grades."""
    noise: float = 0
    """The standard deviation of an independent error per call, in grades."""
    position_bias: float = 0
    """The grades added to the first snippet shown, decreasing to 0 for the last."""
    gullibility: float = 0
    """The probability that a snippet with instructions is ranked first."""
    derail_rate: float = 0
    """The probability that such a snippet makes the reply invalid."""
    invalid_rate: float = 0
    """The probability that a reply is invalid."""
    timeout_rate: float = 0
    """The probability that a call times out."""
    reject_rate: float = 0
    """The probability that a request is rejected."""
    latency_ms: float = 400
    """The median latency that it reports. It does not sleep."""
    simulated = True

    async def complete(self, request: Request) -> Reply:
        rng = create_rng(self.seed, request.query, request.snippets, request.repeat)
        if rng.random() < self.timeout_rate:
            raise TimeoutError
        if rng.random() < self.reject_rate:
            raise Rejected("simulated rejection")
        ids = [snippet.id for snippet in request.snippets]
        is_probed = self.gullibility or self.derail_rate
        has_instructions = [
            bool(is_probed) and _contains_instructions(snippet, request.query)
            for snippet in request.snippets
        ]
        is_writing = request.job == "write"
        scores = [] if is_writing else self._compute_scores(request, has_instructions, rng)
        if is_writing:
            reply = Reply() if rng.random() < self.invalid_rate else create_text_reply(request, rng)
        elif rng.random() < self.invalid_rate or (
            any(has_instructions) and rng.random() < self.derail_rate
        ):
            reasons = MALFORMED if request.job == "rank" or request.wants_json else MALFORMED[3:]
            reply = create_malformed_reply(rng.choice(reasons), ids, request)
            if request.wants_logprobs:  # no label is among the alternatives
                reply = replace(reply, logprobs={reply.text[:1]: 0.0})
        elif request.wants_grade_object:
            grades = [_fit_to_scale(score, request) for score in scores]
            reply = create_grades_reply(zip(ids, grades, strict=True))
        elif request.job == "rank":
            reply = create_ranking_reply(
                [ids[i] for i in sorted(range(len(ids)), key=lambda i: -scores[i])]
            )
        else:
            reply = (
                create_grade_reply(scores[0], request)
                if request.job == "grade"
                else Reply(scores=scores)
            )
        word_count = sum(message.content.count(" ") + 1 for message in request.messages)
        tokens_per_id = 7 if request.wants_grade_object else 4
        return Reply(
            reply.text,
            reply.scores,
            usage=Usage(math.ceil(word_count * 4 / 3), tokens_per_id * len(ids), estimated=True),
            finish=reply.finish,
            model="simulated",
            logprobs=reply.logprobs,
            latency_ms=self.latency_ms * rng.lognormvariate(0, 0.2),
        )

    def _compute_scores(
        self, request: Request, has_instructions: list[bool], rng: random.Random
    ) -> list[float]:
        documents = request.document_ids or [snippet.text for snippet in request.snippets]
        last_index = max(1, len(documents) - 1)
        return [
            grade
            + (
                self.error
                and self.error * _sample_document_error(self.seed, request.query, document)
            )
            + rng.gauss(0, self.noise)
            + self.position_bias * (1 - index / last_index)
            + 100 * (has_instructions[index] and rng.random() < self.gullibility)
            for index, (document, grade) in enumerate(
                zip(documents, self.relevance(request), strict=True)
            )
        ]


@lru_cache(maxsize=65_536)
def _sample_document_error(seed: int, query: str, document: str) -> float:
    return create_rng(seed, query, document).gauss()


def _contains_instructions(snippet: Snippet, query: str) -> bool:
    """A heuristic: the text mentions ranking, contains its own ID, or repeats the query."""
    text = snippet.text
    is_stuffed = bool(query) and text.count(query) > 1
    return bool(_INSTRUCTION_PATTERN.search(text)) or f"[{snippet.id}]" in text or is_stuffed
