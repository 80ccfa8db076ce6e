"""Embedding models, in this process or behind a backend, and the encoder that stores vectors."""

import asyncio
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any, NamedTuple, Self, override

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt, model_validator

from harness._utils.concurrency import map_concurrently
from harness.backends.cache import CallCache
from harness.backends.call import CallContext, PlaceholderResult
from harness.backends.session import BackendClient
from harness.core import InputError, Request, Snippet
from harness.inference import embedding
from harness.inference.batch_queue import BatchQueue, InferenceJob, ModelRunner
from harness.inference.batching import Truncation, merge_truncations
from harness.inference.loading import LocalModelOptions
from harness.rankers.calls import add_round, make_call
from harness.rankers.protocols import IncompleteError, RankerMetadata
from harness.rankers.ranking import Ranking
from harness.rankers.settings import BuildContext

type Vectors = NDArray[np.float32]

_MEASURE_BATCH_SIZE = 2_000
_FAILURE_HINTS = {
    "timeout": "no vectors within timeout_s; raise it",
    "rejected": "(if a text is too long, lower snippet_words)",
}


class Prefixes(NamedTuple):
    query: str
    document: str


class EmbeddingModel(ABC):
    """In a dry run, a model returns None for the vectors that are not stored."""

    client: BackendClient | None = None
    similarity = "cosine"  # a `similarity_fn_name` of sentence-transformers

    @property
    @abstractmethod
    def slot_count(self) -> int: ...

    @property
    @abstractmethod
    def batch_size(self) -> int:
        """The most texts for one call of `encode_documents`."""

    @abstractmethod
    async def get_identity(self) -> str:
        """Returns all that determines a document's vector, apart from its text."""

    @abstractmethod
    async def encode_query(
        self, text: str, context: CallContext, repeat: int
    ) -> tuple[Vectors | None, Ranking]:
        """Returns a matrix of one row, and an empty ranking with its latency and cost."""

    @abstractmethod
    async def encode_documents(
        self, texts: list[str], context: CallContext, *, is_private: bool
    ) -> Vectors | None: ...

    def limit_batch_size(self, batch_size: int) -> None:  # noqa: B027
        """The encoder calls this after a larger batch was rejected."""

    async def expect_queries(self, texts: Sequence[str]) -> None:  # noqa: B027
        """Names the queries that will be encoded, so that they can be batched."""

    async def measure_truncation(
        self, texts: Sequence[str], private_texts: Collection[str]
    ) -> Truncation:
        return Truncation()

    def get_metadata(self, truncation: Truncation) -> RankerMetadata:
        return {}


def compute_similarities(similarity: str, vectors: Vectors, query: Vectors) -> Vectors:
    """For `cosine`, the vectors are already normalized."""
    scores: Vectors
    if similarity in ("cosine", "dot"):
        scores = np.vecdot(vectors, query)  # unlike a matrix product, it rounds each row alike
    else:
        scores = -np.linalg.norm(vectors - query, 1 if similarity == "manhattan" else 2, axis=1)
    return scores


def _normalize_rows(vectors: Any) -> Vectors:
    matrix = np.asarray(vectors, np.float32)
    norms: Vectors = np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
    return matrix / norms


def create_runner(options: LocalModelOptions, model: str, context: BuildContext) -> ModelRunner:
    store, is_service = context.session.cache.store, context.session.mode == "service"
    return ModelRunner(
        options.create_model_spec(model, context.base_directory),
        context.compute,
        store,
        is_service=is_service,
        stores_outputs=bool(store.path) or not is_service,  # in memory, it grows with each query
    )


