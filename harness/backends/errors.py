"""Classifies a server's errors, and keeps document text and secrets out of every message."""

import json
import re
import time
from collections import deque
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from harness._utils.formatting import collapse_whitespace
from harness.core import HarnessError, InputError, Outage, Rejected, Request

_MIN_QUOTE_LENGTH = 24  # characters that an error message must share with the request
_MASK = "\0"
# No word of a variable's name is this long, or long with a digit in it.
_KEY_LIKE = re.compile(r"[A-Za-z0-9]{24}|(?=[A-Za-z]*[0-9])[A-Za-z0-9]{16}")
_MIN_SECRET_LENGTH = 8
_MAX_ROTATING_SECRETS = 16
_SECRET_HEADER = re.compile(
    r"(key|token|secret|password|auth|authorization|cookie|credentials?|signature)$", re.IGNORECASE
)
_AUTH_SCHEME = re.compile(r"^[A-Za-z-]+ +")  # such as "Bearer ", which an echo may omit
# A per-minute limit also mentions "quota", so that word alone must not stop the retries.
_NO_CREDIT = re.compile(
    r"insufficient_quota|credit_balance_exhausted|_(spend|usage)_limit_exceeded"
    r"|enforced_spend_limit_reached|\"quotaId\": \"\w*PerDay|credit balance is too low"
    r"|reached your specified \w+ usage limits"
)
_LONG_PERIOD = re.compile(r"(?i)\bmonth(ly)?\b|billing (period|cycle)|\bdaily\b|per.day")
_SHORT_PERIOD = re.compile(r"(?i)(per.?|/ ?)(min|sec)|\b[rt]pm\b|again in [\d.]+ ?m?s")
_OVER_RATE_LIMIT = re.compile(r"(?i)request too large")  # no delay would make it fit
# Local servers answer 500 to a prompt that does not fit, so this holds for that status too.
_CONTEXT_OVERFLOW = re.compile(
    r"(?i)context.?(length|size|window)|too large to process|max_tokens_exceeded"
)
_REQUEST_ERROR = re.compile(
    r"(?i)(?<!max_tokens is )too (long|large)|content.?(filter|policy)|flagged|moderation"
    r"|invalid_prompt|bio_policy|policy_violation"
)
_SETTINGS_ERROR = re.compile(
    r"(?i)api.?key|unsupported|not supported|unrecognized|unknown (parameter|field|name|model)"
    r"|extra inputs|deprecated|response_format|json_schema|temperature|max_tokens|billing"
    r"|invalid model|valid model|model.{0,100}(not.found|not exist)|pinned to|organization"
    r"|logprob|max_output_tokens|model identifier|inference profile|doesn.t support|maxTokens"
)
_TRANSIENT_ERROR = re.compile(
    r"(?i)overload|busy|capacity|time.?out|timed out|try again|temporar|unavailable|rate.?limit"
    r"|server.?error|internal|upstream|loading"
)
_OUTPUT_LIMIT = re.compile(r"(?i)could not finish the message|output limit was reached")
_TEXT_FIELDS = ("messages", "input", "prompt", "state")
_TRANSIENT_STATUSES = (408, 409, 424, 425, 429, 498, 499)


def redact_error(kind: str, message: str, request: Request) -> str:
    """Returns `kind`, and the part of `message` that precedes any text quoted from `request`."""
    if message and request.is_private:
        return f"{kind} (its message is withheld: it could quote a private document)"
    prefix, mask, _ = _mask_quoted_text(message, request).partition(_MASK)
    safe_message = collapse_whitespace(f"{prefix} [a quoted document]" if mask else prefix)
    return f"{kind}: {safe_message}" if safe_message else kind


def _remove_quoted_text(message: str, request: Request) -> str:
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


