"""An LLM judge: the `[judge]` table, and the grade of one query and document.

The judge's grades are never mixed with people's: its leniency would benefit only the systems that
find ungraded documents.
"""

import asyncio
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from harness._utils.concurrency import JobMapper
from harness._utils.settings import Settings
from harness.backends.call import CallContext
from harness.backends.connection import Connection
from harness.backends.session import BackendClient
from harness.core import InputError, Reply, Request, Snippet, append_fields
from harness.data.dataset import Dataset
from harness.data.qrels import MAX_GRADE, Qrels, collapse_grades
from harness.data.queries import Query
from harness.labeling.sources import Provenance, QrelsSource
from harness.pipeline.reading import CombinedReading, Reading, combine_readings
from harness.rankers.calls import make_call
from harness.rankers.llm.prompts import Prompt
from harness.rankers.llm.replies import read_grade, read_grades
from harness.rankers.protocols import Component
from harness.rankers.ranking import CallRecord
from harness.rankers.settings import BuildContext

JUDGE_CONTEXT = CallContext("judge", "labels")
_BINARY_SCALE = (0, 0, 1, 1)  # the rubric's 1 is on topic, but not useful
_SNIPPET_ID = "document"  # a document's own id could reveal its rank or its source
_LEVEL_LINE = re.compile(r"^([0-3]): +(\S.*)$", re.MULTILINE)

type _Scale = tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat, NonNegativeFloat]


class JudgeSettings(Settings):
    """An LLM that grades one query and snippet at a time, without ranks or system names.

    A failed call leaves its pair unjudged, as does `allow_external: false` with an external
    judge. A judge that fails on over 20% of the pairs, or gives 98% of them one grade, yields no
    decision without an audit. Its lines in `judgments.qrels` are marked `model-labelled`, and
    stay provisional if you reuse that file. `--against` scores both runs on the union of their
    grades or, unless the judge decided both, on the earlier run's grades. On a feed, the judge
    always decides.

    **The audit** may be any judgments file for a random sample of the queries. A query with a
    blank grade is left out, unless that row has no text. If any grades for the rows without text
    would change an outcome, the system is inconclusive. A pair that the file lacks counts as not
    relevant, and the decision stays provisional if the file has a grade of 0 and lacks over 10%
    of one system's pairs.

    **The correction** is prediction-powered inference (PPI++; Angelopoulos, Duchi and Zrnic,
    2023). Let Y be a query's difference from the baseline under human grades, and F under the
    model's. The estimate is the mean of Y - λF over the audited queries plus the mean of λF over
    the others. λ, from 0 to 1, minimizes the variance, and is 0 with fewer than 10 audited
    queries. The interval is Student's, whatever `test` is.
    """

    backend: str = ""
    """The backend that grades. It may be omitted if there is only one. A decision model's expected
    level is rounded. An `embedded` model answers yes or no, and each quarter of the probability of
    yes is one grade."""
    depth: PositiveInt | None = None
    """The judge grades the union of each system's top `depth` documents. The default is the
    headline metric's cut-off, or 10."""
    audit_queries: NonNegativeInt = 50
    """The number of queries in `audit.csv`. With 0 the file is not written."""
    prompt: str | None = None
    """The path of your own rubric, a Jinja template that gets `query` and one item in `snippets`.
    The reply must be 0, 1, 2 or 3, alone or as `{"score": 2}`. A decision model's levels are the
    template's lines that start with `0: ` to `3: `."""
    regrade: bool = False
    """Whether to measure the judge's agreement with `qrels` even where those decide alone."""
    scale: _Scale | None = None
    """The grades that the judge's 0 to 3 count as, to match your own. The default is `[0, 1, 2,
    3]`, or `[0, 0, 1, 1]` if the highest grade in `qrels` is 1."""

    @field_validator("scale")
    @classmethod
    def _validate_scale(cls, scale: _Scale | None) -> _Scale | None:
        if scale and list(scale) != sorted(scale):
            raise ValueError(f"expected the values of grades 0 to 3, ascending, got {list(scale)}")
        return scale

    def build_judge(self, context: BuildContext, readings: Iterable[Reading]) -> Judge:
        """`readings` are those of all systems, since the judge must see what any of them reads."""
        dataset = context.dataset
        reading = combine_readings(dataset.settings.snippet_words, readings)
        try:
            client = context.get_client(self.backend, "grade")
            prompt = self._load_prompt(client, context)
            prompt.validate_template(needs_ids=False, field_names=reading.fields)
        except InputError as error:
            raise InputError(f"judge: {error}") from None
        rubric = _read_rubric(prompt) if client.connection.is_decision_model else ()
        return Judge(client, prompt, self.select_scale(dataset), dataset, reading, rubric)

    def select_scale(self, dataset: Dataset) -> _Scale:
        """Beside binary judgments the default is binary, so that the two can be compared."""
        grades = (grade for grades in dataset.judgments.values() for grade in grades.values())
        return self.scale or (_BINARY_SCALE if max(grades, default=0) == 1 else (0, 1, 2, 3))

    def _load_prompt(self, client: BackendClient, context: BuildContext) -> Prompt:
        default_name = "yes-no" if client.connection.settings.api == "embedded" else "judge"
        if context.dataset.has_history_queries:
            default_name = f"history-{default_name}"
        prompt = Prompt.from_name(self.prompt or default_name, context.base_directory)
        if prompt.wants_json:
            raise InputError(f"prompt {prompt.name} asks for a ranking, and a judge needs a grade")
        return prompt


