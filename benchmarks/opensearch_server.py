"""Runs the OpenSearch of a conda prefix on loopback, for benchmarks and tests."""

import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx

_STARTUP_TIMEOUT_S = 600
_NOBODY_ID = 65534


@contextmanager
def start_opensearch(prefix: Path) -> Iterator[str]:
    """Yields the URL of a server with no index. Nothing is written under `prefix`."""
    with TemporaryDirectory() as directory:
        copy_path, port = Path(directory, "opensearch"), _find_free_port()
        shutil.copytree(prefix / "libexec/opensearch", copy_path)
        for name in ("plugins", "logs", "tmp"):
            (copy_path / name).mkdir(exist_ok=True)
        user_id = _NOBODY_ID if os.geteuid() == 0 else None  # OpenSearch refuses to run as root
        for path in [Path(directory), *Path(directory).rglob("*")] if user_id else ():
            shutil.chown(path, user_id)
        options = {
            "discovery.type": "single-node",
            "network.host": "127.0.0.1",
            "http.port": port,
            "transport.port": 0,
            "cluster.routing.allocation.disk.threshold_enabled": "false",
        }
        log_path = Path(directory, "output.log")
        with log_path.open("w") as log_file:
            process = subprocess.Popen(
                [
                    copy_path / "bin/opensearch",
                    *(f"-E{key}={value}" for key, value in options.items()),
                ],
                env={
                    "PATH": os.environ["PATH"],
                    "OPENSEARCH_JAVA_HOME": str(prefix / "lib/jvm"),
                    "OPENSEARCH_JAVA_OPTS": "-Xms512m -Xmx512m -XX:TieredStopAtLevel=1",
                    "OPENSEARCH_TMPDIR": str(copy_path / "tmp"),
                },
                cwd=copy_path,
                user=user_id,
                stdout=log_file,
                stderr=subprocess.STDOUT,
            )
        try:
            url = f"http://127.0.0.1:{port}"
            _wait_until_ready(url, process, log_path)
            yield url
        finally:
            process.kill()
            process.wait()


def index_documents(
    url: str, index: str, documents: Iterable[Mapping[str, Any]], **text_mapping: str
) -> None:
    """Creates `index`. Each document has an `_id`; `text_mapping` configures its `text` field."""
    lines = []
    for document in documents:
        source = dict(document)
        lines += [json.dumps({"index": {"_id": source.pop("_id")}}), json.dumps(source)]
    with httpx.Client(base_url=url, trust_env=False, timeout=300) as client:
        mappings = {"properties": {"text": {"type": "text", **text_mapping}}}
        client.put(f"/{index}", json={"mappings": mappings}).raise_for_status()
        response = client.post(
            f"/{index}/_bulk?refresh=true",
            content="\n".join(lines) + "\n",
            headers={"content-type": "application/x-ndjson"},
        )
    if response.raise_for_status().json()["errors"]:
        raise RuntimeError(f"the bulk request to index '{index}' had errors")


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _wait_until_ready(url: str, process: subprocess.Popen[bytes], log_path: Path) -> None:
    deadline = time.monotonic() + _STARTUP_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            httpx.get(f"{url}/_cluster/health", trust_env=False).raise_for_status()
            return
        time.sleep(0.5)
    raise RuntimeError(f"OpenSearch did not start:\n{log_path.read_text()[-3000:]}")
