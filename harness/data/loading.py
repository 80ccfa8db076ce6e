"""Loads a `Dataset`: locates its tables, reads them, and checks them against each other."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from harness._utils.imports import get_bundled_path, import_optional
from harness._utils.values import describe_id_mismatch
from harness.core import InputError
from harness.data.bundles import DatasetTables, is_sorted_by_grade, read_bundle
from harness.data.column_mapping import check_mapped_names, check_mapping_keys
from harness.data.corpus import DOCUMENTS, NO_DOCUMENTS, Corpus
from harness.data.dataset import Dataset
from harness.data.qrels import QRELS, Qrels, read_judgments
from harness.data.queries import QUERIES, Query, read_queries_or_log
from harness.data.readers import Source, Table, TableSchema
from harness.data.runs import RUN
from harness.data.settings import DEFAULT_SPLIT, DatasetSettings
from harness.data.shadow_log import ShadowLogReader, match_query_ids

_NO_QUERIES: list[dict[str, Any]] = []  # the source of the queries table beside a shadow log


def load_dataset(
    settings: DatasetSettings,
    runs: Mapping[str, Source | None] | None = None,
    *,
    keep: Collection[str] | None = None,
    limit: int | None = None,
    seed: int = 0,
    holdout: bool = False,
    keep_unjudged: bool = False,
    keep_unanswerable: bool = False,
    exempt_columns: Collection[str] = (),
) -> Dataset:
    """Reads a dataset and applies eligibility to its judgments. The corpus may be absent, since a
    search engine can supply the documents: see `Dataset.require_corpus`.

    Args:
        settings: The `[dataset]` table.
        runs: Run sources by system name. None selects the run of a one-file dataset, if any; or,
            of a shadow log, first the input orders and then the reranked ones.
            Without `runs`, as for a saved result, `split` and `columns` are not checked.
        keep: If set, only the text of these documents and of those in `runs` is kept in memory.
        limit: The size of a random sample of the queries.
        seed: The seed of that sample.
        holdout: Load the held-out queries instead of the others.
        keep_unjudged: Keep the queries that have no judgment. Without qrels, all are kept.
        keep_unanswerable: Keep the queries with `answerable: false`.
        exempt_columns: The keys of `columns` that may apply only to a search engine's hits.
    """
    if runs is not None:
        _check_split(settings)
    if settings.is_feed:
        from harness.data.feeds.loading import load_feed  # loads pandas

        dataset = load_feed(settings, limit, seed, holdout)
        _check_run_ids(dataset.corpus, _read_runs(dataset, runs or {}))
        if runs is not None:
            _check_columns(dataset)
        return dataset
    tables = find_tables(settings, ("qrels", "corpus"))
    dataset, judgments = _read_queries(
        settings, tables, limit, seed, keep_unjudged, keep_unanswerable, holdout
    )
    if dataset.shadow_log:
        dataset.require_corpus()
        logged_names = [name for name, source in (runs or {}).items() if source is None]
        runs = runs and {name: runs[name] for name in runs if name not in logged_names}
        if logged_names:
            logged_ids = dataset.shadow_log.read_requests(dataset.queries)
            keep = None if keep is None else logged_ids.union(keep)
    ids_by_file = _read_runs(dataset, _resolve_bundled_run(dataset, tables, runs or {}, judgments))
    corpus = dataset.corpus
    if corpus.has_file:
        retained_ids = None if keep is None else set(keep).union(*ids_by_file.values())
        # Without its run file, the first stage searches the whole corpus.
        corpus.load_documents(retained_ids if len(dataset.runs) == len(runs or {}) else None)
        _check_run_ids(corpus, ids_by_file)
    if dataset.shadow_log and logged_names:
        logged_runs = dataset.shadow_log.create_runs(dataset.queries, corpus, dataset.counts)
        dataset.runs.update(zip(logged_names, logged_runs, strict=True))
    if runs is not None:
        _check_columns(dataset, exempt_columns)
    if corpus.has_file:
        _check_judged_ids(dataset, judgments)
    dataset.set_judgments(judgments)
    return dataset


def load_corpus(
    settings: DatasetSettings,
    keep: Collection[str] | None = None,
    exempt_columns: Collection[str] = DOCUMENTS.columns,
) -> Dataset:
    """Reads a dataset without its queries and judgments, for generated queries.

    Args:
        settings: The `[dataset]` table.
        keep: If set, only the text of these documents is kept in memory.
        exempt_columns: The keys of `columns` that the corpus need not have.
    """
    path = settings.path
    is_bundle = path is not None and not (isinstance(path, Path) and path.is_dir())
    empty_tables: dict[str, Any] = {} if is_bundle else {"queries": [], "qrels": ([],)}
    tables = find_tables(settings.model_copy(update=empty_tables), ("qrels",))
    rules, parents = settings.build_rules(), {**tables.parents}
    corpus = Corpus(tables.corpus, rules, settings.text_fields, settings.parent_field, parents)
    corpus.load_documents(keep)
    check_mapped_names(settings.columns, [corpus.table], exempt_columns)
    return Dataset(settings, corpus, [])


def load_texts(settings: DatasetSettings, document_ids: Collection[str]) -> Dataset:
    """Reads the queries, all restrictions and the text of `document_ids`, without the qrels."""
    settings = settings.model_copy(update={"holdout": 0})  # the result's records select queries
    if settings.is_feed:
        return load_dataset(settings)
    tables = find_tables(settings, ("qrels", "corpus"))
    dataset, _ = _read_queries(settings, tables._replace(qrels=[]), keep_unanswerable=True)
    if dataset.corpus.has_file:
        dataset.corpus.load_documents(set(document_ids))
    return dataset


def _read_queries(
    settings: DatasetSettings,
    tables: DatasetTables,
    limit: int | None = None,
    seed: int = 0,
    keep_unjudged: bool = False,
    keep_unanswerable: bool = False,
    holdout: bool = False,
) -> tuple[Dataset, Qrels]:
    """Returns a dataset whose corpus is not read yet, and the judgments of all known queries."""
    rules = settings.build_rules()
    log = ShadowLogReader(settings, rules) if settings.shadow_log else None
    queries = log.read_queries() if log else read_queries_or_log(tables.queries, rules)
    all_judgments, _, model_labelled = read_judgments(tables.qrels, settings.grade_map)
    if log and all_judgments:
        _rename_judged_queries(queries, tables.queries, settings, all_judgments, model_labelled)
    judgments = {q.id: all_judgments[q.id] for q in queries if q.id in all_judgments}
    # Traffic need not have any query that the corpus's own directory judges.
    if tables.qrels and not judgments and not (log and keep_unjudged and not settings.qrels):
        query_side = (log or tables.queries).name, [query.id for query in queries]
        judged_side = tables.qrels[0].name, all_judgments
        raise InputError(describe_id_mismatch("query", query_side, judged_side))
    keep_unjudged = keep_unjudged or not tables.qrels
    kept_queries = [q for q in queries if q.id in judgments or keep_unjudged or not q.is_answerable]
    unjudged_count = len(queries) - len(kept_queries)
    unanswerable_count = sum(not query.is_answerable for query in queries)
    kept_queries = [query for query in kept_queries if query.is_answerable or keep_unanswerable]
    if settings.exclude_self:
        kept_queries = [query.exclude_documents([query.id]) for query in kept_queries]
    dataset = Dataset(
        settings,
        Corpus(
            tables.corpus, rules, settings.text_fields, settings.parent_field, {**tables.parents}
        ),
        [],
        model_labelled=model_labelled,
        qrels=tables.qrels,
        other_tables=[tables.queries],
        shadow_log=log,
        is_holdout=holdout,
    )
    dataset.select_queries(kept_queries, limit, seed)
    dataset.counts["unjudged_queries"] = unjudged_count
    if log:
        dataset.counts["logged_requests"] = log.traffic.request_count
        dataset.counts["unusable_log_lines"] = log.unusable_count
    if unanswerable_count:
        dataset.counts["unanswerable_queries"] = unanswerable_count
        if not dataset.answerable_queries:
            raise InputError(f"{tables.queries.name}: every selected query has answerable: false")
    dataset.counts["judged_queries_without_text"] = len(all_judgments) - len(judgments)
    return dataset, judgments


def _rename_judged_queries(
    queries: Sequence[Query],
    listed_table: Table,
    settings: DatasetSettings,
    judgments: Qrels,
    model_labelled: dict[str, list[str]],
) -> None:
    """Moves `judgments` and `model_labelled` to the ids of a shadow log's `queries`."""
    has_table = listed_table.source is not _NO_QUERIES
    listed = read_queries_or_log(listed_table, settings.build_rules()) if has_table else []
    grades_by_id, labelled_by_id = dict(judgments), dict(model_labelled)
    aliases = match_query_ids(queries, listed)
    for alias in chain.from_iterable(aliases.values()):
        judgments.pop(alias, None)
        model_labelled.pop(alias, None)
    for query_id, ids in aliases.items():
        if grades := {d: g for i in ids for d, g in grades_by_id.get(i, {}).items()}:
            judgments[query_id] = grades
        if documents := {d: None for i in ids for d in labelled_by_id.get(i, ())}:
            model_labelled[query_id] = list(documents)


