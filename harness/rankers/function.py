"""The user's own ranker, as a Python function."""

import asyncio
import inspect
import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, override

from pydantic import Field, PositiveFloat, PositiveInt, TypeAdapter, field_validator

from harness._utils.concurrency import call_sync_or_async
from harness._utils.hashing import hash_values
from harness._utils.settings import CallableReference
from harness.backends.call import CallContext, CallExecutor, CallResult
from harness.backends.connection import Connection
from harness.backends.session import BackendClient, Session
from harness.backends.settings import BackendSettings, Concurrency
from harness.backends.store import compute_call_key, encode_call
from harness.core import Reply, Request, Snippet, Usage
from harness.rankers.calls import (
    FunctionScope,
    ParentRun,
    add_round,
    get_function_scope,
    make_call,
    merge_rankings,
    open_function_scope,
)
from harness.rankers.llm.replies import append_unranked, find_permutation_error, read_ranking
from harness.rankers.protocols import Ranker, RankingInput
from harness.rankers.ranking import CallRecord, Ranking, are_all_tied
from harness.rankers.settings import (
    ADAPTER_HINT,
    BuildContext,
    DeclaredSettings,
    ReadingSettings,
    load_function,
)


class PartialOrder(list[str]):
    """IDs, best first, from a framework's reranker. This type implies `allow_subset`."""

    def __init__(self, scored_ids: Sequence[tuple[str, object]]) -> None:
        super().__init__(document for document, _ in scored_ids)
        self.scores = [score for _, score in scored_ids]


@dataclass
class FunctionOutput:
    ranking: list[str]  # a permutation, or if `error` is set, the IDs that could be read
    error: str = ""
    is_tied: bool = False
    nested: Ranking | None = None  # what `harness.rerank` returned, with its calls
    is_simulated: bool = False  # a nested call had a simulated backend
    scores: dict[str, float] = field(default_factory=dict)  # by id
    returned_count: int | None = None  # None unless a subset is allowed
    is_from_adapter: bool = False


def read_output(
    output: Any, ids: list[str], top_n: int | None = None, *, allow_subset: bool = False
) -> FunctionOutput:
    """`output` may be ids, snippets or (id, anything) pairs, best first, a mapping of id to score,
    or a `Ranking`. The last two may cover every ID even if `top_n` is set."""
    scores: Sequence[object] = ()
    if isinstance(output, Ranking):
        order, scores = output.order, () if output.scores is None else output.scores
    elif isinstance(output, Mapping):
        order, scores = list(map(str, output)), list(output.values())
    elif isinstance(output, str) or not isinstance(output, Iterable):
        return FunctionOutput([], "empty" if output is None else "unparseable")
    else:
        rows = [item if isinstance(item, tuple | list) and item else (item,) for item in output]
        order = [str(row[0]) for row in rows]
        scores = [row[1] if len(row) == 2 else None for row in rows]
    if isinstance(output, PartialOrder):
        scores, allow_subset = output.scores, True
    is_exhaustive = isinstance(output, Ranking | Mapping) and len(order) == len(ids)
    error = find_permutation_error(order, ids, None if is_exhaustive else top_n)
    if allow_subset and error == "missing":
        error = ""
    score_by_id = {d: float(s) for d, s in zip(order, scores, strict=False) if isinstance(s, Real)}
    if isinstance(output, Mapping) and not error:
        if len(score_by_id) < len(order):
            return FunctionOutput([], "unparseable")
        scored_ids = [document for document in ids if document in score_by_id]
        order, error = read_ranking(Reply(scores=[score_by_id[d] for d in scored_ids]), scored_ids)
    nested = output if isinstance(output, Ranking) else None
    if error:
        return FunctionOutput(order, error, nested=nested)
    order, is_tied = order[:top_n], are_all_tied(score_by_id.values())
    return FunctionOutput(
        append_unranked(order, ids),
        is_tied=nested.is_tied if nested else len(score_by_id) == len(ids) and is_tied,
        nested=nested,
        scores={d: score_by_id[d] for d in order if math.isfinite(score_by_id.get(d, math.nan))},
        returned_count=len(order) if allow_subset else None,
        is_from_adapter=isinstance(output, PartialOrder),
    )


_OFFLINE_MESSAGE = (
    "--offline calls no external function, and no output is recorded for this source, settings "
    "and input. If the function sends nothing, set external = false"
)
_CAP_MESSAGE = "max_usd was reached; raise it, since a repeated call of a function is paid again"
_OUTPUT_ADAPTER = TypeAdapter(FunctionOutput)  # a dry run's placeholder reply matches it too


