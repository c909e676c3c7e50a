"""Sets what each worker answered against what the log says of it."""

from collections import Counter
from dataclasses import dataclass

import pyarrow as pa

from benchmarks._soak.service import KILLED
from sinks.arrow.reader import read_call_batches

LAST_SECONDS = 3  # a call's row reaches the disk this late at most, on a busy machine


@dataclass(frozen=True)
class Account:
    """One worker's calls."""

    served: int
    logged: int
    lost: int
    """Those that the log counts as lost."""
    may_lose: int = 0
    """Answers that the log need not hold: a killed worker's last ones, or those in flight at a signal."""
    cut_off: int = 0
    """Requests that got no answer, though the model may have run for them."""

    @property
    def missing(self):
        return self.served - self.logged - self.lost

    @property
    def unexplained(self):
        """Calls that the log lacks, or that it holds too many, beyond what the worker's ending explains."""
        return max(0, self.missing - self.may_lose, -self.missing - self.cut_off)


def accounts(log, traffic, deaths):
    """Return an account for each process that answered or that the log knows, by its ID."""
    logged, lost = _counts_by_pid(log)
    deaths = {death.pid: death for death in deaths}
    found = {}
    for pid in {*traffic.answers, *logged, *lost}:
        answers, may_lose, cut_off = traffic.answers.get(pid, []), 0, 0
        if death := deaths.get(pid):
            cut_off = sum(map(death.cut_off, traffic.failures))
            if death.ending == KILLED:
                may_lose = sum(each.time_s > death.signal_s - LAST_SECONDS for each in answers)
            else:
                may_lose = sum(each.time_s > death.signal_s and each.port in death.ports for each in answers)
        found[pid] = Account(len(answers), logged[pid], lost[pid], may_lose, cut_off)
    return found


def _counts_by_pid(log):
    """The small tables are read as docs/log-format.md describes them, and not by optap's own reader."""
    sources = list(_rows(log, "sources"))
    by_source = {row["source"]: row["pid"] for _, row in sources}
    by_writer = {writer: row["pid"] for writer, row in sources}
    logged, lost = Counter(), Counter()
    for batch in read_call_batches(log):
        logged.update(by_source[source] for source in batch["source"].to_pylist())
    for writer, row in _rows(log, "drops"):
        lost[by_writer.get(writer)] += row["lost_calls"]
    return logged, lost


def _rows(log, table):
    for path in (log / table).glob("*.arrow"):
        with pa.ipc.open_file(path) as file:
            yield from ((path.stem, row) for row in file.read_all().to_pylist())
