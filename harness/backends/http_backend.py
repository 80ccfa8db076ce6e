"""The backend of every HTTP provider: its endpoint, its defaults and its HTTP clients."""

import ipaddress
import json
import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import anyio
import httpx

from harness._utils.values import get_field
from harness.backends.authentication import CLOUD_SCHEMES, CloudAuth, build_headers, create_auth
from harness.backends.errors import (
    SecretMask,
    UnreadableReply,
    classify_error,
    get_embedded_error_status,
    is_output_limit_error,
)
from harness.backends.providers import PROVIDERS, openai
from harness.backends.providers.wire import Provider, Route, merge_fields
from harness.backends.settings import BackendSettings
from harness.core import HarnessError, InputError, Outage, Reply, Request, Usage

_OLLAMA_PORT = 11434
REPLY_LIMIT = 16_000_000  # bytes


def _resolve_endpoint(settings: BackendSettings) -> tuple[httpx.URL, Provider]:
    """With api "openai", a known host selects that provider's key, prices and fixed fields."""
    provider = PROVIDERS[settings.api]
    if provider.configure:
        provider = provider.configure(settings)
    url = _resolve_base_url(settings, provider)
    if not settings.api.startswith("openai"):
        return url, provider
    if is_provider_host(url, provider):
        return url, replace(provider, routes=openai.disable_caching(provider.routes, settings))
    if settings.api == "openai" and is_provider_host(url, PROVIDERS["openrouter"]):
        return url, PROVIDERS["openrouter"]
    azure = PROVIDERS["azure"]
    azure = replace(azure, routes=provider.routes, max_tokens_field=provider.max_tokens_field)
    # /models is Azure's model inference API, which does not take OpenAI's newer fields.
    if is_provider_host(url, azure) and not url.path.startswith("/models"):
        if settings.api_key_env and is_alias(url, azure):  # it can hold a key or an Entra token
            azure = replace(azure, key_header=provider.key_header)
        return _resolve_base_url(settings, azure) if url.path in ("/", "/openai") else url, azure
    return url, provider


def _resolve_base_url(settings: BackendSettings, provider: Provider) -> httpx.URL:
    if not (base_url := settings.base_url or provider.url):
        raise InputError(f"api {settings.api!r} needs a base_url: it has no default")
    try:
        url = httpx.URL(base_url)
    except httpx.InvalidURL as error:
        raise InputError(f"base_url: {error}") from None
    path = url.path.rstrip("/")
    for route in provider.routes.values():  # base_url may be a complete endpoint URL
        path = path.removesuffix(unquote(_format_path(route, settings.model)))
    if settings.api == "ollama":
        path = path.removesuffix("/v1").removesuffix("/api")
    if not re.search(r"/v[0-9]\w*$|/deployments/|/projects/.+/locations/[^/]+$", path):
        prefix = provider.version.rpartition("/")[0]  # Azure's /openai
        path = path.removesuffix(provider.version).removesuffix(prefix) + provider.version
    return url.copy_with(path=path or "/")


def _format_path(route: Route, model: str) -> str:
    return route.path.format(
        model=quote(model.removeprefix("models/"), safe="/@"), model_segment=quote(model, safe="")
    )


def is_provider_host(url: httpx.URL, provider: Provider) -> bool:
    is_regional = url.scheme == "https" and bool(re.fullmatch(provider.host_pattern, url.host))
    return is_regional or _matches_host(url, provider.host) or is_alias(url, provider)


def is_alias(url: httpx.URL, provider: Provider) -> bool:
    return any(_matches_host(url, host) for host in provider.host_aliases)


def _matches_host(url: httpx.URL, host: str) -> bool:
    """A `host` that starts with a dot matches its subdomains."""
    is_subdomain = host.startswith(".") and url.host.endswith(host)
    return url.scheme == "https" and (url.host == host or is_subdomain)


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def create_http_client(
    url: httpx.URL, *, uses_other_urls: bool = False, **options: Any
) -> httpx.AsyncClient:
    """Returns a client that trusts `SSL_CERT_FILE` for every host, and uses no proxy for loopback.

    Args:
        url: The URL that the client is for.
        uses_other_urls: Whether it needs certificates even if `url` is plain HTTP on loopback.
        options: Further arguments of `httpx.AsyncClient`.
    """
    is_local = is_loopback(url.host)
    is_plain = is_local and url.scheme == "http" and not uses_other_urls
    locations = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    try:
        ssl_context = _get_ssl_context(None if is_plain else locations)
        return httpx.AsyncClient(verify=ssl_context, trust_env=not is_local, **options)
    except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
        raise InputError(  # its message could hold a proxy's password
            f"check the proxy and certificate environment variables ({type(error).__name__})"
        ) from None


