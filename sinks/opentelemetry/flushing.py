"""Has a provider of the SDK take in a sink's queued runs before it flushes or shuts down."""

from __future__ import annotations

import weakref
from typing import Any

from opentelemetry.sdk.trace import SpanProcessor

from sinks.delivery.background import QueuedSink

_WAIT_S = 2.0


def flush_with(provider: object, sink: QueuedSink) -> None:
    # `add_span_processor` would put it last, after the exporters have shut down.
    chain: Any = getattr(provider, "_active_span_processor", None)
    if isinstance(processors := getattr(chain, "_span_processors", None), tuple):
        kept = [each for each in processors if not isinstance(each, _FlushFirst) or each.open_sink()]
        chain._span_processors = _FlushFirst(sink), *kept


class _FlushFirst(SpanProcessor):
    def __init__(self, sink: QueuedSink) -> None:
        self._sink = weakref.ref(sink)

    def open_sink(self) -> QueuedSink | None:
        sink = self._sink()
        return sink if sink and not sink.closed else None

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        if sink := self.open_sink():
            sink.flush(min(_WAIT_S, timeout_millis / 1000))
        return True  # False would keep the other processors from flushing

    def shutdown(self) -> None:
        self.force_flush()
