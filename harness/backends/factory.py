"""Creates a connection from a backend's settings, or from the user's object."""

import inspect
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path

from harness._utils.hashing import hash_values
from harness._utils.imports import load_object
from harness._utils.values import suggest_name
from harness.backends import pricing
from harness.backends.connection import Connection
from harness.backends.pricing import find_published_price
from harness.backends.providers import PROVIDERS
from harness.backends.settings import BackendSettings
from harness.backends.simulated import SimulatedBackend, create_dataset_relevance
from harness.core import Backend, InputError
from harness.inference.loading import LocalModelOptions

type _Qrels = Mapping[str, Mapping[str, float]]

_HTTP_KEYS = (
    "batch",
    "auth",
    "headers",
    "headers_env",
    "region",
    "project",
    "embedding_batch_size",
)


def create_connection(
    source: BackendSettings | Backend,
    base_directory: Path = Path(),
    qrels: _Qrels | None = None,
    seed: int = 0,
) -> Connection:
    """`qrels` and `seed` are for a simulated backend."""
    if not isinstance(source, BackendSettings):
        return _connect_object(source)
    settings, api = source, source.api
    if settings.options and api in (*PROVIDERS, "embedded"):
        raise InputError(f"options do not apply to api '{api}'; did you mean extra?")
    _reject_inapplicable_keys(settings)
    if settings.price:
        pricing.validate_price(settings.price, has_output=False)
    if api in PROVIDERS:
        connection = _connect_http(settings, base_directory)
    elif api == "embedded":
        from harness.backends.embedded import connect_embedded

        connection = connect_embedded(settings, base_directory)
        connection.accepts_rubric = False
    elif api == "simulated" and qrels is not None:
        connection = _connect_simulated(settings, qrels, seed)
    elif ":" in api:
        connection = _connect_plug_in(settings, base_directory)
    else:
        valid_names = [*PROVIDERS, "embedded", *(["simulated"] if qrels else [])]
        raise InputError(f"unknown api '{api}'. {suggest_name(api, valid_names)}")
    if settings.price and api not in PROVIDERS:
        connection.price = pricing.create_pricer(settings)
    if settings.external is not None:
        connection.is_external = settings.external
    connection.name = api
    return connection


def _reject_inapplicable_keys(settings: BackendSettings) -> None:
    keys = [] if settings.api in PROVIDERS else [*_HTTP_KEYS]
    keys += [] if settings.api == "embedded" else LocalModelOptions.model_fields
    for key in keys:
        if getattr(settings, key):
            scope = "an HTTP backend" if key in _HTTP_KEYS else "api 'embedded'"
            raise InputError(f"{key} applies only to {scope}, but api is '{settings.api}'")


def _connect_http(settings: BackendSettings, base_directory: Path) -> Connection:
    from harness.backends.http_backend import HttpBackend, is_alias, is_loopback, is_provider_host

    backend = HttpBackend(settings, base_directory)
    provider, url = backend.provider, backend.url
    connection = Connection(backend, backend.settings, open_backend=backend.open_client)
    connection.count_units = backend.count_units
    if backend.settings.auth:
        connection.prepare_call = backend.refresh_credentials
    sampling = connection.sampling
    if settings.api == "openai" and not settings.max_tokens_field and is_alias(url, provider):
        # The default field name cannot change a reply, and stored keys for these hosts lack it.
        del sampling["max_tokens_field"]
    passthrough_fields = settings.get_passthrough_fields()
    connection.identity = hash_values(settings.api, str(url), sampling, passthrough_fields)
    connection.batch_sizes = {job: route.max_batch_size for job, route in provider.routes.items()}
    if settings.embedding_batch_size:
        connection.batch_sizes = {**connection.batch_sizes, "embed": settings.embedding_batch_size}
    connection.has_instruction_field = any(r.has_instruction for r in provider.routes.values())
    connection.accepts_rubric = provider.is_decision_model
    if provider.is_decision_model:
        connection.token_limits = provider.routes["grade"].token_limits
    connection.is_remote = not is_loopback(url.host)
    published_price = None
    if connection.is_remote:
        provider_id = provider.price_id if is_provider_host(url, provider) else None
        published_price = find_published_price(settings.model, url, provider_id)
    connection.price = pricing.create_pricer(settings, published_price)
    return connection


def _connect_simulated(settings: BackendSettings, qrels: _Qrels, seed: int) -> Connection:
    valid_names = [field.name for field in fields(SimulatedBackend)][1:]
    for key, value in settings.options.items():
        if key not in valid_names:
            raise InputError(f"unknown option '{key}'. {suggest_name(key, valid_names)}")
        maximum = 1 if key.endswith(("rate", "gullibility")) else 1e9
        if not isinstance(value, int | float) or not 0 <= value <= maximum:
            raise InputError(f"options.{key} must be a number from 0 to {maximum:g}, got {value!r}")
    backend = SimulatedBackend(create_dataset_relevance(qrels), **{"seed": seed} | settings.options)
    return _wrap_backend(backend, settings)


def _connect_plug_in(settings: BackendSettings, base_directory: Path) -> Connection:
    factory = load_object(settings.api, base_directory)
    try:
        backend = factory(**settings.options)
    except Exception as error:
        raise InputError(f"{settings.api} raised {type(error).__name__}: {error}") from error
    connection = _wrap_backend(backend, settings)
    if not connection.is_simulated:  # an edit to its module can change its replies
        module_file = getattr(inspect.getmodule(factory), "__file__", None)
        source_lines = Path(module_file).read_bytes().splitlines() if module_file else None
        connection.identity = hash_values(
            settings.api, connection.sampling, settings.get_passthrough_fields(), source_lines
        )
    return connection


def _connect_object(backend: Backend) -> Connection:
    """Calls are stored only if `backend` has an `identity` of all that changes its replies."""
    api = f"{type(backend).__module__}:{type(backend).__qualname__}"
    connection = _wrap_backend(backend, BackendSettings(api=api))
    if connection.is_live and (identity := getattr(backend, "identity", None)):
        connection.identity = hash_values(api, identity)
    return connection


def _wrap_backend(backend: Backend, settings: BackendSettings) -> Connection:
    if not callable(getattr(backend, "complete", None)):
        raise InputError(f"a backend needs a complete(request) method; {settings.api} has none")
    is_simulated = getattr(backend, "simulated", False)
    return Connection(
        backend,
        settings,
        name=settings.api,
        is_local=is_simulated,
        runs_alone=is_simulated,
        is_live=not is_simulated,
        is_simulated=is_simulated,
        is_external=not is_simulated,
    )
