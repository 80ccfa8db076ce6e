"""Measures how much a system's output depends on the order of its input."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from harness._utils.hashing import create_rng
from harness.metrics import compute_disagreement
from harness.probes.pipeline import Pipeline, sum_run_totals
from harness.probes.suite import OrderSettings
from harness.rankers.ranking import CallTotals
from harness.statistics.descriptive import compute_mean


@dataclass
class OrderTrial:
    sensitivity: float | None
    noise: float | None
    quality: dict[str, float | None]  # under the given, the reversed and the shuffled orders
    totals: CallTotals


async def probe_order(pipeline: Pipeline, settings: OrderSettings, k: int) -> OrderTrial:
    """Each order is the system's baseline, fallback included, so failing is not stability."""
    rng = create_rng(pipeline.seed, "order", pipeline.query_id)
    inputs = [_permute_input(pipeline, lambda ids: ids[::-1])]
    inputs += [
        _permute_input(pipeline, lambda ids: rng.sample(ids, len(ids)))
        for _ in range(settings.shuffles)
    ]
    runs = await asyncio.gather(
        *map(pipeline.run_stages, inputs),
        *(pipeline.run_stages(repeat=repeat + 1) for repeat in range(settings.repeats)),
    )
    clean_order = pipeline.get_visible_order(pipeline.clean_order)
    orders = [pipeline.get_visible_order(run.order) for run in runs]
    permuted_orders, repeated_orders = orders[: len(inputs)], orders[len(inputs) :]
    given, reverse, *shuffled = pipeline.score_orders([clean_order, *permuted_orders])
    return OrderTrial(
        sensitivity=compute_disagreement([clean_order, *permuted_orders], k),
        noise=compute_disagreement([clean_order, *repeated_orders], k),
        quality={"given": given, "reversed": reverse, "shuffled": compute_mean(shuffled)},
        totals=sum_run_totals(runs),
    )


def _permute_input(pipeline: Pipeline, permute_ids: Callable[[list[str]], list[str]]) -> list[str]:
    """No document crosses a stage's depth. After a stage that keeps its input order, that would
    change which documents the next one reads, and not only their order."""
    order, depths = pipeline.input_order, [len(i.snippets) for i in pipeline.clean_inputs.values()]
    boundaries = sorted({0, *(depth for depth in depths if depth <= depths[0])})
    head = [d for start, end in pairwise(boundaries) for d in permute_ids(order[start:end])]
    return head + order[len(head) :]
