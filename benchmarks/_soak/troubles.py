"""What the soak does to the service: it ends workers, fills the disk, and starts and stops recordings."""

import itertools
import math
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

import sinks
from benchmarks._soak.service import ENDINGS, KILLED, RECYCLED, ending_of
from benchmarks.harness import RESNET
from instrument import OptapError

_PAUSE_S = 4
_FULL_S = 7  # longer than the period of any of the log's tables
_REST_S = 14  # a twin is freed up to ten seconds after a recording of ranges
_RECORDED_RUNS = 40
_PATIENCE_S = 60
_KINDS = list(
    itertools.product((False, True), ("times", "ranges"))
)  # and first, whether the client is killed


@dataclass(frozen=True)
class Death:
    pid: int
    ending: str
    signal_s: float
    gone_s: float
    ports: frozenset[int]
    """The clients whose requests it held when the signal came. A recycled worker must answer them all."""

    def cut_off(self, failure):
        return (
            failure.port in self.ports and failure.start_s <= self.gone_s and failure.end_s >= self.signal_s
        )


def wait_until(condition):
    """Return whether the condition came true in reasonable time."""
    deadline_s = time.monotonic() + _PATIENCE_S
    while not condition():
        if time.monotonic() > deadline_s:
            return False
        time.sleep(0.02)
    return True


class Troubles:
    """A method that takes `stop` runs on its own thread until that is set. The first worker is spared."""

    def __init__(self, master, traffic, disk, environment):
        self._master, self._traffic, self._disk, self._environment = master, traffic, disk, environment
        self.deaths = []
        self.full_spells_s = []
        self.recordings = []
        """For each that had room on the disk, what was wrong with it, or None."""
        self.crowded_recordings = 0

    def was_full(self, start_s, end_s):
        return any(start_s <= freed_s and end_s >= filled_s for filled_s, freed_s in self.full_spells_s)

    def end_workers_and_fill_disk(self, stop):
        """These take turns, since a worker that ends on a full disk has nowhere to count what it lost."""
        for turn in itertools.cycle([*ENDINGS, None]):
            if stop.wait(_PAUSE_S):
                return
            if turn:
                self._end_oldest_worker()
                continue
            self.full_spells_s.append(spell_s := [time.monotonic(), math.inf])
            with self._disk.full(self._master):
                stop.wait(_FULL_S)
            spell_s[1] = time.monotonic()

    def record(self, stop):
        while not stop.wait(_REST_S):
            for kind in _KINDS:
                if not stop.is_set():
                    self._record_and_note(*kind)

    def warm_up(self):
        """Make one recording of each kind, since the first ones load code that stays."""
        for kind in _KINDS:
            self._record_and_note(*kind)

    def _record_and_note(self, is_killed, kind):
        start_s, name = time.monotonic(), f"{kind}-{len(self.recordings) + self.crowded_recordings}"
        problem = self._record(self._disk.folder / name, kind, is_killed)
        if self.was_full(start_s, time.monotonic()):
            self.crowded_recordings += 1
        else:
            self.recordings.append(problem and f"{name}: {problem}")

    def _end_oldest_worker(self):
        age = 2 + len(self.deaths)
        assert wait_until(lambda: age in self._traffic.ages.copy().values()), f"worker {age} never answered"
        worker = psutil.Process(next(pid for pid, its in self._traffic.ages.copy().items() if its == age))
        ending, ports = ending_of(age), frozenset()
        signal_s = time.monotonic()
        if ending != RECYCLED:
            worker.suspend()  # so that it accepts no connection between the listing and the signal
            wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
            ports = frozenset(each.raddr.port for each in worker.net_connections("tcp") if each.raddr)
        worker.send_signal(signal.SIGKILL if ending == KILLED else signal.SIGTERM)
        with suppress(psutil.NoSuchProcess):
            worker.resume()
        assert wait_until(lambda: not worker.is_running()), f"a worker outlived {ending}"
        self.deaths.append(Death(worker.pid, ending, signal_s, time.monotonic(), ports))

    def _record(self, out, kind, is_killed):
        command = [sys.executable, "-m", "optap", "record", str(self._master.pid), "--out", out]
        command += ["--ranges", "--model", RESNET.stem] if kind == "ranges" else []
        command += ["--seconds", str(_PATIENCE_S)] + ([] if is_killed else ["--runs", str(_RECORDED_RUNS)])
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=self._environment, **streams) as client:
            if is_killed:
                wait_until(lambda: out.exists() or client.poll() is not None)
                time.sleep(2)
                client.kill()
            complaint = client.communicate()[1]
        if client.returncode != (-signal.SIGKILL if is_killed else 0):
            return f"status {client.returncode}, {complaint.strip()}"
        try:
            runs = (sinks.read_ranges(out) if kind == "ranges" else sinks.summarize(out)).runs
        except (OptapError, OSError) as error:
            return str(error)
        return None if runs and (is_killed or runs <= _RECORDED_RUNS) else f"it holds {runs} runs"
