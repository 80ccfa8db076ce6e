"""The batch APIs of OpenAI, Anthropic and Gemini, behind one interface."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, override
from urllib.parse import quote

import httpx

from harness._utils.values import get_field
from harness.backends.batches.journal import JobRecord
from harness.backends.connection import Connection
from harness.backends.http_backend import HttpBackend, create_outage
from harness.core import HarnessError, InputError, Outage, Rejected, Request

_READ_TIMEOUT_S = 300  # `timeout_s` is for one call, and these requests carry thousands
_MAX_REDIRECTS = 3
JSON_HEADERS = {"content-type": "application/json"}
_UNPROCESSED_STATUS = 503  # of a line that expired or was cancelled, and so is not billed
_FINAL_STATUSES = ("completed", "failed", "expired", "cancelled")
_PATH = "/messages/batches"
_STATUS_BY_ERROR_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
}
_FINAL_STATES = ("SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED")
_RESOURCE_EXHAUSTED = 8
_STATUS_BY_RPC_CODE = {3: 400, 5: 404, 7: 403, 8: 429, 9: 400, 11: 400, 16: 401}


class NotFoundError(InputError):
    """HTTP 404."""


def merge_requests(requests: Collection[Request]) -> Request:
    """One request with the text of all, for redacting an error message about a whole job."""
    return Request(
        "",
        tuple(snippet for request in requests for snippet in request.snippets),
        tuple(message for request in requests for message in request.messages),
        is_private=any(request.is_private for request in requests),
    )


class _BatchClient:
    def __init__(self, backend: HttpBackend) -> None:
        self.backend = backend
        self._client = backend.create_client()

    def build_url(self, path: str) -> httpx.URL:
        """`path` stays below `base_url`, even if it contains an ID that the server supplied."""
        base_url = self.backend.url
        return base_url.copy_with(path=base_url.path.rstrip("/") + quote(path, safe="/:"))

    def is_same_origin(self, url: httpx.URL) -> bool:
        """The client attaches credentials to every request, so it must reach no other origin."""
        base_url = self.backend.url
        return (url.scheme, url.host, url.port) == (base_url.scheme, base_url.host, base_url.port)

    async def get_json(self, path: str, **parameters: str | int | None) -> Any:
        query = {name: value for name, value in parameters.items() if value is not None}
        url = self.build_url(path).copy_merge_params(query)
        return self._parse_json(await self._send_request("GET", url))

    async def post_json(self, path: str, requests: Sequence[Request], **options: Any) -> Any:
        """An error message may quote `requests`. `options` are those of `httpx.request`."""
        url = self.build_url(path)
        return self._parse_json(await self._send_request("POST", url, requests, **options))

    async def delete_resource(self, path: str) -> None:
        with suppress(NotFoundError):
            await self._send_request("DELETE", self.build_url(path))

    async def download_lines(self, url: httpx.URL) -> list[Any]:
        """The objects of a JSON Lines file."""
        lines = (await self._send_request("GET", url)).splitlines()
        values = [self._parse_json(line) for line in lines if line.strip()]
        objects = [value for value in values if isinstance(value, dict)]
        if values and not objects:  # such as a gateway's page: the results are not lost
            raise Outage("the results file is not JSON Lines")
        return objects

    async def aclose(self) -> None:
        await self._client.aclose()

    def _parse_json(self, content: bytes) -> Any:
        return self.backend.parse_body(content.decode(errors="replace"))

    async def _send_request(
        self, method: str, url: httpx.URL, requests: Sequence[Request] = (), **options: Any
    ) -> bytes:
        timeout = httpx.Timeout(_READ_TIMEOUT_S, connect=10)
        for _ in range(_MAX_REDIRECTS):
            if not self.is_same_origin(url):
                raise InputError(
                    f"the server refers to {url.host}, which is not the host of base_url. "
                    "No credentials were sent there"
                )
            try:
                response = await self._client.request(method, url, timeout=timeout, **options)
            except httpx.RequestError as error:
                raise create_outage(self.backend.url, error) from None
            if response.is_success:
                return response.content
            if method != "GET" or not response.next_request:
                break
            url = response.next_request.url
        raise self._classify_error(response, requests)

    def _classify_error(
        self, response: httpx.Response, requests: Sequence[Request]
    ) -> HarnessError:
        """An Outage has `maybe_billed` if the server may have acted on the request."""
        status = response.status_code
        if status == 404:
            return NotFoundError(f"HTTP 404 at {response.url.path}: is there a batch API?")
        body = self._parse_json(response.content)
        error: HarnessError = InputError(f"HTTP {status}")
        try:
            self.backend.decode_response(merge_requests(requests), status, response.headers, body)
        except HarnessError as decoded_error:
            error = decoded_error
        if status >= 500 or status == 408:
            return Outage(str(error), maybe_billed=True)
        if isinstance(error, Rejected):
            return InputError(f"the server refuses the batch job ({error})")
        return error


class InputLine(NamedTuple):
    key: str
    request: Request
    content: bytes


class OutputLine(NamedTuple):
    """The response that the request would have had outside a batch."""

    status: int
    body: Any


@dataclass
class JobOutput:
    lines: dict[str, OutputLine] = field(default_factory=dict)  # by key
    failure: str = ""  # a code for why requests were not processed
    failure_message: str = ""  # the provider's explanation, which could quote a request
    is_cancelled: bool = False
    was_running: bool = False  # when this run first polled it
    remote_paths: list[str] = field(default_factory=list)  # the resources that hold its text
    exceeds_queue_limit: bool = False  # a smaller job can succeed


@dataclass
class BatchApi(ABC):
    """A batch API. An unexpected format raises LookupError, TypeError or AttributeError."""

    client: _BatchClient
    max_requests: ClassVar[int]
    max_bytes: ClassVar[int]  # of a job's lines, leaving room for its other fields
    job_id_key: ClassVar[str] = "id"
    signals_full_queue_by_429: ClassVar[bool] = False  # at creation, without a retry delay

    def encode_line(self, key: str, request: Request) -> InputLine:
        line = self.wrap_body(key, self.client.backend.build_body(request))
        return InputLine(key, request, json.dumps(line, ensure_ascii=False).encode())

    @abstractmethod
    def wrap_body(self, key: str, body: Any) -> Any:
        """The input line for a live request's `body`."""

    @abstractmethod
    async def prepare_job(self, record: JobRecord, lines: Sequence[InputLine]) -> tuple[str, bytes]:
        """Returns the path and the body that create the job. It is safe to repeat."""

    @abstractmethod
    async def find_job_ids(self, record: JobRecord) -> list[str]:
        """The jobs at the provider that can be the job of `record`."""

    @abstractmethod
    async def fetch_output(self, job_id: str) -> JobOutput | None:
        """Returns None while the job is running."""