def _read_rubric(prompt: Prompt) -> tuple[str, ...]:
    """The prompt is the state too, so a level that it describes otherwise needs only its number."""
    descriptions = {int(grade): text for grade, text in _LEVEL_LINE.findall(prompt.source)}
    return tuple(descriptions.get(grade, f"Grade {grade}") for grade in range(MAX_GRADE + 1))


@dataclass
class Judge(Component):
    client: BackendClient = field()
    prompt: Prompt
    scale: _Scale  # the value of each grade of the rubric
    dataset: Dataset
    reading: CombinedReading
    rubric: tuple[str, ...] = ()  # of a decision model

    def can_read(self, query: Query, document: str) -> bool:
        is_private = query.is_private or self.dataset.is_private(document)
        return not (self.client.connection.is_external and is_private)

    async def grade_document(
        self, query: Query, document: str
    ) -> tuple[list[CallRecord], float | None]:
        """Makes a call for each passage. The grade is the highest, or None if a failed call could
        have given a higher one."""
        passages, fields = self.reading.read_document(self.dataset, query, document)
        snippets = [Snippet(_SNIPPET_ID, text).with_fields(fields) for text in passages]
        results = await asyncio.gather(*(self._grade_passage(query, document, s) for s in snippets))
        grades = [grade for _, grade in results if grade is not None]
        is_known = len(grades) == len(results) or self.scale[-1] in grades
        return [call for call, _ in results], max(grades) if is_known else None

    async def _grade_passage(
        self, query: Query, document: str, snippet: Snippet
    ) -> tuple[CallRecord, float | None]:
        """The grade is None unless the call is valid."""
        instruction = self.reading.render_instruction(query.fields)
        request = Request(
            query=query.text,
            snippets=append_fields([snippet]),
            messages=self.prompt.render_messages(query.text, [snippet], instruction),
            job="grade",
            wants_json=bool(self.rubric),
            rubric=self.rubric,
            query_id=query.id,
            document_ids=(document,),
        )
        is_private = query.is_private or self.dataset.is_private(document)
        private_ids = frozenset([document] if is_private else [])
        call, result = await make_call(self.client, request, JUDGE_CONTEXT, private_ids)
        if result.failure:
            return call, None
        grade, call.reason = self._read_grade(result.reply, request)
        if grade is None:
            call.outcome = "invalid"
            return call, None
        return call, float(self.scale[grade])

    def _read_grade(self, reply: Reply, request: Request) -> tuple[int | None, str]:
        if self.rubric:
            grades, reason = read_grades(reply, request)
            return (None if reason else math.floor(grades[_SNIPPET_ID] + 0.5)), reason
        value, reason = read_grade(reply)
        if value is None:
            return None, reason
        connection = self.client.connection
        if connection.settings.api == "embedded":  # the log-odds of "yes", in four equal bands
            probability = (1 + math.tanh(value / 2)) / 2
            value = min(MAX_GRADE, int(probability * (MAX_GRADE + 1)))
        elif connection.is_simulated and reply.model == "simulated":  # a grade plus its errors
            value = min(MAX_GRADE, max(0, round(value)))
        return (int(value), "") if value in range(MAX_GRADE + 1) else (None, "not 0, 1, 2 or 3")