def create_outage(url: httpx.URL, error: httpx.RequestError) -> Outage:
    is_unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)
    # Only then is its message sure to quote nothing that was sent or received.
    detail = f": {error}" if isinstance(error, httpx.ConnectError) and str(error) else ""
    if "CERTIFICATE_VERIFY_FAILED" in detail:
        detail += ". For a private CA, set SSL_CERT_FILE to the path of its certificate"
    cause = f"{type(error).__name__} at {url.netloc.decode()}{detail}"
    return Outage(cause, maybe_billed=not is_unsent)


@cache
def _get_ssl_context(certificate_locations: tuple[str | None, ...] | None) -> ssl.SSLContext:
    """Certificates are slow to load. For None, the context refuses every TLS connection."""
    if certificate_locations is None:
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return httpx.create_ssl_context()  # it reads the locations from the environment


def _validate_endpoint(settings: BackendSettings, url: httpx.URL, provider: Provider) -> None:
    api, auth = settings.api, settings.auth
    if api.startswith("openai") and url.port == _OLLAMA_PORT:
        raise InputError('this API of Ollama cuts long prompts silently. Use api = "ollama"')
    if not settings.model and api not in ("tei", "llamacpp"):
        raise InputError(f"model is required when api is '{api}'")
    if auth in CLOUD_SCHEMES and auth != provider.auth and is_provider_host(url, provider):
        raise InputError(f"auth '{auth}' would send its token to {url.host}. Check base_url")
    if settings.region and api not in ("bedrock", "vertex") and auth != "aws":
        raise InputError(f"region does not apply to api '{api}'. Use base_url")
    if settings.project and api != "vertex":
        raise InputError(f"project does not apply to api '{api}'")
    if settings.embedding_batch_size and "embed" not in provider.routes:
        raise InputError(f"embedding_batch_size does not apply to api '{api}'")


def _fill_defaults(
    settings: BackendSettings, url: httpx.URL, provider: Provider
) -> BackendSettings:
    is_own_host = is_provider_host(url, provider)
    defaults: dict[str, object] = {"concurrency": 1 if is_loopback(url.host) else 16}
    if is_own_host:
        defaults |= _get_default_credentials(settings, provider)
    if "rank" in provider.routes:
        # Hosted models think by default and need many tokens. Small servers refuse a high limit.
        defaults["max_tokens"] = 4096 if is_own_host else 1024
        is_compatible = settings.api == "openai" and not is_own_host
        defaults["max_tokens_field"] = None if is_compatible else provider.max_tokens_field
    return settings.model_copy(
        update={key: value for key, value in defaults.items() if getattr(settings, key) is None}
    )


def _get_default_credentials(
    settings: BackendSettings, provider: Provider
) -> dict[str, str | None]:
    """The settings that authenticate to the provider's own host, unless the user set others."""
    header_names = {name.lower() for name in (*settings.headers, *settings.headers_env)}
    has_key_header = header_names & {"authorization", provider.key_header}
    if settings.auth or settings.api_key_env or has_key_header:
        return {}
    has_key = provider.key_env and os.environ.get(provider.key_env, "").strip()
    if provider.auth in ("aws", "gcp") and not has_key:
        return {"auth": provider.auth}
    return {"api_key_env": provider.key_env}


