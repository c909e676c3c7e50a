"""The bus alone, against blinker and the standard library."""

import contextlib
import timeit
from time import perf_counter_ns

import blinker

from benchmarks.harness import compare
from instrument import Bus, EventType, Every, Observer

CALLS = 5000


class Listener(Observer):
    def on_begin(self, event):
        pass

    def on_end(self, event):
        pass


class Floor:
    """The least that Python can do for a begin and an end: one object, two clock reads and two hooks."""

    def __init__(self, listener):
        self.on_begin, self.on_end = listener.on_begin, listener.on_end

    def begin_event(self, tag, type, metadata1, metadata2):
        event = [tag, type, metadata1, metadata2, perf_counter_ns(), 0]
        self.on_begin(event)
        return event

    def end_event(self, event):
        event[5] = perf_counter_ns() - event[4]
        self.on_end(event)


def statement(code, **names):
    """Compiled into the timing loop, so that no call of ours dilutes the ratio."""
    timer = timeit.Timer(code, setup="import gc; gc.enable()", globals=names)
    return lambda: timer.timeit(CALLS) / CALLS


def run():
    def receiver(sender, *, event):
        pass

    bus, signal = Bus(), blinker.Signal()
    signal.connect(receiver)
    sends = statement("signal.send(bus, event=1); signal.send(bus, event=1)", signal=signal, bus=bus)
    event, floor = (
        statement(
            "bus.end_event(bus.begin_event('ADD', type, 3, 0))",
            bus=each,
            type=EventType.OPERATOR_INVOKE_EVENT,
        )
        for each in (bus, Floor(Listener()))
    )
    with bus.attach(Listener()), bus.run():
        yield compare("begin + end to one observer / two blinker sends", event, sends, 0.30).toward(0.15)
    yield compare("the same with no routing, ids or parents / two blinker sends", floor, sends)

    scope = statement("with bus.scope('step'): pass", bus=bus)
    null = statement("with contextlib.nullcontext(): pass", contextlib=contextlib)
    yield compare("a scope on an idle bus / nullcontext", scope, null, 2.0)
    with bus.attach(Listener(), sample=Every(100)):
        yield compare("a scope that a sampled observer skips / nullcontext", scope, null, 2.0)
