"""Where local models run: in a thread here, or on a Dask cluster."""

import asyncio
from collections.abc import Callable
from typing import Any

from harness._utils.concurrency import run_in_thread
from harness._utils.imports import check_installed, import_optional
from harness._utils.settings import Settings
from harness.core import InputError
from harness.inference.loading import ModelSpec, Placement


class ComputeSettings(Settings):
    """A Dask cluster for two-tower and cross-encoder models. A failed worker's tasks are
    repeated. Backend calls stay in this process, with the store and the spend cap.
    """

    scheduler: str | None = None
    """The address of a Dask scheduler, such as `tcp://10.0.0.5:8786`, for two-tower and
    cross-encoder models. It needs the extra `cluster`, and its workers need the extra `local`."""
    external: bool = True
    """Whether the cluster is outside your control. If it is, documents with `allow_external: false`
    are computed in this process."""


class ComputePool:
    def __init__(self, settings: ComputeSettings) -> None:
        self._settings = settings
        self._client: Any = None
        self._local_lock = asyncio.Lock()  # one at a time, so that a job has every core
        self.slot_count = 1

    async def __aenter__(self) -> None:
        if address := self._settings.scheduler:
            client = import_optional("distributed", "cluster").Client
            try:
                self._client = await client(
                    address, asynchronous=True, set_as_default=False, timeout=10
                )
                await self._client.wait_for_workers(1, timeout=60)
            except (OSError, ValueError) as error:
                raise InputError(f"compute.scheduler: no cluster with workers: {error}") from None
            self.slot_count = sum((await self._client.nthreads()).values())

    async def run_job(
        self, function: Callable[..., Any], *args: Any, is_private: bool = False
    ) -> Any:
        if self._client and not (is_private and self._settings.external):
            # Dask runs a dead worker's tasks again on another.
            return await self._client.submit(_execute_job, _Job(function, args), pure=False)
        async with self._local_lock:
            return await run_in_thread(function, *args)

    def pin_dtype(self, spec: ModelSpec, placement: Placement) -> ModelSpec:
        """A cluster's machines may differ in their default dtype, and one system must not mix."""
        return spec._replace(dtype=placement.dtype) if self._client else spec

    def check_libraries(self) -> None:
        """Reports a missing library before any call is paid for. A cluster has its own."""
        if not self._settings.scheduler:
            check_installed("sentence_transformers", "local")

    async def __aexit__(self, *error: object) -> None:
        if self._client:
            await self._client.close()


class _Job:
    """Hides the arguments from Dask, which would search them for keys and log them on an error."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function, self.args = function, args


def _execute_job(job: _Job) -> Any:
    return job.function(*job.args)