def _resolve_bundled_run(
    dataset: Dataset, tables: DatasetTables, runs: Mapping[str, Source | None], judgments: Qrels
) -> dict[str, Source | Table | None]:
    """Replaces None in `runs` with the run of a one-file dataset. A file order that reveals the
    grades is no run, so it only restricts each query's pool."""
    run = tables.run
    uses_file_order = any(source is None for source in runs.values())
    parent_order = {
        query: [tables.parents.get(d, d) for d in ids] for query, ids in tables.file_order.items()
    }
    if uses_file_order and (
        is_sorted_by_grade(parent_order, judgments)
        or is_sorted_by_grade(tables.file_order, tables.chunk_grades)
    ):
        run = tables.stated_run
        if not run:
            file_order = tables.file_order
            dataset.queries = [q.restrict_pool(file_order.get(q.id, ())) for q in dataset.queries]
            dataset.counts["grade_sorted_queries"] = len(dataset.queries)
    return {name: run if source is None else source for name, source in runs.items()}


def _read_runs(dataset: Dataset, runs: Mapping[str, Source | Table | None]) -> dict[str, set[str]]:
    """Fills `dataset.runs`, and returns the document ids in each file."""
    query_ids = {query.id for query in dataset.queries}
    ids_by_file: dict[str, set[str]] = {}
    for name, source in runs.items():
        if source is None:
            continue
        from harness.data.run_reader import read_run

        table = source if isinstance(source, Table) else dataset.settings.create_table(source, RUN)
        dataset.other_tables.append(table)
        dataset.runs[name] = run = {q: ranking for q, ranking in read_run(table) if q in query_ids}
        if not run:
            other_side = "judgments" if dataset.qrels else "queries"
            raise InputError(f"{table.name}: it has no query in common with the {other_side}")
        ids_by_file.setdefault(table.name, set()).update(*(ranking.ids for ranking in run.values()))
    return ids_by_file


