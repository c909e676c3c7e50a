"""OpenTelemetrySink: a tracer's runs, into spans."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from instrument import RunRecord, UsageError
from sinks.delivery.queue import Batch, Losses, Output, QueuedEventSink

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from sinks.opentelemetry.provider import Guest

DEFAULT_MAX_LAYERS = 32
_QUEUED_RUNS = 1024


class OpenTelemetrySink(QueuedEventSink):
    """Makes each sampled run a child of the span that was current when the run began.

    The spans go to `tracer_provider`, by default the global one, which may be set later. Up to `max_layers`
    of a run's layers get spans beneath it. Closing the sink leaves the provider open.
    """

    def __init__(
        self, tracer_provider: TracerProvider | None = None, *, max_layers: int = DEFAULT_MAX_LAYERS
    ) -> None:
        try:
            from opentelemetry import trace

            from sinks.opentelemetry.spans import emit_spans
        except ImportError as error:
            raise UsageError(f"{error}; install it with: pip install 'optap[otel]'") from None
        if tracer_provider is not None and not hasattr(tracer_provider, "get_tracer"):
            raise UsageError(
                f"tracer_provider takes an OpenTelemetry TracerProvider, not {tracer_provider!r}"
            )
        if type(max_layers) is not int or max_layers < 0:
            raise UsageError(f"max_layers must be a whole number of at least 0, not {max_layers!r}")
        self._max_layers, self._emit_spans = max_layers, emit_spans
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
        if record.run is None:
            return
        if (provider := self._current_provider()) is not self._followed:
            self._followed = provider
            if self._sdk:
                self._sdk.flush_with(provider, self)
        self._put(record, 1, 1)

    write_run = write_call

    def _provider(self) -> TracerProvider:
        """Return the provider that gets the spans. The writer thread calls this."""
        return self._current_provider()

    def _finish(self) -> None:
        """The writer thread calls this after the last span."""

    def _open(self, *, is_child: bool) -> _SpanOutput:
        return _SpanOutput(self)


class _Runs(Batch):
    def fill(self, records: list[RunRecord]) -> None:
        self.records = records


class _SpanOutput(Output[_Runs]):
    batch_rows = 64
    destination = "the collector"
    delays_forks = False  # an export may take seconds, and the SDK makes its own locks anew in a child

    def __init__(self, sink: OpenTelemetrySink) -> None:
        self._sink = sink
        self._guest: Guest | None = None

    def new_batch(self) -> _Runs:
        return _Runs()

    def write(self, batch: _Runs) -> None:
        sink, provider = self._sink, self._sink._provider()
        if sink._sdk and not (self._guest and self._guest.provider is provider):
            self.tend(Losses())
            self._guest = sink._sdk.Guest(provider, sink)
        if guest := self._guest:
            guest.look_again()
        tracer = guest.tracer if guest else provider.get_tracer("optap")
        for record in batch.records:
            if guest:
                guest.make_room()
            sink._emit_spans(tracer, record, sink._max_layers)

    def tend(self, losses: Losses) -> None:
        if self._guest:
            self._guest.send()

    def finish(self) -> None:
        self._sink._finish()
