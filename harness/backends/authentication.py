"""Authenticates an HTTP backend's requests: fixed headers, API keys and cloud credentials."""

import os
import re
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, override

import httpx

from harness._utils.concurrency import run_in_thread
from harness._utils.imports import import_optional, load_object
from harness.backends.errors import (
    SecretMask,
    describe_unset_variable,
    is_secret_header,
)
from harness.backends.providers.bedrock import require_region
from harness.backends.providers.wire import Provider
from harness.backends.settings import BackendSettings
from harness.core import HarnessError, InputError, Outage

type _SignerSource = Callable[[], Signer]  # renews the credentials if they are about to expire
type _AsyncFlow = AsyncGenerator[httpx.Request, httpx.Response]
_MAX_SIGNER_AGE_S = 30  # the libraries renew credentials at least 3 minutes before they expire


class Signer(NamedTuple):
    """One snapshot of the credentials. Signing does no I/O."""

    get_headers: Callable[[httpx.Request], dict[str, str]]
    secrets: tuple[str, ...]


class _CloudScheme(NamedTuple):
    module: str
    extra: str
    load_source: Callable[[BackendSettings], _SignerSource]
    hint: str


def _load_aws_source(settings: BackendSettings) -> _SignerSource:
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.exceptions import NoCredentialsError
    from botocore.session import Session

    region, credentials = require_region(settings), Session().get_credentials()
    if credentials is None:
        raise NoCredentialsError

    def get_signer() -> Signer:
        snapshot = credentials.get_frozen_credentials()

        def get_headers(request: httpx.Request) -> dict[str, str]:
            # Other headers stay unsigned, because a proxy may change them.
            signed = AWSRequest(request.method, str(request.url), data=request.content)
            for name, value in request.headers.items():
                if name == "content-type" or name.startswith("x-amz"):
                    signed.headers[name] = value
            SigV4Auth(snapshot, "bedrock", region).add_auth(signed)
            return dict(signed.headers)

        return Signer(get_headers, (snapshot.access_key, snapshot.token or ""))

    return get_signer


def _load_gcp_source(settings: BackendSettings) -> _SignerSource:
    import google.auth
    from google.auth.transport.requests import Request

    credentials, _ = google.auth.default(scopes=["https://www.googleapis.com/auth/cloud-platform"])
    transport = Request()

    def get_signer() -> Signer:
        if not credentials.valid:
            credentials.refresh(transport)  # type: ignore[no-untyped-call]
        headers: dict[str, str] = {}
        credentials.apply(headers)  # type: ignore[no-untyped-call]
        return Signer(lambda request: headers, (credentials.token or "",))

    return get_signer


def _load_entra_source(settings: BackendSettings) -> _SignerSource:
    from azure.identity import DefaultAzureCredential, get_bearer_token_provider

    is_foundry = httpx.URL(settings.base_url or "").host.endswith(".services.ai.azure.com")
    scope = f"https://{'ai' if is_foundry else 'cognitiveservices'}.azure.com/.default"
    get_token = get_bearer_token_provider(DefaultAzureCredential(), scope)

    def get_signer() -> Signer:
        token = get_token()
        return Signer(lambda request: {"authorization": f"Bearer {token}"}, (token,))

    return get_signer


CLOUD_SCHEMES = {
    "aws": _CloudScheme(
        "botocore", "aws", _load_aws_source, "Set AWS_PROFILE or the access key variables"
    ),
    "gcp": _CloudScheme(
        "google.auth.transport.requests",
        "gcp",
        _load_gcp_source,
        "Set GOOGLE_APPLICATION_CREDENTIALS, or run: gcloud auth application-default login",
    ),
    "entra": _CloudScheme(
        "azure.identity",
        "azure",
        _load_entra_source,
        "Set AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET, or run: az login",
    ),
}


def create_auth(settings: BackendSettings, base_directory: Path, mask: SecretMask) -> httpx.Auth:
    name = settings.auth or ""
    if name in CLOUD_SCHEMES:
        return CloudAuth(settings, mask)
    factory = load_object(name, base_directory)
    try:
        auth = factory()
    except Exception as error:
        raise _convert_error(name, error, is_transient=False) from None
    if not isinstance(auth, httpx.Auth):
        raise InputError(f"auth '{name}' must return an httpx.Auth, got {type(auth).__name__}")
    return _PlugInAuth(name, auth, mask)


def _convert_error(
    name: str, error: Exception, *, is_transient: bool, hint: str = ""
) -> HarnessError:
    """Omits the error's message, which could contain a secret."""
    if isinstance(error, HarnessError):
        return error
    message = f"auth '{name}' could not get credentials ({type(error).__name__})"
    return Outage(message) if is_transient else InputError(". ".join(filter(None, (message, hint))))


@dataclass
class _Login:
    get_signer: _SignerSource
    was_accepted: bool = False  # by the server


