"""The lower bound: sliding windows over httpx, with no store, retries, validation or metrics."""

import asyncio
import json
import sys
from pathlib import Path

import httpx
from timing import print_timing, read_candidates

directory, url, concurrency = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
context = httpx.create_ssl_context()


async def main(limit: int | None) -> None:
    pending_queries = iter(read_candidates(directory)[:limit])

    async def process_queries() -> None:
        async with httpx.AsyncClient(verify=context, trust_env=False) as client:
            for query, order in pending_queries:
                for start in range(len(order) - 20, -1, -10):
                    window = dict(order[start : start + 20])
                    lines = "\n".join(f"[{name}] {text}" for name, text in window.items())
                    message = {"role": "user", "content": f"Rank for: {query}\n{lines}"}
                    body = {"model": "m", "messages": [message]}
                    reply = (await client.post(f"{url}/chat/completions", json=body)).json()
                    ids = json.loads(reply["choices"][0]["message"]["content"])["ranking"]
                    order[start : start + 20] = [(name, window[name]) for name in ids]

    await asyncio.gather(*(process_queries() for _ in range(concurrency)))


print_timing(lambda limit: asyncio.run(main(limit)))
