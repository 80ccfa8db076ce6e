"""Removes document text from error messages, which are stored and displayed."""

from harness._utils.formatting import collapse_whitespace
from harness.core import Request

_MIN_QUOTE_LENGTH = 24  # characters that an error message must share with the request
_MASK = "\0"


def redact_error(kind: str, message: str, request: Request) -> str:
    """Returns `kind`, and the part of `message` that precedes any text quoted from `request`."""
    if message and request.is_private:
        return f"{kind} (its message is withheld: it could quote a private document)"
    prefix, mask, _ = _mask_quoted_text(message, request).partition(_MASK)
    safe_message = collapse_whitespace(f"{prefix} [a quoted document]" if mask else prefix)
    return f"{kind}: {safe_message}" if safe_message else kind


def remove_quoted_text(message: str, request: Request) -> str:
    """Returns `message` without the text that it quotes from `request`."""
    return _mask_quoted_text(message, request).replace(_MASK, "")


def _mask_quoted_text(message: str, request: Request) -> str:
    texts = [text for _, text in request.snippets]
    request_text = collapse_whitespace(
        " ".join([part.content for part in request.messages] + texts)
    )
    characters = list(message)
    for start in range(len(message) - _MIN_QUOTE_LENGTH + 1):
        if message[start : start + _MIN_QUOTE_LENGTH] in request_text:
            characters[start : start + _MIN_QUOTE_LENGTH] = _MASK * _MIN_QUOTE_LENGTH
    message = "".join(characters)
    for text in texts:
        message = message.replace(text, _MASK) if len(text) >= 8 else message
    return message
