"""A `[backends.NAME]` table."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Literal
from urllib.parse import parse_qs, urlsplit

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_serializer,
    field_validator,
)

from harness._utils.settings import Settings
from harness._utils.values import iter_leaves
from harness.backends.errors import is_secret_header, resembles_key
from harness.inference.loading import LocalModelOptions

# Cost reservation and reply parsing depend on these fields.
_RESERVED_FIELDS = {"model", "stream", "n", "candidateCount"}
_RESERVED_FIELDS |= {"messages", "contents", "query", "documents", "texts", "input", "inputs"}
_RESERVED_FIELDS |= {"queries", "sources", "state", "questions"}
_TOKEN_LIMIT_FIELDS = {"max_tokens", "max_completion_tokens", "maxOutputTokens", "num_predict"}
_TOKEN_LIMIT_FIELDS |= {"max_output_tokens", "maxTokens"}
_SECRET = re.compile(r"(key|(\b|_|access|auth)token|secret|password|authorization)$", re.IGNORECASE)
# The store's key leaves out only what is surely a credential: `sort_key` can change a reply.
_CREDENTIAL = re.compile(
    r"((api|access|secret).?key|^key|(^|api|access|auth|hf).?token|secret|password|authorization)$",
    re.IGNORECASE,
)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_FRAMING_HEADERS = ("content-length", "transfer-encoding")
_MASK = "***"  # in place of a secret; it is part of store keys
REGION_PATTERN = r"^[a-z0-9-]+$"
PROJECT_PATTERN = r"^[a-z0-9][a-z0-9.:-]*$"

Concurrency = Annotated[int, Field(ge=1, le=1024)]


class Price(Settings):
    """USD per million tokens, and per call.

    Without it, the price is OpenRouter's reported charge, or else the rate that genai-prices
    lists for the model, host and service tier. Each call is priced at the tier that served it. A
    declared price is scaled by the model's published ratio, or else by 0.5 for flex, 2 for
    priority and fast, and 3 for ultrafast. On Vertex AI, the header
    `X-Vertex-AI-LLM-Shared-Request-Type` requests a tier. Bedrock reports no rerank usage, so
    one search unit is estimated for each 100 chunks of 512 tokens.
    """

    input: NonNegativeFloat | None = None
    """USD per million input tokens, which is 0 for a free server. It is required, unless `per_call`
    is the only key."""
    output: NonNegativeFloat | None = None
    """USD per million output tokens. It is required for a chat model, unless `input` is 0."""
    cached_input: NonNegativeFloat | None = None
    """USD per million tokens read from the prompt cache. The default is `input`."""
    cache_write: NonNegativeFloat | None = None
    """USD per million tokens written to the prompt cache. The default is 1.25 times `input`, and a
    one-hour write costs at least twice `input`."""
    per_call: NonNegativeFloat | None = None
    """USD per call. It is multiplied by Cohere's search units, and counted once for each 100
    documents on Bedrock, whose rerank models have no published price."""


class BackendSettings(LocalModelOptions):
    """A model, and the settings for calling it.

    **Credentials.** Those of `auth` are renewed, and reach a gateway only if `auth` is set
    explicitly. Redirects are not followed, and loopback requests ignore proxies. A secret that a
    server echoes is masked.

    **Failures.** An outage or a rate limit is retried with backoff, or after the server's
    `Retry-After`. The run is incomplete after `retries` attempts or 100 seconds without any
    response, or if a document cannot be embedded. A rate limit uses no attempts while other
    calls succeed. After five unexplained rejections, a backend that also rejects a minimal test
    request stops the run.

    **Truncation.** Requests disable silent input truncation on OpenRouter, Ollama, Cohere,
    Voyage and TEI. Ollama gets a context of 16,384 tokens. OpenAI's paid prompt caching is
    turned off from GPT-5.6 on, unless `extra` has a `prompt_cache_*` key.

    **Local models.** An `embedded` model ranks from its logits, with thinking off, and with
    `pointwise` by `yes` against `no`. A local model's latency comes from a sample of queries
    that run alone: the first 20, and one of each length class. Where some of a query's scores
    are stored already, one query in ten is computed again for that sample. The other queries'
    latencies are estimated by their length.
    """

    api: str = "openai"
    """An HTTP provider, `embedded` for a Hugging Face model in this process, `simulated`, or your
    own `package.module:factory`."""
    model: str = ""
    """The model's name, or on Azure the deployment's. It is required over HTTP, except for
    `llamacpp` and `tei`; `embedded` defaults to `google/flan-t5-base`."""
    base_url: str | None = None
    """The server's URL, by default the provider's own. It may hold no credentials, and no query but
    `api-version`."""
    api_key_env: str | None = None
    """The environment variable that holds the API key. The default is the provider's usual
    variable, on the provider's own host only."""
    auth: str | None = None
    """`aws` (botocore's default chain), `gcp` (Application Default Credentials), `entra`
    (`DefaultAzureCredential`), or a `package.module:factory` that returns an `httpx.Auth`. The
    first two are the default on their clouds' own hosts."""
    headers: dict[str, str] = Field(default_factory=dict)
    """Request headers, by name. They are part of the store key, unless the name ends in a word such
    as `key`, `token` or `secret`, which makes the value a secret."""
    headers_env: dict[str, str] = Field(default_factory=dict)
    """By header name, the environment variable that holds the header's secret value."""
    region: Annotated[str, Field(pattern=REGION_PATTERN)] | None = None
    """The region for Bedrock or Vertex AI. It defaults to the one in `base_url` or the model's ARN,
    then to `AWS_REGION` or `AWS_DEFAULT_REGION`, or to `GOOGLE_CLOUD_LOCATION` or `global`."""
    project: Annotated[str, Field(pattern=PROJECT_PATTERN)] | None = None
    """The project for Vertex AI. It defaults to the one in `base_url`, then to
    `GOOGLE_CLOUD_PROJECT`."""
    external: bool | None = None
    """Whether text that is sent to it leaves your control. The default is true, even on loopback,
    which may be a gateway; it is false for `embedded` and `simulated`."""
    concurrency: Concurrency | None = None
    """The calls in flight, from 1 to 1,024, shared by the backend's systems. The default is 16, or
    1 on loopback."""
    timeout_s: PositiveFloat = 30
    """The time limit of a whole call, in seconds. A call that exceeds it falls back."""
    retries: NonNegativeInt = 10
    """The number of further attempts of a call after an outage or a rate limit."""
    requests_per_minute: PositiveFloat | None = None
    """A rate limit. Calls are spaced evenly to stay under it."""
    tokens_per_minute: PositiveFloat | None = None
    """A rate limit on estimated input tokens. Leave room for output if the provider counts it."""
    price: Price | None = None
    """Your own price, which replaces the published one. It is that of the standard tier, or of the
    flex tier if `extra` requests that."""
    max_tokens: PositiveInt | None = None
    """The maximum length of a reply, including thinking. The default is 4,096 on a provider's own
    host, and 1,024 elsewhere."""
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    """The request field for `max_tokens` on an OpenAI-compatible server. The default is
    `max_completion_tokens` for OpenAI and Azure, and `max_tokens` elsewhere."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature. By default none is sent, because many models refuse one."""
    structured: bool = True
    """Whether to send a JSON schema when the prompt asks for JSON. The reply is validated either
    way."""
    batch: bool = False
    """Whether to send calls through the batch API of `openai`, `openai-responses`, `anthropic` or
    `gemini`. `concurrency`, `timeout_s` and the rate limits then do not apply."""
    embedding_batch_size: PositiveInt | None = None
    """The maximum number of texts in one embeddings request. The default is 32, and it is halved
    when the server rejects a request."""
    extra: dict[str, Any] = Field(default_factory=dict)
    """Fields that are merged into each request's body. They cannot set the model, the text, the
    token limit, `stream` or `n`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments of `simulated` or of your own factory."""

    @field_serializer("extra", "options", when_used="json")
    def _mask_secret_fields(self, table: dict[str, Any]) -> Any:
        return _mask_secrets(table, _SECRET, lambda value: type(value).__name__)

    @field_serializer("api_key_env", when_used="json")
    def _mask_pasted_key(self, name: str | None) -> str | None:
        return _MASK if name and resembles_key(name) else name

    @field_serializer("headers", when_used="json")
    def _mask_secret_headers(self, headers: dict[str, str]) -> dict[str, str]:
        return {
            name: _MASK if is_secret_header(name) or resembles_key(value) else value
            for name, value in headers.items()
        }

    @field_serializer("headers_env", when_used="json")
    def _mask_pasted_headers(self, variables: dict[str, str]) -> dict[str, str | None]:
        return {name: self._mask_pasted_key(variable) for name, variable in variables.items()}

    def get_passthrough_fields(self) -> Any:
        """`extra`, `options` and any headers that are not secret, to be hashed."""
        fields = _mask_secrets([self.extra, self.options], _CREDENTIAL, repr)
        headers = sorted(
            [name.lower(), value]
            for name, value in self.headers.items()
            if not is_secret_header(name)
        )
        return [*fields, headers] if headers else fields

    @field_validator("base_url")
    @classmethod
    def _validate_url(cls, url: str | None) -> str | None:
        return validate_url(url, "http://127.0.0.1:8080/v1", allowed_keys=["api-version"])

    @field_validator("api_key_env")
    @classmethod
    def _validate_variable_name(cls, name: str | None) -> str | None:
        if name is not None and not name.isidentifier():
            raise ValueError("expected the name of an environment variable, not the key itself")
        return name

    @field_validator("auth")
    @classmethod
    def _validate_auth(cls, auth: str | None) -> str | None:
        if auth is not None and not re.fullmatch(r"entra|aws|gcp|[\w.]+:\w+", auth):
            raise ValueError('expected "entra", "aws", "gcp" or "package.module:factory"')
        return auth

    @field_validator("headers", "headers_env")
    @classmethod
    def _validate_headers(cls, headers: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        for name, value in headers.items():
            if not _HEADER_NAME.fullmatch(name):
                raise ValueError("a header name cannot be empty, or contain a space or a colon")
            if name.lower() in _FRAMING_HEADERS:
                raise ValueError(f"the header {name} cannot be set")
            if info.field_name == "headers_env":
                cls._validate_variable_name(value)
            elif not re.fullmatch(r"[ -~]*", value.strip()):
                raise ValueError(f"the value of the header {name} must be printable ASCII")
        return {name: value.strip() for name, value in headers.items()}

    @field_validator("extra")
    @classmethod
    def _validate_extra(cls, extra: dict[str, Any]) -> dict[str, Any]:
        for key in _iter_body_keys(extra):
            if key in _TOKEN_LIMIT_FIELDS:
                raise ValueError(f"set the backend's max_tokens instead of '{key}'")
            if key in _RESERVED_FIELDS:
                raise ValueError(f"'{key}' cannot be passed through")
        return extra


def validate_url(url: str | None, example: str, allowed_keys: Iterable[str] = ()) -> str | None:
    """Raises ValueError for credentials, a fragment, or a query key outside `allowed_keys`."""
    if url is None:
        return None
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"expected an HTTP URL, such as {example}")
    query_keys = parse_qs(parts.query, keep_blank_values=True).keys() - allowed_keys
    if "@" in parts.netloc or query_keys or parts.fragment:
        raise ValueError("a URL is saved with results, so keep keys out of it: use api_key_env")
    return url.strip()


def has_masked_secret(value: object) -> bool:
    """Whether `value`, from a saved table, has a secret that was masked."""
    return any(isinstance(leaf, str) and leaf == _MASK for _, leaf in iter_leaves(value))


def _iter_body_keys(table: dict[str, Any]) -> Iterator[str]:
    for key, value in table.items():
        yield key
        if key in ("generationConfig", "options", "inferenceConfig") and isinstance(value, dict):
            yield from value


def _mask_secrets(value: Any, secret: re.Pattern[str], describe: Callable[[Any], str]) -> Any:
    """Settings are saved with results, and a key may have been put among them."""
    if isinstance(value, dict):
        return {
            key: _MASK if secret.search(str(key)) else _mask_secrets(item, secret, describe)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_mask_secrets(item, secret, describe) for item in value]
    return value if isinstance(value, str | int | float | None) else describe(value)