class SecretMask:
    """Replaces the secrets that were sent, where a server echoes them."""

    def __init__(self) -> None:
        self._fixed: list[tuple[str, re.Pattern[str] | None]] = []
        self._rotating = deque(self._fixed, maxlen=_MAX_ROTATING_SECRETS)

    @property
    def has_secrets(self) -> bool:
        return bool(self._fixed or self._rotating)

    def add_secret(self, value: str) -> None:
        if secret := _AUTH_SCHEME.sub("", value):
            self._fixed.append((secret, _compile_key_pattern(secret)))

    def add_rotating_secret(self, value: str) -> None:
        """Keeps only the latest secrets, because a signature can differ for each request."""
        secret = _AUTH_SCHEME.sub("", value)
        if len(secret) >= _MIN_SECRET_LENGTH and secret not in dict(self._rotating):
            self._rotating.append((secret, _compile_key_pattern(secret)))

    def mask_body(self, text: str) -> str:
        for _, pattern in self._list_secrets():
            text = pattern.sub("***", text) if pattern else text
        return text

    def mask_message(self, message: str) -> str:
        """Also masks a secret that is too short for `mask_body`."""
        for secret, _ in self._list_secrets():
            message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", message)
        return message

    def _list_secrets(self) -> list[tuple[str, re.Pattern[str] | None]]:
        """Longest first, because one secret can contain another."""
        return sorted([*self._fixed, *self._rotating], key=lambda entry: -len(entry[0]))


def is_secret_header(name: str) -> bool:
    return bool(_SECRET_HEADER.search(name))


def resembles_key(name: str) -> bool:
    """Whether a value of `api_key_env` could be the key itself."""
    return bool(_KEY_LIKE.search(name))


def describe_unset_variable(name: str, setting: str, description: str) -> str:
    """A key that was pasted instead of its variable's `name` is not printed."""
    label = name if name.isupper() and not resembles_key(name) else f"that {setting} names"
    return f"set the environment variable {label} to {description}"


def _compile_key_pattern(key: str) -> re.Pattern[str] | None:
    """Matches the key in a response body, also where JSON or a URL has escaped its characters.
    None for a placeholder such as "x", which would corrupt valid replies."""
    if len(key) < _MIN_SECRET_LENGTH:
        return None

    def build_alternatives(character: str) -> str:
        escapes = "" if character.isalnum() else r"\\{0,7}"
        code = f"(?i:{ord(character):02x})"
        return rf"(?:{escapes}{re.escape(character)}|\\{{1,4}}u00{code}|%{code})"

    return re.compile("".join(map(build_alternatives, key)))


class UnexplainedRejection(Rejected):
    """Its message names neither the request nor the settings as the cause. A health check tells."""


class UnreadableReply(Outage):
    """The server answered, and so presumably billed, but its reply cannot be read."""

    def __init__(self, message: str) -> None:
        super().__init__(message, maybe_billed=True)


def is_output_limit_error(status: int, body: Any, request: Request) -> bool:
    """OpenAI answers 400 when thinking uses up `max_tokens` before any output."""
    return status == 400 and bool(
        _OUTPUT_LIMIT.search(_remove_quoted_text(_get_message(_unwrap_error(body)), request))
    )


def get_embedded_error_status(body: Any) -> int | None:
    """The status of an error inside a 200 response, as OpenRouter sends; 200 if it names none."""
    if not isinstance(body, dict):
        return None
    choice = (body.get("choices") or [{}])[0]
    error = body.get("error") or choice.get("error")
    if not error and choice.get("finish_reason") != "error":
        return None
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return int(code) if code.isdigit() else 200 if body.get("error") else 502


