"""A clock is proved in a child process, once for each build of its engine."""

import pytest

from runtime.engines.clocks import why_unproved


@pytest.fixture
def prove(tmp_path, monkeypatch):
    """Gives the verdict on a proof with this body, and how many times any proof has run."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    for name in "libclock.so", "engine.so", "runs":
        (tmp_path / name).touch()

    def prove(body):
        count = f"with open({str(tmp_path / 'runs')!r}, 'a') as runs: runs.write('.')"
        (tmp_path / "planted.py").write_text(f"import ctypes, os\ndef prove():\n    {count}\n    {body}\n")
        reason = why_unproved("planted", tmp_path / "libclock.so", [tmp_path / "engine.so"])
        return reason, len((tmp_path / "runs").read_text())

    return prove


def test_a_verdict_is_remembered_until_the_engine_changes(prove, tmp_path):
    assert prove("pass") == prove("pass") == (None, 1)
    (tmp_path / "engine.so").write_text("another build")
    reason, runs = prove("raise ValueError('a slot differs')")
    assert "a slot differs" in reason and runs == 2


def test_a_crash_stays_in_the_child_and_is_remembered(prove):
    reason, _ = prove("ctypes.string_at(8)")
    assert "SIGSEGV" in reason and prove("ctypes.string_at(8)") == (reason, 1)


def test_a_child_that_was_killed_is_tried_again(prove):
    assert "without a verdict" in prove("os.kill(os.getpid(), 9)")[0]
    assert prove("pass") == (None, 2)


def test_a_cache_that_cannot_be_written_only_costs_time(prove, tmp_path):
    (tmp_path / "cache").touch()
    assert [prove("pass"), prove("pass")] == [(None, 1), (None, 2)]


def test_a_frozen_application_is_not_started_again(prove, monkeypatch):
    monkeypatch.setattr("sys.frozen", True, raising=False)
    reason, runs = prove("pass")
    assert "no Python executable" in reason and runs == 0


def test_without_the_library_the_compiler_is_blamed(prove, tmp_path):
    (tmp_path / "libclock.so").unlink()
    assert prove("pass") == ("optap was installed without a C compiler", 0)
