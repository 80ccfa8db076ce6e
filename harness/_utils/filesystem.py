"""Writes files without putting a directory's existing contents at risk."""

import hashlib
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.core import InputError, StorageError

_STAGING_PREFIX = ".writing-"


def check_writable(directory: Path) -> None:
    """Raises InputError if `directory` is not writable. Call it before expensive work."""
    try:
        existing_ancestor = next(
            path for path in (directory, *directory.absolute().parents) if path.exists()
        )
        tempfile.TemporaryFile(dir=existing_ancestor).close()
    except OSError as error:
        raise InputError(f"cannot write to {directory}: {error.strerror}") from None


def create_private_directory(directory: Path) -> Path:
    """Creates `directory`, with a .gitignore if it is new or is named `.harness`."""
    if directory.name == ".harness" or not directory.exists():
        directory.mkdir(parents=True, exist_ok=True)
        if not (directory / ".gitignore").exists():
            (directory / ".gitignore").write_text("*\n")
    return directory


@contextmanager
def stage_files(directory: Path) -> Iterator[Path]:
    """Yields a temporary subdirectory, whose files can atomically replace those in `directory`."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        remove_stale_staging(directory)
        staging = directory / f"{_STAGING_PREFIX}{secrets.token_hex(8)}"
        with _lock_staging(staging):
            staging.mkdir(mode=0o700)
            yield staging
    except OSError as error:
        raise StorageError(
            f"cannot write to {directory}: {error.strerror}. Nothing that was stored is lost: "
            "fix the error, and run the same command again"
        ) from None


def remove_stale_staging(directory: Path) -> None:
    """Removes the staging directories of killed processes. A live process holds its lock."""
    for staging in directory.glob(f"{_STAGING_PREFIX}*/"):
        # filelock's Timeout is an OSError, as is another user's PermissionError.
        with suppress(OSError), _lock_staging(staging):
            pass


@contextmanager
def _lock_staging(staging: Path) -> Iterator[None]:
    """Locks a staging directory without waiting, and removes it on exit. The lock file is beside
    it, so that the directory never exists unlocked while its process lives."""
    from filelock import FileLock

    lock_path = staging.with_name(f"{staging.name}.lock")
    lock = FileLock(lock_path, timeout=0)
    lock.acquire()
    try:
        yield
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        lock.release()
        lock_path.unlink(missing_ok=True)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
