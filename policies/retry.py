"""When to try again, and when to give up."""

from typing import Literal

LONGEST_WAIT = 300.0  # seconds; a server that asks for more pauses the run
MAX_RESTARTS = 5  # of one session, with no progress between them
MAX_REOPENINGS = 5  # of one todo by its leader
MAX_REJECTIONS = 3  # times that an answer goes back to its author
WARN_REPEATS, STOP_REPEATS = 5, 10  # identical steps in a row

# A server that has never answered is `absent`, which is more likely a wrong address than a restart.
_ATTEMPTS = {"transient": 7, "rate_limit": 9, "unreachable": 9, "absent": 4, "timeout": 3}


def after_fault(kind: str, attempts: int, retry_after: float | None, chance: float) -> float | Literal["pause", "fail"]:
    """Seconds to wait before the next attempt. `chance`, from 0 to 1, spreads out callers that failed together."""
    if kind == "quota" or (retry_after or 0) > LONGEST_WAIT:
        return "pause"
    if attempts >= _ATTEMPTS.get(kind, 1):
        return "fail"
    if retry_after:
        return retry_after + chance * min(retry_after / 2, 5)
    return min(0.125 * 2.0**attempts, 30) * (0.5 + chance / 2)