class PythonSettings(DeclaredSettings, ReadingSettings):
    """Ranks with your own function.

    **Cost.** `cost_usd` is charged against the spend cap before each query. Every live run calls
    the function from the first query on, so `max_usd` must cover all queries.

    **Nested calls.** While the function runs, `harness.rerank` and a `Reranker` use the run's
    store, spend cap and offline mode, in any thread. Their cost is part of `cost_usd`, and
    `--dry-run` cannot see them. If the function returns their result, its calls, cost, latency
    and fallbacks are reported. The run is incomplete if the cap stops such a call, if the last
    one meets an outage, or if the function exceeds `timeout_s` after making one. A function with
    `external = false` cannot pass a private document to an external backend. A search function's
    calls also use the store and the cap, a backend's count only as its own `price`, and a `when`
    predicate cannot make any.

    **Offline.** `--offline` replays the output that a live run recorded, if the function's
    module, the system's keys and the input are unchanged. It does not notice a change in that
    module's imports. From Python, only a plain function that is defined in a file is recorded,
    with the values that it closes over.
    """

    has_feature_scores = False
    function: CallableReference
    """A sync or async function of the query and a list of `(id, text)` named tuples, as
    `package.module:name`. It returns ids, snippets or `(id, score)` pairs, best first; a mapping of
    id to score; or the result of `harness.rerank`."""
    external: bool = True
    """Whether the function may send text outside your control. If it may, it does not get documents
    with `allow_external: false`, and `--offline` replays its recorded outputs."""
    timeout_s: PositiveFloat = 30
    """The time limit of the function for one query, in seconds."""
    concurrency: Concurrency = 1
    """The number of queries that the function is given at once."""
    top_n: PositiveInt | None = None
    """The function returns exactly this many ids, and the others follow in input order. Without it
    or `allow_subset`, anything but a permutation is an invalid reply."""
    allow_subset: bool = Field(default=False, exclude_if=lambda value: not value)
    """Whether the function may return any of its documents, or none; with `top_n`, at most that
    many. The others follow in input order. The framework adapters imply it."""

    @field_validator("function", mode="before")
    @classmethod
    def _validate_function(cls, value: object) -> object:
        if not (isinstance(value, str) or callable(value)):
            raise ValueError(f"a {type(value).__name__} is not a function. {ADAPTER_HINT}")
        return value

    @override
    def build_ranker(self, context: BuildContext) -> Ranker:
        function, session = load_function(self.function, context.base_directory), context.session
        connection = Connection(
            FunctionBackend(function, self, session),
            BackendSettings(timeout_s=self.timeout_s, concurrency=self.concurrency),
            name=context.name,
            is_live=False,
            runs_alone=True,
            is_external=self.external,
        )
        client, cost_usd = session.create_client(connection), self.cost_usd
        if session.mode == "dry_run":
            connection.price = None if cost_usd is None else lambda _: cost_usd
        elif self.external and session.mode != "service":
            recorder = OutputRecorder(client.executor, session, _identify_function(function, self))
            client = replace(client, executor=recorder)
        return FunctionRanker(client, self)


@dataclass
class FunctionBackend:
    """Gives a function the timeout, the latency measurement and the error handling of any call."""

    function: Callable[[str, list[Snippet]], Any]
    settings: PythonSettings
    session: Session
    _has_reported_cost: bool = False

    async def complete(self, request: Request) -> Reply:
        session, settings, ids = self.session, self.settings, list(request.document_ids)
        is_offline, declared_usd = session.mode == "offline", settings.cost_usd or 0
        run = ParentRun(session.cache, session.spending, is_offline, settings.timeout_s)
        run.declared_usd, run.is_private = declared_usd, request.is_private
        probe_scope, start_time = get_function_scope(), time.perf_counter()
        observer = probe_scope.observer if probe_scope else None
        scope, output = FunctionScope(request.query, request.snippets, run, observer), None
        budget = session.spending.usd
        is_overspent = self._has_reported_cost and budget.remaining <= 0
        if not is_overspent and await budget.charge_declared_cost(declared_usd):
            output = await self._call_function(scope, run)
        else:
            run.refusal, budget.is_exhausted = _CAP_MESSAGE, True
        latency_ms = (time.perf_counter() - start_time) * 1000
        # A function that returns only the order hides these errors, which must not be scored.
        last_ranking = scope.rankings[-1] if scope.rankings else Ranking([])
        if error := run.refusal or (None if last_ranking.is_late else last_ranking.error):
            output = Ranking(ids, error=error)
        if isinstance(output, Ranking):
            output = merge_rankings(output, scope.rankings or [output])
            output.error = error or output.error
        elif run.sent_count < run.call_count:  # a stored reply must not make the function faster
            nested_ms = sum(ranking.latency_ms or 0 for ranking in scope.rankings)
            latency_ms += nested_ms * (1 - run.sent_count / run.call_count)
        parsed = read_output(output, ids, settings.top_n, allow_subset=settings.allow_subset)
        parsed.is_simulated = run.is_simulated
        if parsed.error:  # an invalid return value is dropped, since it may be a document's text
            parsed.ranking = ids
        if nested := parsed.nested:
            calls = [_remove_unknown_ids(call, set(ids)) for call in nested.calls]
            parsed.nested = replace(nested, order=[], scores=None, calls=calls)
        text = _OUTPUT_ADAPTER.dump_json(parsed).decode()
        return Reply(text, usage=Usage(), latency_ms=latency_ms)

    async def _call_function(self, scope: FunctionScope, run: ParentRun) -> Any:
        """A timeout in `harness.rerank` is not scored, since it may be retrying an outage."""
        output = None
        try:
            # In a service, the other threads' queries are other users' requests.
            with open_function_scope(scope, is_joinable=self.session.mode != "service"):
                output = await call_sync_or_async(self.function, scope.query, list(scope.snippets))
        except asyncio.CancelledError:
            if not run.call_count:
                raise
            raise RuntimeError(
                f"harness.rerank exceeded the system's timeout_s ({self.settings.timeout_s:g}). "
                "If its backend is up, raise timeout_s"
            ) from None
        except Exception:
            if not run.refusal:
                raise
        finally:
            is_priced = self.settings.cost_usd is not None or isinstance(output, Ranking)
            if self.settings.external and not is_priced:  # it may have called a provider
                self.session.spending.record_unreserved_cost(None)
        if isinstance(output, Ranking) and not run.call_count:  # as from another process
            self.session.spending.record_unreserved_cost(output.cost_usd)
            run.deduct_declared_cost(output.cost_usd or 0)
            self._has_reported_cost |= bool(output.cost_usd)
        return output