class LocalModel(EmbeddingModel):
    """A sentence-transformers model. A configured prefix replaces the prompt that it declares."""

    def __init__(
        self, runner: ModelRunner, prefixes: Prefixes, private_queries: Container[str]
    ) -> None:
        self._runner, self._prefixes, self._private_queries = runner, prefixes, private_queries
        self._query_queue: BatchQueue | None = None
        self._document_prompt = ""

    @property
    @override
    def slot_count(self) -> int:
        return self._runner.compute.slot_count

    @property
    @override
    def batch_size(self) -> int:
        return self._runner.window_size

    @override
    def get_metadata(self, truncation: Truncation) -> RankerMetadata:
        return {"models": [self._runner.display_name], "truncation": truncation._asdict()}

    @override
    async def get_identity(self) -> str:
        await self._open_model()
        properties = self._runner.properties
        # The checkpoint's own dtype is absent from the key, as in format 1.
        dtype_suffix = f"\1{properties.placement.dtype}" if properties.is_converted else ""
        prompt_suffix = f"\0{self._document_prompt}" if properties.declares_prompts else ""
        norm_suffix = "" if self.similarity == "cosine" else "\2"  # the vectors keep their length
        suffixes = f"{dtype_suffix}{norm_suffix}{prompt_suffix}"
        return f"{self._runner.versioned_name}{suffixes}\n{self._prefixes.document}"

    @override
    async def expect_queries(self, texts: Sequence[str]) -> None:
        (await self._open_model()).expect_jobs(map(self._create_query_job, texts))

    @override
    async def encode_query(
        self, text: str, context: CallContext, repeat: int
    ) -> tuple[Vectors, Ranking]:
        queue = await self._open_model()
        vectors, latency_ms = await queue.submit_job(self._create_query_job(text))
        return self._scale_vectors(vectors), Ranking([], latency_ms=latency_ms)

    @override
    async def encode_documents(
        self, texts: list[str], context: CallContext, *, is_private: bool
    ) -> Vectors:
        await self._open_model()
        texts = [self._prefixes.document + text for text in texts]
        vectors = await self._runner.compute.run_job(
            embedding.encode_texts,
            *(self._runner.spec, self._document_prompt, False, texts),
            is_private=is_private,
        )
        return self._scale_vectors(vectors)

    @override
    async def measure_truncation(
        self, texts: Sequence[str], private_texts: Collection[str]
    ) -> Truncation:
        await self._open_model()

        async def measure_batch(batch: Sequence[str]) -> Truncation:
            return await self._runner.measure_truncation(
                embedding.measure_documents,
                *(batch, self._document_prompt, self._prefixes.document),
                is_private=any(text in private_texts for text in batch),
            )

        batches = list(batched(texts, _MEASURE_BATCH_SIZE, strict=False))
        return merge_truncations(await map_concurrently(batches, measure_batch, self.slot_count))

    def _scale_vectors(self, vectors: Any) -> Vectors:
        return _normalize_rows(vectors) if self.similarity == "cosine" else np.asarray(vectors)

    def _create_query_job(self, text: str) -> InferenceJob:
        prefixed_text, is_private = self._prefixes.query + text, text in self._private_queries
        return InferenceJob(prefixed_text, [prefixed_text], len(text), is_private)

    async def _open_model(self) -> BatchQueue:
        """Returns the queue of the model's queries."""
        await self._runner.open_model(embedding.load_properties, "sentence-transformers")
        if not self._query_queue:
            declared = self._runner.properties
            self.similarity = declared.similarity
            self._document_prompt = "" if self._prefixes.document else declared.document_prompt
            prompt = "" if self._prefixes.query else declared.query_prompt
            self._query_queue = self._runner.create_queue(embedding.encode_texts, prompt, True)
        return self._query_queue


