"""Builds stages from their settings, for experiments and services alike."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from harness.core import InputError
from harness.data.dataset import Dataset
from harness.pipeline.reading import Reading, is_grade_field, parse_instruction
from harness.pipeline.stage import Stage
from harness.rankers.protocols import Ranker, Retriever
from harness.rankers.settings import (
    CANDIDATES,
    BuildContext,
    CandidatesSettings,
    NodeSettings,
    ReadingSettings,
    SystemSettings,
    load_function,
)

type Systems = Mapping[str, NodeSettings]  # a service has only its rerankers' settings


def build_stages(systems: Systems, names: Iterable[str], context: BuildContext) -> dict[str, Stage]:
    """Raises InputError for all that can be refused, before any call is paid for.

    Args:
        systems: The settings, by name.
        names: The systems to build. They include the dependencies that `systems` has.
        context: What all of them share.
    """
    stages = {}
    for name in names:
        try:
            stages[name] = _build_stage(systems, name, context)
        except InputError as error:
            table = name if name == CANDIDATES else f"systems.{name}"
            raise InputError(f"{table}: {error}" if name else str(error)) from None
    for stage in stages.values():
        stage.previous = stages.get(stage.after) if stage.after else None
    return stages


def list_upstream(systems: Systems, name: str) -> list[str]:
    """A system's transitive dependencies, nearest first, without `candidates`."""
    names = [name]
    for current in names:
        dependencies = systems[current].dependencies if current in systems else ()
        names += [d for d in dict.fromkeys(dependencies) if d not in (CANDIDATES, *names)]
    return names[1:]


def sort_stages(systems: Systems, name: str) -> list[str]:
    """The order in which one query runs a system and its dependencies.

    `after` precedes the other dependencies, so no fallback order waits for a later stage's feature.
    """
    order: list[str] = []

    def add_stage(stage: str) -> None:
        if stage in systems and stage not in order:
            for dependency in systems[stage].dependencies:
                add_stage(dependency)
            order.append(stage)

    add_stage(name)
    return order


def _build_stage(systems: Systems, name: str, context: BuildContext) -> Stage:
    settings, upstream = systems[name], list_upstream(systems, name)
    dependencies = {n: systems[n] for n in (*upstream, CANDIDATES) if n in systems}
    context = replace(context, name=name, upstream=dependencies)
    retriever, ranker = _build_retriever(systems, context), settings.build_ranker(context)
    reading = _build_reading(settings, ranker, context.dataset)
    if isinstance(settings, CandidatesSettings):
        return Stage(name, settings.get_kind(context.dataset), retriever, ranker, reading=reading)
    assert isinstance(settings, SystemSettings)
    if ranker and context.has_cutoff:
        ranker.min_snippet_count = 1
    if settings.deadline_ms and ranker and ranker.client and ranker.client.connection.is_batch:
        raise InputError("deadline_ms needs latency, which a backend with batch = true lacks")
    return Stage(
        name,
        settings.kind,
        retriever,
        ranker,
        after=None if retriever else settings.after,
        depth=settings.depth,
        deadline_ms=settings.deadline_ms,
        predicate=load_function(settings.when, context.base_directory) if settings.when else None,
        skips_empty_query=bool(
            context.dataset.has_history_queries and ranker and ranker.reads_query
        ),
        upstream=upstream,
        reading=reading,
        is_dry_run=context.session.mode == "dry_run",
    )


def _build_reading(settings: NodeSettings, ranker: Ranker | None, dataset: Dataset) -> Reading:
    default_words = dataset.settings.snippet_words
    if not (ranker and isinstance(settings, ReadingSettings)):
        return Reading(default_words)
    if settings.passages == "all" and not ranker.gives_scores:
        raise InputError(
            "passages 'all' needs a system that gives scores. Use passages 'lexical' or, for an "
            "llm, strategy 'groupwise' or 'pointwise'"
        )
    if parse_instruction(settings.instruction) and not ranker.reads_instruction:
        raise InputError(f"instruction needs a model, and kind '{settings.kind}' has none")
    if name := next((name for name in settings.fields if is_grade_field(name, dataset)), None):
        raise InputError(
            f"fields: '{name}' is the name of a grade, which no system may read. If it is an "
            "ordinary field, rename it"
        )
    words = settings.snippet_words or default_words
    return Reading(words, settings.passages, settings.fields, settings.instruction)


def _build_retriever(systems: Systems, context: BuildContext) -> Retriever | None:
    """In a feed, popularity answers the users for whom a text retriever has no query."""
    settings = systems[context.name]
    retriever = settings.build_retriever(context)
    if not (retriever and retriever.reads_query and context.dataset.feed):
        return retriever
    from harness.rankers.retrieval.popularity import PopularityFallback, PopularityScorer

    candidates, client = systems[CANDIDATES], retriever.client
    assert isinstance(candidates, CandidatesSettings)
    return PopularityFallback(
        retriever,
        PopularityScorer(context.dataset, candidates.window_days),
        is_external=settings.searches_engine or bool(client and client.connection.is_external),
    )