def classify_error(
    status: int, headers: Mapping[str, str], body: Any, request: Request
) -> HarnessError:
    error = _unwrap_error(body)
    server_message = _get_message(error)
    # The message of a 401 often holds the first and last characters of the key.
    message = redact_error(f"HTTP {status}", "" if status == 401 else server_message, request)
    # The words of a quoted document must not influence the classification.
    codes = json.dumps([error.get(key) for key in ("code", "type", "error_type", "details")])
    texts = (server_message, _get_upstream_error(error))
    evidence = " ".join([codes, *(_remove_quoted_text(text, request) for text in texts)])
    retry_after = _parse_retry_after(headers, codes)

    if status == 429 and _OVER_RATE_LIMIT.search(evidence):
        return Rejected(message)
    if status == 402 or _NO_CREDIT.search(evidence) or _is_quota(status, evidence, retry_after):
        return InputError(f"the account has no credit or quota left ({message})")
    if _is_request_error(status, evidence):
        # A body that is not JSON comes from a gateway, whose "too large" may apply to every call.
        is_from_gateway = isinstance(body, str) and status == 400
        return UnexplainedRejection(message) if is_from_gateway else Rejected(message)
    if _is_transient(status, headers, evidence):
        return Outage(message, retry_after=retry_after, rate_limited=status in (429, 529))
    if status in (401, 403):
        return InputError(f"the key is missing, wrong or not allowed ({message})")
    if status not in (400, 413, 422):
        return InputError(f"check base_url and model ({message})")
    if request.job == "embed" and len(request.snippets) > 1:
        return Rejected(message)  # the batch may be too large; a single text reveals the cause
    names_setting = not str(error.get("param") or "input").startswith(_TEXT_FIELDS)
    if names_setting or _SETTINGS_ERROR.search(evidence):
        hint = (
            ". Try structured = false"
            if re.search("[Ff]ormat|schema|outputConfig", server_message)
            else ""
        )
        return InputError(f"the server refuses the settings ({message}){hint}")
    return Rejected(message) if status == 413 else UnexplainedRejection(message)


def _is_quota(status: int, evidence: str, retry_after: float | None) -> bool:
    can_retry_soon = _SHORT_PERIOD.search(evidence) or (retry_after and retry_after <= 60)
    return status == 429 and bool(_LONG_PERIOD.search(evidence)) and not can_retry_soon


def _is_request_error(status: int, evidence: str) -> bool:
    return bool(
        (status in (200, 400, 413, 422, 500) and _CONTEXT_OVERFLOW.search(evidence))
        or (status in (200, 400, 403, 413, 422) and _REQUEST_ERROR.search(evidence))
    )


def _is_transient(status: int, headers: Mapping[str, str], evidence: str) -> bool:
    if (should_retry := headers.get("x-should-retry")) in ("true", "false"):
        return should_retry == "true"
    if headers.get("x-amzn-errortype", "").startswith("ServiceQuotaExceeded"):  # a 400
        return True
    if status == 200:
        return bool(_TRANSIENT_ERROR.search(evidence))
    return status in _TRANSIENT_STATUSES or (status >= 500 and status != 501)


def _unwrap_error(body: Any) -> dict[str, Any]:
    if isinstance(body, list) and body:
        return _unwrap_error(body[0])
    if not isinstance(body, dict):
        return {"message": body}
    for key in ("error", "detail", "choices"):
        if isinstance(inner := body.get(key), str) and inner:
            return {**body, "message": body.get("message") or inner}
        if inner:
            return _unwrap_error(inner)
    return {"message": body.get("msg") or body.get("Message"), **body}


def _get_message(error: Mapping[str, Any]) -> str:
    return collapse_whitespace(str(error.get("message") or error.get("error_type") or ""))[:300]


def _get_upstream_error(error: Mapping[str, Any]) -> str:
    """OpenRouter reports only that its provider failed, and attaches that provider's error."""
    metadata = error.get("metadata")
    return str(metadata.get("raw") or "")[:600] if isinstance(metadata, dict) else ""


def _parse_retry_after(headers: Mapping[str, str], details: str) -> float | None:
    value = headers.get("retry-after", "").strip()
    try:
        if "retry-after-ms" in headers:
            return float(headers["retry-after-ms"]) / 1000
        if value[:1].isalpha():
            return parsedate_to_datetime(value).timestamp() - time.time()
        delay = re.search(r'"retryDelay": "([0-9.]+)s"', details)
        return float(value or (delay[1] if delay else ""))
    except ValueError:
        return None