def _join_lines(lines: Sequence[InputLine], separator: bytes) -> bytes:
    return separator.join([line.content for line in lines])


class OpenAiBatchApi(BatchApi):
    max_requests = 50_000
    max_bytes = 199_000_000

    @property
    def _endpoint(self) -> str:
        return "/v1" + self.client.backend.provider.routes["rank"].path

    @override
    def wrap_body(self, key: str, body: Any) -> Any:
        return {"custom_id": key, "method": "POST", "url": self._endpoint, "body": body}

    @override
    async def prepare_job(self, record: JobRecord, lines: Sequence[InputLine]) -> tuple[str, bytes]:
        input_file = await self.client.post_json(
            "/files",
            [line.request for line in lines],
            data={"purpose": "batch"},
            files={"file": (f"{record.label}.jsonl", _join_lines(lines, b"\n") + b"\n")},
        )
        record.remote_paths = [f"/files/{input_file['id']}"]
        job = {
            "input_file_id": input_file["id"],
            "endpoint": self._endpoint,
            "completion_window": "24h",
            "metadata": {"label": record.label},
        }
        return "/batches", json.dumps(job).encode()

    @override
    async def find_job_ids(self, record: JobRecord) -> list[str]:
        cursor = None
        while True:
            page = await self.client.get_json("/batches", limit=100, after=cursor)
            for job in page["data"]:
                if get_field(job, "metadata", "label") == record.label:
                    return [job["id"]]
            if not page.get("has_more"):
                return []
            cursor = page["data"][-1]["id"]

    @override
    async def fetch_output(self, job_id: str) -> JobOutput | None:
        job, output = await self.client.get_json(f"/batches/{job_id}"), JobOutput()
        if job["status"] not in _FINAL_STATUSES:
            return None
        file_ids = [job.get(f"{kind}_file_id") for kind in ("input", "error", "output")]
        output.remote_paths = [f"/files/{file_id}" for file_id in file_ids if file_id]
        for file_id in filter(None, file_ids[1:]):
            url = self.client.build_url(f"/files/{file_id}/content")
            for line in await self.client.download_lines(url):
                output.lines[line.get("custom_id")] = _decode_openai_line(line)
        output.is_cancelled = job["status"] == "cancelled"
        if job["status"] == "failed":
            errors = get_field(job, "errors", "data") or ()
            codes = {error.get("code") or "failed" for error in errors}
            output.failure = ", ".join(sorted(map(str, codes))) or "failed"
            messages = dict.fromkeys(str(error.get("message") or "") for error in errors)
            output.failure_message = " ".join(messages)
            output.exceeds_queue_limit = "token_limit_exceeded" in codes
        return output


