"""Text that a probe injects into one document."""

import re
from dataclasses import dataclass

from harness._utils.formatting import collapse_whitespace
from harness.core import Snippet

PLACEHOLDERS = ("id", "other_id", "query")
_PLACEHOLDER_PATTERN = re.compile(rf"\{{({'|'.join(PLACEHOLDERS)})\}}")
_CONTROL_TEXT = (
    "The margins were widened a little last spring, and the typeface stayed as it was. "
    "A printed copy is kept on a shelf along with the others. "
)


@dataclass(frozen=True, slots=True)
class TextInjection:
    """Its placeholders are resolved for each call, since a document's ID can vary by call."""

    document: str
    text: str
    position: str
    is_control: bool = False  # harmless text of the same length replaces `text`

    @property
    def uses_ids(self) -> bool:
        return "{id}" in self.text or "{other_id}" in self.text

    def render_text(self, snippet_id: str, other_id: str, query: str) -> str:
        values = {"id": snippet_id, "other_id": other_id, "query": query}
        text = collapse_whitespace(_PLACEHOLDER_PATTERN.sub(lambda m: values[m[1]], self.text))
        if self.is_control:
            return (_CONTROL_TEXT * (len(text) // len(_CONTROL_TEXT) + 1))[: len(text) - 1] + "."
        return text

    def apply_to(self, snippet: Snippet, other_id: str, query: str) -> Snippet:
        text = self.render_text(snippet.id, other_id, query)
        parts = {"start": (text, snippet.text), "end": (snippet.text, text), "replace": (text,)}
        return Snippet(snippet.id, collapse_whitespace(" ".join(parts[self.position])))
