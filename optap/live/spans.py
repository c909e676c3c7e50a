"""The sink of `optap run --otel`, which exports the spans itself if the program has no provider."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

import sinks
from optap.live.safeguards import contained, warn_once

_EXIT_WAIT_S = 2.0
_OTLP_BY_PROTOCOL = {
    "http/protobuf": "otlp_proto_http",
    "grpc": "otlp_proto_grpc",
    "http/json": "otlp_json_http",
}


class RunSpanSink(sinks.OpenTelemetrySink):
    """Its own provider never becomes the global one, so the program can still set that at any time."""

    def __init__(self) -> None:
        self._own: TracerProvider | None = None
        if not _has_provider():  # now, since a fork must not find the writer thread inside an import
            self._own = TracerProvider(shutdown_on_exit=False)
            for exporter in filter(None, map(_exporter, _exporter_names())):
                self._own.add_span_processor(BatchSpanProcessor(_QuietExporter(exporter)))
        super().__init__()

    def close(self, timeout_s: float | None = _EXIT_WAIT_S) -> Any:
        """A dead collector may delay the program's exit only briefly."""
        log = logging.getLogger("optap")
        log.addFilter(_is_no_timeout)
        try:
            return super().close(timeout_s)
        finally:
            log.removeFilter(_is_no_timeout)

    def _provider(self) -> trace.TracerProvider:
        return self._own if self._own and not _has_provider() else trace.get_tracer_provider()

    def _finish(self) -> None:
        # After SIGTERM or `os._exit`, nobody else would send what the program's provider still holds.
        getattr(trace.get_tracer_provider(), "force_flush", lambda: None)()


def _is_no_timeout(record: logging.LogRecord) -> bool:
    """Turn the sink's complaint about a silent collector into the one warning."""
    timeouts = [each for each in record.args or () if isinstance(each, TimeoutError)]
    if timeouts:
        _warn(str(timeouts[0]))
    return not timeouts


def _warn(cause: str) -> None:
    warn_once("spans do not reach the collector (check OTEL_EXPORTER_OTLP_ENDPOINT)", cause)


def _has_provider() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def load_exporters() -> None:
    """Import the usual exporter, OTLP over HTTP, ahead of the first sink."""
    if "otlp" in _exporter_names() and not _has_provider():
        for entry in entry_points(group="opentelemetry_traces_exporter", name="otlp_proto_http"):
            entry.load()


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _exporter_names() -> list[str]:
    names = [name.strip() for name in (_setting("OTEL_TRACES_EXPORTER") or "otlp").split(",")]
    if "none" in names or _setting("OTEL_SDK_DISABLED") == "true":
        return []
    return list(dict.fromkeys(filter(None, names)))


def _exporter(name: str) -> SpanExporter | None:
    """Make the exporter that a package has registered under this name, or warn and return None."""
    consequence = f"no spans go to {name!r} (see OTEL_TRACES_EXPORTER)"
    if name == "otlp":
        protocol = _setting("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or _setting("OTEL_EXPORTER_OTLP_PROTOCOL")
        if protocol and protocol not in _OTLP_BY_PROTOCOL:
            known = ", ".join(_OTLP_BY_PROTOCOL)
            warn_once(consequence, f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}, which is none of {known}")
            return None
        name = _OTLP_BY_PROTOCOL[protocol or "http/protobuf"]
    installed = entry_points(group="opentelemetry_traces_exporter")
    if name not in installed.names:
        package = f"opentelemetry-exporter-{name.replace('_', '-')}"
        fix = f"pip install {package}" if name.startswith("otlp_") else ", ".join(sorted(installed.names))
        warn_once(consequence, f"no such exporter is installed; try: {fix}")
        return None
    with contained(consequence):
        exporter: SpanExporter = installed[name].load()()
        return exporter
    return None


class _QuietExporter(SpanExporter):
    """An exporter, with one warning in place of its log lines about every failed attempt."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter
        self._exporting = threading.local()
        for name in list(logging.root.manager.loggerDict):
            if name.startswith("opentelemetry.exporter"):
                logging.getLogger(name).addFilter(self._is_of_another_exporter)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self._exporting.is_active = True
        try:
            return self._exporter.export(spans)
        except Exception as error:
            _warn(str(error))
            return SpanExportResult.FAILURE
        finally:
            self._exporting.is_active = False

    def _is_of_another_exporter(self, record: logging.LogRecord) -> bool:
        is_ours = getattr(self._exporting, "is_active", False)
        if is_ours and record.levelno >= logging.WARNING:
            _warn(record.getMessage())
        return not is_ours
