"""Ten minutes of trouble for a threaded service under `optap run`: what breaks, what grows and what is lost.

SOAK_SECONDS changes the length. It needs Linux, and several minutes to tell a leak from a recording at work.
"""

import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import psutil

import sinks
from benchmarks._soak import ledger, service
from benchmarks._soak.disk import small_disk
from benchmarks._soak.traffic import Traffic
from benchmarks._soak.troubles import Troubles, wait_until
from benchmarks.harness import Result

_CLIENTS = 8
_EARLY, _LATE = (0.25, 0.5), (0.75, 1.0)  # shares of the soak's length
_REOPENING_S = 2


def run(soak_s=None, rate_hz=120):
    soak_s = soak_s or float(os.environ.get("SOAK_SECONDS", "600"))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the disk is unmounted then too
    bare = service.Models()
    expected = [bare.answer(case) for case in range(service.CASES)]
    with tempfile.TemporaryDirectory() as scratch, small_disk(Path(scratch, "disk")) as disk:
        log = disk.folder / "log"
        environment = {
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "OPTAP_CONTROL_DIR": f"{scratch}/sockets",
        }
        environment = os.environ | environment
        with _serving(log, environment) as (master, address):
            traffic = Traffic(address, expected)
            troubles = Troubles(master, traffic, disk, environment)
            usage = _soak(traffic, troubles, soak_s, rate_hz)
        yield from _answers(traffic, troubles.deaths)
        yield from _growth(usage, soak_s)
        yield from _calls(log, traffic, troubles.deaths)
        yield from _troubles(troubles, disk)


@contextmanager
def _serving(log, environment):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "optap", "run", "--out", log, "--"]
        command += [sys.executable, "-m", "gunicorn", "-c", f"python:{service.__name__}"]
        command += ["--bind", f"fd://{listener.fileno()}"]
        master = psutil.Popen(
            command, env=environment, pass_fds=[listener.fileno()], stderr=subprocess.DEVNULL
        )
        address = listener.getsockname()
    try:
        yield master, address
    finally:
        master.terminate()
        master.wait(120)


def _soak(traffic, troubles, soak_s, rate_hz):
    """Return samples of what the first worker used."""
    end_troubles, end_traffic = threading.Event(), threading.Event()
    with ThreadPoolExecutor(_CLIENTS + 3) as pool:
        clients = [pool.submit(traffic.send, n, rate_hz / _CLIENTS, end_traffic) for n in range(_CLIENTS)]
        try:
            assert wait_until(lambda: 1 in traffic.ages.copy().values()), "the service did not start"
            survivor = psutil.Process(min(ages := traffic.ages.copy(), key=ages.get))
            troubles.warm_up()
            jobs = [
                pool.submit(_watch, survivor, troubles, end_troubles),
                pool.submit(troubles.end_workers_and_fill_disk, end_troubles),
                pool.submit(troubles.record, end_troubles),
            ]
            wait(jobs + clients, soak_s, FIRST_EXCEPTION)
            end_troubles.set()
            usage, *_ = [job.result() for job in jobs]
        finally:
            end_troubles.set()
            end_traffic.set()
    for client in clients:
        client.result()
    return usage


def _watch(worker, troubles, stop):
    """A full disk closes the log's files, so those times are left out."""
    start_s, usage = time.monotonic(), []
    while not stop.wait(0.2):
        used = worker.memory_info().rss / 1e6, worker.num_threads(), worker.num_fds()
        now_s = time.monotonic()
        if not troubles.was_full(now_s - _REOPENING_S, now_s):
            usage.append((now_s - start_s, used))
    return usage


def _answers(traffic, deaths):
    failed = [each for each in traffic.failures if not any(death.cut_off(each) for death in deaths)]
    note = f"{len(traffic.failures) - len(failed)} more were in flight on a worker that was killed"
    yield Result("failed answers", len(failed), 0, "; ".join([note, *{each.reason for each in failed}]))
    note = f"of {sum(map(len, traffic.answers.values())):,}, bit for bit against the bare engines"
    yield Result("changed answers", len(traffic.changed_cases), 0, note)


def _growth(usage, soak_s):
    """Requests and recordings hold threads and files for a while, so a leak shows in the fewest."""
    measures = ("memory, MB", statistics.median, 1.05), ("threads", min, 1), ("open files", min, 1)
    for column, (name, typical, bar) in enumerate(measures):
        early, late = (
            typical(used[column] for at_s, used in usage if start <= at_s / soak_s <= end)
            for start, end in (_EARLY, _LATE)
        )
        yield Result(f"one worker's {name}, late / early", late / early, bar, f"{early:.4g}, then {late:.4g}")


def _calls(log, traffic, deaths):
    by_pid = ledger.accounts(log, traffic, deaths)
    killed = {death.pid for death in deaths if death.ending == service.KILLED}
    served, logged, lost, missing, unexplained = (
        sum(getattr(account, name) for account in by_pid.values())
        for name in ("served", "logged", "lost", "missing", "unexplained")
    )
    cut_off = sum(by_pid[pid].missing for pid in killed)
    note = (
        f"{served:,} served = {logged:,} rows + {lost:,} counted as lost"
        f" + {cut_off:,} lost to SIGKILL + {missing - cut_off:,} others"
    )
    faulty = [str(account) for account in by_pid.values() if account.unexplained]
    yield Result("calls not accounted for", unexplained, 0, "; ".join([note, *faulty[:3]]))
    summary = sinks.summarize(log)
    said = re.search(r"figures lack ([\d,]+) calls?\b", " ".join(summary.notes))
    told_lost = int(said[1].replace(",", "")) if said else 0
    difference = abs(sum(summary.models["calls"].to_pylist()) - logged) + abs(told_lost - lost)
    yield Result("calls by which the summary differs from that", difference, 0)
    said = re.search(r"ends early: (\d+) writer", " ".join(summary.notes))
    dead = int(said[1]) if said else 0
    note = f"it says so of {dead}, and {len(killed)} got SIGKILL"
    yield Result(
        "workers miscounted where the summary says the log ends early", abs(dead - len(killed)), 0, note
    )
    yield Result("calls counted as lost, since the disk was full", lost, 1, is_floor=True)


def _troubles(troubles, disk):
    """A soak in which these never happened has shown nothing."""
    problems = list(filter(None, troubles.recordings))
    yield Result("recordings that failed with room on the disk", len(problems), 0, "; ".join(problems[:3]))
    note = f"half lose their client; {troubles.crowded_recordings} more met the full disk"
    yield Result("recordings of times and ranges", len(troubles.recordings), 5, note, is_floor=True)
    endings = Counter(death.ending for death in troubles.deaths)
    for ending in service.ENDINGS:
        yield Result(f"workers ended by {ending}", endings[ending], 1, is_floor=True)
    yield Result("times that the disk was full", len(troubles.full_spells_s), 1, disk.name, is_floor=True)
