"""The lower bound of a rerank service: a Starlette handler that waits, and ranks nothing.

Its argument is the delay of each response, in milliseconds.
"""

import asyncio
import socket
import sys

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route


async def handle_rerank(request: Request) -> JSONResponse:
    count = len((await request.json())["documents"])
    await asyncio.sleep(int(sys.argv[1]) / 1000)
    results = [{"index": index, "relevance_score": 1 - index / count} for index in range(count)]
    return JSONResponse({"results": results, "fell_back": False})


if __name__ == "__main__":
    # asyncio disables Nagle's algorithm only for a socket that names its protocol.
    listener = socket.socket(proto=socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen(2048)
    app = Starlette(routes=[Route("/rerank", handle_rerank, methods=["POST"])])
    config = uvicorn.Config(app, ws="none", lifespan="off", log_level="warning", access_log=False)
    config.load()
    print(f"Serving at http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(config).run([listener])
