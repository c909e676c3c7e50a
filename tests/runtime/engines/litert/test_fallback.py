"""When the clock is not to be had, operators are timed stepwise, and one message says why."""

import pytest

from runtime import Config, Session
from runtime.engines.litert import clock
from tests.models import noise
from tests.runtime.engines.litert.observing import places, recorded, two_partitions


def assert_falls_back(caplog, reason):
    session = Session(two_partitions())
    session.run(noise(1, 4))
    assert not caplog.records
    for _ in range(2):
        for events in recorded(session, noise(1, 4), noise(3, 4)):
            assert places(events) == [(0, 0, "FULLY_CONNECTED"), (0, 1, "SIGN"), (0, 2, "FULLY_CONNECTED")]
            assert {e.plan for e in events} == {"stepwise"}
    (message,) = caplog.messages
    (note,) = session.describe()[0].notes
    assert all("stepwise" in text and reason in text for text in (message, note))


def test_an_install_without_a_compiler(without_clock, caplog):
    assert_falls_back(caplog, "without a C compiler")


def test_a_library_that_cannot_be_loaded(without_clock, caplog):
    clock.LIBRARY.write_bytes(b"built for another machine")
    clock.library.cache_clear()
    assert_falls_back(caplog, "cannot be loaded")


@pytest.mark.parametrize(
    ("module", "offset"),
    [
        (clock, "_TENSORS_AT"),
        (clock, "_THREADS_AT"),
        (clock, "_TENSOR_BYTES"),
        (clock, "_DIMS_AT"),
        (clock, "BUILTIN_CODE_AT"),
        (clock, "_BUILTIN_DATA_AT"),
    ],
)
def test_a_field_that_has_moved(with_clock, checked_anew, monkeypatch, caplog, module, offset):
    monkeypatch.setattr(module, offset, getattr(module, offset) + 8)
    assert_falls_back(caplog, "not laid out as optap expects")


def test_whoever_asks_for_stepwise_timing_is_told_nothing(without_clock, caplog):
    recorded(Session(two_partitions(), Config(timing="stepwise")), noise(1, 4))
    assert not caplog.records