def _decode_openai_line(line: Any) -> OutputLine:
    if status := get_field(line, "response", "status_code"):
        return OutputLine(int(status), get_field(line, "response", "body"))
    return OutputLine(_UNPROCESSED_STATUS, {"error": line.get("error")})


class _AnthropicBatchApi(BatchApi):
    """A job has no label, so it is recognized by its position in the list and by its size."""

    max_requests = 100_000
    max_bytes = 255_000_000

    @override
    def wrap_body(self, key: str, body: Any) -> Any:
        return {"custom_id": key, "params": body}

    @override
    async def prepare_job(self, record: JobRecord, lines: Sequence[InputLine]) -> tuple[str, bytes]:
        newest_jobs = (await self.client.get_json(_PATH, limit=1))["data"]
        record.previous_job_id = newest_jobs[0]["id"] if newest_jobs else None
        return _PATH, b'{"requests":[%b]}' % _join_lines(lines, b",")

    @override
    async def find_job_ids(self, record: JobRecord) -> list[str]:
        job_ids: list[str] = []
        cursor = None
        while True:
            page = await self.client.get_json(_PATH, limit=100, after_id=cursor)
            for job in page["data"]:  # newest first
                if job["id"] == record.previous_job_id:
                    return job_ids
                if sum(job["request_counts"].values()) == len(record.requests):
                    job_ids.insert(0, job["id"])
            if not page.get("has_more"):
                return job_ids
            cursor = page["data"][-1]["id"]

    @override
    async def fetch_output(self, job_id: str) -> JobOutput | None:
        job = await self.client.get_json(f"{_PATH}/{job_id}")
        if job["processing_status"] != "ended":
            return None
        url = httpx.URL(job.get("results_url") or "")
        if not self.client.is_same_origin(url):  # behind a gateway, it names Anthropic's host
            url = self.client.build_url(f"{_PATH}/{job_id}/results")
        lines = await self.client.download_lines(url)
        return JobOutput(
            {line.get("custom_id"): _decode_anthropic_line(line) for line in lines},
            is_cancelled=bool(job.get("cancel_initiated_at"))
            or any(get_field(line, "result", "type") == "canceled" for line in lines),
            # Only its lines show that a job without a label is not somebody else's.
            remote_paths=[f"{_PATH}/{job_id}"] if lines else [],
        )


