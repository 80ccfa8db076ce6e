"""Formats numbers and text for display. Standard library only."""

import re
import unicodedata
from collections.abc import Sequence

UNKNOWN = "unknown"
# Terminal control codes, line separators, bidirectional controls and surrogates.
_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u2060\ufeff"))
_SURROGATE = re.compile("[\ud800-\udfff]")


def replace_surrogates(text: str, replacement: str = "\ufffd") -> str:
    """Joins surrogate pairs. A lone surrogate, such as half of an emoji, has no UTF-8 encoding."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    joined_text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return _SURROGATE.sub(replacement, joined_text)


def escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_number(value: float | None, format_spec: str = ".3f") -> str:
    return "-" if value is None else format(value, format_spec)


def format_percent(value: float | None) -> str:
    """Formats a fraction. A value strictly between 0 and 1 is never rounded to 0% or 100%."""
    if value is None:
        return "-"
    if 0 < value < 0.001 or 0.999 < value < 1:
        return "<0.1%" if value < 0.5 else ">99.9%"
    return f"{value:.1%}".replace(".0%", "%")


def format_usd(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if 0 < value < 0.0001:
        return "<$0.0001"
    return f"${value:.4f}" if 0 < value < 0.1 else f"${value:,.2f}" if value else "$0"


def format_cost(value: float | None) -> str:
    """Like `format_usd`, for use after "at" in a sentence."""
    return "an unknown cost" if value is None else format_usd(value)


def format_duration(ms: float | None) -> str:
    if ms is None:
        return UNKNOWN
    return f"{ms / 1000:,.1f} s" if ms >= 1000 else f"{ms:.0f} ms" if ms >= 10 else f"{ms:.1f} ms"


def format_p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def format_approximate(count: int) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"


def format_ratio(ratio: float) -> str:
    return f"{float(f'{ratio:.2g}'):,g} times"


def format_count(count: int, noun: str) -> str:
    """`noun` is singular, and has a regular plural, as "call" and "query" do."""
    plural = re.sub("(?<![aeou])y$", "ie", noun) + "s"
    return f"{count:,} {noun if count == 1 else plural}"


def format_names(names: Sequence[str], max_count: int = 3) -> str:
    """Lists the first `max_count` of `names`, and counts the others."""
    remainder = len(names) - max_count
    return ", ".join(names[:max_count]) + f" and {remainder:,} more" * (remainder > 0)


def collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def normalize_query(query: str) -> str:
    """Returns the canonical form by which a query's requests are grouped."""
    casefolded = unicodedata.normalize("NFKC", query.translate(_INVISIBLE)).casefold()
    return collapse_whitespace(unicodedata.normalize("NFKC", casefolded))
