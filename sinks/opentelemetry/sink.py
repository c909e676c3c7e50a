"""OpenTelemetrySink: a tracer's runs and generations, into spans and metrics."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from instrument import Request, RunRecord, UsageError
from sinks.delivery.queue import Output, QueuedEventSink

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

DEFAULT_MAX_LAYERS = 32
_QUEUED_RUNS = 1024


class OpenTelemetrySink(QueuedEventSink):
    """Makes each sampled run a child of the span that was current when the run began.

    The spans go to `tracer_provider`, by default the global one, which may be set later. Up to `max_layers`
    of a run's layers get spans beneath it. Every generation gets a span, and metrics in `meter_provider`, by
    default the global one too. Closing the sink leaves the providers open.
    """

    _keeps_rows = False

    def __init__(
        self,
        tracer_provider: TracerProvider | None = None,
        *,
        max_layers: int = DEFAULT_MAX_LAYERS,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        try:
            from opentelemetry import context, trace

            from sinks.opentelemetry.generation import GenerationMetrics
            from sinks.opentelemetry.spans import SpanOutput
        except ImportError as error:
            raise UsageError(f"{error}; install it with: pip install opentelemetry-sdk") from None
        if tracer_provider is not None and not hasattr(tracer_provider, "get_tracer"):
            raise UsageError(
                f"tracer_provider takes an OpenTelemetry TracerProvider, not {tracer_provider!r}"
            )
        if meter_provider is not None and not hasattr(meter_provider, "get_meter"):
            raise UsageError(f"meter_provider takes an OpenTelemetry MeterProvider, not {meter_provider!r}")
        if type(max_layers) is not int or max_layers < 0:
            raise UsageError(f"max_layers must be a whole number of at least 0, not {max_layers!r}")
        self._max_layers, self._new_output = max_layers, SpanOutput
        self._metrics = GenerationMetrics(meter_provider)
        self._current_context = context.get_current
        self._current_provider: Callable[[], TracerProvider] = (
            (lambda: tracer_provider) if tracer_provider else trace.get_tracer_provider
        )
        self._followed: object = None
        self._sdk: Any = None
        with suppress(ImportError):  # a provider of another make needs only the API
            from sinks.opentelemetry import provider

            self._sdk = provider
        super().__init__("the OpenTelemetry spans", _QUEUED_RUNS, "drop")

    def write_call(self, record: RunRecord) -> None:
        """Queue a run that was sampled. The others get no span."""
        if record.run is not None:
            self._queue(record)

    write_run = write_call

    def write_request(self, request: Request) -> None:
        """Measure a generation and queue its span. Other requests are left to the application's own spans."""
        if request.model_name is not None and not self.closed:
            self._metrics.record(request)
            self._queue((request, self._current_context()))

    def _queue(self, item: object) -> None:
        if (provider := self._current_provider()) is not self._followed:
            self._followed = provider
            if self._sdk:
                self._sdk.flush_with(provider, self)
        self._put(item, 1, 1)

    def _provider(self) -> TracerProvider:
        """Return the provider that gets the spans. The writer thread calls this."""
        return self._current_provider()

    def _finish(self) -> None:
        """The writer thread calls this after the last span."""

    def _open(self, *, is_child: bool) -> Output:
        new_guest = self._sdk and partial(self._sdk.Guest, sink=self)
        return self._new_output(self._provider, new_guest, self._max_layers, self._finish)
