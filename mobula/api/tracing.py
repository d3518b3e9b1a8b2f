"""Tracing a run with OpenTelemetry, if the environment asks for that."""

import os
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from mobula.api.subscribers import Subscription
from mobula.policies.errors import InputError
from mobula.runtime.grants import BUILT_IN_TOOLS
from mobula.runtime.views.events import event_of

if TYPE_CHECKING:
    from mobula.api.run import Run

_LONGEST_DRAIN = 600  # seconds


def follow(run: "Run") -> Callable[[], None] | None:
    """Trace a run if the environment asks for it. Returns what to call each time that the run is let go."""
    notify = run.setup.code.notify
    try:
        if not (exporters := asked_for(os.environ)):
            return None
        from mobula.api.exporting import provider_for
        from mobula.api.spans import Spans

        provider = provider_for(exporters, notify)
    except ImportError:
        notify("OTEL_* variables ask for traces, but none are sent. To send them: pip install 'mobula-agents[otel]'.")
        return None
    except (ValueError, OSError) as error:
        notify(f"No traces are sent: {error}")
        return None

    tools = {*BUILT_IN_TOOLS, *(tool.name for tool in run.setup.settings.tools)}
    spans, after = Spans(provider.get_tracer("mobula"), run.folder.id, tools), 0
    if run.owner.exists:
        with run.folder.read() as journal:
            after = journal.last_seq()
            for entry in journal.of_kinds(*Spans.BEGINNINGS):
                spans.note(event_of(entry))
    # Not one of the run's own subscriptions, which each `wait()` lets catch up: a slow collector would delay it.
    subscription = Subscription(spans.take, run.folder, after)

    def let_go() -> None:
        if run.owner.exists:
            with run.folder.read() as journal:
                last = journal.last_seq()
            subscription.catch_up(last, time.monotonic() + _LONGEST_DRAIN)
        spans.end_all()
        provider.force_flush()
        if run.closed:
            subscription.cancel()
            provider.shutdown()

    return let_go


def asked_for(environment: Mapping[str, str]) -> set[str]:
    """The exporters. One that is set for logs or metrics alone, or a service's name, asks for none."""

    def setting(*names: str) -> str:
        return next(filter(None, (environment.get(f"OTEL_{name}", "").strip().lower() for name in names)), "")

    if setting("SDK_DISABLED") == "true":
        return set()
    implied = "otlp" if setting("EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT") else "none"
    exporters = set((setting("TRACES_EXPORTER") or implied).replace(",", " ").split())
    if "none" in exporters:
        return set()
    if unknown := exporters - {"otlp", "console"}:
        raise InputError(f"OTEL_TRACES_EXPORTER may name otlp and console, but not {min(unknown)}.")
    protocol = setting("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL")
    if "otlp" in exporters and protocol not in ("", "http/protobuf"):
        raise InputError(
            f"mobula does not speak {protocol}. Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf, "
            "and OTEL_EXPORTER_OTLP_TRACES_ENDPOINT to the collector's HTTP address."
        )
    return exporters
