"""Searches the corpus as numbered rows under an eligibility mask, with cached indexes."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness._utils.filesystem import create_private_directory, hash_file
from harness._utils.hashing import hash_values
from harness._utils.imports import import_optional
from harness.data.corpus import Corpus
from harness.data.eligibility.rules import Access
from harness.data.queries import Query
from harness.rankers.embedding import compute_similarities
from harness.rankers.ranking import Ranking, rank_by_score, rank_by_score_stable

_CHECKSUM_FILE = "checksum"

Mask = NDArray[np.bool_] | None  # None: every document is eligible
Hits = tuple[NDArray[np.intp], NDArray[Any]]  # rows and their scores, in no order
_EXPANSION = 256


def has_index(path: Path) -> bool:
    """Whether `path` holds exactly what `save_index` wrote. Damaged arrays can load without an
    error and give wrong scores."""
    try:
        return (path / _CHECKSUM_FILE).read_bytes() == _compute_checksum(path)
    except OSError:
        return False


def save_index(target: Path, write: Callable[[Path], object]) -> None:
    """Saves an index atomically, replacing a damaged one. Without it, the next run only builds it
    again."""
    try:
        create_private_directory(target.parent)
        staging = Path(tempfile.mkdtemp(dir=target.parent))
    except OSError:
        return
    try:
        write(staging)
        (staging / _CHECKSUM_FILE).write_bytes(_compute_checksum(staging))
        if not has_index(target):  # a concurrent run may be reading an intact one
            shutil.rmtree(target, ignore_errors=True)
        staging.rename(target)
    except OSError, RuntimeError:
        shutil.rmtree(staging, ignore_errors=True)


def _compute_checksum(directory: Path) -> bytes:
    files = sorted(file for file in directory.iterdir() if file.name != _CHECKSUM_FILE)
    return hash_values([(file.name, hash_file(file)) for file in files]).encode()


def select_top_rows(scores: NDArray[Any], mask: Mask, depth: int) -> Hits:
    """Returns the top rows and all rows that tie at `depth`, for the tie-break to choose among."""
    rows = np.arange(len(scores)) if mask is None else np.flatnonzero(mask)
    if len(rows) > depth:
        eligible_scores = scores[rows]
        rows = rows[eligible_scores >= np.partition(eligible_scores, -depth)[-depth]]
    return rows, scores[rows]


class VectorIndex:
    def __init__(
        self,
        vectors: NDArray[np.float32],
        is_approximate: bool,
        directory: Path | None,
        similarity: str = "cosine",
    ) -> None:
        self._vectors, self._score = vectors, partial(compute_similarities, similarity)
        metric = "ip" if similarity in ("cosine", "dot") else "l2sq"  # usearch has no Manhattan
        self._graph = _load_graph(vectors, metric, directory) if is_approximate else None

    def search_exactly(self, query: NDArray[np.float32], mask: Mask, depth: int) -> Hits:
        return select_top_rows(self._score(self._vectors, query), mask, depth)

    def search_vectors(self, query: NDArray[np.float32], mask: Mask, depth: int) -> Hits:
        """The graph knows no eligibility, so it is asked for more. If that leaves too few, or
        few are eligible at all, the search is exact."""
        eligible_share = 1 if mask is None else mask.mean()
        if self._graph is not None and eligible_share > 0.1:
            rows = self._graph.search(query, int(2 * depth / eligible_share)).keys.astype(np.intp)
            rows = rows if mask is None else rows[mask[rows]]
            if len(rows) >= depth:
                top, scores = select_top_rows(self._score(self._vectors[rows], query), None, depth)
                return rows[top], scores
        return self.search_exactly(query, mask, depth)


def _load_graph(vectors: NDArray[np.float32], metric: str, directory: Path | None) -> Any:
    index = import_optional("usearch.index", "ann").Index
    digest = hashlib.sha256(vectors.data).hexdigest()[:24]
    cache_path = directory and directory / f"graph-{metric}-{digest}"
    if cache_path and has_index(cache_path):
        graph = index.restore(str(cache_path / "graph"), view=True)
    else:
        graph = index(ndim=vectors.shape[1], metric=metric, dtype="f16")
        graph.add(np.arange(len(vectors)), vectors)
        if cache_path:
            save_index(cache_path, lambda path: graph.save(str(path / "graph")))
    graph.expansion_search = _EXPANSION
    return graph


class CorpusView:
    def __init__(self, corpus: Corpus) -> None:
        self.ids, self._chunks = list(corpus.texts), corpus.group_chunks()
        # Few restrictions are distinct, so each is evaluated once for a query.
        indices: dict[Access, int] = {}
        access_indices = [indices.setdefault(corpus.access[d], len(indices)) for d in self.ids]
        self._distinct_access = list(indices)
        self._access_indices = np.array(access_indices, np.intp)

    def compute_mask(self, query: Query) -> Mask:
        """Evaluates `Scope.allows_document` for every row at once."""
        scope = query.scope
        is_admitted = np.array([item.admits_scope(scope) for item in self._distinct_access], bool)
        if is_admitted.all() and not scope.exclude and scope.pool is None:
            return None
        mask = is_admitted[self._access_indices]
        mask[self._find_named_rows(scope.exclude)] = False
        if scope.pool is not None:
            is_in_pool = np.zeros_like(mask)
            is_in_pool[self._find_named_rows(scope.pool)] = True
            mask &= is_in_pool
        return np.asarray(mask)

    def compute_union_mask(self, queries: Sequence[Query]) -> NDArray[np.bool_]:
        """Masks the rows that are eligible for at least one query."""
        union = np.zeros(len(self.ids), bool)
        for query in {query.scope: query for query in queries}.values():
            union |= True if (mask := self.compute_mask(query)) is None else mask
        return union

    def create_ranking(
        self, hits: Hits, latency_ms: float, depth: int, *, shuffles_ties: bool = False
    ) -> Ranking:
        rows, scores = hits
        ids = [self.ids[row] for row in rows.tolist()]
        if not shuffles_ties:
            return rank_by_score(ids, scores.tolist(), latency_ms, depth)
        top = sorted(range(len(ids)), key=lambda i: (-scores[i], hash_values(ids[i])))[:depth]
        return rank_by_score_stable([ids[i] for i in top], scores[top].tolist(), latency_ms)

    def find_rows(self, document_ids: Iterable[str]) -> list[int]:
        return [self._row_by_id[d] for d in document_ids if d in self._row_by_id]

    def _find_named_rows(self, ids: frozenset[str]) -> list[int]:
        """The rows whose own id or whose parent's id is in `ids`."""
        return self.find_rows([*ids, *(chunk for d in ids for chunk in self._chunks.get(d, ()))])

    @cached_property
    def _row_by_id(self) -> dict[str, int]:
        return {document: row for row, document in enumerate(self.ids)}