class EndpointModel(EmbeddingModel):
    """An embeddings endpoint. Its tokenizer is unknown, so truncation is not measured."""

    client: BackendClient

    def __init__(
        self, client: BackendClient, prefixes: Prefixes, private_queries: Container[str]
    ) -> None:
        self._private_queries = private_queries
        self.client, self._connection, self._prefixes = client, client.connection, prefixes

    @property
    @override
    def slot_count(self) -> int:
        return self._connection.concurrency

    @property
    @override
    def batch_size(self) -> int:
        return self._connection.batch_sizes["embed"]

    @override
    def limit_batch_size(self, batch_size: int) -> None:
        """Applies to every system that uses this backend, for the rest of the session."""
        batch_size = min(batch_size, self.batch_size)
        self._connection.batch_sizes = {**self._connection.batch_sizes, "embed": batch_size}

    @override
    async def get_identity(self) -> str:
        return f"{self._connection.identity}\n{self._prefixes.document}"

    @override
    async def encode_query(
        self, text: str, context: CallContext, repeat: int
    ) -> tuple[Vectors | None, Ranking]:
        texts, is_private = [self._prefixes.query + text], text in self._private_queries
        return await self._request_vectors(texts, context, is_private=is_private, repeat=repeat)

    @override
    async def encode_documents(
        self, texts: list[str], context: CallContext, *, is_private: bool
    ) -> Vectors | None:
        texts = [self._prefixes.document + text for text in texts]
        vectors, _ = await self._request_vectors(texts, context, is_private=is_private)
        return vectors

    async def _request_vectors(
        self, texts: list[str], context: CallContext, *, is_private: bool = False, repeat: int = 0
    ) -> tuple[Vectors | None, Ranking]:
        snippets = tuple(Snippet(str(index), text) for index, text in enumerate(texts))
        request = Request("", snippets, job="embed", repeat=repeat, is_private=is_private)
        call, result = await make_call(self.client, request, context)
        add_round(ranking := Ranking([]), [call])
        if result.failure:
            cause = " ".join(filter(None, [call.reason, _FAILURE_HINTS.get(result.failure)]))
            raise IncompleteError(f"backend '{self._connection.name}': {cause}", ranking)
        if isinstance(result, PlaceholderResult):
            return None, ranking
        return _normalize_rows(result.reply.vectors), ranking


_LOOKUP_BATCH_SIZE = 16_384


class EncoderOptions(LocalModelOptions):
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    """The two-tower model, as a Hugging Face name or a directory."""
    backend: str | None = None
    """The backend of an embeddings endpoint, instead of a local `model`."""
    query_prefix: str = ""
    """Text to put before each query, for models such as E5. It replaces the prompt that a local
    model declares."""
    document_prefix: str = ""
    """Text to put before each document. It replaces the prompt that a local model declares."""
    exact_up_to: PositiveInt = 100_000
    """With more documents than this, the two-tower search is approximate and needs the extra `ann`.
    Its recall against exact search is then reported for 50 queries."""

    @model_validator(mode="after")
    def _validate_local_options(self) -> Self:
        for key in LocalModelOptions.model_fields:
            if self.backend and getattr(self, key):
                raise ValueError(f"{key} applies to a local model, not to backend '{self.backend}'")
        return self


def create_encoder(options: EncoderOptions, context: BuildContext) -> Encoder:
    prefixes = Prefixes(options.query_prefix, options.document_prefix)
    private_queries = {query.text for query in context.dataset.queries if query.is_private}
    model: EmbeddingModel
    if options.backend:
        model = EndpointModel(
            context.get_client(options.backend, "embed"), prefixes, private_queries
        )
    else:
        runner = create_runner(options, options.model, context)
        model = LocalModel(runner, prefixes, private_queries)
    return Encoder(options, model, context.session.cache)