class HttpBackend:
    def __init__(self, settings: BackendSettings, base_directory: Path = Path()) -> None:
        self.url, self.provider = _resolve_endpoint(settings)
        _validate_endpoint(settings, self.url, self.provider)
        self.settings = _fill_defaults(settings, self.url, self.provider)
        self._urls = {
            job: self.url.copy_with(
                path=self.url.path.rstrip("/") + _format_path(route, settings.model)
            )
            for job, route in self.provider.routes.items()
        }
        self._base_directory = base_directory
        self._headers = httpx.Headers(self.provider.headers)
        self._auth: httpx.Auth | None = None
        self._mask = SecretMask()
        self._idle_clients: list[httpx.AsyncClient] = []

    def open_client(self) -> None:
        """Before any call, so that imports and certificates are in no call's latency."""
        _ = anyio.get_available_backends(), anyio.connect_tcp  # httpx loads these on first use
        self._headers = build_headers(self.settings, self.provider, self._mask)
        if self.settings.auth:
            self._auth = create_auth(self.settings, self._base_directory, self._mask)
        self._idle_clients.append(self.create_client())

    def refresh_credentials(self) -> None:
        """Blocks. Called before a call, so that a renewal is outside its latency and timeout."""
        if isinstance(self._auth, CloudAuth):
            self._auth.refresh_credentials()

    async def complete(self, request: Request) -> Reply:
        body, page_key = self.build_body(request), self.provider.routes[request.job].page_key
        earlier_results: list[Any] = []
        elapsed_s = 0.0
        while True:
            response, content = await self._post_json(self._urls[request.job], body)
            if len(content) > REPLY_LIMIT:
                return Reply(finish="length")
            elapsed_s += response.elapsed.total_seconds() if self._auth else 0
            response_body = self.parse_body(content.decode(errors="replace"))
            if not (page_key and (results := get_field(response_body, "results"))):
                break
            response_body["results"] = earlier_results = [*earlier_results, *results]
            if not response_body.get(page_key) or len(earlier_results) >= len(request.snippets):
                break
            body[page_key] = response_body[page_key]
        reply = self.decode_response(request, response.status_code, response.headers, response_body)
        # `elapsed` excludes the time that an auth flow took to get its token.
        return replace(reply, latency_ms=elapsed_s * 1000) if self._auth else reply

    async def _post_json(self, url: httpx.URL, body: Any) -> tuple[httpx.Response, bytearray]:
        """Stops reading once the content exceeds REPLY_LIMIT."""
        # One client for each slot: a shared pool's bookkeeping grows with its connections.
        client = self._idle_clients.pop() if self._idle_clients else self.create_client()
        try:
            async with client.stream("POST", url, json=body) as response:
                content = bytearray()
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > REPLY_LIMIT:
                        break
            return response, content
        except httpx.RequestError as error:
            raise create_outage(self.url, error) from None
        finally:
            self._idle_clients.append(client)

    def build_body(self, request: Request) -> Any:
        route = self.provider.routes[request.job]
        if request.wants_logprobs and not route.has_logprobs:
            raise InputError(
                f"scoring = \"logprobs\" needs logprobs, and api '{self.settings.api}' has none"
            )
        body = merge_fields(route.encode_request(request, self.settings), route.fixed_fields)
        return merge_fields(body, self.settings.extra)

    def count_units(self, request: Request) -> int:
        """The number of billed units, as far as it follows from `request`."""
        count_units = self.provider.routes[request.job].count_units
        return count_units(request) if count_units else 1

    def parse_body(self, text: str) -> Any:
        """JSON, or else the text itself, with any echoed secret masked."""
        text = self._mask.mask_body(text)
        try:
            return json.loads(text, parse_int=_parse_integer)
        except ValueError, RecursionError:
            return text

    def decode_response(
        self, request: Request, status: int, headers: Mapping[str, str], response_body: Any
    ) -> Reply:
        """Raises the HarnessError that corresponds to an error response."""
        reply = self._decode_reply(request, status, headers, response_body)
        if not reply.usage:
            reply = replace(reply, usage=Usage(units=self.count_units(request)))
        is_unrequested = reply.logprobs is not None and not request.wants_logprobs
        return replace(reply, logprobs=None) if is_unrequested else reply

    def _decode_reply(
        self, request: Request, status: int, headers: Mapping[str, str], response_body: Any
    ) -> Reply:
        route = self.provider.routes[request.job]
        try:
            if is_output_limit_error(status, response_body, request):
                usage = Usage(output=self.settings.max_tokens or 0, estimated=True)
                return Reply(usage=usage, finish="length")
            error_status = get_embedded_error_status(response_body) if status == 200 else status
            if error_status:
                error = classify_error(error_status, headers, response_body, request)
                raise self.mask_secrets(error, error_status)
            if isinstance(response_body, dict | list):
                return route.decode_reply(response_body, headers)
        except LookupError, TypeError, ValueError, AttributeError, OverflowError:
            pass
        raise UnreadableReply(f"the reply is not in the format of api '{self.settings.api}'")

    async def aclose(self) -> None:
        while self._idle_clients:
            await self._idle_clients.pop().aclose()

    def create_client(self) -> httpx.AsyncClient:
        return create_http_client(
            self.url,
            uses_other_urls=bool(self._auth or self.settings.batch),
            headers=self._headers,
            auth=self._auth,
            # The executor bounds the call. A connect timeout is an outage, so it must be shorter.
            timeout=httpx.Timeout(None, connect=min(10, self.settings.timeout_s / 2)),
        )

    def mask_secrets(self, error: HarnessError, status: int) -> HarnessError:
        if self._mask.has_secrets or self._auth:
            error.args = (self._mask.mask_message(str(error)),)
        elif status in (401, 403) and isinstance(error, InputError):
            error.args = (f"{error}. No key was sent: name its variable with api_key_env",)
        return error


def _parse_integer(digits: str) -> float:
    """`int` refuses thousands of digits, which would discard a paid reply."""
    return int(digits) if len(digits) < 20 else float(digits)
