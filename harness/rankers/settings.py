"""The bases of the `[candidates]` and `[systems.NAME]` tables. Each kind defines its own."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from harness._utils.formatting import collapse_whitespace
from harness._utils.imports import load_object
from harness._utils.settings import CallableReference, Names, Settings
from harness.backends.session import BackendClient, Session
from harness.core import InputError, Job
from harness.data.dataset import Dataset
from harness.data.queries import Query
from harness.data.readers import as_text
from harness.rankers.protocols import PromptMetadata, Ranker, Retriever, UpstreamRankings

if TYPE_CHECKING:
    from harness.data.readers import Source
    from harness.inference.compute import ComputePool

CANDIDATES = "candidates"  # the first stage's name as a system
SHADOW = "shadow"  # the system that `dataset.shadow_log` defines
# The fields of a system's summary that only some kinds have.
KIND_FIELDS = (
    "approximate",
    "audit",
    "feature_importance",
    "folds",
    "order_issues",
    "position_wins",
    "queries_missing",
    "truncation",
)


class TrainingData(NamedTuple):
    """The queries that a learned ranker trains on, and its dependencies' rankings of them."""

    dataset: Dataset
    rankings: UpstreamRankings  # filled before the ranker's `prepare_batch`


@dataclass(frozen=True)
class BuildContext:
    """All that a system may use to build itself."""

    name: str
    dataset: Dataset
    session: Session
    compute: ComputePool
    get_client: Callable[[str, Job], BackendClient]  # by the backend's name; "" for the only one
    base_directory: Path  # of the experiment file
    index_directory: Path | None
    seed: int
    has_cutoff: bool = False
    upstream: Mapping[str, NodeSettings] = field(default_factory=dict)  # its dependencies, by name
    training: TrainingData | None = None  # None: a learned ranker cross-validates by query
    # In a service, the model that the result holds for each system. None in an experiment.
    saved_models: Mapping[str, object] | None = None
    # In a service, the evaluated prompt of each system, whose file may since have changed.
    saved_prompts: Mapping[str, PromptMetadata] = field(default_factory=dict)
    shared: dict[Hashable, Any] = field(default_factory=dict)  # between the systems of one run


class NodeSettings(Settings):
    """A node of the system graph. One that has a retriever finds its own documents, and uses its
    ranker for probes only. Building raises InputError for anything that can be refused."""

    # What a kind needs beyond one query's snippets, which decides how it is served.
    is_learned: ClassVar[bool] = False  # judgments; a service uses the saved model
    needs_dataset: ClassVar[bool] = False  # the corpus or the queries; a service reads them again
    needs_interactions: ClassVar[bool] = False  # a feed's log; a service's caller passes its scores
    has_feature_scores: ClassVar[bool] = True  # if not, a learned ranker reads only its order
    is_quick: ClassVar[bool] = False  # it loads no model, so a dry run pools its real results
    summary_fields: ClassVar[tuple[str, ...]] = ()  # the `KIND_FIELDS` that its summary has

    @property
    def dependencies(self) -> tuple[str, ...]:
        """The systems that must have run first."""
        return ()

    @property
    def searches_corpus(self) -> bool:
        """If no node does, only the documents that run files name are held in memory."""
        return False

    @property
    def searches_engine(self) -> bool:
        """Whether a search engine supplies its documents, so that it needs no corpus file."""
        return False

    def list_run_files(self) -> list[Source | None]:
        """Its run file, if it has one. None stands for the dataset's own run."""
        return []

    def build_retriever(self, context: BuildContext) -> Retriever | None:
        return None

    def build_ranker(self, context: BuildContext) -> Ranker | None:
        return None


