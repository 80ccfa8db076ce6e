"""The keys of an `llm` system, with the defaults that suit its backend."""

from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, override

from pydantic import Field, PositiveInt, field_validator, model_validator

from harness._utils.imports import load_object
from harness._utils.settings import CallableReference
from harness._utils.values import as_list, suggest_name
from harness.backends.connection import Connection
from harness.backends.session import BackendClient
from harness.core import InputError
from harness.rankers.llm.prompts import IdScheme, Prompt
from harness.rankers.llm.replies import DEFAULT_LABELS, normalize_token
from harness.rankers.llm.reranker import LlmRanker, ReplyReader
from harness.rankers.llm.strategies import (
    STRATEGIES,
    Strategy,
    StrategyParameters,
    rank_groupwise,
    with_shuffles,
)
from harness.rankers.protocols import Ranker
from harness.rankers.settings import BuildContext, ReadingSettings, load_function

_LETTER_COUNT = 26
_TOP_N_PROMPTS = {"hardened": "hardened-top-n", "plain": "plain-top-n"}
_FEED_PROMPTS = {  # by the default prompt for search
    "hardened": "history",
    "pointwise": "history-pointwise",
    "labels": "history-pointwise",
    "compact": "history-compact",
    "yes-no": "history-yes-no",
    "groupwise": "history-groupwise",
}
_GRADING_STRATEGIES = ("groupwise", "pointwise")
_DEFAULT_WINDOWS = {"groupwise": 30, "setwise": 4}
_SEARCH_RUBRIC = (
    "It is about something else.",
    "It has the query's subject, but does not help the searcher.",
    "It meets part of the searcher's need.",
    "It meets the searcher's need fully.",
)
_FEED_RUBRIC = (
    "Nothing in the history suggests it.",
    "It is only loosely related to the history.",
    "It is close to an interest of the history.",
    "It continues a main interest of the history.",
)