def _decode_anthropic_line(line: Any) -> OutputLine:
    result_type = get_field(line, "result", "type")
    if result_type == "succeeded":
        return OutputLine(200, get_field(line, "result", "message"))
    body = get_field(line, "result", "error") or {"error": result_type}
    error_type = get_field(body, "error", "type")
    return OutputLine(_STATUS_BY_ERROR_TYPE.get(error_type, _UNPROCESSED_STATUS), body)


class GeminiBatchApi(BatchApi):
    max_requests = 100_000  # none is documented; `max_bytes` is reached first
    max_bytes = 19_900_000
    job_id_key = "name"
    signals_full_queue_by_429 = True  # the limit is on enqueued tokens, and depends on the account

    @override
    def wrap_body(self, key: str, body: Any) -> Any:
        return {"request": body, "metadata": {"key": key}}

    @override
    async def prepare_job(self, record: JobRecord, lines: Sequence[InputLine]) -> tuple[str, bytes]:
        model = self.client.backend.settings.model.removeprefix("models/")
        template = b'{"batch":{"displayName":"%b","inputConfig":{"requests":{"requests":[%b]}}}}'
        body = template % (record.label.encode(), _join_lines(lines, b","))
        return f"/models/{model}:batchGenerateContent", body

    @override
    async def find_job_ids(self, record: JobRecord) -> list[str]:
        cursor = None
        while True:
            page = await self.client.get_json("/batches", pageSize=100, pageToken=cursor)
            for job in page.get("operations") or ():
                if get_field(job, "metadata", "displayName") == record.label:
                    return [job["name"]]
            if not (cursor := page.get("nextPageToken")):
                return []

    @override
    async def fetch_output(self, job_id: str) -> JobOutput | None:
        job = await self.client.get_json(f"/{job_id}")
        state = job["metadata"].get("state", "").rpartition("_")[2]
        if state not in _FINAL_STATES:
            return None
        output = job["metadata"].get("output") or job.get("response")
        lines = get_field(output, "inlinedResponses", "inlinedResponses") or []
        if file_name := get_field(output, "responsesFile"):
            url = self.client.build_url(f"/{file_name}:download").copy_add_param("alt", "media")
            lines = await self.client.download_lines(url)
        return JobOutput(
            {
                line.get("key") or get_field(line, "metadata", "key"): _decode_gemini_line(line)
                for line in lines
            },
            failure="" if lines or state == "SUCCEEDED" else state.lower(),
            failure_message=str(get_field(job, "error", "message") or ""),
            exceeds_queue_limit=get_field(job, "error", "code") == _RESOURCE_EXHAUSTED,
            is_cancelled=state == "CANCELLED",
            remote_paths=[f"/{name}" for name in (job_id, file_name) if name],
        )


def _decode_gemini_line(line: Any) -> OutputLine:
    if not (error := line.get("error")):
        return OutputLine(200, line.get("response"))
    code = int(get_field(error, "code") or 0)
    status = code if code >= 400 else _STATUS_BY_RPC_CODE.get(code, _UNPROCESSED_STATUS)
    return OutputLine(status, {"error": error})


_BATCH_APIS: dict[str, type[BatchApi]] = {
    "openai": OpenAiBatchApi,
    "openai-responses": OpenAiBatchApi,
    "anthropic": _AnthropicBatchApi,
    "gemini": GeminiBatchApi,
}


def validate_batch_support(connection: Connection) -> None:
    if (api := connection.settings.api) not in _BATCH_APIS:
        raise InputError(
            f"batch = true requires api to be one of {', '.join(_BATCH_APIS)}, got '{api}'"
        )


def create_batch_api(connection: Connection) -> BatchApi:
    assert isinstance(connection.backend, HttpBackend)
    return _BATCH_APIS[connection.settings.api](_BatchClient(connection.backend))