class CloudAuth(httpx.Auth):
    def __init__(self, settings: BackendSettings, mask: SecretMask) -> None:
        self._settings, self._mask, self._name = settings, mask, settings.auth or ""
        self._scheme = CLOUD_SCHEMES[self._name]
        import_optional(self._scheme.module, self._scheme.extra)
        self._lock = threading.Lock()
        self._login: _Login | None = None
        self._snapshot: tuple[_Login, Signer] | None = None
        self._refresh_time = 0.0

    def refresh_credentials(self) -> tuple[_Login, Signer]:
        """Blocks. It does I/O only if the credentials are absent or about to expire."""
        with self._lock:
            try:
                login = self._login or _Login(self._scheme.load_source(self._settings))
                signer = login.get_signer()
            except Exception as error:
                raise _convert_error(
                    self._name, error, is_transient=bool(self._snapshot), hint=self._scheme.hint
                ) from None
            for secret in signer.secrets:
                self._mask.add_rotating_secret(secret)
            self._login, self._snapshot, self._refresh_time = login, (login, signer), time.time()
            return login, signer

    @override
    async def async_auth_flow(self, request: httpx.Request) -> _AsyncFlow:
        is_fresh = self._login and time.time() - self._refresh_time < _MAX_SIGNER_AGE_S
        snapshot = self._snapshot if is_fresh else None
        login, signer = snapshot or await run_in_thread(self.refresh_credentials)
        await request.aread()
        request.headers.update(signer.get_headers(request))
        response = yield request
        login.was_accepted |= response.is_success
        if response.status_code == 401 and login.was_accepted:
            # Revoked before its expiry. A new login has an empty token cache, and its 401 is final.
            if self._login is login:
                self._login = None
            raise Outage(f"HTTP 401: the token of auth '{self._name}' is no longer accepted")


class _PlugInAuth(httpx.Auth):
    """Keeps a synchronous flow off the event loop, and masks the values that the flow adds."""

    def __init__(self, name: str, auth: httpx.Auth, mask: SecretMask) -> None:
        self._name, self._auth, self._mask = name, auth, mask
        self._lock = threading.Lock()
        self._was_accepted = False

    @override
    async def async_auth_flow(self, request: httpx.Request) -> _AsyncFlow:
        public_values = _list_values(request)
        is_async = type(self._auth).async_auth_flow is not httpx.Auth.async_auth_flow
        flow = self._auth.async_auth_flow(request) if is_async else self._run_in_threads(request)
        response = None
        try:
            while next_request := await self._advance_flow(flow, response):
                if next_request.url.netloc == request.url.netloc:
                    for value in _list_values(next_request) - public_values:
                        self._mask.add_rotating_secret(value)
                response = yield next_request
            self._was_accepted |= bool(response and response.is_success)
        finally:
            await flow.aclose()

    async def _advance_flow(
        self, flow: _AsyncFlow, response: httpx.Response | None
    ) -> httpx.Request | None:
        try:
            return await (anext(flow) if response is None else flow.asend(response))
        except StopAsyncIteration:
            return None
        except Exception as error:
            raise _convert_error(self._name, error, is_transient=self._was_accepted) from None

    async def _run_in_threads(self, request: httpx.Request) -> _AsyncFlow:
        await request.aread()
        flow, response = self._auth.sync_auth_flow(request), None
        while next_request := await run_in_thread(self._advance_sync_flow, flow, response):
            response = yield next_request
            if self._auth.requires_response_body:
                await response.aread()

    def _advance_sync_flow(
        self, flow: Generator[httpx.Request, httpx.Response], response: httpx.Response | None
    ) -> httpx.Request | None:
        with self._lock:  # as on an event loop, the user's code runs one step at a time
            try:
                return next(flow) if response is None else flow.send(response)
            except StopIteration:
                return None


def _list_values(request: httpx.Request) -> set[str]:
    """Omits numbers, such as a timestamp, because masking one would corrupt a JSON reply."""
    values = (*request.headers.values(), *request.url.params.values())
    return {value for value in values if value.strip("0123456789.")}


def build_headers(settings: BackendSettings, provider: Provider, mask: SecretMask) -> httpx.Headers:
    """Reads the environment variables, and adds each secret to `mask`."""
    headers = httpx.Headers(provider.headers)
    if settings.api_key_env:
        key = _read_secret(settings.api_key_env, "api_key_env", r"[!-~]+", "the key")
        headers[provider.key_header] = "Bearer " * (provider.key_header == "authorization") + key
        mask.add_secret(key)
    for name, value in settings.headers.items():
        headers[name] = value
        if is_secret_header(name):
            mask.add_secret(value)
    for name, variable in settings.headers_env.items():
        headers[name] = _read_secret(variable, "headers_env", r"[ -~]+", f"the header {name}")
        mask.add_secret(headers[name])
    return headers


def _read_secret(variable: str, setting: str, pattern: str, description: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not re.fullmatch(pattern, value):
        raise InputError(describe_unset_variable(variable, setting, description))
    return value
