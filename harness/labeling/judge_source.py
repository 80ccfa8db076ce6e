"""Existing grades, with a judge's grades for the pooled documents that have none."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from harness.data.qrels import Qrels
from harness.data.queries import Query
from harness.labeling.judge import Judge
from harness.labeling.sources import Provenance, QrelsSource

type _Pair = tuple[Query, str]
type MapPairs = Callable[[Sequence[_Pair], Callable[[_Pair], Awaitable[Any]]], Awaitable[list[Any]]]


class JudgeSource:
    def __init__(self, judge: Judge, map_pairs: MapPairs, *, regrade: bool) -> None:
        """`map_pairs` runs the calls concurrently. `regrade` also sends the judged pairs."""
        self.judge, self._map_pairs, self._regrade = judge, map_pairs, regrade
        self._dataset, self._existing = judge.dataset, QrelsSource(judge.dataset)
        self._queries = {query.id: query for query in judge.dataset.queries}
        self._model_grades: Qrels = {}
        self._provenance: dict[str, Provenance] = {}
        self._requested: set[tuple[str, str]] = set()  # a pool grows if a system is re-admitted

    async def label_documents(self, document_ids_by_query: Mapping[str, Sequence[str]]) -> Qrels:
        pairs = [
            (self._queries[query_id], document)
            for query_id, documents in document_ids_by_query.items()
            for document in self._select_documents(query_id, documents)
        ]
        results = await self._map_pairs(pairs, lambda pair: self.judge.grade_document(*pair))
        for (query, document), (call, grade) in zip(pairs, results, strict=True):
            provenance = self._provenance[query.id]
            provenance.calls.append(call)
            if grade is not None and self._is_judged(query.id, document):
                provenance.regrades[document] = grade
            elif grade is not None:
                provenance.model_labelled.append(document)
                self._model_grades.setdefault(query.id, {})[document] = grade
        return {
            query_id: self._dataset.judgments[query_id] | self._model_grades.get(query_id, {})
            for query_id in document_ids_by_query
        }

    def get_provenance(self, query_id: str) -> Provenance:
        if query_id not in self._provenance:
            self._provenance[query_id] = self._existing.get_provenance(query_id) or Provenance()
        return self._provenance[query_id]

    def _select_documents(self, query_id: str, documents: Sequence[str]) -> list[str]:
        """Sorted by id, so that not even the order of the calls depends on a ranking."""
        provenance, selected = self.get_provenance(query_id), []
        # A feed's new user has no history to judge by.
        for document in sorted(documents) if self._queries[query_id].text else ():
            if (query_id, document) in self._requested:
                continue
            self._requested.add((query_id, document))
            is_judged = self._is_judged(query_id, document)
            if not self.judge.can_read(self._queries[query_id], document):
                provenance.withheld += not is_judged
            elif not is_judged or (self._regrade and document not in provenance.model_labelled):
                selected.append(document)
        return selected

    def _is_judged(self, query_id: str, document: str) -> bool:
        return self._dataset.judgments[query_id].get(document, -1) >= 0
