"""The `[candidates]` table of a run file or of a search of the corpus file.

They share one set of keys, so that changing `retriever` needs no other edit.
"""

from typing import Self, override

from pydantic import model_validator

from harness._utils.settings import Location
from harness.data.readers import Source
from harness.rankers.encoder import EncoderOptions, create_encoder
from harness.rankers.protocols import Retriever
from harness.rankers.retrieval.dense import DenseRetriever
from harness.rankers.retrieval.hybrid import HybridRetriever
from harness.rankers.retrieval.lexical import Bm25Options, Bm25Retriever
from harness.rankers.retrieval.popularity import PopularityScorer
from harness.rankers.retrieval.run_file import RunFileRetriever
from harness.rankers.settings import BuildContext, CandidatesSettings


class FirstStageSettings(CandidatesSettings, Bm25Options, EncoderOptions):
    """A run file, or a search of the corpus. `bm25` reads whole documents, and `hybrid` is the
    reciprocal rank fusion of `bm25` and `two-tower`, with k = 60."""

    run: Location | None = None
    """A run file from your own first stage, instead of a `retriever`. Only the documents that run
    files name are then held in memory."""

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if self.retriever and self.run is not None:
            raise ValueError("set retriever or run, not both")
        return self

    @property
    def searches_corpus(self) -> bool:
        return bool(self.retriever)

    @override
    def list_run_files(self) -> list[Source | None]:
        return [] if self.retriever else [self.run]

    @override
    def build_retriever(self, context: BuildContext) -> Retriever:
        kind = self.get_kind(context.dataset)
        if kind == "run":
            return RunFileRetriever(context.name, context.dataset)
        if kind == "popularity":
            return PopularityScorer(context.dataset, self.window_days)
        if kind == "bm25":
            return Bm25Retriever(self, context)
        dense = DenseRetriever(create_encoder(self, context), context)
        return HybridRetriever(Bm25Retriever(self, context), dense) if kind == "hybrid" else dense
