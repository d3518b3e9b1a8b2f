"""What a server's error means for the caller."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import msgspec

from mobula.policies.text import clipped
from mobula.runtime.models.base import Fault, ModelError

_QUOTA = re.compile(r"insufficient[_ ](quota|balance|credits)|credit balance|billing_|usage limits", re.I)
_OVERFLOW = re.compile(
    r"context[_ ](length|window|size|limit)|(prompt|input) is too long|maximum (model|prompt) length"
    r"|input token count|request[_ ]too[_ ]large",
    re.I,
)
# An error inside a stream comes after the status line, so its type stands in for the status.
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
}


def malformed(what: str) -> ModelError:
    return ModelError(Fault("transient", what))


def filtered() -> ModelError:
    return ModelError(Fault("fatal", "stopped the reply with its content filter."))


def stream_error(error: object) -> ModelError:
    """An error that arrived with status 200."""
    text, codes = _read(error)
    statuses = (int(code) if re.fullmatch(r"[45]\d\d", code) else _STATUS_OF_TYPE.get(code) for code in codes)
    return ModelError(_classify(next(filter(None, statuses), 500), codes, text, f"reported an error: {text}"))


def http_fault(status: int, headers: Mapping[str, str], body: bytes) -> Fault:
    if 300 <= status < 400:
        return Fault("fatal", f"answered {status}, a redirect, which is never followed. Correct the base URL.")
    text, codes = _read(body)
    hint = " Check the base URL and the model's name." if status == 404 else ""
    fault = _classify(status, codes, text, f"answered {status}.{hint} {text}")
    fault.retry_after = _retry_after(headers)
    return fault


def _classify(status: int, codes: list[str], text: str, message: str) -> Fault:
    words = " ".join([*codes, text])
    if status == 402 or _QUOTA.search(words):
        return Fault("quota", message)
    if status == 401:  # the server's words are left out, since they tend to quote part of the key
        return Fault("fatal", "refused the API key, or needs one (401). Check the key and api_key_env.")
    if status == 413 or _OVERFLOW.search(words):
        return Fault("overflow", message)
    if status == 429:
        return Fault("rate_limit", message)
    return Fault("transient" if status in (408, 409) or status >= 500 else "fatal", message)


def _read(error: Any) -> tuple[str, list[str]]:
    """The text and the codes of an error, in any of the shapes that servers give one."""
    if isinstance(error, bytes):
        error = error.decode(errors="replace")
        with suppress(msgspec.DecodeError, RecursionError):
            error = msgspec.json.decode(error)
    if isinstance(error, list) and error:
        error = error[0]
    if isinstance(error, dict):
        error = error.get("error") or error
    if not isinstance(error, dict):
        return str(error), []
    codes = [str(error[key]) for key in ("code", "type") if error.get(key)]
    return str(error.get("message") or error.get("detail") or " ".join(codes) or error), codes


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("Retry-After-Ms", 1000), ("Retry-After", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(wait := float(headers[name]) / per_second):
                return max(0.0, wait)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("Retry-After", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return None


def without_key(text: str, key: str | None) -> str:
    """A placeholder key such as `x` is taken out only as a whole word, or it would garble the rest."""
    if not key:
        return text
    return re.sub(re.escape(key) if len(key) >= 8 else rf"(?<!\w){re.escape(key)}(?!\w)", "[key]", text)


def one_line(text: str, most: int = 500) -> str:
    """Text from elsewhere, made short and safe for a terminal."""
    line = " ".join("".join(char if char.isprintable() else " " for char in text[: 4 * most]).split())
    return clipped(line, most)
