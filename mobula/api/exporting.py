"""Sending spans. A slow collector loses none, and a dead one costs a single timeout."""

import os
import sys
import time
from collections.abc import Callable, Sequence

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter, SpanExportResult

_BATCH = 512
_TIMEOUT = 5.0  # seconds, unless the environment sets it
_REST = 30.0  # seconds after a failure, in which spans are dropped


def provider_for(exporters: set[str], notify: Callable[[str], None]) -> TracerProvider:
    """Not the global provider, which is the program's. It outlives other exit handlers, since a run closes in one."""
    named = {SERVICE_NAME: "mobula", **OTELResourceDetector().detect().attributes}
    provider = TracerProvider(resource=Resource.create(named), shutdown_on_exit=False)
    if "otlp" in exporters:
        provider.add_span_processor(_Lossless(_Collector(notify)))
    if "console" in exporters:
        provider.add_span_processor(_Lossless(ConsoleSpanExporter(out=sys.stderr)))  # standard output is the result's
    return provider


class _Lossless(BatchSpanProcessor):
    """The SDK drops spans when its queue is full. This waits instead, which is free: the journal is the queue."""

    def __init__(self, exporter: SpanExporter) -> None:
        super().__init__(exporter, max_queue_size=2 * _BATCH, max_export_batch_size=_BATCH)
        self._ended = 0

    def on_end(self, span: ReadableSpan) -> None:
        super().on_end(span)
        self._ended += 1
        if self._ended % _BATCH == 0:
            self.force_flush()


class _Collector(OTLPSpanExporter):
    def __init__(self, notify: Callable[[str], None]) -> None:
        is_set = any(os.environ.get(f"OTEL_EXPORTER_OTLP{signal}_TIMEOUT") for signal in ("", "_TRACES"))
        super().__init__(timeout=None if is_set else _TIMEOUT)
        self._notify, self._resting_until = notify, 0.0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        if time.monotonic() < self._resting_until:
            return SpanExportResult.FAILURE
        if (result := super().export(spans)) is SpanExportResult.FAILURE:
            if not self._resting_until:
                self._notify("The OpenTelemetry collector does not take spans, so some are dropped. The run goes on.")
            self._resting_until = time.monotonic() + _REST
        return result