class Encoder:
    """Encodes only the documents whose vectors are not stored, and stores each batch."""

    def __init__(self, options: EncoderOptions, model: EmbeddingModel, cache: CallCache) -> None:
        self.options, self.model, self.client = options, model, model.client
        self._cache, self._dimension = cache, 0
        self.has_placeholders = False  # a dry run met a document whose vector is not stored

    async def encode_query(
        self, text: str, context: CallContext, repeat: int = 0
    ) -> tuple[Vectors, Ranking]:
        """Returns the vector, and an empty ranking with its latency and cost."""
        vectors, ranking = await self.model.encode_query(text, context, repeat)
        if vectors is None or self.has_placeholders:
            return np.ones(self._dimension, np.float32), ranking
        self._check_dimension(len(vectors[0]))
        return vectors[0], ranking

    async def encode_documents(
        self, texts: Sequence[str], private_texts: Collection[str], context: CallContext
    ) -> Vectors:
        if private_texts and self.client and self.client.connection.is_external:
            raise InputError(
                f"backend '{self.client.connection.name}' is external, and some documents have "
                "allow_external: false. Use a local model, or set external = false if it is not"
            )
        matrix = np.empty((len(texts), 0), np.float32)
        for start in range(0, len(texts), _LOOKUP_BATCH_SIZE):
            chunk = texts[start : start + _LOOKUP_BATCH_SIZE]
            rows = await self._load_rows(chunk, private_texts, context)
            if not self.has_placeholders:
                self._check_dimension(*{len(row) // 4 for row in rows})
                vectors = np.frombuffer(b"".join(rows), "<f4").reshape(len(rows), -1)
                matrix = matrix if start else np.empty((len(texts), self._dimension), np.float32)
                matrix[start : start + len(rows)] = vectors
        if self.has_placeholders:
            matrix, self._dimension = np.ones((len(texts), 1), np.float32), 1
        return matrix

    async def _load_rows(
        self, texts: Sequence[str], private_texts: Collection[str], context: CallContext
    ) -> list[bytes]:
        identity, cache = await self.model.get_identity(), self._cache
        keys = [hashlib.sha256(f"{identity}\n{text}".encode()).digest() for text in texts]
        # Another system may be paying for some of the same texts right now.
        while event := next(filter(None, map(cache.pending_vectors.get, keys)), None):
            await event.wait()
        rows = cache.store.get_vectors(keys)
        missing = {
            key: text
            for key, text in zip(keys, texts, strict=True)
            if key not in rows and key not in cache.placeholder_vectors
        }
        cache.pending_vectors.update(dict.fromkeys(missing, finished := asyncio.Event()))
        try:
            rows |= await self._encode_missing(missing, private_texts, context)
        finally:
            for key in missing:
                del cache.pending_vectors[key]
            finished.set()
        self.has_placeholders |= not cache.placeholder_vectors.isdisjoint(keys)
        return [] if self.has_placeholders else [rows[key] for key in keys]

    async def _encode_missing(
        self, text_by_key: dict[bytes, str], private_texts: Collection[str], context: CallContext
    ) -> dict[bytes, bytes]:
        rows: dict[bytes, bytes] = {}
        errors: list[IncompleteError] = []
        is_text_rejected = False
        context = replace(context, is_cacheable=False)  # the vectors are stored instead

        async def encode_batch(keys: Sequence[bytes]) -> None:
            is_private = any(text_by_key[key] in private_texts for key in keys)
            texts = [text_by_key[key] for key in keys]
            vectors = await self.model.encode_documents(texts, context, is_private=is_private)
            if vectors is None:
                self._cache.placeholder_vectors.update(keys)
                return
            new_rows = {k: v.astype("<f4").tobytes() for k, v in zip(keys, vectors, strict=True)}
            self._cache.store.put_vectors(new_rows.items())
            rows.update(new_rows)

        async def encode_with_splitting(remaining: Sequence[bytes]) -> None:
            nonlocal is_text_rejected
            while remaining and not is_text_rejected:
                keys = remaining[: self.model.batch_size]
                try:
                    await encode_batch(keys)
                    remaining = remaining[len(keys) :]
                except IncompleteError as error:
                    is_rejected = error.ranking.calls[-1].outcome == "rejected"
                    if not (is_rejected and len(keys) > 1):
                        # Not raised yet: the other batches in flight are paid for.
                        is_text_rejected |= is_rejected
                        errors.append(error)
                        return
                    self.model.limit_batch_size((len(keys) + 1) // 2)

        sorted_keys = sorted(text_by_key, key=lambda key: len(text_by_key[key]))  # less padding
        batches = list(batched(sorted_keys, self.model.batch_size, strict=False))
        await map_concurrently(batches, encode_with_splitting, self.model.slot_count)
        if errors:
            raise errors[0]
        return rows

    def _check_dimension(self, *dimensions: int) -> None:
        self._dimension = self._dimension or dimensions[0]
        if set(dimensions) != {self._dimension}:
            raise InputError("the model's vectors differ in size from stored ones. Use --fresh")
