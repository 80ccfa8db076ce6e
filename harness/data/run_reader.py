"""Reads a run file of millions of lines."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from harness.data.readers import Table
from harness.data.readers.cells import read_ids, read_numbers, read_texts, to_text_array
from harness.data.readers.text import LineError
from harness.data.runs import OrderIssue, RunRanking

_DUPLICATE_BATCH_SIZE = 500  # rows, so that short rankings share one call

Ranks = NDArray[Any]  # of any signed numeric type


def _find_suspect_queries(
    bounds: NDArray[np.intp], scores: NDArray[np.float64], ranks: Ranks
) -> list[int]:
    """Returns the codes of the queries that may have an order issue, in one pass over the rows,
    which are sorted by query and then by descending score."""
    first_rows, last_rows = bounds[:-1], bounds[1:] - 1
    is_tied = (scores[first_rows] == scores[last_rows]) & (first_rows < last_rows)
    is_falling = np.append(False, ranks[1:] < ranks[:-1])
    is_falling[first_rows] = False
    return np.flatnonzero(is_tied | np.logical_or.reduceat(is_falling, first_rows)).tolist()


def classify_ties(ranks: Ranks) -> OrderIssue:
    """Classifies a query whose scores are all tied. `ranks` is in the order of the tie-break."""
    return "tied_against_rank" if (np.diff(ranks) < 0).any() else "tied"


def _classify_order(documents: Any, scores: NDArray[np.float64], ranks: Ranks) -> OrderIssue | None:
    """Classifies one query's rows. An absent rank is NaN, and equal ranks contradict nothing."""
    if (scores == scores[0]).all():
        return classify_ties(ranks[pc.array_sort_indices(documents, "descending").to_numpy()])
    if np.isnan(ranks).any():
        return None
    ranked_scores = scores[np.lexsort((-scores, ranks))]
    if not (ranked_scores[1:] > ranked_scores[:-1]).any():
        return None
    return "inconsistent" if (ranked_scores[1:] < ranked_scores[:-1]).any() else "reversed"


class SortedRun:
    """A run in trec_eval's order: score, then document id, both descending.

    It stays in arrays, since millions of ids take far more time and memory as Python strings.
    """

    def __init__(self, table: Table) -> None:
        """Reads `table`, which has the `RUN` schema."""
        self.queries, codes, self._documents, scores, ranks, lines = _read_columns(table)
        self._rows = np.arange(len(codes), dtype=np.int32)
        if (codes[1:] < codes[:-1]).any():  # a query's lines are not contiguous
            # numpy has a radix sort for 16 bits.
            rows = np.argsort(codes.astype(np.min_scalar_type(len(self.queries))), stable=True)
            codes, scores, ranks, lines = (column[rows] for column in (codes, scores, ranks, lines))
            self._documents = self._documents.take(rows)
        self._codes, self._scores = codes, scores
        self._ranks: Ranks = ranks
        self._bounds = codes.searchsorted(np.arange(len(self.queries) + 1, dtype=codes.dtype))
        self.lengths = np.diff(self._bounds)  # of each query's ranking
        # The check releases the GIL. The methods that return ranks raise its error.
        executor = ThreadPoolExecutor(1)
        self._duplicate_check = executor.submit(self._reject_duplicates, table, lines)
        executor.shutdown(wait=False)
        sorted_ranks = self._sort_by_score()
        self.order_issues = {
            self.queries[code]: _classify_order(self._documents[rows], scores[rows], ranks[rows])
            for code in _find_suspect_queries(self._bounds, self._scores, sorted_ranks)
            for rows in [self._get_slice(code)]
        }

    def iter_rankings(self) -> Iterator[tuple[str, RunRanking]]:
        self._duplicate_check.result()
        self._sort_ties(np.ones(len(self._rows), bool))
        for code, query in enumerate(self.queries):
            query_slice = self._get_slice(code)
            rows = self._rows[query_slice]
            ids = self._documents[query_slice].to_numpy()[rows - query_slice.start].tolist()
            issue = self.order_issues.get(query)
            tied_ranks = self._ranks[rows] if issue == "tied_against_rank" else None
            yield query, RunRanking(ids, self._scores[query_slice].copy(), issue, tied_ranks)

    def find_queries(self, queries: Sequence[str]) -> NDArray[np.intp]:
        """Returns the code of each query, which is its index in `self.queries`, or else -1."""
        return pd.Index(self.queries, dtype=object).get_indexer(pd.Index(queries, dtype=object))

    def find_ranks(self, codes: NDArray[np.intp], documents: Collection[str]) -> NDArray[np.intp]:
        """Returns the 1-based rank of each distinct pair of a query's code and a document, or 0
        if the run lacks the pair."""
        values, base = pa.chunked_array(to_text_array(documents)), np.intp(len(documents))
        # A document's code is its first index in `values`. One call builds the hash table once.
        found = pc.index_in(pa.chunked_array(values.chunks + self._documents.chunks), values)
        rows = pc.indices_nonzero(found[base:].is_valid()).to_numpy().astype(np.intp)
        document_codes = found.drop_null().to_numpy()
        pair_indices = pc.index_in(
            self._codes[rows] * base + document_codes[base:],
            pa.array(codes * base + document_codes[:base]),
        )
        rows = rows[np.asarray(pair_indices.is_valid())]
        is_found = np.zeros(len(self._rows), bool)
        is_found[rows] = True
        self._sort_ties(is_found)
        positions = np.flatnonzero(is_found[self._rows])
        positions = positions[self._rows[positions].argsort()]  # now that of each of `rows`
        ranks = np.zeros(len(codes), np.intp)
        ranks[pair_indices.drop_null().to_numpy()] = positions - self._bounds[self._codes[rows]] + 1
        self._duplicate_check.result()
        return ranks

    def _get_slice(self, code: int) -> slice:
        return slice(*self._bounds[code : code + 2].tolist())

    def _reject_duplicates(self, table: Table, lines: pd.Index[int]) -> None:
        batch_codes = np.unique(self._codes[::_DUPLICATE_BATCH_SIZE])
        for start, stop in pairwise([*self._bounds[batch_codes].tolist(), len(lines)]):
            documents, codes = self._documents[start:stop], self._codes[start:stop]
            if len(documents.unique()) == len(codes):
                continue
            pairs = pd.Index(codes * np.intp(len(codes)) + pd.factorize(documents.to_numpy())[0])
            if pairs.has_duplicates:
                row = pairs.duplicated().argmax()
                document, query = documents[row], self.queries[codes[row]]
                reason = f"document '{document}' is in the ranking of query '{query}' twice"
                raise table.create_error(lines[start + row], reason)

    def _sort_by_score(self) -> Ranks:
        """Sorts `_scores`, sets `_rows` to the row of each, and returns the ranks in that order."""
        scores, first_rows = self._scores, self._bounds[:-1]
        is_rising = np.append(False, scores[1:] > scores[:-1])
        is_rising[first_rows] = False
        if not is_rising.any():  # most files need no sort
            return self._ranks
        for code in np.flatnonzero(np.logical_or.reduceat(is_rising, first_rows)).tolist():
            query_slice = self._get_slice(code)
            self._rows[query_slice] = query_slice.start + (-scores[query_slice]).argsort()
        self._scores = scores[self._rows]
        return self._ranks[self._rows]

    def _sort_ties(self, is_required: NDArray[np.bool]) -> None:
        """Sorts by id each group of equal scores that has a row for which `is_required` is true."""
        codes, scores = self._codes, self._scores
        ties_previous = np.append(False, (codes[1:] == codes[:-1]) & (scores[1:] == scores[:-1]))
        positions = np.flatnonzero(ties_previous | np.roll(ties_previous, -1))
        rows, groups = self._rows[positions], np.cumsum(~ties_previous[positions])
        is_sorted = np.isin(groups, groups[is_required[rows]], kind="table")
        positions, rows, groups = positions[is_sorted], rows[is_sorted], groups[is_sorted]
        # `take` would copy all chunks into one, and `filter` does not.
        is_selected = np.zeros(len(codes), bool)
        is_selected[rows] = True
        ids = self._documents.filter(is_selected).take(np.sort(rows).searchsorted(rows))
        ties = pa.table({"group": groups, "id": ids})
        order = pc.sort_indices(ties, [("group", "ascending"), ("id", "descending")])
        self._rows[positions] = rows[order.to_numpy()]


