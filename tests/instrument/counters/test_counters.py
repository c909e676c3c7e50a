"""The directory, the service, and what sessions report."""

import threading

import pytest

from instrument import BufferedProfiler, Bus, EventType, Every, OptapError, TracingObserver
from instrument.core.events import TELEMETRY_TYPES
from instrument.counters import BackendProfilingContext, BuiltinCounter, Counter
from runtime import Config, Session
from sinks import ArrowSink, export, read_counters, read_events
from tests import models

NEVER_US = 10**9
X = models.noise(1, 4)


class Context(BackendProfilingContext):
    def __init__(self, category="test", **fields):
        self.fields, self.calls = {"category": category, "description": "A test", **fields}, []

    def register_counters(self, current_max_global_id):
        registrar = self.registrar(current_max_global_id)
        registrar.directory.register_category(self.fields["category"])
        for id, cores in enumerate((0, 0, 4)):
            registrar.register_counter(id, Counter(**{"name": f"c{id}", "cores": cores, **self.fields}))
        return registrar.max_global_id

    def activate_counters(self, period_us, ids):
        self.calls.append((period_us, ids))

    def report_counter_values(self):
        return [(77, [(id, 100 + id) for id in range(6)])]

    def enable_profiling(self, flag):
        self.calls.append(flag)


def capturing_threads():
    return sum(thread.name == "optap counters" for thread in threading.enumerate())


def test_ids_follow_one_another_and_rewind():
    service = Bus().counters
    service.add_backend("a", Context("a"))
    service.add_backend("b", Context("b"))
    assert [service.ids.global_id("a", id) for id in range(6)] == [5, 6, 7, 8, 9, 10]
    assert (service.ids.local_id(11), service.max_global_id) == (("b", 0), 16)
    service.reset()
    assert (service.max_global_id, list(service.directory.counters)) == (4, [0, 1, 2, 3, 4])
    with pytest.raises(OptapError):
        service.ids.local_id(5)


@pytest.mark.parametrize(
    "fields",
    [
        {"category": "a b"},
        {"name": "same"},
        {"name": "é"},
        {"units": "m/s"},
        {"multiplier": 0},
        {"device": "gpu"},
    ],
)
def test_a_bad_counter_is_refused_and_leaves_nothing(fields):
    service = Bus().counters
    with pytest.raises(OptapError):
        service.add_backend("a", Context(**fields))
    service.add_backend("a", Context())
    assert service.max_global_id == 10


def test_selection_and_capture():
    bus, context = Bus(strict=True), Context(multiplier=2)
    bus.counters.add_backend("a", context)
    heard = bus.attach(BufferedProfiler(mask=EventType.COUNTER_EVENT), sample=Every(100)).observer
    bus.counters.select([2, 8, 999], NEVER_US)
    bus.counters.capture()
    assert [(e.metadata1, e.tag, e.data.value) for e in heard.events] == [
        (2, "Backends registered", 1),
        (8, "c2 1", 206),
    ]
    assert (capturing_threads(), bus.counters.value(BuiltinCounter.BACKENDS_REGISTERED)) == (1, 0)
    bus.counters.select([8], 5)
    bus.counters.select([])
    assert (capturing_threads(), context.calls) == (0, [True, (NEVER_US, [3]), (10_000, [3]), (0, []), False])


@pytest.mark.parametrize("pins", [{}, {1: "numpy"}])
def test_a_sessions_counters_reach_the_log_and_perfetto(tmp_path, pins, perfetto):
    with (
        ArrowSink(tmp_path / "log") as log,
        Session(models.two_branches(4), Config(op_backend_map=pins)) as session,
    ):
        session.prepare()
        session.attach(TracingObserver(log), sample=Every(5))
        session.bus.counters.select(period_us=NEVER_US)
        for _ in range(7):
            session.run(X)
        session.bus.counters.capture()
    readings = read_counters(tmp_path / "log").group_by("name").aggregate([("value", "sum")])
    totals = dict(zip(*readings.to_pydict().values(), strict=True))
    assert [totals[name] for name in ("Inferences run", "Network loads", "Network unloads")] == [7, 1, 1]
    assert totals["Backends registered"] == totals["Backends unregistered"] == 1 + len(pins)
    assert (totals["xnnpack calls"] > 14, totals["xnnpack bytes held"]) == (bool(pins), 80 * (5 - len(pins)))
    assert totals["xnnpack busy time"] > 0 < totals["RSS"]
    export(tmp_path / "log", tmp_path / "t.json")
    (count,) = perfetto(tmp_path / "t.json", "select count(*) as n from counter")
    assert count == [{"n": read_counters(tmp_path / "log").num_rows}]


def test_telemetry_reports_statuses_and_a_late_observer_gets_the_settings(tmp_path):
    with ArrowSink(tmp_path) as log, Session(models.lookup()) as session:
        early = session.attach(BufferedProfiler(mask=EventType(TELEMETRY_TYPES))).observer
        session.run(models.ints(0))
        session.attach(TracingObserver(log), sample=Every(9))
        with pytest.raises(RuntimeError):
            session.run(models.ints(9))
    assert [(event.tag, event.type, event.metric) for event in early.events] == [
        ("ModifyGraphWithDelegate", 64, 6 << 32),
        ("Prepare", 16, 1 << 32),
        ("Prepare", 32, 0),
        ("xnnpack", 128, 0),
        ("Invoke", 16, 1 << 32),
        ("Invoke", 16, 1 << 32 | 1),
    ]
    logged = [event for event in read_events(tmp_path).to_pylist() if event["event_type"] & TELEMETRY_TYPES]
    assert [event["event_type"] for event in logged] == [32, 128, 16]
    assert '"backend":"xnnpack"' in logged[1]["detail"]
