"""The batch endpoints of OpenAI, Anthropic and Gemini, for the mock server."""

import json
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from email import message_from_bytes
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from harness.testing.wire import batch_formats
from harness.testing.wire.batch_formats import Batch
from harness.testing.wire.responses import Response, create_json_response, encode_error

type CallHandler = Callable[[str, Mapping[str, str], bytes], Response | None]
_BATCH_PATH = re.compile(
    r"(?P<prefix>.*?)/(?P<resource>files|messages/batches|batches)"
    r"(?:/(?P<id>[\w-]+)(?P<download>/content|/results)?)?"
)
_GEMINI_SUFFIX = ":batchGenerateContent"


@dataclass
class BatchEndpoints:
    """Answers each request of a job through `handle_call`, when the job is created."""

    handle_call: CallHandler
    batches: list[Batch] = field(default_factory=list)
    is_held: bool = False  # every job is reported as running
    _files: dict[str, bytes] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def handle_request(
        self, method: str, target: str, headers: Mapping[str, str], content: bytes
    ) -> Response | None:
        """None if `target` is not a batch endpoint."""
        url, headers = urlsplit(target), {name.lower(): value for name, value in headers.items()}
        match = _BATCH_PATH.fullmatch(url.path)
        if not match and not url.path.endswith(_GEMINI_SUFFIX):
            return None
        with self._lock:
            if not match:
                return self._create_batch("gemini", url.path, headers, json.loads(content))
            if match["resource"] == "files":
                return self._handle_file(match["id"], headers, content)
            api = "anthropic" if match["resource"] == "messages/batches" else "openai"
            if method == "POST":
                return self._create_batch(api, url.path, headers, json.loads(content))
            is_gemini = api == "openai" and (
                "x-goog-api-key" in headers or "pageSize" in url.query or "beta" in match["prefix"]
            )
            if not match["id"]:
                return self._list_batches("gemini" if is_gemini else api, url.query)
            batch = next((batch for batch in self.batches if batch.id == match["id"]), None)
            if not batch:
                return encode_error(api, 404, f"there is no batch {match['id']}", {})
            if match["download"]:
                return Response(200, {}, batch_formats.encode_results(batch))
            return create_json_response(200, batch_formats.encode_job(batch, self.is_held), {})

    def _handle_file(
        self, file_id: str | None, headers: Mapping[str, str], content: bytes
    ) -> Response:
        if file_id in self._files:
            return Response(200, {}, self._files[file_id])
        if file_id:
            return encode_error("openai", 404, f"there is no file {file_id}", {})
        form = message_from_bytes(f"content-type: {headers['content-type']}\n\n".encode() + content)
        part: Any = next(part for part in form.walk() if part.get_filename())
        file_id = f"file-{len(self._files)}"
        self._files[file_id] = part.get_payload(decode=True)
        body = {"id": file_id, "object": "file", "filename": part.get_filename(), "created_at": 0}
        body |= {"bytes": len(self._files[file_id]), "purpose": "batch", "status": "processed"}
        return create_json_response(200, body, {})

    def _create_batch(self, api: str, path: str, headers: Mapping[str, str], body: Any) -> Response:
        if api == "openai":
            lines = map(json.loads, self._files[body["input_file_id"]].splitlines())
            call_path = body["endpoint"]
            requests = {line["custom_id"]: line["body"] for line in lines}
        elif api == "anthropic":
            call_path = path.removesuffix("/batches")
            requests = {line["custom_id"]: line["params"] for line in body["requests"]}
        else:
            call_path = path.removesuffix(_GEMINI_SUFFIX) + ":generateContent"
            requests = {
                (line.get("metadata") or {}).get("key", str(index)): line["request"]
                for index, line in enumerate(body["batch"]["inputConfig"]["requests"]["requests"])
            }
        url = f"http://{headers['host']}{path}"
        batch = Batch(f"batch_{len(self.batches)}", api, url, body, requests)
        for key, request in requests.items():
            if response := self.handle_call(call_path, headers, json.dumps(request).encode()):
                batch.responses[key] = response
        self.batches.append(batch)
        if api == "openai":
            self._files |= batch_formats.encode_openai_files(batch)
        return create_json_response(200, batch_formats.encode_job(batch, is_running=True), {})

    def _list_batches(self, api: str, query: str) -> Response:
        parameters = dict(parse_qsl(query))
        batches = [batch for batch in reversed(self.batches) if batch.api == api]
        if cursor := next(
            filter(None, map(parameters.get, ("after", "after_id", "pageToken"))), ""
        ):
            batches = batches[[batch.id for batch in batches].index(cursor) + 1 :]
        page = batches[: int(parameters.get("limit") or parameters.get("pageSize") or 20)]
        jobs = [batch_formats.encode_job(batch, self.is_held) for batch in page]
        has_more, last_id = len(page) < len(batches), page[-1].id if page else None
        if api == "gemini":
            body = {"operations": jobs, "nextPageToken": last_id if has_more else None}
            return create_json_response(200, body, {})
        body = {"object": "list", "data": jobs, "last_id": last_id}
        return create_json_response(200, body | {"has_more": has_more}, {})
