"""The user's own ranker, as a Python function."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, override

from pydantic import PositiveFloat, PositiveInt, TypeAdapter

from harness._utils.concurrency import call_sync_or_async
from harness._utils.settings import CallableReference
from harness.backends.connection import Connection
from harness.backends.costs.budget import Spending
from harness.backends.session import BackendClient
from harness.backends.settings import BackendSettings, Concurrency
from harness.core import Reply, Request, Snippet, Usage
from harness.rankers.calls import add_round, make_call
from harness.rankers.function_output import FunctionOutput, read_output
from harness.rankers.loading import load_function
from harness.rankers.nesting import (
    collect_rankings,
    get_simulated_count,
    get_started_count,
    merge_rankings,
)
from harness.rankers.protocols import Ranker, RankingInput
from harness.rankers.ranking import CallRecord, Ranking
from harness.rankers.settings import BuildContext, DeclaredSettings

_OUTPUT_ADAPTER = TypeAdapter(FunctionOutput)  # a dry run's placeholder reply matches it too


class PythonSettings(DeclaredSettings):
    """Ranks with your own function."""

    function: CallableReference
    """A sync or async function of the query and a list of `(id, text)` named tuples, as
    `package.module:name`. It returns ids, snippets or `(id, score)` pairs, best first; a mapping of
    id to score; or the result of `harness.rerank`."""
    external: bool = True
    """Whether the function may send text outside your control. If it may, it does not get documents
    with `allow_external: false`."""
    timeout_s: PositiveFloat = 30
    """The time limit of the function for one query, in seconds."""
    concurrency: Concurrency = 1
    """The number of queries that the function is given at once."""
    top_n: PositiveInt | None = None
    """The function returns exactly this many ids, and the others follow in input order. Without it,
    anything but a permutation is an invalid reply."""

    @override
    def build_ranker(self, context: BuildContext) -> Ranker:
        function, session = load_function(self.function, context.base_directory), context.session
        connection = Connection(
            FunctionBackend(function, self, session.spending),
            BackendSettings(timeout_s=self.timeout_s, concurrency=self.concurrency),
            name=context.name,
            is_live=False,
            runs_alone=True,
            is_external=self.external,
        )
        return FunctionRanker(session.create_client(connection), self, session.spending)


def parse_order(output: Any, ids: list[str]) -> tuple[list[str], str]:
    """A function's return value as an order, and the reason if it is no permutation."""
    parsed = read_output(output, ids)
    return parsed.ranking, parsed.error


@dataclass
class FunctionBackend:
    """Gives a function the timeout, the latency measurement and the error handling of any call."""

    function: Callable[[str, list[Snippet]], Any]
    settings: PythonSettings
    spending: Spending
    _has_spent: bool = False

    async def complete(self, request: Request) -> Reply:
        ids, budget = list(request.document_ids), self.spending.usd
        with collect_rankings() as rankings:
            try:
                # `harness.rerank` reserves nothing here, so the cap is checked between queries.
                if self._has_spent and budget.spent >= budget.limit:
                    output = Ranking(ids, error=budget.exhaustion_message)
                else:
                    output = await self._call_function(request)
                if isinstance(output, Ranking):
                    if all(ranking.calls != output.calls for ranking in rankings):
                        rankings.append(output)  # it comes from a thread with another context
                    output = merge_rankings(output, rankings)
            finally:
                self._record_known_costs(rankings)
        parsed = read_output(output, ids, self.settings.top_n)
        if parsed.error:  # an invalid return value is dropped, since it may be a document's text
            parsed.ranking = ids
        if nested := parsed.nested:
            if nested.cost_usd is None:
                self.spending.record_declared_cost(self.settings.cost_usd)
            calls = [_remove_unknown_ids(call, set(ids)) for call in nested.calls]
            parsed.nested = replace(nested, order=[], calls=calls)
        return Reply(_OUTPUT_ADAPTER.dump_json(parsed).decode(), usage=Usage())

    async def _call_function(self, request: Request) -> Any:
        """A timeout in `harness.rerank` is not scored, since it may be retrying an outage."""
        started_count = get_started_count()
        try:
            return await call_sync_or_async(self.function, request.query, list(request.snippets))
        except asyncio.CancelledError:
            if get_started_count() == started_count:
                raise
            raise RuntimeError(
                f"harness.rerank exceeded the system's timeout_s ({self.settings.timeout_s:g}). "
                "If its backend is up, raise timeout_s"
            ) from None

    def _record_known_costs(self, rankings: list[Ranking]) -> None:
        for ranking in rankings:
            if ranking.cost_usd:
                self.spending.record_unreserved_cost(ranking.cost_usd)
                self._has_spent = True


def _remove_unknown_ids(call: CallRecord, valid_ids: set[str]) -> CallRecord:
    if valid_ids.issuperset(call.documents):
        return call
    return replace(call, documents=(), labels=(), reply="", winner=None)


class FunctionRanker(Ranker):
    client: BackendClient

    def __init__(
        self, client: BackendClient, declared: DeclaredSettings, spending: Spending
    ) -> None:
        self.client, self._declared, self._spending = client, declared, spending

    @override
    async def order_snippets(self, ranking_input: RankingInput) -> Ranking:
        ids, declared = ranking_input.ids, self._declared
        snippets = tuple(ranking_input.snippets)  # a probe's text is already in them
        request = Request(ranking_input.query, snippets, document_ids=tuple(ids))
        simulated_count = get_simulated_count()
        call, result = await make_call(
            self.client, request, ranking_input.context, ranking_input.private_ids
        )
        self.client.connection.is_simulated |= get_simulated_count() > simulated_count
        output = (
            FunctionOutput(ids)
            if result.failure
            else _OUTPUT_ADAPTER.validate_json(result.reply.text)
        )
        call.usage, call.cost_usd, call.reply = Usage(), declared.cost_usd, ""
        if output.error:
            call.outcome, call.reason = "invalid", output.error
        if ranking := output.nested:
            if output.error:  # the whole query falls back, so none of its calls counts as valid
                ranking.calls = ranking.calls or [replace(call, cost_usd=0)]
                for nested_call in ranking.calls:
                    if nested_call.outcome in ("valid", "repaired"):
                        nested_call.outcome, nested_call.reason = "invalid", output.error
            if ranking.cost_usd is None:
                ranking.cost_usd = declared.cost_usd
        else:
            ranking = Ranking(ids)
            add_round(ranking, [call])
            if self.is_external:  # it may have called a provider
                self._spending.record_declared_cost(declared.cost_usd)
            if declared.latency_ms is not None:
                ranking.latency_ms = declared.latency_ms
        ranking.order, ranking.is_tied = ids if ranking.error else output.ranking, output.is_tied
        return ranking
