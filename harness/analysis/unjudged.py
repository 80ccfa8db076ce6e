"""Estimates the effect of unjudged documents on comparisons."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from harness._utils.hashing import create_rng
from harness.analysis.records import QueryRecord, RunMetadata
from harness.rankers.settings import CANDIDATES

_RELEVANCE_ODDS_RATIO = 2  # known precision is a lower bound, since it counts unjudged as 0
_Z_95_ONE_SIDED = 1.644854
_TOTAL_DRAW_COUNT, _MIN_DRAWS_PER_QUERY = 1000, 2


class UnjudgedDocument(NamedTuple):
    weight: float  # how much its grade would change the systems' differences from the baseline
    record: QueryRecord
    document: str
    best_rank: int


def can_unjudged_reverse(
    leader: str, trailer: str, metadata: RunMetadata, records: Sequence[QueryRecord]
) -> bool:
    """Would `trailer` lead with a probability over 5%, at a plausible rate of relevance?

    Each unjudged document in either system's top k is relevant at twice the odds that a result of
    `leader` is known to be, with the grade of one of its relevant results.
    """
    headline, rng = metadata.headline, create_rng(metadata.seed, "unjudged")
    known_grades = [
        record.grades.get(document, 0)
        for record in records
        for document in record.entries[leader].final_order[: headline.k]
    ]
    relevant_grades = [grade for grade in known_grades if grade > 0] or [headline.rel]
    relevant_weight = _RELEVANCE_ODDS_RATIO * len(relevant_grades)
    rate = relevant_weight / (relevant_weight + sum(grade <= 0 for grade in known_grades))
    draw_count = max(_MIN_DRAWS_PER_QUERY, _TOTAL_DRAW_COUNT // len(records))
    total_difference = total_variance = 0.0
    for record in records:
        orders = record.entries[leader].final_order, record.entries[trailer].final_order
        top_documents = dict.fromkeys(d for order in orders for d in order[: headline.k])
        unjudged = [document for document in top_documents if record.grades.get(document, -1) < 0]
        candidates, differences = record.entries[CANDIDATES].ranking.order, []
        for _ in range(draw_count if unjudged else 1):
            grades = record.grades | {
                document: rng.choice(relevant_grades) if rng.random() < rate else 0
                for document in unjudged
            }
            leader_value, trailer_value = (headline(order, grades, candidates) for order in orders)
            differences.append(leader_value - trailer_value)
        total_difference += math.fsum(differences) / len(differences)
        total_variance += float(np.var(differences, ddof=1)) if unjudged else 0
    return total_difference - _Z_95_ONE_SIDED * math.sqrt(total_variance) < -1e-9


def find_unjudged_documents(
    system_names: Collection[str], metadata: RunMetadata, records: Sequence[QueryRecord]
) -> list[UnjudgedDocument]:
    """Returns the unjudged documents in the top k of any of `system_names`, by falling weight."""
    documents, baseline = [], metadata.baseline
    discounts = [1 / math.log2(rank + 1) for rank in range(1, min(metadata.k, 100_000) + 1)]
    for record in records:
        indices_by_document: dict[str, dict[str, int]] = defaultdict(dict)
        for name in system_names:
            for index, document in enumerate(record.entries[name].final_order[: len(discounts)]):
                if document not in record.grades:
                    indices_by_document[document][name] = index
        for document, indices in indices_by_document.items():
            baseline_discount = discounts[indices[baseline]] if baseline in indices else 0
            weight = baseline_discount * (len(system_names) - len(indices))
            weight += sum([abs(discounts[index] - baseline_discount) for index in indices.values()])
            documents.append(UnjudgedDocument(weight, record, document, min(indices.values()) + 1))
    return sorted(documents, key=lambda document: (-document.weight, document.best_rank))
