"""The backend protocol, its data types and the exceptions. Standard library only."""

from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, Self

__version__ = "0.1.0"
PASSAGE_SEPARATOR = "¶"  # with `passages = "all"`, the second passage of "d7" has the id "d7¶2"


class Snippet(NamedTuple):
    id: str
    """The document's id or, in a `Request`, the ID that the prompt shows."""
    text: str
    """The document's text, truncated at `snippet_words`, or the passage that `passages` selects."""

    @property
    def fields(self) -> Mapping[str, Any]:
        """The document's values of the system's `fields`, by name. A missing one is absent."""
        return {}

    def with_fields(self, fields: Mapping[str, Any]) -> Snippet:
        return SnippetWithFields(*self).set_fields(fields) if fields or self.fields else self

    def with_text(self, text: str) -> Snippet:
        return Snippet(self.id, text).with_fields(self.fields)

    def format_text(self) -> str:
        """The text, followed by each field's name and value."""
        parts = [self.text]
        for name, value in self.fields.items():
            parts.append(f"{name}: {', '.join(value) if isinstance(value, list) else value}")
        return " | ".join(parts)


class SnippetWithFields(Snippet):
    """Its fields are not an item, so it still unpacks as `(id, text)`."""

    fields: Mapping[str, Any] = {}

    def set_fields(self, fields: Mapping[str, Any]) -> Self:
        self.fields = fields
        return self


def append_fields(snippets: Iterable[Snippet]) -> tuple[Snippet, ...]:
    """Moves each snippet's fields to the end of its text."""
    return tuple([Snippet(s.id, s.format_text()) if s.fields else s for s in snippets])


class Message(NamedTuple):
    role: Literal["system", "user"]
    """`system` or `user`."""
    content: str
    """The rendered text."""


# Chat models rank, grade or write text, decision models grade, and others score or embed.
Job = Literal["rank", "grade", "score", "embed", "write"]


@dataclass(frozen=True, slots=True)
class Request:
    """One call. Chat models read `messages`; other backends read `query` and `snippets`."""

    query: str
    """The query's text."""
    snippets: tuple[Snippet, ...]
    """The snippets, with the IDs that the reply must use."""
    messages: tuple[Message, ...] = ()
    """The rendered prompt."""
    job: Job = "rank"
    """`rank` or `grade` for a chat model, `grade` for a decision model, and `score` or `embed` for
    another endpoint. For `write`, a chat model replies with one line of text, such as a query."""
    wants_json: bool = False
    """Whether the reply must be JSON, which a schema may enforce: `{"ranking": [...]}` for `rank`,
    and for `grade` an object from each snippet's ID to its grade, from 0 to 100."""
    repeat: int = 0
    """Part of the store key, so that an identical request can be sent again."""
    query_id: str = ""
    """The query's id in the dataset."""
    document_ids: tuple[str, ...] = ()
    """The documents' ids, in the order of `snippets`. They are never sent to a provider."""
    is_private: bool = False
    """Whether a snippet has `allow_external: false`."""
    wants_logprobs: bool = False
    """Whether the reply needs `logprobs`. Only its first token then matters."""
    rubric: tuple[str, ...] = ()
    """A decision model's levels, least relevant first. A grade is then the expected index of the
    level, or null if the model refuses that snippet."""
    instruction: str = ""
    """For a rerank endpoint that has such a field. Otherwise the system's instruction is part of
    `messages`, or else of `query`."""

    @property
    def wants_grade_object(self) -> bool:
        """Whether the reply is a JSON object from each snippet's ID to its grade."""
        return self.job == "grade" and self.wants_json

    @property
    def max_grade(self) -> int:
        """The highest valid grade in such an object."""
        return len(self.rubric) - 1 if self.rubric else 100


@dataclass(frozen=True, slots=True)
class Usage:
    """`input` includes the cached tokens, and `output` the thinking tokens."""

    input: int = 0
    """Prompt tokens."""
    output: int = 0
    """Reply tokens."""
    cache_read: int = 0
    """Tokens read from the prompt cache."""
    cache_write: int = 0
    """Tokens written to the prompt cache."""
    thinking: int = 0
    """Reasoning tokens."""
    units: int = 1
    """The multiplier of a per-call price, such as Cohere's search units."""
    estimated: bool = False
    """Whether the counts are estimates, because the provider reported none."""
    cache_write_1h: int = 0
    """The part of `cache_write` that has a lifetime of one hour."""
    service_tier: str = ""
    """The tier that served the call; empty if it was not reported."""
    cost_usd: float | None = None
    """The charge, if the provider reports it."""


# "other" is an unrecognized finish reason, which does not invalidate the reply.
Finish = Literal["stop", "length", "refusal", "other"]


@dataclass(frozen=True, slots=True)
class Reply:
    """Text, or one score or vector for each snippet, in the request's order."""

    text: str = ""
    """A chat model's answer."""
    scores: list[float] | None = None
    """A score for each snippet; higher is more relevant."""
    vectors: list[list[float]] | None = None
    """An embedding for each snippet."""
    usage: Usage | None = None
    """The token counts. Without them, they are estimated."""
    finish: Finish = "stop"
    """`stop`, `length` (cut off), `refusal` or `other`."""
    model: str = ""
    """The model version that served the call."""
    latency_ms: float | None = None
    """Replaces the measured time, so that a fake need not sleep."""
    invalid_reason: str = ""
    """Set if the provider's response shows that `text` is no answer."""
    logprobs: dict[str, float] | None = None
    """The log probabilities of the likeliest first tokens, by their text."""


class Backend(Protocol):
    """One call to one model. It may raise Rejected, Outage, TimeoutError or InputError.

    `Rejected` and `TimeoutError` cause a fallback, `Outage` a retry, and `InputError` stops the
    run. Any other exception leaves the run incomplete. An async `aclose` method is called at the
    end, if there is one. Stored calls are repeated when `options` or the backend's module
    change, but not when its imports do. The calls of an object that is passed from Python are
    stored only if it has an `identity`, a string that changes with its behaviour.
    """

    def complete(self, request: Request) -> Awaitable[Reply | str] | Reply | str:
        """Returns the model's answer to one `Request`. It may be sync or async."""


class HarnessError(Exception):
    """An expected error, which is reported as a message without a traceback."""


class InputError(HarnessError):
    """Bad input, configuration or credentials. It stops the run."""


class StorageError(HarnessError):
    """A write failed. What was stored is intact, and the run can be resumed."""


class Rejected(HarnessError):
    """The backend rejected this request (too long, filtered). Scored, never retried."""


class Outage(HarnessError):
    """A transient backend failure. Retried, never scored."""

    def __init__(
        self,
        message: str = "outage",
        *,
        retry_after: float | None = None,
        rate_limited: bool = False,
        maybe_billed: bool = False,
    ) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.rate_limited = rate_limited
        self.maybe_billed = maybe_billed
