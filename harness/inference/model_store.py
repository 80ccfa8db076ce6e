"""Keeps a local model's outputs in the call store, apart for each revision of its weights.
Nothing here imports torch, so a run whose outputs are all stored loads no model.

Scores, vectors and latencies are stored as they are computed. They depend on `dtype`, so set it
to share a store between a GPU and a CPU. `--fresh` computes and times them again, and
`--offline` computes those that are missing. They are also computed again when the model changes:

- A directory changes with the content of its weight, configuration and tokenizer files. Hidden
  and `checkpoint-*` subdirectories are ignored.
- A Hugging Face name stays at the revision in the local cache, which `hf download NAME` updates.
  If the model is not in the cache, the store's latest revision is used.

Vectors and replies without a revision are reused if the model's files are older than the store,
or if the cache has only one revision. The store's age is that of the `.gitignore` beside it, or
else the time of its last write.
"""

import json
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from harness._utils.filesystem import hash_file
from harness._utils.hashing import hash_values

# Weights, configurations and tokenizers. A model's directory can hold logs and data as well.
_MODEL_SUFFIXES = {".safetensors", ".bin", ".json", ".txt", ".model", ".spm", ".jinja", ".py"}
_IGNORED_DIRECTORY_PREFIXES = (".", "checkpoint-")


class VectorStore(Protocol):
    """The part of `CallStore` that local models use."""

    creation_time: float

    def get_vectors(
        self, keys: Sequence[bytes], *, ignore_fresh: bool = False
    ) -> dict[bytes, bytes]: ...

    def put_vectors(
        self, rows: Iterable[tuple[bytes, bytes]], *, is_model_reply: bool = True
    ) -> None: ...


@dataclass(frozen=True)
class ModelStore:
    """One model's rows: a float32 output for each input, and measurements as JSON."""

    store: VectorStore
    identity: object  # all that determines an output, apart from the input
    environment: object = None  # all else that determines a measurement, such as the device

    def load_outputs(self, inputs: Iterable[Hashable]) -> dict[Hashable, Any]:
        input_by_key = {self._compute_key(item): item for item in inputs}
        rows = self.store.get_vectors(list(input_by_key))
        return {input_by_key[key]: np.frombuffer(row, "<f4") for key, row in rows.items()}

    def save_outputs(self, outputs: Mapping[Hashable, Any]) -> None:
        self.store.put_vectors(
            (self._compute_key(item), np.asarray(output, "<f4").tobytes())
            for item, output in outputs.items()
        )

    def load_value(self, name: object, *, ignore_fresh: bool = False) -> Any:
        key = self._compute_key(self.environment, name)
        row = self.store.get_vectors([key], ignore_fresh=ignore_fresh).get(key)
        return json.loads(row) if row else None

    def save_value(self, name: object, value: object) -> None:
        row = self._compute_key(self.environment, name), json.dumps(value).encode()
        self.store.put_vectors([row], is_model_reply=False)

    def _compute_key(self, *parts: object) -> bytes:
        return bytes.fromhex(hash_values(self.identity, *parts))


class Revision(NamedTuple):
    id: str  # a commit of the hub, or the hash of a directory's files
    change_time: float  # since when this machine has had no other revision


def read_revision(name: str, organization: str | None = None) -> Revision | None:
    """The revision on this machine, or None if the model has not been downloaded.

    `organization` is the owner that sentence-transformers assumes for a name without one, and is
    None for a model that transformers loads.
    """
    if Path(name).is_dir():
        return _read_directory_revision(Path(name))
    if not find_spec("huggingface_hub"):
        return None
    from huggingface_hub.constants import HF_HUB_CACHE

    cache_directory = (organization and os.getenv("SENTENCE_TRANSFORMERS_HOME")) or HF_HUB_CACHE
    for repository in (f"{organization}/{name}", name):
        path = Path(cache_directory, f"models--{repository.replace('/', '--')}").expanduser()
        if (reference := path / "refs" / "main").is_file():
            has_changed = len(list(path.glob("snapshots/*"))) > 1
            change_time = reference.stat().st_mtime if has_changed else 0
            return Revision(reference.read_text().strip(), change_time)
    return None


def _read_directory_revision(directory: Path) -> Revision:
    digests, change_time = {}, 0.0
    for parent, subdirectories, filenames in directory.walk(follow_symlinks=True):
        subdirectories[:] = [
            name for name in subdirectories if not name.startswith(_IGNORED_DIRECTORY_PREFIXES)
        ]
        for path in map(parent.joinpath, filenames):
            if path.suffix in _MODEL_SUFFIXES and path.is_file() and os.access(path, os.R_OK):
                status = path.stat()
                file_time = max(status.st_mtime, status.st_ctime)  # a copy can keep its mtime
                digest = _hash_file(path.resolve(), status.st_size, file_time)
                digests[path.relative_to(directory).as_posix()] = digest
                change_time = max(change_time, file_time)
    return Revision(hash_values(digests), change_time)


@cache
def _hash_file(path: Path, size: int, change_time: float) -> str:
    """`size` and `change_time` are only part of the cache's key."""
    return hash_file(path)


def register_revision(
    store: VectorStore, name: str, revision: Revision | None
) -> tuple[str | None, str]:
    """Returns the ID of the revision to load, and the suffix of its keys.

    Keys without a suffix, which are all that earlier releases wrote, belong to the first revision
    that the store sees, if that revision is older than the store. Where the model has not been
    downloaded, the store's latest revision is used.
    """
    registry = ModelStore(store, "revisions")
    record = registry.load_value(name, ignore_fresh=True)
    if revision and not record:
        # Saved once, since an estimate from the store's modification time grows with each write.
        if not (creation_time := registry.load_value(None, ignore_fresh=True)):
            registry.save_value(None, creation_time := store.creation_time)
        record = {"unsuffixed": revision.id if revision.change_time <= creation_time else None}
    if revision and record.get("latest") != revision.id:
        registry.save_value(name, record := record | {"latest": revision.id})
    if not record:
        return None, ""
    latest_id = record["latest"]
    return latest_id, "" if latest_id == record["unsuffixed"] else f"@{latest_id}"