def _check_run_ids(corpus: Corpus, ids_by_file: Mapping[str, set[str]]) -> None:
    for file_name, documents in ids_by_file.items():
        if missing_ids := documents - corpus.access.keys():
            raise InputError(
                f"{file_name}: the candidate '{min(missing_ids)}' is not in {corpus.table.name} "
                f"({len(missing_ids)} missing in total)"
            )


def _check_judged_ids(dataset: Dataset, judgments: Qrels) -> None:
    corpus = dataset.corpus
    known_ids = dict.fromkeys(corpus.parents.values()) or corpus.access
    if judgments and known_ids.keys().isdisjoint(chain.from_iterable(judgments.values())):
        judged_side = dataset.qrels[0].name, next(iter(judgments.values()))
        raise dataset.settings.create_id_mismatch_error(judged_side, (corpus.table.name, known_ids))


def _check_columns(dataset: Dataset, exempt_columns: Collection[str] = ()) -> None:
    """Checks `columns` against the tables that were read, and the tables of the audit."""
    settings = dataset.settings
    if not settings.columns:
        return
    audit_tables = [settings.create_table(source, QRELS) for source in settings.audit_qrels]
    for table in audit_tables:
        next(table.iter_frames())  # resolves its header
    tables = [*audit_tables, *dataset.qrels, dataset.corpus.table, *dataset.other_tables]
    check_mapped_names(settings.columns, tables, exempt_columns)


