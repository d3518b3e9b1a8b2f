"""OpenTelemetry spans, made from a run's events."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mobula.api.run import Run


def follow(run: "Run") -> Callable[[], None] | None:
    """Trace a run if the environment asks for it. Returns what to call each time that the run is let go."""
    return None