def read_run(table: Table) -> Iterator[tuple[str, RunRanking]]:
    """Yields each query's ranking, from a table with the `RUN` schema."""
    return SortedRun(table).iter_rankings()


def _read_columns(table: Table) -> tuple[list[str], Any, Any, Any, Any, Any]:
    """Returns the query ids and, for each row, its query code, document, score, rank and line.
    Each frame is compacted as it is read, since the file's text is several times larger.
    """
    order_columns: set[str] = set()

    def compact_frame(frame: pd.DataFrame) -> tuple[Any, Any, Any, Any, Any]:
        order_columns.add(order_column := "score" if "score" in frame else "rank")
        if order_column not in frame or len(order_columns) > 1:
            raise LineError(frame.index[0], "a ranking needs a score or a rank in every row")
        order_cells = frame[order_column]
        # TREC has no digit grouping, so its cells are parsed without waiting for the whole column.
        if "q0" in table.columns.implied_names:
            order_cells = pd.Series(read_numbers(order_cells), frame.index, copy=False)
        # Consecutive rows mostly have the same query, which is then hashed once.
        query_ids = _read_id_array(frame, "query_id")
        is_first = np.append(True, np.asarray(pc.not_equal(query_ids[1:], query_ids[:-1]), bool))
        return (
            query_ids.filter(is_first).combine_chunks().dictionary_encode(),
            np.diff(np.flatnonzero(is_first), append=len(frame)).astype(np.int32),
            _read_id_array(frame, "document_id").chunks,
            order_cells,
            _parse_ranks(frame),
        )

    # One frame is compacted while the next is read: both mostly release the GIL.
    with table.translate_errors(), ThreadPoolExecutor(1) as executor:
        run_queries, run_lengths, chunks, cells, ranks = zip(
            *executor.map(compact_frame, table.iter_frames()), strict=True
        )
        order_column = pd.concat(cells)
        values = read_numbers(order_column, is_localized=table.is_localized)
    documents = pa.chunked_array(list(chain.from_iterable(chunks)))
    scores, lines = values if "score" in order_columns else -values, order_column.index
    queries = pa.concat_arrays(run_queries)  # merges the dictionaries, in order of appearance
    codes = queries.indices.to_numpy().repeat(np.concatenate(run_lengths))
    return queries.dictionary.to_pylist(), codes, documents, scores, np.concatenate(ranks), lines


def _read_id_array(frame: pd.DataFrame, column: str) -> Any:
    return pa.chunked_array(pa.array(read_ids(frame, column)))


def _parse_ranks(frame: pd.DataFrame) -> Ranks:
    """Returns NaN for an absent or invalid rank, since ranks only check the scores."""
    if "rank" not in frame:
        return np.full(len(frame), np.nan, np.float16)
    for arrow_type in (pa.int16(), pa.float32()):  # the smallest that fits, to save memory
        with suppress(pa.ArrowException, OverflowError):
            return np.asarray(pa.array(frame["rank"]).cast(arrow_type))
    return pd.to_numeric(read_texts(frame["rank"]), errors="coerce").to_numpy(np.float32)