def find_tables(settings: DatasetSettings, optional_keys: Container[str] = ()) -> DatasetTables:
    """Locates the tables. Only a one-file dataset is read at this point.

    Args:
        settings: The `[dataset]` table.
        optional_keys: The keys among `corpus` and `qrels` that may be absent. An absent corpus is
            a table whose source is `NO_DOCUMENTS`.
    """
    column_mapping = settings.columns
    check_mapping_keys(column_mapping)
    if settings.name and settings.path is not None:
        raise InputError("dataset: name and path are mutually exclusive")
    path = get_bundled_path("datasets") / "portal" if settings.name == "portal" else settings.path
    additional_qrels = [settings.create_table(source, QRELS) for source in settings.more_qrels]
    qrels = [settings.create_table(source, QRELS) for source in settings.qrels]
    sources: dict[str, Source] = {}
    if isinstance(path, Path) and path.is_dir():
        explicit_sources = {
            "corpus": settings.corpus,
            "queries": settings.queries,
            "qrels": qrels or None,
        }
        sources = _find_directory_files(
            path, settings.split, [key for key in explicit_sources if explicit_sources[key] is None]
        )
    elif path is not None:
        if settings.corpus is not None or settings.queries is not None:
            raise InputError(
                f"dataset.path: {path} is not a directory, so corpus and queries cannot be set"
            )
        tables = read_bundle(path, settings)
        if not (qrels or tables.qrels or "qrels" in optional_keys):
            raise InputError(
                f"{tables.queries.name}: it has no grades; add qrels = ... For a workbook "
                "with a sheet for each table, name it under corpus, queries and qrels"
            )
        return tables._replace(qrels=(qrels or tables.qrels) + additional_qrels)
    elif settings.name:
        sources = _load_ir_dataset(settings.name)

    def create_table(key: str, schema: TableSchema, source: Source | None = None) -> Table:
        if source is None and key not in sources:
            raise settings.create_missing_table_error(key)
        if source is None and settings.name:  # bundled files are UTF-8, whatever `encoding` is
            return Table(sources[key], schema, column_mapping)
        return settings.create_table(sources[key] if source is None else source, schema)

    if "corpus" in optional_keys:
        sources.setdefault("corpus", NO_DOCUMENTS)
    if settings.shadow_log:
        sources.setdefault("queries", _NO_QUERIES)
    has_splits = isinstance(path, Path) and (path / "qrels").is_dir()
    requires_qrels = "qrels" in sources or has_splits or "qrels" not in optional_keys
    return DatasetTables(
        create_table("corpus", DOCUMENTS, settings.corpus),
        create_table("queries", QUERIES, settings.queries),
        (qrels or ([create_table("qrels", QRELS)] if requires_qrels else [])) + additional_qrels,
    )


def _check_split(settings: DatasetSettings) -> None:
    """Refuses a `split` that selects no file, because other judgments would be read instead."""
    path, split = settings.path, settings.split
    if split.lower() == DEFAULT_SPLIT:
        return
    if settings.qrels:
        reason = "qrels names the judgments"
    elif not (isinstance(path, Path) and path.is_dir()):
        reason = "path is not a directory"
    elif not _find_directory_files(path, split, ["qrels"]):
        reason = f"{path} has no qrels file qrels/{split}.*"
    else:
        return
    raise InputError(
        f"dataset.split: '{split}' selects nothing, because {reason}. Remove split, and name the "
        "file or the dataset of that split"
    )


def _find_directory_files(directory: Path, split: str, keys: list[str]) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    files = sorted(f for f in (*directory.glob("*"), *directory.glob("qrels/*")) if f.is_file())
    for key in keys:
        stems = [f"qrels/{split}".lower() if key == "qrels" else key]
        if key == "qrels" and split.lower() == DEFAULT_SPLIT:
            stems.append(key)
        matches = [
            f for f in files if f.relative_to(directory).as_posix().lower().split(".")[0] in stems
        ]
        if len(matches) > 1:
            raise InputError(
                f"{directory}: both {matches[0].name} and {matches[1].name} could be the {key}. "
                f'Choose with {key} = "..." under [dataset]'
            )
        if matches:
            sources[key] = matches[0]
    return sources


@dataclass
class _ReiterableRows:
    """Rows of ir_datasets, which a `Table` may iterate over more than once."""

    create_iterator: Callable[[], Iterable[Any]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.create_iterator())


def _load_ir_dataset(name: str) -> dict[str, Source]:
    try:
        dataset = import_optional("ir_datasets", "ir-datasets").load(name)
    except KeyError:
        raise InputError(f"dataset.name: '{name}' is neither 'portal' nor in ir_datasets") from None
    parts = {"corpus": "docs", "queries": "queries", "qrels": "qrels"}
    return {
        key: _ReiterableRows(getattr(dataset, f"{part}_iter"))
        for key, part in parts.items()
        if getattr(dataset, f"has_{part}")()
    }
