"""Document text for reports. A result stores none, so it is read again from the corpus and the
search engine, under current eligibility."""

import zlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from harness._utils.concurrency import run_blocking
from harness._utils.settings import has_python_source, iter_paths, validate_settings
from harness.analysis.records import QueryRecord, Run
from harness.core import PASSAGE_SEPARATOR, InputError, Outage, Snippet
from harness.data.dataset import Dataset
from harness.data.loading import load_corpus, load_texts
from harness.data.queries import Query
from harness.data.settings import DatasetSettings
from harness.data.snapshots import Hit, HitParser, SnapshotStore
from harness.pipeline.reading import CombinedReading, Reading, combine_readings
from harness.rankers.settings import CANDIDATES


def compute_text_checksums(run: Run, dataset: Dataset) -> dict[str, int]:
    """The CRC-32 of each ranked document's text, with the fields that any system reads. A document
    with `allow_external: false` has none."""
    names = sorted({field for name in run.systems for field in run.get_reading(name).fields})
    reading, corpus, checksums = Reading(fields=tuple(names)), dataset.corpus, {}
    for document in sorted(_list_ranked_ids(run)):
        if document in corpus.texts and not dataset.is_private(document):
            fields = reading.select_fields(corpus.fields.get(document, {}))
            text = Snippet(document, corpus.texts[document]).with_fields(fields).format_text()
            checksums[document] = zlib.crc32(text.encode(errors="surrogatepass"))
    return checksums


def _list_ranked_ids(run: Run) -> set[str]:
    return {d for r in run.all_records for e in r.entries.values() for d in e.ranking.order}


