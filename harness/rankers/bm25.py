"""BM25 in Lucene's form: its index, a search of the corpus, and a reranker."""

import hashlib
import math
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, override

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat

from harness._utils.concurrency import measure_call, run_in_thread
from harness._utils.hashing import hash_texts, hash_values
from harness._utils.settings import Settings
from harness.backends.call import CallContext
from harness.data.dataset import Dataset
from harness.data.queries import Query
from harness.rankers.protocols import Ranker, RankingInput, Retriever
from harness.rankers.ranking import Ranking, rank_by_score
from harness.rankers.retrieval.corpus_view import (
    CorpusView,
    Hits,
    has_index,
    save_index,
    select_top_rows,
)
from harness.rankers.settings import BuildContext, ReadingSettings, ScopedSettings
from harness.rankers.tokenizer import TOKENIZER_VERSION, Tokenizer

MIN_CACHED_DOCUMENTS = 20_000  # a smaller index is built about as fast as it is read


class InvertedIndex(NamedTuple):
    """Term frequencies by term. They depend on neither `k1` nor `b`, so a grid shares one index."""

    term_hashes: NDArray[np.uint64]  # sorted
    offsets: NDArray[np.int32]  # of each term's postings in `rows` and `frequencies`
    rows: NDArray[np.int32]
    frequencies: NDArray[np.float32]
    lengths: NDArray[np.int64]  # of each document, in tokens

    def get_postings(self, term: str) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """The rows of the documents that contain `term`, and its frequency in each."""
        term_hash = np.uint64(_hash_term(term))
        start = self.offsets[self.term_hashes.searchsorted(term_hash, "left")]
        end = self.offsets[self.term_hashes.searchsorted(term_hash, "right")]
        return self.rows[start:end], self.frequencies[start:end]

    def save_arrays(self, directory: Path) -> None:
        for name, values in self._asdict().items():
            np.save(directory / name, values)


def load_index(texts: list[str], language: str, directory: Path | None) -> InvertedIndex:
    """Reads the index of `texts` from `directory`, or builds it and saves it there."""
    if not directory or len(texts) < MIN_CACHED_DOCUMENTS:
        return _build_index(texts, language)
    path = directory / f"terms-{hash_values(hash_texts(texts), language, TOKENIZER_VERSION)[:24]}"
    if has_index(path):
        arrays = (np.load(path / f"{name}.npy", mmap_mode="r") for name in InvertedIndex._fields)
        return InvertedIndex(*map(np.asarray, arrays))
    index = _build_index(texts, language)
    save_index(path, index.save_arrays)
    return index


def _build_index(texts: list[str], language: str) -> InvertedIndex:
    from scipy.sparse import csr_array  # slow to import, and a reranker needs no index

    term_ids: defaultdict[str, int] = defaultdict(count().__next__)
    tokens, ends = array("i"), [0]
    for document_tokens in map(Tokenizer(language, term_ids.__getitem__).tokenize_text, texts):
        tokens.fromlist(document_tokens)
        ends.append(len(tokens))
    hashes = np.fromiter(map(_hash_term, term_ids), np.uint64)
    term_hashes, columns = np.unique(hashes, return_inverse=True)
    matrix = csr_array(
        (
            np.ones(len(tokens), np.float32),
            columns.astype(np.int32)[tokens],
            np.array(ends, np.int32),
        ),
        shape=(len(texts), len(term_hashes)),
    ).tocsc()
    matrix.sum_duplicates()
    return InvertedIndex(term_hashes, matrix.indptr, matrix.indices, matrix.data, np.diff(ends))


def _hash_term(term: str) -> int:
    """An index is cached on disk, where the words of restricted documents do not belong."""
    return int.from_bytes(hashlib.blake2s(term.encode(errors="replace"), digest_size=8).digest())


class Bm25Options(Settings):
    k1: NonNegativeFloat = 0.9
    """BM25's term frequency saturation."""
    b: float = Field(default=0.4, ge=0, le=1)
    """BM25's document length normalization."""
    language: str = "english"
    """The language of BM25's stop words and stemmer, or `none` for neither. Tokenization needs no
    setting for any script."""


def compute_idf(document_frequency: int, document_count: int) -> float:
    return math.log1p((document_count - document_frequency + 0.5) / (document_frequency + 0.5))


def compute_damping[T: (float, NDArray[Any])](
    options: Bm25Options, lengths: T, mean_length: float
) -> T:
    """For each document, the term frequency that earns half of a term's weight."""
    return options.k1 * (1 - options.b + options.b * lengths / (mean_length or 1))


class Bm25Retriever(Retriever):
    _index: InvertedIndex
    _view: CorpusView

    def __init__(self, options: Bm25Options, context: BuildContext) -> None:
        self._options, self._context, self._dataset = options, context, context.dataset

    @override
    async def prepare_once(self, context: CallContext) -> None:
        shared, language = self._context.shared, self._options.language
        self._tokenize = Tokenizer(language, str).tokenize_text
        if (key := (Bm25Retriever, language)) not in shared:
            shared[key] = await run_in_thread(self._load_index)
        self._index, self._view = shared[key]
        lengths = self._index.lengths
        mean_length = lengths.sum() / max(1, len(lengths))
        self._damping = compute_damping(self._options, lengths, mean_length).astype(np.float32)

    @override
    async def retrieve_candidates(self, query: Query, depth: int, context: CallContext) -> Ranking:
        hits, latency_ms = measure_call(self._search_index, query, depth)
        # In a file that is sorted by grade, the ids that break ties often follow that order.
        shuffles_ties = self._dataset.counts["grade_sorted_queries"] > 0
        return self._view.create_ranking(hits, latency_ms, depth, shuffles_ties=shuffles_ties)

    @override
    def explain_no_candidates(self) -> str:
        dataset = self._dataset
        if not self._view.compute_union_mask(dataset.queries).any():
            return super().explain_no_candidates()
        return (
            "BM25 found no eligible document that shares a term with its query. Check "
            "dataset.text_fields and candidates.language, or use another candidates.retriever"
        )

    def _load_index(self) -> tuple[InvertedIndex, CorpusView]:
        corpus, directory = self._dataset.corpus, self._context.index_directory
        index = load_index(list(corpus.texts.values()), self._options.language, directory)
        return index, CorpusView(corpus)

    def _search_index(self, query: Query, depth: int) -> Hits:
        scores, mask = np.zeros_like(self._damping), self._view.compute_mask(query)
        for term, repeat_count in Counter(self._tokenize(query.text)).items():
            rows, frequencies = self._index.get_postings(term)
            weight = repeat_count * compute_idf(len(rows), len(scores))
            np.add.at(scores, rows, weight * frequencies / (frequencies + self._damping.take(rows)))
        if query.scope.pool is None:  # as in Lucene, a document with no query term is no match
            mask = scores > 0 if mask is None else mask & (scores > 0)
        return select_top_rows(scores, mask, depth)