class CandidatesSettings(NodeSettings):
    summary_fields = ("approximate", "order_issues", "queries_missing", "truncation")
    retriever: str | None = None
    """How the candidates are retrieved. Unless a run file or a one-file dataset supplies them, the
    default is `bm25`, or `popularity` for a feed."""
    depth: PositiveInt = 100
    """The number of candidates for each query, counted after ineligible documents are removed."""
    window_days: PositiveFloat | None = Field(default=None, exclude_if=lambda value: not value)
    """The days before a feed's split in which popularity is counted; by default, all. Every
    retriever uses popularity for new users."""

    @classmethod
    def list_feed_keys(cls, data: Mapping[str, Any]) -> Collection[str]:
        return ["window_days"]

    def get_kind(self, dataset: Dataset) -> str:
        return self.retriever or (
            "run" if CANDIDATES in dataset.runs else dataset.default_retriever
        )


class SystemSettings(NodeSettings):
    """The keys of every system.

    A cascade follows the same rules in experiments, probes and services. After a late stage, any
    later stage still runs, and the late query keeps its whole cost. After a stage fails, as in
    an outage, no later stage is called, and an experiment does not score that query. An invalid
    reply is not such a failure.

    For a `when` predicate in a service, the first stage's score is the `score` field of each
    record. A private document is hidden from the predicate of an external system.
    """

    is_standalone: ClassVar[bool] = False  # it finds its own documents, whatever its keys are
    kind: str
    """The kind of ranker. Each kind has further keys."""
    after: str = CANDIDATES
    """The system whose output this one reranks, which makes a cascade."""
    depth: PositiveInt | None = None
    """The number of top documents to rerank; by default, all. The rest follow in their input
    order."""
    # The defaults are omitted from dumps, and so from the configuration's hash.
    deadline_ms: PositiveFloat | None = Field(default=None, exclude_if=lambda value: not value)
    """A limit on the latency of a whole query, including the earlier stages of a cascade. A late
    query gets the order of the last stage that finished in time, and counts as a fallback."""
    when: CallableReference | None = Field(default=None, exclude_if=lambda value: value is None)
    """A predicate of the query text and the snippets, as `package.module:name`. Where it is false,
    the query keeps its order, costs nothing and is not a fallback. Each snippet has the `score`
    that the stage before gave it, or None."""

    @property
    def dependencies(self) -> tuple[str, ...]:
        return (self.after,)

    @property
    def is_retriever(self) -> bool:
        return self.is_standalone or self.searches_corpus

    @model_validator(mode="after")
    def _validate_reranker_keys(self) -> Self:
        if self.is_retriever and self.after != CANDIDATES:
            raise ValueError(f"it finds its own documents, so it cannot come after '{self.after}'")
        if self.is_retriever and (self.deadline_ms or self.when):
            raise ValueError("it finds its own documents, so deadline_ms and when do not apply")
        return self


type PassageMode = Literal["first", "lexical", "all"]


