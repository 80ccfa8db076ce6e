"""Runs one query through one or more rankers, within their wall-time deadlines."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness._utils.settings import validate_settings
from harness.backends.costs.budget import DEFAULT_CAP_USD, Spending
from harness.backends.executors.protocol import CallContext
from harness.backends.factory import create_connection
from harness.backends.session import Session
from harness.backends.settings import BackendSettings
from harness.backends.store import CallStore
from harness.core import Backend, Snippet
from harness.rankers.injection_scope import get_injection_scope
from harness.rankers.llm.settings import LlmSettings
from harness.rankers.nesting import merge_rankings, record_ranking
from harness.rankers.policy import apply_policy
from harness.rankers.protocols import Ranker, RankingInput
from harness.rankers.ranking import Ranking
from harness.rankers.rerank_api import RerankApiRanker, RerankApiSettings
from harness.rankers.settings import CANDIDATES
from harness.serving.session import Deadline, QuerySession, current_deadline

GRACE_S = 0.005  # after the deadline, for the interrupted calls to report their usage
_WARM_UP_INPUT = RankingInput("", "test", [Snippet("a", "first"), Snippet("b", "second")])


@dataclass
class Stage:
    ranker: Ranker  # without the `when` predicate
    routed_ranker: Ranker  # with it
    depth: int | None
    deadline_ms: float | None  # counted from the start of the query, not of the stage
    name: str = ""
    after: str = CANDIDATES  # the stage whose order it reranks
    skips_empty_query: bool = False  # a feed's new user keeps the order, as in the experiment
    _local_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def is_simulated(self) -> bool:
        return bool(self.ranker.client and self.ranker.client.connection.is_simulated)

    @property
    def is_local(self) -> bool:
        """It computes in a thread of this process, which cannot be cancelled."""
        client = self.ranker.client
        return not client or (client.connection.is_local and not self.is_simulated)

    async def warm_up(self) -> None:
        """Loads a local model, so that the first query's deadline does not cover that."""
        await self.ranker.prepare_once(CallContext())
        if self.is_local and self.ranker.reads_text:
            await self.ranker.rank_candidates(_WARM_UP_INPUT)

    async def rank_head(self, ranking_input: RankingInput, deadline: Deadline | None) -> Ranking:
        """Orders the first `depth` snippets; the others follow in their given order."""
        if self.skips_empty_query and not ranking_input.query:
            return Ranking(ranking_input.ids)
        head = ranking_input.snippets[: self.depth]
        private_ids = ranking_input.private_ids.intersection(dict(head))
        head_input = replace(ranking_input, snippets=head, private_ids=private_ids)
        with current_deadline.set(deadline):
            if deadline:
                ranking = await self._rank_within(head_input, deadline)
            else:
                ranking = await self.routed_ranker.rank_candidates(head_input)
        return ranking.with_tail(ranking_input.ids)

    async def _rank_within(self, ranking_input: RankingInput, deadline: Deadline) -> Ranking:
        try:
            async with asyncio.timeout(deadline.remaining_s + GRACE_S):
                if self.is_local:
                    ranking = await asyncio.shield(self._rank_locally(ranking_input, deadline))
                else:
                    ranking = await self.routed_ranker.rank_candidates(ranking_input)
        except TimeoutError:
            ranking = Ranking(ranking_input.ids, cost_usd=0 if self.is_local else None)
        if deadline.has_expired:
            ranking.is_late, ranking.error = True, ranking.error or deadline.message
        return ranking

    async def _rank_locally(self, ranking_input: RankingInput, deadline: Deadline) -> Ranking:
        """One query at a time, so that under overload the expired ones are never computed."""
        async with self._local_lock:
            if deadline.has_expired:
                return Ranking(ranking_input.ids)
            with current_deadline.set(None):  # an interrupted model would still use its cores
                return await self.routed_ranker.rank_candidates(ranking_input)


def build_stage(
    backend: Backend | Mapping[str, Any], system_table: Mapping[str, Any], session: Session
) -> Stage:
    """Builds an `llm` system, or a `rerank-api` one if the backend has no chat model."""
    source = (
        validate_settings(BackendSettings, backend) if isinstance(backend, Mapping) else backend
    )
    connection = create_connection(source)
    is_chat = "rank" in connection.batch_sizes
    settings = validate_settings(LlmSettings if is_chat else RerankApiSettings, system_table)
    connection.validate_price("rank" if is_chat else "score")
    client = session.create_client(connection)
    ranker: Ranker = RerankApiRanker(client)
    if isinstance(settings, LlmSettings):
        ranker = settings.build_for_client(client, Path(), 0)
    routed_ranker = apply_policy(ranker, settings, Path())
    return Stage(ranker, routed_ranker, settings.depth, settings.deadline_ms)


async def run_cascade(
    stages: Sequence[Stage], ranking_input: RankingInput, start_time: float
) -> Ranking:
    """As in an experiment, a late stage returns the baseline order, and the next one goes on."""
    snippet_by_id = {snippet.id: snippet for snippet in ranking_input.snippets}
    upstream, rankings = {stages[0].after: Ranking(ranking_input.ids)}, []
    for index, stage in enumerate(stages):
        limit_ms = min((s.deadline_ms for s in stages[index:] if s.deadline_ms), default=None)
        snippets = [snippet_by_id[document] for document in upstream[stage.after].order]
        stage_input = replace(ranking_input, snippets=snippets, upstream=upstream)
        deadline = Deadline(start_time, limit_ms) if limit_ms else None
        rankings.append(ranking := await stage.rank_head(stage_input, deadline))
        if ranking.is_late:
            ranking.order, ranking.scores = ranking_input.ids, None
        upstream[stage.name] = ranking
    merged = merge_rankings(rankings[-1], rankings)
    merged.is_skipped = all(ranking.is_skipped for ranking in rankings)
    if (scope := get_injection_scope()) and scope.keeps_input_order:
        merged.order, merged.scores = ranking_input.ids, None
    return merged


async def rerank_once(
    ranking_input: RankingInput,
    backend: Backend | Mapping[str, Any],
    system_table: Mapping[str, Any],
    store_path: Path | None,
) -> Ranking:
    """Runs one query in a session of its own, on the caller's event loop and in its context."""
    async with QuerySession(CallStore(store_path), Spending(DEFAULT_CAP_USD)) as session:
        stage, start_time = build_stage(backend, system_table, session), time.monotonic()
        ranking = await run_cascade([stage], ranking_input, start_time)
        if ranking.error:  # the failed calls have no latency, yet the caller waited for them
            ranking.latency_ms = (time.monotonic() - start_time) * 1000
    record_ranking(ranking, is_simulated=stage.is_simulated)
    return ranking