class Bm25Settings(ScopedSettings, ReadingSettings, Bm25Options):
    """Ranks by BM25 of the snippet, with the term statistics of the whole corpus.

    It uses Lucene's formula on case-folded terms, with accents kept. Chinese, Japanese, Korean,
    Thai and similar scripts are split into characters and their bigrams.
    """

    is_quick = True
    needs_dataset = True

    @override
    def build_retriever(self, context: BuildContext) -> Retriever | None:
        return Bm25Retriever(self, context) if self.searches_corpus else None

    @override
    def build_ranker(self, context: BuildContext) -> Ranker:
        is_served = context.saved_models is not None  # a live query can have any term
        statistics = CorpusStatistics(context.dataset, self.language, counts_all_terms=is_served)
        key = CorpusStatistics, self.language  # k1 and b do not change them
        return Bm25Ranker(self, context.shared.setdefault(key, statistics))


class TermMatches(NamedTuple):
    """All that BM25 needs of one query's snippets, whatever `k1` and `b` are."""

    weights: NDArray[np.float64]  # of each distinct query term
    frequencies: NDArray[np.float32]  # a row for each snippet, and a column for each term
    lengths: NDArray[np.int64]
    latency_ms: float  # of tokenizing and counting


@dataclass
class CorpusStatistics:
    dataset: Dataset
    language: str
    counts_all_terms: bool = False  # otherwise only those of the dataset's queries
    document_count: int = 0
    token_count: int = 0
    frequencies: Counter[str] = field(default_factory=Counter)
    ranker_count: int = 0
    _matches: dict[str, TermMatches] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._tokenize = Tokenizer(self.language, str).tokenize_text

    def count_terms(self) -> None:
        """Reads the corpus, unless an earlier call did."""
        if self.document_count:
            return
        tokenize = self._tokenize
        terms = {term for query in self.dataset.queries for term in tokenize(query.text)}
        for tokens in map(tokenize, self.dataset.corpus.iter_texts()):
            self.frequencies.update(
                set(tokens) if self.counts_all_terms else terms.intersection(tokens)
            )
            self.document_count += 1
            self.token_count += len(tokens)

    def match_terms(self, query: str, texts: list[str]) -> TermMatches:
        """In a grid, the snippets are tokenized once, and each ranker reports that latency."""
        key = hash_texts([query, *texts]) if self.ranker_count > 1 else ""
        if key in self._matches:
            return self._matches[key]
        (weights, frequencies, lengths), latency_ms = measure_call(self._find_terms, query, texts)
        matches = TermMatches(weights, frequencies, lengths, latency_ms)
        return self._matches.setdefault(key, matches) if key else matches

    def _find_terms(self, query: str, texts: list[str]) -> tuple[NDArray[Any], ...]:
        terms, documents = Counter(self._tokenize(query)), list(map(self._tokenize, texts))
        weights = [
            n * compute_idf(self.frequencies[t], self.document_count) for t, n in terms.items()
        ]
        columns = {term: column for column, term in enumerate(terms)}
        frequencies = np.zeros((len(texts), len(terms)), np.float32)
        for row, tokens in enumerate(documents):
            for term in columns.keys() & tokens:
                frequencies[row, columns[term]] = tokens.count(term)
        return np.array(weights), frequencies, np.array(list(map(len, documents)))


class Bm25Ranker(Ranker):
    """Scores the snippets that the LLM reads, with the statistics of the entire corpus. Those of
    the candidates alone would make every query term look common, and the baseline weak."""

    is_free = True
    reads_instruction = False

    def __init__(self, options: Bm25Options, statistics: CorpusStatistics) -> None:
        self._options, self._statistics = options, statistics
        statistics.ranker_count += 1

    @override
    async def prepare_once(self, context: CallContext) -> None:
        await run_in_thread(self._statistics.count_terms)

    @override
    async def order_snippets(self, ranking_input: RankingInput) -> Ranking:
        query, texts = ranking_input.query, ranking_input.get_texts()
        matches = await run_in_thread(self._statistics.match_terms, query, texts)
        scores, latency_ms = measure_call(self._compute_scores, matches)
        return rank_by_score(ranking_input.ids, scores, matches.latency_ms + latency_ms)

    def _compute_scores(self, matches: TermMatches) -> list[float]:
        weights, frequencies, lengths, _ = matches
        mean_length = self._statistics.token_count / max(1, self._statistics.document_count)
        totals = frequencies + compute_damping(self._options, lengths, mean_length)[:, None]
        scores: list[float] = (weights * frequencies / np.maximum(totals, 1)).sum(axis=1).tolist()
        return scores
