"""Document text for reports. A result stores none, so it is reloaded under current eligibility."""

from collections.abc import Sequence
from functools import cached_property

from harness._utils.settings import FROM_PYTHON, iter_paths, validate_settings
from harness.analysis.records import QueryRecord, RunMetadata
from harness.core import InputError
from harness.data.dataset import Dataset, load_dataset
from harness.data.queries import Query
from harness.data.settings import DatasetSettings
from harness.data.snapshots import SnapshotStore


class DocumentLookup:
    def __init__(
        self, metadata: RunMetadata, records: Sequence[QueryRecord], dataset: Dataset | None = None
    ):
        self._metadata, self._records, self._loaded_dataset = metadata, records, dataset
        self._load_error: str | None = None

    @property
    def load_error(self) -> str | None:
        """Why no text can be shown at all."""
        return None if self._dataset else self._load_error

    def get_text(self, query: str, document: str) -> str | None:
        """The snippet, unless the query may no longer see the document."""
        dataset, query_record = self._dataset, self._queries.get(query)
        if not (dataset and query_record and document in dataset.corpus.texts):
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

    def get_query_text(self, record: QueryRecord) -> str | None:
        """A feed's history is not stored, so it is rebuilt. None if that is not possible."""
        if not self._metadata.feed:
            return record.text
        query = self._queries.get(record.id)
        return query.text if query else None

    def is_shareable(self, record: QueryRecord) -> bool:
        """False for a feed's user with `allow_external: false`, or who is no longer in the log."""
        if not self._metadata.feed:
            return True
        query = self._queries.get(record.id)
        return query is not None and not query.is_private

    @cached_property
    def _queries(self) -> dict[str, Query]:
        return {query.id: query for query in self._dataset.queries} if self._dataset else {}

    @cached_property
    def _dataset(self) -> Dataset | None:
        if self._loaded_dataset:
            return self._loaded_dataset
        raw_settings = self._metadata.experiment["dataset"]
        if FROM_PYTHON in str(raw_settings):
            self._load_error = "the data was given from Python, and is not saved with the result"
            return None
        document_ids = {
            d for r in self._records for e in r.entries.values() for d in e.ranking.order
        }
        settings = validate_settings(DatasetSettings, raw_settings)
        experiment = self._metadata.experiment
        tables = [experiment.get("candidates", {}), *experiment.get("systems", {}).values()]
        search_tables = [table for table in tables if "snapshot_directory" in table]
        try:
            dataset = load_dataset(
                settings, keep=document_ids, requires_corpus=not search_tables, reads_qrels=False
            )
            for table in search_tables:
                for hit in SnapshotStore(table, settings).load_hits(document_ids):
                    dataset.corpus.add_document(*hit)
            if not (dataset.corpus.has_file or dataset.corpus.access):
                raise InputError("the snapshots of its searches are not in snapshot_directory")
            return dataset
        except InputError as error:
            # The report may be shared, so directory names are removed from the message.
            self._load_error = str(error)
            for path in iter_paths(settings):
                self._load_error = self._load_error.replace(str(path), path.name)
            return None
