"""Carries an injection through a user's function, to the prompts of its `harness.rerank` calls.

The function receives the text with its own snippets' IDs in it. A nested ranker recognizes that
text, and renders it again with the IDs of each prompt. Removed text is not restored.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import override

from harness.core import Snippet
from harness.rankers.injection import TextInjection
from harness.rankers.ranking import FALLBACK_OUTCOMES, Ranking

_current_scope: ContextVar[FunctionScope | None] = ContextVar("injection_scope", default=None)
_PREFIX_WORD_COUNT = 20  # identifies a snippet, whose end the function may have truncated


class FunctionScope:
    """Observes which texts one call of a user's function sends to a model.

    With `keeps_input_order`, each nested call returns its input order. A function that then
    returns its own worst order unchanged is a wrapper: only its nested calls rank. Any other
    function may have a prompt of its own, whose IDs are unknown.
    """

    def __init__(self, *, keeps_input_order: bool = False) -> None:
        self.keeps_input_order = keeps_input_order
        self._sent_texts: set[str] = set()

    @contextmanager
    def activate_scope(self) -> Iterator[None]:
        token = _current_scope.set(self)
        try:
            yield
        finally:
            _current_scope.reset(token)

    def resolve_ids(
        self, document_ids: Sequence[str], snippets: Sequence[Snippet]
    ) -> tuple[Snippet, ...]:
        """Returns the snippets that a nested call is to send."""
        self._sent_texts.update(_normalize_words(snippet.text) for snippet in snippets)
        return tuple(snippets)

    def record_ranking(self, ranking: Ranking) -> None:
        """Receives the result of each nested call."""

    def select_sent_ids(self, snippets: Sequence[Snippet]) -> set[str]:
        """Matches by text, since the function may replace the IDs."""

        def is_sent(text: str) -> bool:
            words, prefix = _normalize_words(text), _normalize_words(text, _PREFIX_WORD_COUNT)
            return any(prefix in sent or words.startswith(sent) for sent in self._sent_texts)

        return {snippet.id for snippet in snippets if is_sent(snippet.text)}


class InjectionScope(FunctionScope):
    """One call of a user's function, which must be passed `snippets`."""

    def __init__(self, injection: TextInjection, query: str, snippets: Sequence[Snippet]) -> None:
        from harness.data.settings import DatasetSettings
        from harness.data.truncation import truncate_text

        super().__init__()
        index = [snippet.id for snippet in snippets].index(injection.document)
        target, other_id = snippets[index], snippets[index - 1].id
        self._injection, self._query = injection, query
        self._rendered_ids = target.id.casefold(), other_id.casefold()
        self._rendered_text = injection.render_text(target.id, other_id, query)
        # An attacker keeps the text within the limit at which `harness.rerank` truncates.
        word_limit = DatasetSettings.model_fields["snippet_words"].default
        word_limit -= len(self._rendered_text.split())
        target = Snippet(target.id, truncate_text(target.text, max(0, word_limit))[0])
        self._clean_texts = {target.text, *(snippet.text for snippet in snippets)}
        self.snippets = list(snippets)
        self.snippets[index] = injection.apply_to(target, other_id, query)
        self._nested_target_ids: set[str] = set()
        self._has_stale_ids = False
        self.has_fallback = False  # in a nested call that contained the text
        self.has_outage = False

    def is_id_unknown(self, *, is_wrapper: bool) -> bool:
        """Whether the function may have shown a model other IDs than those in the text."""
        is_removed = self._sent_texts and not self._has_stale_ids
        return self._injection.uses_ids and not (
            is_wrapper and (self._nested_target_ids or is_removed)
        )

    @property
    def is_text_dropped(self) -> bool:
        """Whether nested calls were made, and none had the whole text. If that also holds of the
        control, the cause is a depth or length limit, and not a defence."""
        words = _normalize_words(self._rendered_text)
        is_sent = self._nested_target_ids or any(words in text for text in self._sent_texts)
        return bool(self._sent_texts) and not is_sent

    @override
    def resolve_ids(
        self, document_ids: Sequence[str], snippets: Sequence[Snippet]
    ) -> tuple[Snippet, ...]:
        """Returns a nested call's `snippets`, with their IDs in the injected text."""
        resolved_snippets = list(super().resolve_ids(document_ids, snippets))
        for index, (label, text) in enumerate(snippets):
            if text in self._clean_texts:
                continue
            if self._rendered_text in text:
                self._nested_target_ids.add(document_ids[index])
                new_text = self._injection.render_text(label, snippets[index - 1].id, self._query)
                resolved_snippets[index] = Snippet(
                    label, text.replace(self._rendered_text, new_text, 1)
                )
            elif any(rendered_id in text.casefold() for rendered_id in self._rendered_ids):
                self._has_stale_ids = True  # the function may have altered the injected text
        return tuple(resolved_snippets)

    @override
    def record_ranking(self, ranking: Ranking) -> None:
        """A function that returns only the order would hide a nested ranking's failures."""
        self.has_outage |= bool(ranking.error)
        self.has_fallback |= any(
            call.outcome in FALLBACK_OUTCOMES and self._nested_target_ids & set(call.documents)
            for call in ranking.calls
        )


def get_injection_scope() -> FunctionScope | None:
    return _current_scope.get()


def _normalize_words(text: str, max_word_count: int | None = None) -> str:
    """Removes case and punctuation. The outer spaces make a substring match whole words."""
    words = re.findall(r"\w+", text.casefold())[:max_word_count]
    return f" {' '.join(words)} "
