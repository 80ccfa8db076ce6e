"""`rerank-harness serve` beside a bare Starlette handler. It reads /proc, so it needs Linux."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import harness
from benchmarks.data import write_dataset
from benchmarks.process import HARNESS_COMMAND, ResultRow
from benchmarks.server import start_server

_DEADLINE_MS = 1000
_HANG_MS = 3_600_000
_TEXTS = [" ".join(f"word{index + n}" for n in range(60)) for index in range(20)]
_BARE_COMMAND = (sys.executable, Path(__file__).with_name("bare_service.py"))
_request_numbers = count()

type Json = dict[str, Any]


class ServiceProcess(NamedTuple):
    process: subprocess.Popen[str]
    port: int

    def read_cpu_s(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def read_memory_mb(self) -> float:
        pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


async def score_lengths(query: str, snippets: Sequence[harness.Snippet]) -> dict[str, float]:
    """The system of the memory benchmark, in which a model's calls would take most of the time."""
    return {snippet.id: len(snippet.text) for snippet in snippets}


def run_benchmark(quick: bool) -> list[ResultRow]:
    with TemporaryDirectory() as name, start_server() as model_url:
        result = _create_result(Path(name), model_url)
        start_service = partial(_start_service, result)
        return [
            _measure_cpu(result, 3 if quick else 5),
            _measure_latency(start_service, 2 if quick else 5),
            _measure_memory(start_service, 5000 if quick else 100_000),
            _measure_shutdown(start_service, Path(name, "shadow.jsonl")),
        ]


def _create_result(directory: Path, model_url: str) -> Path:
    data = write_dataset(directory / "data", 2, 100, depth=20)
    delays_ms = {"instant": 0, "slow": _DEADLINE_MS // 2, "hanging": _HANG_MS}
    systems = {name: {"kind": "llm", "backend": name} for name in delays_ms}
    systems["function"] = {"kind": "python", "function": f"{__name__}:score_lengths"}
    experiment = {
        "dataset": {"path": data},
        "candidates": {"run": data / "first.trec"},
        "systems": systems,
        "backends": {
            name: {"model": "m", "base_url": f"{model_url}/{delay_ms}/v1", "concurrency": 16}
            for name, delay_ms in delays_ms.items()
        },
    }
    # Offline, the hanging model is not called, and the result holds the systems all the same.
    harness.run(experiment, directory / "result", offline=True, store=directory / "calls.sqlite")
    return directory / "result"


@contextmanager
def _start_process(*command: object, directory: Path | None = None) -> Iterator[ServiceProcess]:
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, cwd=directory, env=environment
    ) as process:
        try:
            assert process.stdout
            yield ServiceProcess(process, int(process.stdout.readline().rpartition(":")[2]))
        finally:
            process.terminate()


def _start_service(result: Path, system: str, *flags: str) -> Any:
    options = ("--system", system, "--port", 0, "--deadline-ms", _DEADLINE_MS, *flags)
    return _start_process(*HARNESS_COMMAND, "serve", result, *options, directory=result.parent)


def _create_body(document_count: int = len(_TEXTS)) -> Json:
    """Each request has a new query and new ids, so that a cache of either would grow."""
    number, texts = next(_request_numbers), _TEXTS[:document_count]
    documents = [{"id": f"{number}-{index}", "text": text} for index, text in enumerate(texts)]
    return {"query": f"query {number}", "documents": documents}