class LlmSettings(ReadingSettings):
    """Ranks with a chat model or a decision model.

    **Replies.** A ranking may be `{"ranking": ["a", "b"]}`, a JSON list or `[a] > [b]`. A grade
    is yes or no, a number alone at the reply's start or end, or a named one, as in `Score: 7`
    and `{"score": 7}`. Surrounding prose and reasoning are ignored, and two different grades are
    invalid. The reasons for a fallback are `duplicate`, `missing`, `too many`, `unknown id`,
    `out of range`, `cut off`, `refusal`, `empty` and `unparseable`, or the provider's own.

    **`groupwise`** splits the candidates into consecutive windows of equal size. A valid reply
    is a JSON object, alone or under one key, from exactly the window's IDs to numbers from 0 to
    100. After any other reply, the window's documents keep their positions.

    **Logprobs** are those of the 20 likeliest first tokens. If the server allows fewer, set
    `top_logprobs` in the backend's `extra`. A reply is invalid if the labels have under 1% of
    the probability. A backend that returns no logprobs stops the run.

    **A decision model** gets the rendered prompt as its state, and one question for each
    snippet. If it refuses a question, that document keeps its position, and the call counts as a
    fallback. `window` is at most 400 on OpenAI, and 200 on OpenRouter. On TypeSafe and
    OpenRouter, windows shrink to fit 32,768 tokens of state and 65,536 in all, at three bytes a
    token.
    """

    summary_fields = ("position_wins",)
    has_feature_scores = False
    kind: str = "llm"
    backend: str = ""
    """The backend's name. It may be omitted if there is only one."""
    strategy: CallableReference = "sliding"
    """`sliding`, `heats`, `top-down`, `setwise`, `pairwise`, `pointwise`, `groupwise`, or your own
    `package.module:name`. With `scoring = "logprobs"` the default is `pointwise`. A decision model
    takes `groupwise`, its default, or `pointwise`."""
    window: int | None = Field(default=None, ge=2, le=1000)
    """The number of snippets in one call. The default is 20, or 30 for `groupwise`, or 4 for
    `setwise` and for an embedded model."""
    stride: PositiveInt | None = None
    """The step between the windows of `sliding`, which must be below `window`. The default is half
    the window."""
    top: PositiveInt = 10
    """The number of top ranks that `setwise`, `pairwise` and `top-down` determine; for `top-down`,
    at most half the window. It defaults to `top_n` if that is set."""
    shuffles: int = Field(default=1, ge=1, le=100)
    """Above 1, that many shuffled inputs are ranked concurrently and merged by mean rank, or
    for `groupwise` by mean grade."""
    prompt: str | None = None
    """A Jinja file, or a built-in prompt such as `hardened` (the default), `plain` or `delimited`.
    The default for grades is `pointwise`, `groupwise` or `labels`, for an embedded model `compact`
    or `yes-no`, and for a feed a `history` prompt."""
    ids: IdScheme | None = None
    """The IDs in the prompt: a hash that is the same in every window and reveals no rank
    (`stable`), a hash of the input position, the document's id, 1, 2, ... or A, B, ... The default
    is `stable`, or `letter` for an embedded model. For a chat model's `groupwise` it is
    `hashed-position`, so that queries share their schemas."""
    on_invalid: Literal["fallback", "repair"] = "fallback"
    """`repair` keeps the first mention of each ID in an invalid reply, and appends the others in
    input order; `groupwise` leaves them in position. Such a call is counted as `repaired`."""
    fallback: Literal["window", "query"] = "window"
    """Whether a timeout, a rejection or an invalid reply restores the input order of its window or
    of the whole query."""
    scoring: Literal["text", "logprobs"] = "text"
    """`logprobs` makes one call for each snippet, and ranks by the expected index of its label
    under the probabilities of the reply's first token."""
    labels: tuple[str, ...] = Field(default=DEFAULT_LABELS, min_length=2)
    """The labels for logprob scoring, least relevant first. Each must differ in its first token, so
    stop at `9`; an embedded model takes only the default."""
    top_n: PositiveInt | None = None
    """The model returns exactly its best `top_n` IDs, and the other documents follow in input
    order. Your own prompt must ask for that many; it does not apply to grades."""
    parser: CallableReference | None = None
    """A function from a reply's whole text to the prompt's IDs, best first, as
    `package.module:name`. Its result is validated like any reply, and an exception makes the reply
    `unparseable`."""
    rubric: tuple[str, ...] = Field(default=(), exclude_if=lambda levels: not levels)
    """A decision model's 2 to 10 levels, least relevant first. The score is the expected index of
    the level. The default has four. With it, a simulated backend acts as a decision model."""

    @field_validator("rubric")
    @classmethod
    def _validate_rubric(cls, levels: tuple[str, ...]) -> tuple[str, ...]:
        if not 2 <= len(levels) <= 10:
            raise ValueError(f"expected 2 to 10 levels, got {len(levels)}")
        if len({level.strip() for level in levels} - {""}) < len(levels):
            raise ValueError("each level must be non-empty, and differ from the others")
        return levels

    @field_validator("labels", mode="before")
    @classmethod
    def _convert_integer_labels(cls, labels: Any) -> Any:
        return [str(label) if type(label) is int else label for label in as_list(labels)]

    @model_validator(mode="before")
    @classmethod
    def _set_default_strategy(cls, table: Any) -> Any:
        if isinstance(table, dict) and table.get("scoring") == "logprobs":
            return {"strategy": "pointwise"} | table
        has_rubric = isinstance(table, dict) and "rubric" in table
        return {"strategy": "groupwise"} | table if has_rubric else table

    @model_validator(mode="after")
    def _validate_reply_format(self) -> Self:
        is_pointwise = self.strategy == "pointwise"
        if self.scoring == "logprobs" and self.strategy in STRATEGIES and not is_pointwise:
            raise ValueError(
                f"scoring 'logprobs' needs strategy 'pointwise', got '{self.strategy}'"
            )
        if self.strategy in _GRADING_STRATEGIES and (self.top_n or self.parser):
            raise ValueError(
                f"top_n and parser apply to rankings, not to strategy '{self.strategy}'"
            )
        if self.labels != DEFAULT_LABELS and self.scoring != "logprobs":
            raise ValueError(f"labels needs scoring 'logprobs', got '{self.scoring}'")
        if len(set(map(normalize_token, self.labels)) - {""}) < len(self.labels):
            raise ValueError(
                f"labels must be non-empty and differ by more than case, got {self.labels}"
            )
        return self

    @property
    def logprob_labels(self) -> tuple[str, ...]:
        return self.labels if self.scoring == "logprobs" else ()

    def with_default_strategy(self, *, is_decision_model: bool) -> Self:
        """Returns these settings with the default `strategy` of a decision model, if it is one."""
        if "strategy" in self.model_fields_set or not is_decision_model:
            return self
        return self.model_copy(update={"strategy": "groupwise"})

    @override
    def build_ranker(self, context: BuildContext) -> Ranker:
        client = context.get_client(self.backend, "grade")
        api, is_feed = client.connection.settings.api, context.dataset.has_history_queries
        settings = self.with_default_strategy(is_decision_model=client.connection.is_decision_model)
        if client.connection.is_decision_model and not self.rubric:
            rubric = _FEED_RUBRIC if is_feed else _SEARCH_RUBRIC
            settings = settings.model_copy(update={"rubric": rubric})
        if is_feed and not self.prompt:
            name = settings._get_default_prompt(api == "embedded")
            settings = settings.model_copy(update={"prompt": _FEED_PROMPTS[name]})
        return settings._build_for_client(client, context)

    def _build_for_client(self, client: BackendClient, context: BuildContext) -> Ranker:
        """These settings have the defaults of the backend and the dataset."""
        base_directory, seed = context.base_directory, context.seed
        self._validate_backend(client.connection)
        is_embedded = client.connection.settings.api == "embedded"
        parameters = self._resolve_parameters(is_embedded)
        id_scheme = self._resolve_id_scheme(is_embedded, parameters.window)
        saved = context.saved_prompts.get(context.name)
        prompt = Prompt(**saved) if saved else self._load_prompt(is_embedded, base_directory)
        strategy = self._load_strategy(base_directory)
        if strategy is rank_groupwise:
            strategy = partial(rank_groupwise, shuffle_count=self.shuffles, seed=seed)
        elif self.shuffles > 1:
            strategy = with_shuffles(strategy, self.shuffles, seed)
        parser = load_function(self.parser, base_directory) if self.parser else None
        reader = ReplyReader(
            client.connection, prompt.accepts_yes_no, self.logprob_labels, self.top_n, parser
        )
        return LlmRanker(
            client,
            strategy,
            parameters,
            prompt,
            reader,
            id_scheme,
            self.on_invalid,
            self.fallback,
            self.rubric,
            client.connection.token_limits,
            gives_scores=self.strategy in _GRADING_STRATEGIES or self.strategy not in STRATEGIES,
        )

    def _validate_backend(self, connection: Connection) -> None:
        api = connection.settings.api
        if api == "embedded" and tuple(map(normalize_token, self.labels)) != DEFAULT_LABELS:
            raise InputError(f"api 'embedded' has the labels 'no' and 'yes', got {self.labels}")
        if api == "embedded" and self.strategy == "groupwise" and not self.rubric:
            raise InputError("api 'embedded' writes no text, which strategy 'groupwise' needs")
        if not self.rubric:
            return
        if not connection.accepts_rubric:
            raise InputError(f"rubric applies to decision models, and api '{api}' has none")
        if self.strategy not in _GRADING_STRATEGIES:
            raise InputError(
                f"a decision model needs strategy 'groupwise' or 'pointwise', got '{self.strategy}'"
            )
        if self.logprob_labels or self.top_n or self.parser:
            raise InputError(
                "scoring 'logprobs', top_n and parser do not apply to a decision model"
            )
        if connection.is_decision_model and (self.window or 0) > connection.batch_sizes["grade"]:
            raise InputError(
                f"window must be at most {connection.batch_sizes['grade']}, the limit of "
                f"api '{api}' on questions, got {self.window}"
            )

    def _resolve_parameters(self, is_embedded: bool) -> StrategyParameters:
        window = self.window or (4 if is_embedded else _DEFAULT_WINDOWS.get(str(self.strategy), 20))
        stride = self.stride or window // 2
        if stride >= window:
            raise InputError(f"stride must be below window ({window}), got {stride}")
        if (
            self.strategy == "top-down"
            and "top" in self.model_fields_set
            and self.top > window // 2
        ):
            raise InputError(
                f"top must be at most half the window ({window // 2}) for top-down, got {self.top}"
            )
        top = self.top if "top" in self.model_fields_set else self.top_n or self.top
        return StrategyParameters(window, stride, top)

    def _resolve_id_scheme(self, is_embedded: bool, window: int) -> IdScheme:
        if self.ids == "letter" and window > _LETTER_COUNT:
            raise InputError(
                f"ids 'letter' needs a window of at most {_LETTER_COUNT}, got {window}"
            )
        if self.strategy == "groupwise" and not self.rubric:
            return self.ids or "hashed-position"
        positional: IdScheme = "letter" if window <= _LETTER_COUNT else "position"
        return self.ids or (positional if is_embedded else "stable")  # small models prefer letters

    def _get_default_prompt(self, is_embedded: bool) -> str:
        if self.rubric or self.strategy == "groupwise":
            return "groupwise"
        grade_name = "labels" if self.logprob_labels else "pointwise"
        default_names = ("compact", "yes-no") if is_embedded else ("hardened", grade_name)
        return default_names[self.strategy == "pointwise" or bool(self.logprob_labels)]

    def _load_prompt(self, is_embedded: bool, base_directory: Path) -> Prompt:
        is_groupwise = bool(self.rubric) or self.strategy == "groupwise"
        is_pointwise = self.strategy == "pointwise" and not is_groupwise
        name = self.prompt or self._get_default_prompt(is_embedded)
        if name in ("groupwise", _FEED_PROMPTS["groupwise"]) and not is_groupwise:
            raise InputError(f"prompt {name} needs strategy 'groupwise', got '{self.strategy}'")
        variables = {"top_n": self.top_n, "labels": self.logprob_labels, "rubric": self.rubric}
        prompt = Prompt.from_name(
            _TOP_N_PROMPTS.get(name, name) if self.top_n else name, base_directory
        ).with_variables({key: value for key, value in variables.items() if value})
        if self.strategy in _GRADING_STRATEGIES and prompt.wants_json:
            raise InputError(
                f"prompt {prompt.name} asks for a ranking, and {self.strategy} needs a grade"
            )
        prompt.validate_template(
            needs_ids=self.strategy in STRATEGIES and not is_pointwise, field_names=self.fields
        )
        return prompt

    def _load_strategy(self, base_directory: Path) -> Strategy:
        name = self.strategy
        if not isinstance(name, str):
            return name
        if name not in STRATEGIES and ":" not in name:
            raise InputError(f"unknown strategy '{name}'. {suggest_name(name, STRATEGIES)}")
        return STRATEGIES.get(name) or load_object(name, base_directory)
