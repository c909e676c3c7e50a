"""TFLite's Profiler calls, scopes, and plain blinker receivers."""

import asyncio

import pytest

from instrument import (
    BufferedProfiler,
    Bus,
    EventType,
    Every,
    OptapError,
    ScopedDelegateOperatorProfile,
    ScopedOperatorProfile,
    ScopedProfile,
    ScopedRuntimeInstrumentationProfile,
    Status,
    add_runtime_instrumentation_event,
)
from tests.recorder import EVERYTHING, OPERATOR, Recorder, serve


@pytest.fixture
def bus():
    return Bus(strict=True)


@pytest.fixture
def heard(bus):
    return bus.attach(Recorder(EVERYTHING)).observer


def metadata(events):
    return [(event.metadata1, event.metadata2) for event in events]


def test_end_keeps_or_overwrites_metadata(bus, heard):
    bus.end_event(bus.begin_event("a", OPERATOR, 3, 1))
    bus.end_event(bus.begin_event("b", OPERATOR, 3, 1), 0, 9)
    assert metadata(heard.events) == [(3, 1), (0, 9)]


def test_unknown_and_ended_handles_are_ignored(bus, heard):
    handle, other = bus.begin_event("a", OPERATOR, 0), Bus()
    other.attach(Recorder())
    for unknown in (None, 7, "a", other.begin_event("b", OPERATOR, 0), handle, handle):
        bus.end_event(unknown)
    assert heard.calls == ["+a", "-a"]


def test_added_events(bus, heard):
    bus.add_event("op", OPERATOR, 250, 4)
    bus.add_event("status", EventType.TELEMETRY_EVENT, 1 << 32 | 2, -1)
    bus.add_event_with_data("settings", EventType.TELEMETRY_REPORT_SETTINGS, {"threads": 2})
    assert [(e.duration_ns, e.metric, e.data) for e in heard.events] == [
        (250_000, 250, None),
        (0, 1 << 32 | 2, None),
        (0, 0, {"threads": 2}),
    ]


def test_an_observer_hears_only_its_mask(bus):
    heard = bus.attach(Recorder(OPERATOR)).observer
    with bus.run(), bus.scope("outer"), ScopedOperatorProfile(bus, "ADD", 1):
        pass
    assert heard.calls == ["run", "+ADD", "-ADD", "done"]


def test_each_kind_of_scope(bus, heard):
    with ScopedOperatorProfile(bus, "op", 3, 1), ScopedDelegateOperatorProfile(bus, "kernel", 7):
        pass
    with ScopedRuntimeInstrumentationProfile(bus, "prepare") as scope:
        scope.set_runtime_status(4, 1)
    add_runtime_instrumentation_event(bus, "note", 5, 6)
    assert [event.type for event in heard.events] == [4, 2, 8, 8]
    assert metadata(heard.events) == [(7, 0), (3, 1), (4, 1), (5, 6)]
    assert heard.events[0].parent_id == heard.events[1].id


def test_scopes_without_a_bus_only_run_their_body():
    assert ScopedProfile(None, "f")(lambda: 3)() == 3
    with ScopedRuntimeInstrumentationProfile(None, "a") as scope:
        scope.set_runtime_status(0, 0)
    add_runtime_instrumentation_event(None, "b", 0)


def test_a_scope_that_raises_ends_with_an_error(bus, heard):
    with pytest.raises(KeyError), bus.run(), bus.scope("step"):
        raise KeyError
    assert [(e.tag, e.status) for e in heard.events] == [("step", Status.ERROR), ("invoke", Status.ERROR)]


def test_a_decorated_function_may_recurse(bus, heard):
    @bus.scope("f")
    def f(depth):
        return depth and f(depth - 1)

    f(1)
    assert heard.calls == ["+f", "+f", "-f", "-f"]


def test_decorating_a_generator_is_refused(bus):
    with pytest.raises(OptapError, match="generator"):
        bus.scope("f")(lambda: (yield))


def test_asyncio_tasks_keep_their_own_runs(bus):
    heard = bus.attach(Recorder(), sample=Every(2)).observer

    async def request(name):
        with bus.run(), bus.scope(name):
            await asyncio.sleep(0)
            with bus.scope(f"{name} inner"):
                await asyncio.sleep(0)

    async def main():
        await asyncio.gather(*map(request, "abc"))

    asyncio.run(main())
    parents = {event.tag: event.parent and event.parent.tag for event in heard.events}
    assert parents == {"a": None, "a inner": "a", "c": None, "c inner": "c"}


def test_a_scope_outside_a_run_reaches_only_the_unsampled(bus, heard):
    sampled = bus.attach(Recorder(), sample=Every(1)).observer
    with bus.scope("load"):
        pass
    assert (heard.calls, sampled.calls) == (["+load", "-load"], [])


def test_a_plain_receiver_honours_connected_to_and_muted(bus):
    tags = []
    with bus.ended.connected_to(lambda sender, *, event: tags.append(event.tag)):
        serve(bus)
        with bus.ended.muted():
            serve(bus)
    serve(bus)
    assert tags == ["CONV", "ADD"]
    assert bus.idle


def test_a_plain_receiver_that_raises_is_disconnected():
    bus = Bus()
    bus.began.connect(lambda sender, *, event: 1 / 0)
    serve(bus)
    assert bus.idle


def test_the_buffered_profiler_counts_what_it_drops(bus):
    profiler = bus.attach(BufferedProfiler(3)).observer
    serve(bus, 4)
    assert ([event.tag for event in profiler.events], profiler.dropped) == (["CONV", "ADD", "CONV"], 5)