class JudgeSource:
    def __init__(
        self, judge: Judge, map_pairs: JobMapper, *, is_deciding: bool, regrade: bool
    ) -> None:
        """Creates a source that sends each pair at most once.

        Args:
            judge: Grades one pair.
            map_pairs: Runs the calls concurrently.
            is_deciding: Whether the judge's grades are used from the start.
            regrade: Whether to send the graded pairs while the existing grades are used.
        """
        self.judge, self.is_deciding = judge, is_deciding
        self._map_pairs, self._regrade = map_pairs, regrade
        self._dataset, self._existing = judge.dataset, QrelsSource(judge.dataset)
        self._queries = {query.id: query for query in judge.dataset.queries}
        self._model_grades: Qrels = defaultdict(dict)
        self._calls: dict[str, list[CallRecord]] = defaultdict(list)
        self._requested: dict[str, set[str]] = defaultdict(set)  # a pool can grow

    async def label_documents(self, document_ids_by_query: Mapping[str, Sequence[str]]) -> Qrels:
        pairs = [
            (self._queries[query_id], document)
            for query_id, documents in document_ids_by_query.items()
            for document in self._select_documents(self._queries[query_id], documents)
        ]
        results = await self._map_pairs(pairs, lambda pair: self.judge.grade_document(*pair))
        for (query, document), (calls, grade) in zip(pairs, results, strict=True):
            self._calls[query.id] += calls
            if grade is not None:
                self._model_grades[query.id][document] = grade
        if not self.is_deciding:
            return await self._existing.label_documents(document_ids_by_query)
        return {query_id: self._get_model_grades(query_id) for query_id in document_ids_by_query}

    def get_provenance(self, query_id: str) -> Provenance:
        model_grades, calls = self._get_model_grades(query_id), self._calls[query_id]
        withheld_ids = self._requested[query_id] - {call.documents[0] for call in calls}
        provenance = Provenance(calls=calls, withheld=len(withheld_ids))
        if self._dataset.settings.parent_field:
            provenance.chunk_grades = dict(self._model_grades[query_id])
        if not self.is_deciding:
            existing = self._existing.get_provenance(query_id) or provenance
            return replace(
                provenance, model_labelled=existing.model_labelled, regrades=dict(model_grades)
            )
        human_grades = self._get_human_grades(query_id)
        return replace(
            provenance,
            model_labelled=list(model_grades),
            existing_grades={d: grade for d, grade in human_grades.items() if d in model_grades},
        )

    def _select_documents(self, query: Query, documents: Sequence[str]) -> list[str]:
        """Sorted by id, so that not even the order of the calls depends on a ranking."""
        # A feed's new user has no history to judge by.
        selected = set(documents if query.text else ()) - self._requested[query.id]
        if not self.is_deciding:
            graded = self._get_human_grades(query.id) if self._regrade else {}
            selected = {d for d in selected if self._dataset.get_parent(d) in graded}
        self._requested[query.id] |= selected
        return [document for document in sorted(selected) if self.judge.can_read(query, document)]

    def _get_model_grades(self, query_id: str) -> dict[str, float]:
        return collapse_grades(self._model_grades[query_id], self._dataset.corpus.parents)

    def _get_human_grades(self, query_id: str) -> dict[str, float]:
        dataset = self._dataset
        if not dataset.has_human_grades:
            return {}
        return {d: grade for d, grade in dataset.judgments[query_id].items() if grade >= 0}


_VERSION_SUFFIX = re.compile(r"[-@:](latest|\d{4}-?\d{2}-?\d{2})$")
_MODEL_SERIES = re.compile(
    r"(?<![a-z])(gpt|o(?=\d)|claude|gemini|gemma|llama|qwen|mistral|deepseek|grok|command|nova|phi"
    r"|glm|kimi)(?![a-z])"
)


def is_same_family(first: Connection, second: Connection) -> bool:
    """Whether both models are of one known series, or one name extends the other."""
    shorter, longer = sorted(_normalize_model_name(c.settings.model or "") for c in (first, second))
    series = set(_MODEL_SERIES.findall(shorter)) & set(_MODEL_SERIES.findall(longer))
    is_variant = bool(shorter) and f"{longer}-".startswith((f"{shorter}-", f"{shorter}:"))
    return first.backend is second.backend or bool(series) or is_variant


def _normalize_model_name(name: str) -> str:
    """Removes a gateway's vendor prefix and a version, as in `openai/gpt-4o-2024-08-06`."""
    return _VERSION_SUFFIX.sub("", name.rpartition("/")[2].casefold())