class DocumentLookup:
    def __init__(
        self,
        run: Run,
        dataset: Dataset | None = None,
        offline_reason: str | None = None,
    ):
        """Reads nothing until text is requested.

        Args:
            run: The run, with the queries for which text can be requested.
            dataset: The dataset of the run, if it is in memory.
            offline_reason: Why no search engine may be used. A result of a search then has no text.
        """
        self._run, self._loaded_dataset = run, dataset
        self.offline_reason = offline_reason
        self._search_tables = {n: t for n, t in run.tables.items() if "snapshot_directory" in t}
        self.has_unchecked_text = bool(self._search_tables and offline_reason)
        self._dataset_error: str | None = None

    @cached_property
    def load_error(self) -> str | None:
        """Why no text can be shown at all."""
        if not (dataset := self._dataset):
            return self._dataset_error
        if not self._search_tables:
            return None if dataset.corpus.has_file else "the dataset has no corpus"
        if self.offline_reason:
            return f"it was not compared with the search engine's, since {self.offline_reason}"
        try:
            if not self._loaded_dataset:
                run_blocking(self._add_search_results(dataset))
        except (InputError, Outage) as error:
            return f"the searches could not be repeated: {error}"
        return None

    def select_queries(self, records: list[QueryRecord]) -> DocumentLookup:
        """Returns a lookup that loads, and searches for, only the documents of `records`."""
        run = replace(self._run, records=records, unanswerable_records=[])
        return DocumentLookup(run, self._loaded_dataset, self.offline_reason)

    def reload_documents(self) -> DocumentLookup:
        """Returns a lookup that reads the files again, unless the data was given from Python."""
        dataset = self._loaded_dataset if has_python_source(self._run.dataset_table) else None
        return DocumentLookup(self._run, dataset, self.offline_reason)

    def get_text(self, query: str, document: str) -> str | None:
        """The snippet, unless the query may no longer see the document."""
        dataset, query_record = self._dataset, self._queries.get(query)
        if self.load_error or not (dataset and query_record and document in dataset.corpus.texts):
            return None
        if not dataset.is_eligible(query_record, document):
            return None
        return dataset.get_snippets(query_record, [document])[0].text

    def get_shareable_text(self, query: str, document: str) -> str | None:
        """Like `get_text`, but None for a document with `allow_external: false`."""
        text = self.get_text(query, document)
        return (
            None
            if text is None or not self._dataset or self._dataset.is_private(document)
            else text
        )

    def get_snippet(self, query: str, passage_id: str, system: str) -> Snippet | None:
        """What `system` reads under `passage_id`, which is in a call's `documents`. None if
        `get_text` is None for its document."""
        document, reading = self.get_document_id(passage_id, system), self._run.get_reading(system)
        if self.get_text(query, document) is None or not (dataset := self._dataset):
            return None
        [source] = dataset.get_snippets(self._queries[query], [document], reading.source_words)
        fields = dataset.corpus.fields.get(document, {})
        snippets = reading.read_document(self._queries[query].text, source, fields)
        return next((snippet for snippet in snippets if snippet.id == passage_id), None)

    def get_document_id(self, passage_id: str, system: str) -> str:
        has_passages = self._run.get_reading(system).passages == "all"
        return passage_id.partition(PASSAGE_SEPARATOR)[0] if has_passages else passage_id

    def get_grading_text(self, query: str, document: str) -> str | None:
        """Like `get_shareable_text`, with every passage and field that any system reads."""
        if self.get_shareable_text(query, document) is None or not (dataset := self._dataset):
            return None
        passages, fields = self._reading.read_document(dataset, self._queries[query], document)
        return Snippet(document, " […] ".join(passages)).with_fields(fields).format_text()

    def get_grading_query(self, record: QueryRecord) -> str | None:
        """Like `get_query_text`, with every system's instruction."""
        text, instruction = (
            self.get_query_text(record),
            self._reading.render_instruction(record.fields),
        )
        return f"{text} | instruction: {instruction}" if instruction else text

    def get_query_text(self, record: QueryRecord) -> str | None:
        """A feed's history is not stored, so it is rebuilt. None if that is not possible."""
        if not self._run.feed:
            return record.text
        query = self._queries.get(record.id)
        return query.text if query else None

    def is_shareable(self, record: QueryRecord) -> bool:
        """False for a feed's user with `allow_external: false`, or who is no longer in the log."""
        if not self._run.feed:
            return True
        query = self._queries.get(record.id)
        return query is not None and not query.is_private

    def check_verifiable(self) -> None:
        """Raises InputError if `explain_text_omission` could miss a change since the run."""
        run, dataset = self._run, self._dataset
        assert dataset
        if dataset.feed and dataset.feed.log_hash != run.hashes["interactions"]:
            cause = "the interaction log changed after the run"
        elif run.text_checksums is not None and not dataset.feed:  # a history quotes other items
            return
        elif self._search_tables and run.text_checksums is None:
            cause = "the result has no checksums of the search engine's text"
        elif dataset.corpus.table.compute_hash() != run.hashes["corpus"]:
            cause = "the corpus changed after the run"
        else:
            return
        raise InputError(f"{cause}. Run the experiment again, which reuses the stored calls")

    def was_shareable(self, document: str) -> bool:
        """Whether the document had text and allowed external use at the time of the run."""
        return document in self._run_checksums

    def has_restricted_source(self, record: QueryRecord) -> bool:
        """Whether the query was generated from a document that is now gone or restricted."""
        source, dataset = self._source_ids.get(record.id), self._dataset
        if not (source and dataset):
            return False
        is_open = source in dataset.corpus.access and not dataset.is_private(source)
        return not (is_open and dataset.is_eligible(self._queries[record.id], source))

    def explain_text_omission(self, query: str, document: str) -> str | None:
        """Why a document's text may not leave with the score that the run gave it, if so."""
        if self.get_text(query, document) is None:
            return "removed or no longer eligible"
        if not (self.was_shareable(document) and document in self._current_checksums):
            return "restricted by allow_external: false"
        is_changed = self._run_checksums[document] != self._current_checksums[document]
        return "changed after the run" if is_changed else None

    def get_scored_text(self, record: QueryRecord, document: str, system: str) -> str:
        """The passage and the fields that `system` scored. With `passages = "all"`, the score is
        the whole document's. Call it only if `explain_text_omission` returns None."""
        reading, dataset = self._run.get_reading(system), self._dataset
        assert dataset
        [source] = dataset.get_snippets(self._queries[record.id], [document], reading.source_words)
        text, fields = source.text, reading.select_fields(dataset.corpus.fields.get(document, {}))
        if reading.passages != "all":
            [text] = reading.select_passages(self.get_query_text(record) or "", text)
        return source.with_text(text).with_fields(fields).format_text()

    @cached_property
    def _source_ids(self) -> dict[str, str]:
        generation = self._run.generation
        return {query.id: query.source_id for query in generation.queries} if generation else {}

    @cached_property
    def _current_checksums(self) -> dict[str, int]:
        return compute_text_checksums(self._run, self._dataset) if self._dataset else {}

    @property
    def _run_checksums(self) -> dict[str, int]:
        stored = self._run.text_checksums
        return self._current_checksums if stored is None else stored

    @cached_property
    def _reading(self) -> CombinedReading:
        run = self._run
        return combine_readings(
            run.dataset_table["snippet_words"], map(run.get_reading, run.systems)
        )

    @cached_property
    def _queries(self) -> dict[str, Query]:
        return {query.id: query for query in self._dataset.queries} if self._dataset else {}

    @cached_property
    def _dataset(self) -> Dataset | None:
        if self._loaded_dataset:
            return self._loaded_dataset
        raw_settings = self._run.dataset_table
        if has_python_source(raw_settings):
            self._dataset_error = "the data was given from Python, and is not saved with the result"
            return None
        settings = validate_settings(DatasetSettings, raw_settings)
        try:
            document_ids = _list_ranked_ids(self._run)
            if generation := self._run.generation:
                queries = [query.as_query() for query in generation.queries]
                return replace(load_corpus(settings, document_ids), queries=queries)
            return load_texts(settings, document_ids)
        except InputError as error:
            # The report may be shared, so directory names are removed from the message.
            self._dataset_error = str(error)
            for path in iter_paths(settings):
                self._dataset_error = self._dataset_error.replace(str(path), path.name)
            return None

    async def _add_search_results(self, dataset: Dataset) -> None:
        """Repeats the searches. The text in a snapshot may have been withdrawn, and is not read."""
        first_texts: dict[str, tuple[int, str]] = {}
        hits: list[Hit] = []
        for name, table in self._search_tables.items():
            hits += await self._fetch_hits(name, table, dataset, first_texts)
        for hit in hits:
            dataset.corpus.add_document(hit.id, hit.access, hit.text, hit.fields, hit.parent)

    async def _fetch_hits(
        self,
        name: str,
        table: dict[str, Any],
        dataset: Dataset,
        first_texts: dict[str, tuple[int, str]],
    ) -> list[Hit]:
        from harness.rankers.retrieval.search import (
            SearchClient,  # these load httpx
            SearchOptions,
        )

        # Only a search that has run on this machine is repeated, and not that of a shared result.
        if SnapshotStore(table, dataset.settings).is_empty():
            raise InputError(f"'{name}' has no snapshots in snapshot_directory")
        options = validate_settings(
            SearchOptions, {key: table[key] for key in SearchOptions.model_fields if key in table}
        )
        base_directory = Path(self._run.systems[name].base_directory or ".")
        engine = options.build_engine(dataset.settings, base_directory)
        client = SearchClient(engine, HitParser(name, dataset, engine.column_mapping, first_texts))
        depth, hits = table["depth"] or self._run.tables[CANDIDATES]["depth"], []
        try:
            for record in self._run.all_records:
                query, entry = self._queries.get(record.id), record.entries.get(name)
                if query and entry and query.is_readable(is_external=True):
                    hits += (await client.fetch_snapshot(query, depth, entry.ranking.order)).hits
        finally:
            await engine.close_client()
        return hits
