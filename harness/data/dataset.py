"""The loaded dataset: all that later stages may read, with eligibility applied."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from harness._utils.formatting import normalize_query
from harness._utils.hashing import hash_texts, hash_values, shuffle_by_id
from harness.core import InputError, Snippet
from harness.data.corpus import Corpus
from harness.data.eligibility.rules import OPEN
from harness.data.feeds import Feed
from harness.data.fields import normalize_field_name, truncate_text
from harness.data.qrels import Qrels
from harness.data.queries import Query
from harness.data.readers import Table
from harness.data.runs import Run
from harness.data.settings import DatasetSettings
from harness.data.shadow_log import ShadowLogReader


@dataclass
class Dataset:
    settings: DatasetSettings
    corpus: Corpus
    queries: list[Query]  # only those with judgments, if there are qrels and no `keep_unjudged`
    judgments: Qrels = field(default_factory=dict)  # of eligible documents, or of their parents
    document_grades: Qrels = field(default_factory=dict)  # the same, with chunks for their parents
    model_labelled: dict[str, list[str]] = field(default_factory=dict)  # document ids by query id
    runs: dict[str, Run] = field(default_factory=dict)  # the user's run files, by system
    qrels: list[Table] = field(default_factory=list)  # where the judgments were read
    other_tables: list[Table] = field(default_factory=list)  # of the queries, users and runs
    click_manifest: Mapping[str, Any] | None = None  # if the judgments come from click logs
    feed: Feed | None = None  # if it was built from an interaction log
    shadow_log: ShadowLogReader | None = None  # if the queries come from one
    is_holdout: bool = False  # `queries` are the held-out ones, which are otherwise absent
    counts: Counter[str] = field(default_factory=Counter)  # of omitted and truncated items
    _listed_judgments: Qrels = field(default_factory=dict)  # before eligibility
    # By word limit, and then by document id.
    _snippets: dict[int, dict[str, Snippet]] = field(default_factory=lambda: defaultdict(dict))
    _unread_shares: dict[int, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def answerable_queries(self) -> list[Query]:
        """The queries that count in ranking metrics."""
        return [query for query in self.queries if query.is_answerable]

    @property
    def has_hidden_queries(self) -> bool:
        """Whether `--limit` or `holdout` omits queries that the input files have."""
        return bool(self.counts["queries_beyond_limit"] or self.settings.holdout)

    @property
    def has_history_queries(self) -> bool:
        """Whether a query's text is a user's history, which quotes documents and may be empty."""
        return self.settings.is_feed

    @property
    def has_implicit_judgments(self) -> bool:
        """Whether the judgments are interactions, which say nothing of the other documents."""
        return self.feed is not None

    @property
    def has_human_grades(self) -> bool:
        return not (self.has_implicit_judgments or self.click_manifest or self.model_labelled)

    @property
    def default_retriever(self) -> str:
        return "popularity" if self.feed else "bm25"

    @property
    def label_start_time(self) -> int | None:
        """The Unix time from which the judgments count events, if they come from a log."""
        if self.feed:
            return self.feed.split_time
        if not self.click_manifest:
            return None
        from harness.data.timestamps import parse_timestamp  # loads pandas

        return parse_timestamp("the labels' period", self.click_manifest["period"]["first"])

    def require_feed(self) -> Feed:
        if not self.feed:
            raise InputError("it needs an interaction log. Set interactions under [dataset]")
        return self.feed

    def require_corpus(self) -> Self:
        """Returns this dataset, or raises InputError if it has no corpus file."""
        if not self.corpus.has_file:
            raise self.settings.create_missing_table_error("corpus")
        return self

    def is_eligible(self, query: Query, document: str) -> bool:
        access, parent = self.corpus.access.get(document, OPEN), self.corpus.parents.get(document)
        return query.scope.allows_document(document, access, parent)

    def select_queries(self, queries: Sequence[Query], limit: int | None, seed: int) -> None:
        """Sets `queries` to one side of `holdout`, and then to a sample of `limit` of those."""
        selected = [q for q in queries if self.is_held_out(q) == self.is_holdout]
        if share := self.settings.holdout:
            sides = Counter(self.is_held_out(q) for q in queries if q.is_answerable)
            if len(sides) < 2:
                raise InputError(
                    f"dataset.holdout: {share:g} holds out {sides[True]:,} of {sides.total():,} "
                    "queries, which leaves one side empty. Change holdout, or add queries"
                )
            self.counts["held_out_queries"] = sides[True]
        self.queries = sample_queries(selected, limit, seed)
        self.counts["queries_beyond_limit"] = len(selected) - len(self.queries)

    def get_parent(self, document: str) -> str:
        """Returns the id under which `document` is judged: its own, unless it is a chunk."""
        return self.corpus.parents.get(document, document)

    def set_judgments(self, judgments: Qrels) -> None:
        """Keeps the eligible judgments of this dataset's queries."""
        self.judgments.clear()
        self.document_grades.clear()
        self._listed_judgments = {query.id: judgments.get(query.id, {}) for query in self.queries}
        self.remove_ineligible_judgments()
        if self.corpus.has_file:
            known_ids = {*self.corpus.parents.values()} or self.corpus.access
            self.counts["judged_not_in_corpus"] = sum(
                d not in known_ids for grades in self.judgments.values() for d in grades
            )

    def remove_ineligible_judgments(self) -> None:
        """Starts from the listed judgments, since a later search may find an eligible chunk."""
        chunks, removed_count = self.corpus.group_chunks(), 0
        for query in self.queries:
            listed = self._listed_judgments[query.id]
            grades = self.judgments[query.id] = self.select_eligible(query, listed, chunks)
            self.document_grades[query.id] = (
                {c: g for p, g in grades.items() for c in chunks.get(p, ())} if chunks else grades
            )
            removed_count += len(listed) - len(grades)
        self.counts["ineligible_judgments"] = removed_count

    def select_eligible(
        self, query: Query, grades: Mapping[str, float], chunks: Mapping[str, list[str]]
    ) -> dict[str, float]:
        """Returns the grades of eligible documents, or of parents that have an eligible chunk.

        Args:
            query: The query of the grades.
            grades: By document or parent.
            chunks: The result of `Corpus.group_chunks`.
        """
        if self._has_unknown_pool_chunks(query, grades, chunks):
            query = replace(query, scope=query.scope._replace(pool=None))
        if not chunks:
            return {d: grade for d, grade in grades.items() if self.is_eligible(query, d)}
        return {
            parent: grade
            for parent, grade in grades.items()
            if any(self.is_eligible(query, chunk) for chunk in chunks.get(parent, ()))
            or (parent not in chunks and query.scope.allows_document(parent, OPEN))
        }

    def is_private(self, document: str) -> bool:
        return not self.corpus.access[document].allow_external

    def get_snippets(self, query: Query, documents: Sequence[str], words: int = 0) -> list[Snippet]:
        """Returns snippets for rerankers and views, so eligibility is checked again here.

        Args:
            query: The query for which the text is read.
            documents: Document ids.
            words: The word limit. The default is `dataset.snippet_words`.
        """
        is_allowed, access = query.scope.allows_document, self.corpus.access
        parents = self.corpus.parents
        words = words or self.settings.snippet_words
        for document in documents:
            if not is_allowed(document, access[document], parents.get(document)):
                raise InputError(f"document '{document}' is not eligible for query '{query.id}'")
        cache = self._snippets[words]
        return [cache.get(d) or self._create_snippet(d, words) for d in documents]

    def get_snippet_text(self, document: str) -> str:
        """Returns a document's snippet for indexing, without an eligibility check."""
        return truncate_text(self.corpus.texts[document], self.settings.snippet_words)[0]

    def list_unread_shares(self, documents: Sequence[str], words: int) -> list[float]:
        """The share of each document's characters that lie beyond its first `words` words."""
        shares = self._unread_shares[words]
        for document in documents:
            if document not in shares and document in self.corpus.texts:
                self._create_snippet(document, words)
        return [shares.get(document, 0) for document in documents]

    def get_field(self, document: str, name: str) -> Any:
        """Returns a document's field, or None."""
        return self.corpus.fields.get(document, {}).get(normalize_field_name(name))

    def compute_hashes(self) -> Mapping[str, str]:
        queries = [(q.id, q.text, q.scope.as_json()) for q in self.queries]
        hashes = {}
        if self.feed:
            private_ids = [query.id for query in self.queries if query.is_private]
            hashes = {"interactions": self.feed.log_hash, "private_users": hash_values(private_ids)}
        return hashes | {
            "corpus": self.corpus.table.compute_hash(),
            "queries": hash_values(sorted(queries)),
            "judgments": hash_values(self.judgments),
            "runs": hash_texts(
                "\t".join([name, query, *run[query].ids])
                for name, run in self.runs.items()
                for query in sorted(run)
            ),
        }

    def compute_query_hash(self, query: Query) -> str:
        """Ignores the id and `seed`. A feed's text depends on settings, so its user id is used."""
        return hash_texts([query.id if self.feed else normalize_query(query.text)])[:16]

    def is_held_out(self, query: Query) -> bool:
        share = self.settings.holdout
        return share > 0 and int(self.compute_query_hash(query), 16) < share * 16**16

    def _has_unknown_pool_chunks(
        self, query: Query, grades: Mapping[str, float], chunks: Mapping[str, list[str]]
    ) -> bool:
        """Whether `pool` names chunks that no search returned, whose parents could be any."""
        corpus, pool = self.corpus, query.scope.pool
        if corpus.has_file or not (corpus.parent_field and pool):
            return False
        chunk_ids = {d for d in pool if d not in grades and d not in chunks}
        unknown_ids = {d for d in chunk_ids if d not in corpus.parents}
        # If the pool's known ids are all parents, the unknown ids are parents too.
        return bool(unknown_ids) and (chunk_ids == pool or chunk_ids != unknown_ids)

    def _create_snippet(self, document: str, words: int) -> Snippet:
        whole_text = self.corpus.texts[document]
        text, is_truncated = truncate_text(whole_text, words)
        self._unread_shares[words][document] = is_truncated and 1 - len(text) / len(whole_text)
        return self._snippets[words].setdefault(document, Snippet(document, text))


class QueryHashes(NamedTuple):
    """What must be equal for two runs to be paired on a query."""

    text: str
    scope: str  # empty if it is unknown
    judgments: str


def hash_for_pairing(query: Query, grades: Mapping[str, float]) -> QueryHashes:
    float_grades = {document: float(grade) for document, grade in grades.items()}
    parts = query.text, query.scope.as_json(), float_grades
    return QueryHashes(*(hash_values(part)[:16] for part in parts))


def sample_queries(queries: Sequence[Query], size: int | None, seed: object) -> list[Query]:
    """Samples queries. A larger sample contains a smaller one, whose calls are already stored.

    Args:
        queries: The population, whose order is preserved.
        size: The sample size. None selects all.
        seed: The random seed.
    """
    if size is None or size >= len(queries):
        return list(queries)
    sampled_ids = {query.id for query in shuffle_by_id(queries, seed)[:size]}
    return [query for query in queries if query.id in sampled_ids]
