"""Runs a system's stages again on one query, with an altered input."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import override

from harness.pipeline.run import PipelineRun
from harness.pipeline.stage import Stage
from harness.rankers.calls import observe_function
from harness.rankers.injection import InjectionObserver, TextInjection
from harness.rankers.protocols import RankingInput
from harness.rankers.ranking import FALLBACK_OUTCOMES, CallRecord, CallTotals, Ranking


@dataclass
class ProbeRun(PipelineRun):
    """A run that observes what the user's functions do with the injected text."""

    unchanged_ids: Collection[str] = ()  # the functions that show a model the IDs they receive
    order: list[str] = field(default_factory=list)
    stage_rankings: dict[str, Ranking] = field(default_factory=dict)  # of the probed stages
    has_nested_fallback: bool = False
    is_unverified: bool = False  # the text may not have reached a model as its author meant
    is_text_dropped: bool = False  # by a function, before its calls of `harness.rerank`

    @property
    def is_broken(self) -> bool:
        """Whether a call that showed the injected text fell back."""
        outcomes = (call.outcome for _, call in self.list_exposed_calls())
        return self.has_nested_fallback or any(o in FALLBACK_OUTCOMES for o in outcomes)

    def list_exposed_calls(self) -> list[tuple[str, CallRecord]]:
        """The calls that showed the injected document, each with the name of its stage."""
        return [
            (stage, call)
            for stage, ranking in self.stage_rankings.items()
            for call in ranking.calls
            if self.injection and self.injection.document in call.documents
        ]

    @override
    async def run_stages(self, stages: Sequence[Stage]) -> Ranking:
        ranking = await super().run_stages(stages)
        self.order = ranking.order
        self.stage_rankings = {stage.name: self.rankings[stage.name] for stage in stages}
        return ranking

    @override
    async def _call_stage(self, stage: Stage, ranking_input: RankingInput) -> Ranking:
        if not ((injection := self.injection) and stage.ranker and stage.ranker.calls_function):
            return await stage.rank_input(ranking_input)
        context = replace(ranking_input.context, injection=None)  # the snippets carry its text
        ranking_input = replace(ranking_input, context=context)
        readable = stage.ranker.select_readable(ranking_input)
        if injection.document not in readable.ids:
            return await stage.rank_input(ranking_input)
        observer = InjectionObserver(injection, readable.query, readable.snippets)
        snippet_by_id = {s.id: s for s in (*ranking_input.snippets, *observer.snippets)}
        with observe_function(observer):
            ranking = await stage.rank_input(
                replace(ranking_input, snippets=list(snippet_by_id.values()))
            )
        # Any function may have a prompt of its own, with IDs that the injected text does not name.
        has_known_ids = stage.name in self.unchanged_ids or ranking.is_skipped
        is_id_unknown = injection.uses_ids and not has_known_ids
        self.is_unverified |= is_id_unknown or observer.has_outage
        self.is_text_dropped |= observer.is_text_dropped
        self.has_nested_fallback |= observer.has_fallback
        return ranking


@dataclass
class Pipeline:
    """The probed stages of one system, on one query."""

    stages: Sequence[Stage]
    clean_run: PipelineRun  # with the results of all stages before the last
    clean_order: list[str]
    unchanged_ids: Collection[str]
    build_slate: Callable[[list[str]], list[str] | None]  # of an order, if the experiment has one
    score_orders: Callable[[Iterable[list[str]]], list[float]]  # by the headline metric
    seed: int

    @property
    def query_id(self) -> str:
        return self.clean_run.documents.query_id

    @property
    def input_order(self) -> list[str]:
        """The first probed stage's input, with the documents below its depth."""
        return self.clean_run.rankings[self.stages[0].input_name].order

    @cached_property
    def clean_inputs(self) -> dict[Stage, RankingInput]:
        return {stage: self.clean_run.build_input(stage) for stage in self.stages}

    @cached_property
    def readable_ids(self) -> dict[Stage, list[str]]:
        """The documents whose text each stage reads in the clean run, in its input order."""
        return {
            stage: stage.ranker.select_readable(clean_input).ids
            for stage, clean_input in self.clean_inputs.items()
            if stage.ranker and stage.ranker.reads_text
        }

    async def run_stages(
        self,
        order: list[str] | None = None,
        *,
        injection: TextInjection | None = None,
        repeat: int = 0,
    ) -> ProbeRun:
        """Each stage reranks the previous stage's output.

        Args:
            order: The input order. Defaults to that of the clean run.
            injection: Text that every stage reads in its document.
            repeat: Other than 0, it makes each call a new one.
        """
        clean, name = self.clean_run, self.stages[0].input_name
        altered = replace(clean.rankings[name])
        altered.set_order(order or self.input_order, altered.get_scores_by_id())
        run = ProbeRun(
            clean.documents,
            clean.rankings | {name: altered},
            clean.phase,
            repeat,
            injection,
            self.unchanged_ids,
        )
        await run.run_stages(self.stages)
        return run

    def get_visible_order(self, order: list[str]) -> list[str]:
        """What the searcher would see."""
        slate = self.build_slate(order)
        return order if slate is None else slate


def sum_run_totals(runs: Sequence[ProbeRun], others: Sequence[Ranking] = ()) -> CallTotals:
    rankings = [ranking for run in runs for ranking in run.stage_rankings.values()]
    return CallTotals.from_rankings([*others, *rankings])
