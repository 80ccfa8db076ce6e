"""Concurrency helpers, and adapters between blocking code and the event loop."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import cache
from typing import Any, Protocol

_CANCEL_TIMEOUT_S = 1.5


class JobMapper(Protocol):
    """Runs jobs concurrently, and returns their results in order."""

    async def __call__[T, U](
        self, items: Sequence[T], work: Callable[[T], Awaitable[U]]
    ) -> list[U]: ...


def _start_daemon_thread[T](function: Callable[[], T]) -> Future[T]:
    """Runs `function` in a daemon thread, so that a hung call cannot block Ctrl-C."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run_function() -> None:
        try:
            future.set_result(function())
        except StopIteration:  # an asyncio future rejects this exception type
            future.set_exception(RuntimeError("StopIteration"))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True, context=copy_context()).start()
    return future


async def run_in_thread[T](function: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(_start_daemon_thread(lambda: function(*args)))


def measure_call(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """Returns the result of `function(*args)` and the elapsed milliseconds."""
    start = time.perf_counter()
    return function(*args), (time.perf_counter() - start) * 1000


async def call_sync_or_async(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function that may be sync or async, without blocking the loop."""
    if inspect.iscoroutinefunction(function):
        return await function(*args)
    result = await run_in_thread(function, *args)
    return await result if inspect.isawaitable(result) else result


async def map_concurrently[T, U](
    items: Sequence[T], function: Callable[[T], Awaitable[U]], max_concurrency: int
) -> list[U]:
    """Returns the results in input order. At most `max_concurrency` calls exist at a time, which
    bounds memory."""
    results: dict[int, U] = {}
    pending_items = iter(enumerate(items))

    async def process_items() -> None:
        for index, item in pending_items:
            results[index] = await function(item)

    await run_concurrently([process_items() for _ in range(min(max_concurrency, len(items)))])
    return [results[index] for index in range(len(items))]


async def run_concurrently(coroutines: Sequence[Coroutine[Any, Any, None]]) -> None:
    """Cancels the other coroutines on the first exception, and raises it unwrapped."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                group.create_task(coroutine)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


def run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs `coroutine` on a new event loop in another thread, which also works in a notebook."""
    main_task: Future[asyncio.Task[Any] | None] = Future()

    async def run_main_task() -> T:
        main_task.set_result(asyncio.current_task())
        return await coroutine

    future = _start_daemon_thread(lambda: asyncio.run(run_main_task()))
    try:
        return future.result()
    except KeyboardInterrupt:
        with suppress(BaseException):  # KeyboardInterrupt takes precedence over shutdown errors
            if task := main_task.result(_CANCEL_TIMEOUT_S):
                task.get_loop().call_soon_threadsafe(task.cancel)
            future.result(_CANCEL_TIMEOUT_S)
        raise


def resolve_blocking(value: Any) -> Any:
    """Awaits `value` if it is awaitable, always on one loop: async clients are bound to a loop."""

    async def await_value() -> Any:
        return await value

    if not inspect.isawaitable(value):
        return value
    return asyncio.run_coroutine_threadsafe(await_value(), _get_shared_loop()).result()


@cache
def _get_shared_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="harness.testing", daemon=True).start()
    return loop
