"""OpenTelemetrySink: a tracer's runs and generations, into spans and metrics."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from instrument import Request, RunRecord, UsageError
from sinks.delivery.queue import Losses, Output, QueuedEventSink

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

    from sinks.opentelemetry.provider import Guest

DEFAULT_MAX_LAYERS = 32
_QUEUED_RUNS = 1024

_Item = RunRecord | tuple[Request, Any]
"""A sampled run, or a generation with the OpenTelemetry context that it ended in."""


class OpenTelemetrySink(QueuedEventSink):
    """Makes each sampled run a child of the span that was current when the run began.

    The spans go to `tracer_provider`, by default the global one, which may be set later. Up to `max_layers`
    of a run's layers get spans beneath it. Every generation gets a span, and metrics in `meter_provider`, by
    default the global one too. Closing the sink leaves the providers open.
    """

    def __init__(
        self,
        tracer_provider: TracerProvider | None = None,
        *,
        max_layers: int = DEFAULT_MAX_LAYERS,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        try:
            from opentelemetry import context, trace

            from sinks.opentelemetry.generation import GenerationMetrics, GenerationSpans
            from sinks.opentelemetry.spans import emit_spans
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
        self._max_layers, self._emit_spans = max_layers, emit_spans
        self._metrics, self._new_generations = GenerationMetrics(meter_provider), GenerationSpans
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

    _keeps_rows = False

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

    def _queue(self, item: _Item) -> None:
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

    def _open(self, *, is_child: bool) -> _SpanOutput:
        return _SpanOutput(self)


class _SpanOutput(Output):
    batch_rows = 64
    destination = "the collector"
    delays_forks = False  # an export may take seconds, and the SDK makes its own locks anew in a child

    def __init__(self, sink: OpenTelemetrySink) -> None:
        self._sink, self._generations = sink, sink._new_generations()
        self._guest: Guest | None = None

    def write(self, records: list[_Item]) -> None:
        sink, provider = self._sink, self._sink._provider()
        if sink._sdk and not (self._guest and self._guest.provider is provider):
            self.tend(Losses())
            self._guest = sink._sdk.Guest(provider, sink)
        if guest := self._guest:
            guest.look_again()
        tracer = guest.tracer if guest else provider.get_tracer("optap")
        for record in records:
            if guest:
                guest.make_room()
            if isinstance(record, RunRecord):
                sink._emit_spans(tracer, record, sink._max_layers, self._generations)
            else:
                self._generations.end(tracer, *record)

    def tend(self, losses: Losses) -> None:
        if self._guest:
            self._guest.send()

    def finish(self) -> None:
        self._sink._finish()
