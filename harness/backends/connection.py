"""A backend, with all that executors must know about it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from pydantic import JsonValue

from harness.backends import pricing
from harness.backends.pricing import STANDARD_TIER
from harness.backends.providers.wire import TokenLimits
from harness.backends.settings import BackendSettings
from harness.backends.store import CallStore, compute_call_key
from harness.core import Backend, Job, Request, Usage

CHAT_BATCH_SIZES: dict[Job, int] = {"rank": 1000, "grade": 1, "write": 1}
_DEFAULT_MAX_TOKENS = 4096  # reserved for a backend that declares no limit
_SAMPLING_KEYS = {
    "model",
    "max_tokens",
    "max_tokens_field",
    "temperature",
    "structured",
    "extra",
    "options",
}


@dataclass
class Connection:
    backend: Backend
    settings: BackendSettings  # with its defaults filled in
    name: str = ""  # for messages
    identity: str | None = None  # all that can change a reply but the request; None: not stored
    # Replaces `identity` once the store is known, for a local model whose weights can change.
    resolve_identity: Callable[[CallStore], str] | None = None
    price: pricing.Pricer | None = None
    count_units: Callable[[Request], int] = lambda request: 1  # that `price.per_call` applies to
    # The jobs that it offers, each with the most snippets that one call takes.
    batch_sizes: Mapping[Job, int] = field(
        default_factory=lambda: {**CHAT_BATCH_SIZES, "score": 1000}
    )
    has_instruction_field: bool = False  # its rerank endpoint takes one apart from the query
    accepts_rubric: bool = True  # a decision model does, and a fake or the user's own backend may
    token_limits: TokenLimits | None = None  # of a decision model
    is_local: bool = False  # it computes in this process, and cannot be cancelled
    runs_alone: bool = False  # it uses this machine, so nothing runs while it is timed
    is_live: bool = True  # it calls a model, which may cost money and is not done offline
    is_timed_alone: bool = False  # it batches calls, but reports the latency of one on its own
    is_simulated: bool = False
    is_external: bool = True
    is_remote: bool = False  # an HTTP server on another machine
    open_backend: Callable[[], None] = lambda: None  # called only if requests will be sent
    # Loads a model or renews credentials. It runs before each call, outside its latency.
    prepare_call: Callable[[], None] | None = None

    @property
    def concurrency(self) -> int:
        return self.settings.concurrency or (1 if self.is_local else 16)

    @property
    def is_batch(self) -> bool:
        """Whether calls go out as batch jobs: each round can take a day, and has no latency."""
        return self.settings.batch

    @property
    def is_decision_model(self) -> bool:
        """Whether the model grades snippets on a rubric, and writes no text."""
        return "grade" in self.batch_sizes and "rank" not in self.batch_sizes

    @property
    def is_token_limited(self) -> bool:
        """Whether a limit on tokens replaces the spend cap, since the price is unknown."""
        return self.is_remote and self.price is None

    @property
    def sampling(self) -> dict[str, JsonValue]:
        return self.settings.model_dump(mode="json", include=_SAMPLING_KEYS, exclude_defaults=True)

    def compute_key(self, request: Request) -> str | None:
        """The request's key in the store, or None if this backend's calls are not stored."""
        if not self.identity:
            return None
        # A batch reply has no latency and another rate, so it never stands for a live one.
        identity = f"{self.identity} batch" if self.is_batch else self.identity
        return compute_call_key(identity, request, reads_snippets=":" in self.settings.api)

    def get_cost(self, usage: Usage) -> float | None:
        return self.price(usage) if self.price else usage.cost_usd

    def get_live_cost(self, usage: Usage) -> float | None:
        """The cost of a batch call at the standard tier. None for a live or unpriced backend."""
        if self.is_batch and self.price:
            return self.price(replace(usage, service_tier=STANDARD_TIER))
        return None

    def measure_usage(self, usage: Usage) -> float | None:
        """Returns `usage` in the budget's unit: USD, or tokens if the price is unknown."""
        return usage.input + usage.output if self.is_token_limited else self.get_cost(usage)

    def measure_max_usage(self, request: Request) -> float | None:
        """The most that `request` can use of its budget."""
        max_tokens = self.settings.max_tokens or _DEFAULT_MAX_TOKENS
        return self.measure_usage(pricing.estimate_max_usage(request, max_tokens))

    def validate_price(self, job: Job) -> None:
        """Refuses a declared price that lacks a rate at which `job` is billed."""
        if self.settings.price:
            writes_text = self.settings.api != "embedded" and not self.is_decision_model
            has_output = job in CHAT_BATCH_SIZES and writes_text
            pricing.validate_price(self.settings.price, has_output=has_output)
