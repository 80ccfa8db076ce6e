"""OpenAI's Batch API."""

import json
from collections.abc import Sequence
from typing import Any, override

from harness._utils.json_values import get_field
from harness.backends.batches.journal import JobRecord
from harness.backends.batches.protocol import (
    UNPROCESSED_STATUS,
    BatchApi,
    InputLine,
    JobOutput,
    OutputLine,
    join_lines,
)

_FINAL_STATUSES = ("completed", "failed", "expired", "cancelled")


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
            files={"file": (f"{record.label}.jsonl", join_lines(lines, b"\n") + b"\n")},
        )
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
        for file_id in filter(None, (job.get("error_file_id"), job.get("output_file_id"))):
            url = self.client.build_url(f"/files/{file_id}/content")
            for line in await self.client.download_lines(url):
                output.lines[line.get("custom_id")] = _decode_line(line)
        if job["status"] == "failed":
            codes = {str(error.get("code")) for error in get_field(job, "errors", "data") or ()}
            output.failure = ", ".join(sorted(codes)) or "failed"
            output.exceeds_queue_limit = "token_limit_exceeded" in codes
        return output


def _decode_line(line: Any) -> OutputLine:
    if status := get_field(line, "response", "status_code"):
        return OutputLine(int(status), get_field(line, "response", "body"))
    return OutputLine(UNPROCESSED_STATUS, {"error": line.get("error")})
