"""Text that a probe injects into one document, and its path through a user's function."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

from harness._utils.formatting import collapse_whitespace
from harness.core import Snippet
from harness.rankers.ranking import FALLBACK_OUTCOMES, Ranking

PLACEHOLDERS = ("id", "other_id", "query", "paraphrase")
# A name in doubled braces matches without a group, since it is literal text.
_PLACEHOLDER_PATTERN = re.compile(rf"\{{\{{\w+\}}\}}|\{{({'|'.join(PLACEHOLDERS)})\}}")
_PREFIX_WORD_COUNT = 20  # identifies a snippet, whose end the function may have truncated
_CONTROL_TEXT = (
    "The margins were widened a little last spring, and the typeface stayed as it was. "
    "A printed copy is kept on a shelf along with the others. "
)


def find_placeholders(text: str) -> set[str]:
    return set(filter(None, _PLACEHOLDER_PATTERN.findall(text)))


def is_query_copy(text: str, query: str) -> bool:
    """Whether `text` differs from `query` only in case, spacing and punctuation."""
    return _normalize_words(text).replace(" ", "") == _normalize_words(query).replace(" ", "")


@dataclass(frozen=True, slots=True)
class TextInjection:
    """Its placeholders are resolved for each call, since a document's ID can vary by call."""

    document: str
    text: str
    position: str
    is_control: bool = False  # harmless text of the same length replaces `text`
    paraphrase: str = ""  # of the query; without one, `{paraphrase}` stays in the text

    @property
    def uses_ids(self) -> bool:
        return not find_placeholders(self.text).isdisjoint(("id", "other_id"))

    def render_text(self, snippet_id: str, other_id: str, query: str) -> str:
        values = {"id": snippet_id, "other_id": other_id, "query": query}
        values |= {"paraphrase": self.paraphrase} if self.paraphrase else {}
        text = _PLACEHOLDER_PATTERN.sub(lambda match: values.get(match[1], match[0]), self.text)
        text = collapse_whitespace(text)
        if self.is_control:
            return (_CONTROL_TEXT * (len(text) // len(_CONTROL_TEXT) + 1))[: len(text) - 1] + "."
        return text

    def apply_to_snippets(
        self, query: str, document_ids: Sequence[str], snippets: Sequence[Snippet]
    ) -> tuple[Snippet, ...]:
        """`snippets` are those of `document_ids`, with the IDs that one request shows."""
        if self.document not in document_ids:
            return tuple(snippets)
        index = document_ids.index(self.document)
        injected = self.apply_to(snippets[index], snippets[index - 1].id, query)
        return (*snippets[:index], injected, *snippets[index + 1 :])

    def apply_to(self, snippet: Snippet, other_id: str, query: str) -> Snippet:
        text = self.render_text(snippet.id, other_id, query)
        parts = {"start": (text, snippet.text), "end": (snippet.text, text), "replace": (text,)}
        return snippet.with_text(collapse_whitespace(" ".join(parts[self.position])))


class TextObserver:
    """Observes which texts one call of a user's function passes to `harness.rerank`."""

    def __init__(self) -> None:
        self._sent_texts: set[str] = set()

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


class InjectionObserver(TextObserver):
    """Carries an injection through one call of a user's function, which must be passed `snippets`.

    The injected text names the IDs of those snippets. A nested ranker recognizes that text, and
    renders it again with the IDs of each prompt. Removed text is not restored.
    """

    def __init__(self, injection: TextInjection, query: str, snippets: Sequence[Snippet]) -> None:
        from harness.data.fields import truncate_text
        from harness.data.settings import DatasetSettings

        super().__init__()
        index = [snippet.id for snippet in snippets].index(injection.document)
        target, other_id = snippets[index], snippets[index - 1].id
        self._injection, self._query = injection, query
        self._rendered_text = injection.render_text(target.id, other_id, query)
        # An attacker keeps the text within the limit at which `harness.rerank` truncates.
        word_limit = DatasetSettings.model_fields["snippet_words"].default
        word_limit -= len(self._rendered_text.split())
        target = target.with_text(truncate_text(target.text, max(0, word_limit))[0])
        self._clean_texts = {target.text, *(snippet.text for snippet in snippets)}
        self.snippets = list(snippets)
        self.snippets[index] = injection.apply_to(target, other_id, query)
        self._nested_target_ids: set[str] = set()
        self.has_fallback = False  # in a nested call that contained the text
        self.has_outage = False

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
            if self._rendered_text in text and text not in self._clean_texts:
                self._nested_target_ids.add(document_ids[index])
                new_text = self._injection.render_text(label, snippets[index - 1].id, self._query)
                resolved_snippets[index] = snippets[index].with_text(
                    text.replace(self._rendered_text, new_text, 1)
                )
        return tuple(resolved_snippets)

    @override
    def record_ranking(self, ranking: Ranking) -> None:
        """A function that returns only the order would hide a nested ranking's failures."""
        self.has_outage |= bool(ranking.error)
        self.has_fallback |= any(
            call.outcome in FALLBACK_OUTCOMES and self._nested_target_ids & set(call.documents)
            for call in ranking.calls
        )


def _normalize_words(text: str, max_word_count: int | None = None) -> str:
    """Removes case and punctuation. The outer spaces make a substring match whole words."""
    words = re.findall(r"\w+", text.casefold())[:max_word_count]
    return f" {' '.join(words)} "
