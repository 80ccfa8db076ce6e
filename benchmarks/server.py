"""A minimal loopback model server with a configurable delay.

`/<milliseconds>/v1/...` answers a chat or Responses request with its IDs reversed. `/stats`
returns the request count and busy time since the previous `/stats` request.
"""

import asyncio
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_ID_PATTERN = re.compile(rb'(?:\\n|")\[(\w+)\] ')
_request_intervals: list[tuple[float, float]] = []


@contextmanager
def start_server() -> Iterator[str]:
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield f"http://127.0.0.1:{server.stdout.readline().strip()}"
        finally:
            server.terminate()


async def _create_response(path: bytes, body: bytes) -> dict[str, Any]:
    if path == b"/stats":
        busy = sum(end - start for start, end in _request_intervals)
        span = (
            max((end for _, end in _request_intervals), default=0)
            - min(_request_intervals, default=(0, 0))[0]
        )
        stats = {"calls": len(_request_intervals), "busy": busy, "span": span}
        _request_intervals.clear()
        return stats
    start = time.perf_counter()
    ids = [match.decode() for match in dict.fromkeys(_ID_PATTERN.findall(body))][::-1]
    if delay_ms := int(path.split(b"/")[1]):
        await asyncio.sleep(delay_ms / 1000)
    _request_intervals.append((start, time.perf_counter()))
    if path.endswith(b"/responses"):
        text = {"type": "output_text", "text": " > ".join(f"[{snippet_id}]" for snippet_id in ids)}
        usage = {"input_tokens": len(body) // 4, "output_tokens": 80}
        return {"output": [{"type": "message", "content": [text]}], "usage": usage}
    choice = {"message": {"content": json.dumps({"ranking": ids})}, "finish_reason": "stop"}
    usage = {"prompt_tokens": len(body) // 4, "completion_tokens": 80}
    return {"model": "m", "choices": [choice], "usage": usage}


async def _handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            headers = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"(?i)content-length: (\d+)", headers)
            body = await reader.readexactly(int(length[1]) if length else 0)
            reply = json.dumps(await _create_response(headers.split()[1], body)).encode()
            status = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n"
            writer.write(b"%scontent-length: %d\r\n\r\n%s" % (status, len(reply), reply))
    writer.close()


async def _serve_forever() -> None:
    server = await asyncio.start_server(_handle_connection, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve_forever())
