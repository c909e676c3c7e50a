"""Uses a provider of the OpenTelemetry SDK without taking anything from the application that owns it.

The SDK has no public way to do that, so this reads its private attributes, and does without those it lacks.
"""

from __future__ import annotations

import copy
import random
import secrets
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from opentelemetry import context, trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, Tracer, sampling
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from sinks.delivery.queue import QueuedSink

_FLUSH_WAIT_S = 2.0
_POLL_S = 0.02
_BUSY_SHARE = 0.25
_WRAPPER_DEPTH = 3


class Guest(SpanProcessor):
    """Stands between optap's tracer and a provider's processors. Only the sink's writer thread uses it.

    A batch processor drops spans when its queue is full. So optap's spans stay out of that queue: the writer
    thread gives them to the exporter itself, at times when the application's own are not piling up.
    """

    def __init__(self, provider: trace.TracerProvider, sink: QueuedSink) -> None:
        self.provider, self._sink = provider, weakref.ref(sink)
        self.tracer = provider.get_tracer("optap")
        self._chain: Any = None
        self._unsent: dict[BatchSpanProcessor, list[ReadableSpan]] = {}
        self._processors: list[Any] = []
        self._batchers: list[_Batcher] = []
        if isinstance(self.tracer, Tracer):
            self._chain, tracer = self.tracer.span_processor, copy.copy(self.tracer)
            tracer.span_processor, tracer.id_generator = self, _PrivateIds()  # type: ignore[assignment]
            if _draws_at_random(tracer.sampler):
                tracer.sampler = sampling.DEFAULT_ON
            self.tracer = tracer

    def look_again(self) -> None:
        """Call this before each batch of runs, since the application may add processors at any time."""
        processors = list(getattr(self._chain, "_span_processors", [self._chain] if self._chain else []))
        if processors != self._processors:
            self._processors = processors
            self._batchers = [_Batcher(found) for each in processors for found in _batch_processors(each)]
            _PrivateRandom.serve_this_thread()

    def make_room(self) -> None:
        """Call this before each run. It sends the batches that are full, and waits for a busy exporter."""
        self._wait_while_busy()
        self.send(only_full_batches=True)

    def send(self, *, only_full_batches: bool = False) -> None:
        """Export the spans that have ended."""
        for batcher in self._batchers:
            spans = self._unsent.get(batcher.processor, [])
            while len(spans) >= (batcher.batch_size if only_full_batches else 1):
                batch = spans[: batcher.batch_size]
                del spans[: batcher.batch_size]
                self._wait_while_busy()
                batcher.export(batch)

    def on_start(self, span: Any, parent_context: context.Context | None = None) -> None:
        for processor in self._processors:
            processor.on_start(span, parent_context=parent_context)

    def _on_ending(self, span: Any) -> None:
        for processor in self._processors:
            if hasattr(processor, "_on_ending"):
                processor._on_ending(span)

    def on_end(self, span: ReadableSpan) -> None:
        for processor in self._processors:
            if type(processor).on_end is not BatchSpanProcessor.on_end:  # it may filter or change spans
                processor.on_end(span)
            elif span.context.trace_flags.sampled:
                self._unsent.setdefault(processor, []).append(span)

    def _wait_while_busy(self) -> None:
        """Meanwhile the sink's own queue fills, and counts the runs that it drops."""
        deadline_s = None
        while any(batcher.is_busy for batcher in self._batchers):
            if deadline_s is None and getattr(self._sink(), "closed", True):
                deadline_s = time.monotonic() + _FLUSH_WAIT_S
            if deadline_s is not None and time.monotonic() > deadline_s:
                raise TimeoutError("the exporter is busy with the application's own spans")
            time.sleep(_POLL_S)


class _Batcher:
    """The insides of a BatchSpanProcessor, which moved to an object of their own in version 1.34."""

    def __init__(self, processor: BatchSpanProcessor) -> None:
        self.processor = processor
        self._inner: Any = getattr(processor, "_batch_processor", processor)
        self.batch_size: int = self._read("max_export_batch_size") or 512

    @property
    def is_busy(self) -> bool:
        queue = self._read("queue")
        return bool(queue) and len(queue) > _BUSY_SHARE * self._read("max_queue_size") and self._is_open

    def export(self, spans: list[ReadableSpan]) -> None:
        # Without this key, an instrumented HTTP client would make a span for the export itself.
        token = context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        try:
            with self._read("export_lock") or nullcontext():
                if self._is_open:
                    self.processor.span_exporter.export(spans)
        finally:
            context.detach(token)

    @property
    def _is_open(self) -> bool:
        return getattr(self._inner, "_shutdown", getattr(self._inner, "done", False)) is not True

    def _read(self, name: str) -> Any:
        return getattr(self._inner, f"_{name}", getattr(self._inner, name, None))


def _batch_processors(holder: object, depth: int = _WRAPPER_DEPTH) -> Iterator[BatchSpanProcessor]:
    """Find them also inside the application's own processors, such as one that filters."""
    if isinstance(holder, BatchSpanProcessor):
        yield holder
    elif depth and (isinstance(holder, list | tuple) or hasattr(holder, "on_end")):
        parts = holder if isinstance(holder, list | tuple) else getattr(holder, "__dict__", {}).values()
        for part in list(parts):
            yield from _batch_processors(part, depth - 1)


class _PrivateIds(RandomIdGenerator):
    """The SDK's generator draws from `random`, which would shift a program's seeded sequence."""

    def generate_span_id(self) -> int:
        return secrets.randbits(64) or 1

    def generate_trace_id(self) -> int:
        return secrets.randbits(128) or 1


def _draws_at_random(sampler: object) -> bool:
    """Say whether its code, or that of a sampler inside it, names a function of `random`."""
    methods = [method for kind in type(sampler).__mro__ for method in vars(kind).values()]
    names = {name for method in methods if hasattr(method, "__code__") for name in method.__code__.co_names}
    parts = [part for part in getattr(sampler, "__dict__", {}).values() if isinstance(part, sampling.Sampler)]
    return not names.isdisjoint(random.__all__) or any(map(_draws_at_random, parts))


class _PrivateRandom(threading.local):
    """Stands for `random` in OpenTelemetry's exporters, which draw a delay for a retry at every export.

    For any thread but a sink's writer, it is that module.
    """

    _source: object = random

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    @classmethod
    def serve_this_thread(cls) -> None:
        for name, module in list(sys.modules.items()):
            names = getattr(module, "__dict__", {}) if name.startswith("opentelemetry.exporter.") else {}
            if names.get("random") is random:
                names["random"] = cls()
            if hasattr(names.get("random"), "serve_this_thread"):
                names["random"]._source = random.SystemRandom()


def flush_with(provider: object, sink: QueuedSink) -> None:
    """Have the provider wait for the sink's queued runs before it flushes or shuts down."""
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
            sink.flush(min(_FLUSH_WAIT_S, timeout_millis / 1000))
        return True  # False would keep the other processors from flushing

    def shutdown(self) -> None:
        self.force_flush()