@dataclass
class OutputRecorder:
    """Records an external function's outputs, and replays them only offline: a live run calls the
    function again, since its output can depend on more than its module."""

    inner: CallExecutor
    session: Session
    identity: str | None  # None: nothing is recorded

    async def execute_call(self, request: Request, context: CallContext) -> CallResult:
        cache, identity = self.session.cache, f"{self.identity} {context.phase}"
        key = compute_call_key(identity, request, reads_snippets=True)
        if self.session.mode == "offline":
            return cache.load_result(key) or CallResult(failure="error", detail=_OFFLINE_MESSAGE)
        result = await self.inner.execute_call(request, context)
        if self.identity and (recorded := _strip_result(result)):
            cache.store.put_call(key, encode_call(recorded), is_model_reply=False)
        return result


def _strip_result(result: CallResult) -> CallResult | None:
    """Removes replies and error messages, which can quote a document. None if it is unfinished."""
    if result.failure:
        return None if result.failure == "error" else replace(result, detail="")
    output = _OUTPUT_ADAPTER.validate_json(result.reply.text)
    if output.nested:
        if output.nested.error:
            return None
        for call in output.nested.calls:
            call.reply, call.reason = "", "" if call.outcome == "rejected" else call.reason
    return replace(result, reply=Reply(_OUTPUT_ADAPTER.dump_json(output).decode()))


def _identify_function(function: Callable[..., Any], settings: PythonSettings) -> str | None:
    """Hashes the function's module and its settings. None if there is no source to compare."""
    modules = [inspect.getmodule(function)]
    if isinstance(reference := settings.function, str):
        name: object = reference
        modules.insert(0, sys.modules.get(reference.partition(":")[0]))
    elif inspect.isfunction(function):  # one definition can be closed over different values
        name = (
            function.__qualname__,
            function.__code__.co_firstlineno,
            function.__code__.co_code,
            repr((function.__code__.co_names, function.__defaults__, function.__kwdefaults__)),
            repr([c for c in function.__code__.co_consts if not inspect.iscode(c)]),
            repr(inspect.getclosurevars(function).nonlocals),
        )
    else:
        return None
    paths = [Path(getattr(module, "__file__", None) or "") for module in modules]
    if not paths[0].is_file():
        return None
    sources = [path.read_bytes().splitlines() for path in paths if path.is_file()]
    return hash_values(name, sources, settings.model_dump(exclude={"function", "when"}))


def _remove_unknown_ids(call: CallRecord, valid_ids: set[str]) -> CallRecord:
    if valid_ids.issuperset(call.documents):
        return call
    return replace(call, documents=(), labels=(), reply="", winner=None)


class FunctionRanker(Ranker):
    calls_function = True
    client: BackendClient

    def __init__(self, client: BackendClient, declared: PythonSettings) -> None:
        self.client, self._declared = client, declared
        self.min_snippet_count = 1 if declared.allow_subset else 2

    @override
    async def order_snippets(self, ranking_input: RankingInput) -> Ranking:
        ids, declared = ranking_input.ids, self._declared
        snippets = tuple(ranking_input.snippets)  # a probe's text is already in them
        request = Request(
            ranking_input.instructed_query,
            snippets,
            repeat=ranking_input.repeat,
            document_ids=tuple(ids),
        )
        call, result = await make_call(
            self.client, request, ranking_input.context, ranking_input.private_ids
        )
        output = (
            FunctionOutput(ids)
            if result.failure
            else _OUTPUT_ADAPTER.validate_json(result.reply.text)
        )
        self.client.connection.is_simulated |= output.is_simulated
        self.calls_adapter |= output.is_from_adapter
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
            if declared.latency_ms is not None:
                ranking.latency_ms = declared.latency_ms
        output = FunctionOutput(ids) if ranking.error else output
        ranking.set_order(output.ranking, output.scores)
        ranking.is_tied, ranking.returned_count = output.is_tied, output.returned_count
        return ranking
