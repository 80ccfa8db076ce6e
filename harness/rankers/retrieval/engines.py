"""Search engines: OpenSearch, Elasticsearch, and the user's own function."""

import asyncio
import base64
import os
import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote

import httpx

from harness._utils.concurrency import call_sync_or_async
from harness._utils.formatting import collapse_whitespace
from harness._utils.values import as_list, get_field
from harness.backends.errors import describe_unset_variable
from harness.backends.http_backend import create_http_client, create_outage
from harness.backends.session import Session
from harness.core import HarnessError, InputError, Outage
from harness.data.eligibility.field_names import FieldMatcher
from harness.data.readers import normalize_name
from harness.data.readers.columns import DOCUMENT_FIELDS
from harness.data.snapshots import HIT_SCORE_KEY
from harness.rankers.calls import FunctionScope, ParentRun, open_function_scope

type Records = list[Mapping[str, Any]]

QUERY_PLACEHOLDER = "{query}"
_HIT_ID_KEY = "hit._id"  # `_id` itself would be ambiguous beside a source field `id`
_HYBRID_MARKER_SCORE = -4e9  # OpenSearch delimits unmerged sub-query results with lower scores


class SearchRefusedError(InputError):
    """The engine returned no hits, because of the credentials, the index or the request body."""


class SearchEngine(Protocol):
    @property
    def column_mapping(self) -> Mapping[str, str]:
        """The `columns` under which its records are read."""

    def open_client(self) -> None:
        """Called before each search, outside its latency."""

    async def search_records(self, query_text: str, size: int) -> Records:
        """Returns records, best first. Raises Outage if a retry could help, or else InputError."""

    async def close_client(self) -> None:
        """Releases its connections."""


@dataclass
class FunctionEngine:
    function: Callable[[str, int], Any]
    column_mapping: Mapping[str, str]
    timeout_s: float
    session: Session | None  # its store and cap apply to `harness.rerank` in the function

    def open_client(self) -> None:
        """The function owns its connections."""

    async def search_records(self, query_text: str, size: int) -> Records:
        run, is_dry_run = None, bool(self.session and self.session.mode == "dry_run")
        if session := self.session:
            run = ParentRun(session.cache, session.spending, is_dry_run, self.timeout_s)
        try:
            with open_function_scope(FunctionScope(query_text, (), run)):
                async with asyncio.timeout(self.timeout_s):
                    output = await call_sync_or_async(self.function, query_text, size)
                is_iterable = isinstance(output, Iterable) and not isinstance(output, str | Mapping)
                records: list[Any] = list(output) if is_iterable else [None]
        except HarnessError:
            raise
        except TimeoutError:
            raise Outage(f"no result within timeout_s = {self.timeout_s:g}") from None
        except Exception as error:
            # Its message is omitted: it would be saved, and could hold a key or a document.
            frames = traceback.extract_tb(error.__traceback__)
            code = getattr(self.function, "__code__", None)
            own_frames = [f for f in frames if code and f.filename == code.co_filename]
            frame = (own_frames or frames)[-1]
            location = f"{Path(frame.filename).name}, line {frame.lineno}"
            raise Outage(f"the function raised {type(error).__name__} in {location}") from None
        if run and run.refusal:  # a fallback order must not become a snapshot
            raise Outage("a dry run sends no call of harness.rerank" if is_dry_run else run.refusal)
        if not all(isinstance(record, Mapping) for record in records):
            raise InputError('the function must return a list of records such as {"id", "text"}')
        return records

    async def close_client(self) -> None:
        """The function owns its connections."""


def describe_callable(function: object) -> object:
    """What tells callables of one name apart, such as lambdas, and is equal in every process."""
    if isinstance(function, partial):
        return [describe_callable(function.func), repr((function.args, function.keywords))]
    if not (code := getattr(function, "__code__", None)):
        return repr(function)
    cells = getattr(function, "__closure__", None) or ()
    values = [*code.co_consts, *(cell.cell_contents for cell in cells)]
    literals = [value for value in values if isinstance(value, str | int | float)]
    return [function.__module__, code.co_code.hex(), code.co_names, literals]


