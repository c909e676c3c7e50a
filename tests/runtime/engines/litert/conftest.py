import pytest

from runtime.engines.litert import clock
from runtime.engines.litert.clock import why_no_clock


@pytest.fixture
def with_clock():
    if not clock.LIBRARY.exists():
        pytest.skip("needs the compiled clock")
    assert why_no_clock() is None


@pytest.fixture
def checked_anew():
    """The self-test runs again in this test, and its verdict is forgotten afterwards."""
    why_no_clock.cache_clear()
    yield
    why_no_clock.cache_clear()


@pytest.fixture
def without_clock(checked_anew, monkeypatch, tmp_path):
    """As after an install with no compiler."""
    monkeypatch.setattr(clock, "LIBRARY", tmp_path / "absent.so")