class ReadingSettings(SystemSettings):
    """A system that reads text. Its stage applies these keys, so its ranker need not.

    These rules apply to each kind that has `passages`, `fields` and `instruction`.

    **Passages** are consecutive runs of `snippet_words` words, without overlap. `lexical` uses
    the term statistics of the document's own passages and the English stemmer, and takes the
    first passage if none matches. With `all`, an `llm` system must be `groupwise` or
    `pointwise`. A function then gets the later passages of `d7` as `d7¶2`, `d7¶3` and so on, and
    must return scores. A probe injects its text into the selected passage, or with `all` into
    the first. An experiment's latency omits the selection, and a `Reranker`'s includes it.

    **Fields** follow the text, as in `text | age_days: 40`, unless the template uses
    `snippet.fields`. A value is a number, or one line of at most `snippet_words` words. A name
    such as `grade`, `label` or `relevance` is refused. A document may lack a field, but a
    `Reranker` rejects a query whose documents have none of its `fields`, so pass a missing value
    as None.

    **The instruction** ends an `llm` system's system message, unless the template uses
    `instruction`. It is the system message of a cross-encoder with a chat template, and the
    `instruction` field of a `vllm` rerank request, which has an effect only if the chat template
    uses it. Every other system gets it before the query. `harness.rerank` and `Reranker` take
    its values as `query_fields`.

    **The judge** and the grading files get every passage, field and instruction that any system
    reads, even a local one. The judge makes one call for each distinct passage, and a document
    has its best passage's grade.

    **The verdict** says that truncation may have decided it if no system of the losing kind sets
    `passages`, and the mean over queries of (the unread share of the relevant documents) * (1 -
    the headline metric) exceeds `min_gain` and 0.01.
    """

    snippet_words: PositiveInt | None = Field(default=None, exclude_if=lambda value: not value)
    """The length of this system's snippets. The default is `dataset.snippet_words`."""
    passages: PassageMode = Field(default="first", exclude_if=lambda value: value == "first")
    """What is read of a longer document: its `first` passage; the `lexical` one, which BM25 ranks
    best for the query; or `all`, of which the best score counts. `all` needs a system that gives
    scores, and adds calls."""
    fields: Names = Field(default=(), exclude_if=lambda value: not value)
    """The document fields that the system gets, with their names: after the text, as
    `snippet.fields` in functions and in templates that use it, and as metadata in adapters."""
    instruction: str = Field(default="", exclude_if=lambda value: not value)
    """Text for the model, with query fields in braces, as in `The user is in {country}.` Every
    query must have those fields. It does not apply to `bm25` and `filter`."""

    @model_validator(mode="after")
    def _validate_reading_keys(self) -> Self:
        keys = self.model_dump(include={"snippet_words", "passages", "fields", "instruction"})
        if self.is_retriever and keys:
            raise ValueError(f"it finds its own documents, so {min(keys)} does not apply")
        return self


class ScopedSettings(SystemSettings):
    """A system that either reranks the candidates or searches the corpus itself."""

    scope: Literal["candidates", "corpus"] = "candidates"
    """Whether to rerank the candidates, or to search all eligible documents."""

    @property
    def searches_corpus(self) -> bool:
        return self.scope == "corpus"


class DeclaredSettings(SystemSettings):
    """A production ranker, with the cost and latency of one query as its owner declares them."""

    cost_usd: NonNegativeFloat | None = None
    """The declared cost of one query. A function's counts against the spend cap. Without it the
    cost is unknown."""
    latency_ms: NonNegativeFloat | None = None
    """The declared latency of one query. Without it, a function's latency is measured and a run
    file's is unknown."""


ADAPTER_HINT = (
    "Pass a LangChain or LlamaIndex reranker through harness.adapters.from_langchain or "
    "from_llama_index"
)


def load_function(reference: str | Callable[..., Any], directory: Path) -> Callable[..., Any]:
    function: object = (
        load_object(reference, directory) if isinstance(reference, str) else reference
    )
    if not callable(function):
        raise InputError(f"'{reference}' is not a function. {ADAPTER_HINT}")
    return function


class SlateSettings(Settings):
    size: PositiveInt = 10
    """The number of documents that are shown."""
    per_source: PositiveInt | None = None
    """The maximum number of documents with the same `source` field."""


def build_slate(
    order: Sequence[str], query: Query, dataset: Dataset, rules: SlateSettings
) -> list[str]:
    """Left short rather than filled against a rule. A duplicate has the text of an earlier item."""
    chosen: list[str] = []
    seen: set[object] = set()
    used: Counter[str] = Counter()
    for document in order:
        if len(chosen) == rules.size:
            break
        text = collapse_whitespace(dataset.corpus.texts.get(document, "")).casefold() or (document,)
        source = as_text(dataset.get_field(document, "source")).strip().casefold()
        is_full = source and used[source] == rules.per_source
        if dataset.is_eligible(query, document) and text not in seen and not is_full:
            chosen.append(document)
            seen.add(text)
            used[source] += 1
    return chosen
