"""The vectors of a two-tower system's queries and documents."""

import asyncio
import hashlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import batched
from typing import Self

import numpy as np
from pydantic import PositiveInt, model_validator

from harness._utils.concurrency import map_concurrently
from harness.backends.cache import CallCache
from harness.backends.call import CallContext
from harness.core import InputError
from harness.inference.loading import LocalModelOptions
from harness.rankers.embedding import (
    EmbeddingModel,
    EndpointModel,
    LocalModel,
    Prefixes,
    Vectors,
    create_runner,
)
from harness.rankers.protocols import IncompleteError
from harness.rankers.ranking import Ranking
from harness.rankers.settings import BuildContext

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
