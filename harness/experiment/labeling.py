"""Connects an experiment's label source to its systems."""

import re
from functools import partial
from pathlib import Path

from harness._utils.hashing import hash_values
from harness.analysis.records import JudgeMetadata, RunMetadata
from harness.backends.connection import Connection
from harness.experiment.config import Experiment
from harness.experiment.dispatcher import Dispatcher
from harness.experiment.evaluator import BatchEvaluator
from harness.experiment.graph import SystemGraph
from harness.labeling.judge import JUDGE_CONTEXT
from harness.labeling.judge_source import JudgeSource
from harness.labeling.sources import LabelSource, QrelsSource
from harness.rankers.settings import CANDIDATES, BuildContext

QUICK_KINDS = ("run", "bm25", "search")  # a dry run pools these, since they load no model
_VERSION_SUFFIX = re.compile(r"[-@:](latest|\d{4}-?\d{2}-?\d{2})$")


def create_label_source(
    experiment: Experiment,
    context: BuildContext,
    graph: SystemGraph,
    dispatcher: Dispatcher,
    metadata: RunMetadata,
) -> LabelSource:
    """Also describes the judge, if there is one, in `metadata`."""
    if not (settings := experiment.judge):
        return QrelsSource(context.dataset)
    judge = settings.build_judge(context)
    if metadata.audit:
        existing = (grade for row in context.dataset.judgments.values() for grade in row.values())
        metadata.audit.validate_scale(max(*judge.scale, *existing))
    connection = judge.client.connection
    metadata.judge = JudgeMetadata(
        model=connection.settings.model or connection.name,
        prompt=Path(judge.prompt.name).name,
        prompt_sha256=hash_values(judge.prompt.source),
        depth=settings.depth or metadata.k,
        audit_queries=settings.audit_queries,
        scale=list(judge.scale),
        simulated=connection.is_simulated,
        shared_with=[
            name
            for name, node in graph.nodes.items()
            if node.client and _is_same_model(node.client.connection, connection)
        ],
    )
    map_pairs = partial(dispatcher.map_items, judge, JUDGE_CONTEXT.system)
    return JudgeSource(judge, map_pairs, regrade=settings.regrade)


def _is_same_model(first: Connection, second: Connection) -> bool:
    names = {_normalize_model_name(c.settings.model or "") for c in (first, second)}
    return first.backend is second.backend or (len(names) == 1 and "" not in names)


def _normalize_model_name(name: str) -> str:
    """Removes a gateway's vendor prefix and a version, as in `openai/gpt-4o-2024-08-06`."""
    return _VERSION_SUFFIX.sub("", name.rpartition("/")[2].casefold())


async def plan_remaining_pools(evaluator: BatchEvaluator) -> None:
    """Plans for the worst case, in which each system that was not run pools only new documents."""
    depth, pools = evaluator.metadata.pool_depth, {}
    for record in evaluator.records.values():
        pooled, skipped_count = set(record.list_pool(depth)), len(evaluator.graph.nodes)
        skipped_count -= len(record.entries)
        others = [d for d in record.entries[CANDIDATES].ranking.order if d not in pooled]
        pools[record.id] = others[: skipped_count * depth]
    await evaluator.label_source.label_documents(pools)