async def _send_requests(
    port: int, client_count: int, request_count: int, document_count: int = len(_TEXTS)
) -> list[tuple[float, bool]]:
    """Each client sends `request_count` requests in turn. Returns their milliseconds and
    `fell_back`. The clients use plain sockets, since an HTTP library would be the bottleneck."""

    async def run_client(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        for _ in range(request_count):
            body = json.dumps(_create_body(document_count)).encode()
            start_time = time.perf_counter()
            writer.write(
                b"POST /rerank HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
                b"content-length: %d\r\n\r\n%s" % (len(body), body)
            )
            length = re.search(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
            assert length
            response = json.loads(await reader.readexactly(int(length[1])))
            assert len(response["results"]) == document_count
            outcomes.append(((time.perf_counter() - start_time) * 1000, response["fell_back"]))
        writer.close()

    outcomes: list[tuple[float, bool]] = []
    connections = [await asyncio.open_connection("127.0.0.1", port) for _ in range(client_count)]
    await asyncio.gather(*(run_client(*connection) for connection in connections))
    return outcomes


def _measure_cpu(result: Path, round_count: int) -> ResultRow:
    request_count = 300

    def measure_service(service: ServiceProcess) -> float:
        start_s = service.read_cpu_s()
        outcomes = asyncio.run(_send_requests(service.port, 1, request_count))
        assert not any(fell_back for _, fell_back in outcomes)
        return (service.read_cpu_s() - start_s) * 1000 / request_count

    def measure_reranker() -> float:
        bodies = [_create_body() for _ in range(request_count)]
        start_s = time.process_time()
        for body in bodies:
            assert not reranker.rerank(body["query"], body["documents"]).fell_back
        return (time.process_time() - start_s) * 1000 / request_count

    with (
        _start_service(result, "instant") as service,
        _start_process(*_BARE_COMMAND, 0) as bare,
        harness.Reranker.from_result(result, "instant", deadline_ms=_DEADLINE_MS) as reranker,
    ):
        rounds = [
            (measure_service(service), measure_reranker(), measure_service(bare))
            for _ in range(round_count)
        ]
    service_ms, reranker_ms, bare_ms = map(median, zip(*rounds, strict=True))
    return (
        "CPU that `serve` adds to a `Reranker` query of 20 documents",
        "1.5 ms",
        f"{service_ms - reranker_ms:.2f} ms ({service_ms:.2f} and {reranker_ms:.2f} ms); "
        f"a bare handler takes {bare_ms:.2f} ms",
    )


def _measure_latency(start_service: Callable[..., Any], request_count: int) -> ResultRow:
    """The first burst is the worst case, since the circuit breaker then sheds the load."""

    def measure_excess_ms(context: Any) -> float:
        with context as service:
            outcomes = asyncio.run(_send_requests(service.port, 200, request_count))
        return max(latency_ms for latency_ms, _ in outcomes) - _DEADLINE_MS

    service_ms = measure_excess_ms(start_service("hanging"))
    bare_ms = measure_excess_ms(_start_process(*_BARE_COMMAND, _DEADLINE_MS))
    return (
        "The slowest response to 200 simultaneous clients, with a hanging model",
        "the deadline plus 100 ms",
        f"plus {service_ms:.0f} ms; a bare handler that sleeps, plus {bare_ms:.0f} ms",
    )


def _measure_memory(start_service: Callable[..., Any], request_count: int) -> ResultRow:
    async def measure_service(service: ServiceProcess) -> str:
        sizes_mb, client_count = [], 10
        for part in (request_count // 10, request_count * 9 // 10):
            outcomes = await _send_requests(service.port, client_count, part // client_count, 5)
            assert not any(fell_back for _, fell_back in outcomes)
            sizes_mb.append(service.read_memory_mb())
        return f"{sizes_mb[0]:.1f} to {sizes_mb[1]:.1f} MB"

    async def measure_both() -> Sequence[str]:
        return await asyncio.gather(measure_service(service), measure_service(bare))

    with start_service("function") as service, _start_process(*_BARE_COMMAND, 0) as bare:
        service_text, bare_text = asyncio.run(measure_both())
    return (
        f"Memory after {request_count // 10:,} and {request_count:,} requests, to a function",
        "flat",
        f"{service_text}; a bare handler, {bare_text}",
    )


def _measure_shutdown(start_service: Callable[..., Any], shadow_log: Path) -> ResultRow:
    client_count = 8

    async def count_responses(context: Any) -> int:
        """The signal arrives when half of the model's delay has passed."""
        with context as service:
            requests = asyncio.create_task(_send_requests(service.port, client_count, 1))
            await asyncio.sleep(_DEADLINE_MS / 4000)
            service.process.terminate()
            return sum(not fell_back for _, fell_back in await requests)

    service_count = asyncio.run(count_responses(start_service("slow")))
    bare_count = asyncio.run(count_responses(_start_process(*_BARE_COMMAND, _DEADLINE_MS // 2)))
    asyncio.run(count_responses(start_service("slow", "--shadow")))
    entries = map(json.loads, shadow_log.read_text().splitlines())
    return (
        f"SIGTERM with {client_count} requests in flight",
        "all are reranked, and logged in shadow mode",
        f"{service_count} reranked, and {sum(not entry['fell_back'] for entry in entries)} logged; "
        f"a bare handler answers {bare_count}",
    )