class OpenSearchEngine:
    def __init__(
        self,
        url: str,
        index: str,
        body: Mapping[str, Any],
        column_mapping: Mapping[str, str],
        *,
        api_key_env: str | None,
        key_scheme: str,
        timeout_s: float,
    ) -> None:
        self._url = httpx.URL(f"{url.rstrip('/')}/{quote(index, safe=',*:')}/_search")
        self._body, self._timeout_s = body, timeout_s
        self._api_key_env, self._key_scheme = api_key_env, key_scheme
        self._client: httpx.AsyncClient | None = None
        self.column_mapping = dict(column_mapping)
        if column_mapping.get("document_id", "_id") == "_id":
            self.column_mapping["document_id"] = _HIT_ID_KEY

    async def search_records(self, query_text: str, size: int) -> Records:
        body = {"_source": True, **substitute_query(self._body, query_text), "size": size}
        assert self._client
        try:
            response = await self._client.post(self._url, json=body)
        except httpx.RequestError as error:
            raise create_outage(self._url, error) from None
        try:
            response_body = response.json()
        except ValueError:
            response_body = None
        if response.status_code != 200:
            raise self._classify_error(response.status_code, response_body)
        _check_complete(response_body)
        hits = get_field(response_body, "hits", "hits")
        if not isinstance(hits, list):
            raise InputError("the response is not that of a search API. Check url")
        if any(_is_hybrid_marker(get_field(hit, "_score")) for hit in hits):
            raise InputError(
                "the hybrid query has no search pipeline to merge its sub-queries, so the hits are "
                'not ranked. Add search_pipeline = "NAME" to body, or set the index setting '
                "index.search.default_pipeline"
            )
        if not all(isinstance(get_field(hit, "_source"), dict) for hit in hits):
            raise InputError("a hit has no _source, so its eligibility is unknown")
        return [
            {**hit["_source"], _HIT_ID_KEY: hit.get("_id"), HIT_SCORE_KEY: hit.get("_score")}
            for hit in hits
        ]

    async def close_client(self) -> None:
        if client := self._client:
            self._client = None
            await client.aclose()

    def open_client(self) -> None:
        if self._client:
            return
        headers = {"authorization": self._format_authorization()} if self._api_key_env else {}
        self._client = create_http_client(self._url, headers=headers, timeout=self._timeout_s)

    def _read_key(self) -> str:
        return os.environ.get(self._api_key_env or "", "").strip()

    def _format_authorization(self) -> str:
        key, name = self._read_key(), self._api_key_env or ""
        if ":" in key:
            return f"Basic {base64.b64encode(key.encode()).decode()}"
        if not re.fullmatch(r"(\w+ )?[!-~]+", key, re.ASCII):
            raise SearchRefusedError(describe_unset_variable(name, "api_key_env", "the key"))
        return key if " " in key else f"{self._key_scheme} {key}"

    def _classify_error(self, status: int, response_body: Any) -> HarnessError:
        if status in (401, 403):  # the server's message may quote the credentials
            hint = "Check the key in api_key_env" if self._api_key_env else "Set api_key_env"
            return SearchRefusedError(
                f"the credentials are missing or refused (HTTP {status}). {hint}"
            )
        error = get_field(response_body, "error")
        cause = (get_field(error, "root_cause") or [error])[0]
        reason = collapse_whitespace(str(get_field(cause, "reason") or ""))
        if key := self._read_key():
            reason = reason.replace(key, "***")
        detail = f"HTTP {status}: {reason[:300]}" if reason else f"HTTP {status}"
        if status in (408, 429) or status >= 500:
            return Outage(detail)
        if status == 400:
            return SearchRefusedError(f"the engine refuses the search ({detail}). Check body")
        return SearchRefusedError(f"the index was not found ({detail}). Check url and index")


def substitute_query(value: Any, query_text: str) -> Any:
    """Replaces the placeholder in string values, so that no query can alter the structure."""
    if isinstance(value, Mapping):
        return {key: substitute_query(item, query_text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [substitute_query(item, query_text) for item in value]
    return value.replace(QUERY_PLACEHOLDER, query_text) if isinstance(value, str) else value


def check_source_filter(source: Any, matcher: FieldMatcher) -> None:
    """Raises InputError if the `_source` of a body could hide a restriction. Any list of included
    fields could: an absent field restricts nothing, and an index may have any spelling of one."""
    options = source if isinstance(source, Mapping) else {"includes": source}
    includes, excludes = (
        [pattern for key in keys for pattern in as_list(options.get(key, []))]
        for keys in (("includes", "include"), ("excludes", "exclude"))
    )
    if includes and includes != [True] and "*" not in includes:
        raise InputError(
            "body._source would hide eligibility fields, such as permitted and tenant. Remove it, "
            'or write _source = { excludes = ["..."] }. dataset.text_fields selects the text'
        )
    names = [*DOCUMENT_FIELDS, *(matcher.column_mapping.get(n, n) for n in DOCUMENT_FIELDS)]
    paths = [normalize_name(prefix + name) for name in names for prefix in ("", "metadata.")]
    for pattern in map(str, excludes):
        glob = re.sub(r"[\s_-]", "", pattern).casefold()
        is_match = any(fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}.*") for path in paths)
        if is_match or matcher.is_eligibility_key(pattern.strip("*.")):
            raise InputError(f"body._source would hide eligibility fields: it excludes '{pattern}'")


def _is_hybrid_marker(score: object) -> bool:
    return isinstance(score, int | float) and score < _HYBRID_MARKER_SCORE


def _check_complete(response_body: Any) -> None:
    """Both engines answer 200 with partial results, which would understate the first stage."""
    if get_field(response_body, "timed_out"):
        raise Outage("the response is partial: the search timed out")
    if failed_count := get_field(response_body, "_shards", "failed"):
        raise Outage(f"the response is partial: _shards.failed is {failed_count}")
    if any(get_field(response_body, "_clusters", key) for key in ("skipped", "partial", "failed")):
        raise Outage("the response is partial: a remote cluster did not answer")
    total, successful = (get_field(response_body, "_shards", k) for k in ("total", "successful"))
    if total == 0:
        raise SearchRefusedError("the index was not found: its pattern matches none. Check index")
    if total and successful is not None and successful < total:
        raise Outage(f"the response is partial: {successful} of {total} shards answered")
