"""A baseline that promotes what previous users of the same query chose."""

from typing import override

from pydantic import Field, PositiveFloat

from harness._utils.formatting import normalize_query
from harness.clicks.audit import audit_logs, compute_boosts, find_head_queries
from harness.clicks.manifest import TRAFFIC_FIELD
from harness.clicks.settings import LogSettings
from harness.core import InputError
from harness.data.timestamps import format_timestamp
from harness.rankers.learned.ranker import check_leak, is_boosted, list_learned
from harness.rankers.protocols import Ranker, RankerMetadata, RankingInput, ScoreRanker
from harness.rankers.ranking import Ranking
from harness.rankers.settings import BuildContext, SystemSettings


def find_boost_leak(last_event_time: int, context: BuildContext) -> str | None:
    if (start := context.dataset.label_start_time) is not None and last_event_time >= start:
        return (
            f"its boosts use events up to {format_timestamp(last_event_time)}, and the labels come "
            f"from those since {format_timestamp(start)}, so it would be scored on its own input. "
            "Split the logs: make the judgments with --since TIME, and set before = TIME here"
        )
    if is_boosted(context) or any(item.behavior_fields for item in list_learned(context)):
        return "it boosts a system that already uses clicks, so they would count twice"
    return None


class SignalsSettings(SystemSettings, LogSettings):
    """Ranks by a boost for the query and document: the sum of users' votes in a click log. A user's
    events of one type are one vote, dated by the latest, and documents without a boost keep their
    order."""

    summary_fields = ("audit",)
    needs_dataset = True
    weights: dict[str, float] = Field(default={"click": 1}, min_length=1)
    """The weight of a vote by event type, as in `{ click = 1, purchase = 5, hide = -2 }`."""
    half_life_days: PositiveFloat | None = None
    """The age at which a vote counts half. By default votes do not decay."""
    allow_leak: bool = False
    """Whether to run even if the events overlap the labels' period, or clicks are counted twice.
    The result then reports the leak."""

    @override
    def build_ranker(self, context: BuildContext) -> Ranker:
        audit = audit_logs(self)
        boosts = compute_boosts(audit, self.weights, self.half_life_days)
        queries, head_queries = context.dataset.queries, find_head_queries(audit.impressions.rows)
        if not any(normalize_query(query.text) in boosts for query in queries):
            raise InputError("its logs have no event for any of the queries, which match by text")
        for query in queries:  # a boost helps common queries only, so results are sliced by that
            is_head = normalize_query(query.text) in head_queries
            query.fields.setdefault(TRAFFIC_FIELD, "head" if is_head else "tail")
        leak = find_boost_leak(int(audit.outcomes.rows["time"].max()), context)
        return SignalsRanker(boosts, {"audit": audit.counts, **check_leak(leak, self.allow_leak)})


class SignalsRanker(ScoreRanker):
    def __init__(self, boosts: dict[str, dict[str, float]], metadata: RankerMetadata) -> None:
        self._boosts, self._metadata = boosts, metadata

    @override
    def get_metadata(self) -> RankerMetadata:
        return self._metadata

    @override
    async def rank_candidates(self, ranking_input: RankingInput) -> Ranking:
        ranking = await super().rank_candidates(ranking_input)
        ranking.is_tied = False  # expected on every query that has no events
        return ranking

    @override
    def score_documents(self, ranking_input: RankingInput) -> list[float]:
        boosts = self._boosts.get(normalize_query(ranking_input.query), {})
        return [boosts.get(document, 0.0) for document in ranking_input.ids]
