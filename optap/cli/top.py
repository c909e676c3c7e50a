"""`optap top`, and its tables, which are made of the totals that each process sends."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Annotated, Any

import typer
from rich.console import Console

from instrument import OptapError, UsageError
from optap.cli.options import BudgetOption, EveryOption, ModelOption, PidArgument
from optap.cli.tables import print_table, say, terminal
from optap.live.client import Family, stop_requests
from optap.live.protocol import TOP, Recipe
from optap.live.settings import DEFAULT_BUDGET
from sinks.analysis.wording import microseconds, percent
from sinks.text import counted

Totals = dict[str, list[list[Any]]]

_REMEMBERED_REFRESHES = 10
_QUANTILES = 0.5, 0.95, 0.99, 1.0
_MIN_INTERVAL_S, _MAX_INTERVAL_S = 0.05, 60
_NAP_S = 0.05
_MAX_POLL_PERIOD_S = 1.0  # a process holds only so many calls for us


def top(
    pid: PidArgument,
    interval: Annotated[float, typer.Option(help="Seconds between refreshes.")] = 1.0,
    count: Annotated[int | None, typer.Option("--count", "-n", min=1, help="Stop after this many.")] = None,
    rows: Annotated[int, typer.Option(min=1, help="How many rows a table shows.")] = 12,
    model: ModelOption = None,
    every: EveryOption = None,
    budget: BudgetOption = None,
) -> None:
    """Show a live table of where a running process's time goes.

    Unless told otherwise, it samples within a budget of 0.02. Ctrl-C ends it.
    """
    if not _MIN_INTERVAL_S <= interval <= _MAX_INTERVAL_S:
        raise UsageError(f"--interval must be between {_MIN_INTERVAL_S} and {_MAX_INTERVAL_S} seconds")
    if every is None and budget is None:
        budget = DEFAULT_BUDGET
    recipe = Recipe(TOP, model=model, every=every, budget=budget).checked()
    console = terminal()
    with Family(pid) as family, stop_requests() as is_asked_to_stop:
        if model:
            family.models(model)
        family.attach(recipe)
        board = Board()
        for refreshes in itertools.count(1):
            if (totals := _gathered(family, interval, is_asked_to_stop)) is None:
                break
            if family.has_failed:
                raise OptapError(f"cannot observe process {pid}: {'; '.join(family.problems)}")
            if family.has_ended:
                say(console, f"Process {pid} has ended.")
                break
            peers = [peer for peer in family.peers if peer.is_open]
            board.add(totals)
            with console:  # one write, so that the screen does not flicker
                console.clear() if console.is_terminal else console.line(int(refreshes > 1))
                workers = f" ({len(peers)} processes)" * (len(peers) > 1)
                say(console, f"Process {pid}{workers} at {time.strftime('%H:%M:%S')}", "bold")
                board.print(console, rows)
                for problem in family.problems:
                    say(console, problem)
            if refreshes >= (count or math.inf):
                break
        family.leave()


def _gathered(family: Family, seconds: float, is_asked_to_stop: Callable[[], bool]) -> list[Totals] | None:
    """Return what the processes send in that time, or None if it is asked to stop meanwhile."""
    totals, polls = [], math.ceil(seconds / _MAX_POLL_PERIOD_S)
    for _ in range(polls):
        if not _has_slept(seconds / polls, is_asked_to_stop):
            return None
        family.refresh()
        if family.has_failed or family.has_ended:
            break
        # They are taken away, since a process that is slow to answer keeps its last reply.
        totals += [peer.progress.pop("totals") for peer in family.peers if "totals" in peer.progress]
    return totals


def _has_slept(seconds: float, is_asked_to_stop: Callable[[], bool]) -> bool:
    deadline_s = time.monotonic() + seconds
    while not is_asked_to_stop() and (left_s := deadline_s - time.monotonic()) > 0:
        time.sleep(min(left_s, _NAP_S))
    return not is_asked_to_stop()


class Board:
    """Remembers the last refreshes and, for each model, the last ones in which it was observed."""

    def __init__(self) -> None:
        self._times_s = deque([time.monotonic()], maxlen=_REMEMBERED_REFRESHES + 1)
        self._recent: deque[list[Totals]] = deque(maxlen=_REMEMBERED_REFRESHES)
        self._observed: dict[str, deque[list[Totals]]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED_REFRESHES)
        )

    def add(self, totals: list[Totals]) -> None:
        """Take one refresh: the totals of each process."""
        self._times_s.append(time.monotonic())
        self._recent.append(totals)
        for model in {row[0] for each in totals for row in each["runs"]}:
            self._observed[model].append(totals)

    def print(self, console: Console, max_rows: int) -> None:
        window_s = self._times_s[-1] - self._times_s[0]
        calls, requests = self._latencies("latencies"), self._latencies("requests")
        if not (calls or requests or self._observed):
            say(console, "No run yet.")
            return
        times = [">median", ">p95", ">p99", ">max", ">failed"]
        if requests:
            times_ns, rows = _summed(self._recent, "model_time"), []
            for name in sorted(requests, key=lambda name: -requests[name].total())[:max_rows]:
                whole_ns = times_ns[name, True] + times_ns[name, False]
                share = percent(times_ns[name, True] / whole_ns if whole_ns else None)
                rows.append([name, *_figures(requests[name], window_s), share])
            cut = f", the {max_rows} busiest of {len(requests):,}" * (len(requests) > max_rows)
            headings = ["name", ">requests/s", *times, ">in models"]
            print_table(console, f"Requests over {window_s:.1f} s (µs{cut})", headings, rows)
        if models := sorted({*calls, *self._observed}):
            rows = [[model, *_figures(calls[model], window_s)] for model in models]
            print_table(console, f"Latency over {window_s:.1f} s (µs)", ["name", ">runs/s", *times], rows)
        for model in sorted(self._observed):
            self._print_operators(console, model, max_rows)

    def _latencies(self, table: str) -> dict[str, Counter[Any]]:
        """Return, by name, how many took each time. Failures are counted under None."""
        found: dict[str, Counter[Any]] = defaultdict(Counter)
        for (name, ns), count in _summed(self._recent, table).items():
            found[name][ns] = count
        return found

    def _print_operators(self, console: Console, model: str, max_rows: int) -> None:
        """Times of different plans do not mix, so it shows the commonest one, and warm runs if it can."""
        runs, runs_ns = Counter[tuple[Any, ...]](), _summed(self._observed[model], "runs")
        for totals in itertools.chain.from_iterable(self._observed[model]):
            runs.update(tuple(row[:3]) for row in totals["runs"] if row[0] == model)
        shown = _, plan, is_cold = max(runs, key=lambda key: (not key[2], runs[key]))
        operators = [
            (key[3:], ns)
            for key, ns in _summed(self._observed[model], "operators").most_common()
            if key[:3] == shown
        ]
        rows = [
            [place, type, microseconds(ns / runs[shown]), percent(ns / max(1, runs_ns[shown])), name]
            for (place, type, name), ns in operators[:max_rows]
        ]
        title = f"{model}, {plan} plan: {counted(runs[shown], 'cold run' if is_cold else 'warm run')} (µs)"
        if rows:
            print_table(console, title, [">#", "type", ">per run", ">share", "name"], rows)


def _summed(refreshes: deque[list[Totals]], table: str) -> Counter[tuple[Any, ...]]:
    """Add up the last column of the rows that agree in the others."""
    sums = Counter[tuple[Any, ...]]()
    for totals in itertools.chain.from_iterable(refreshes):
        for *key, value in totals.get(table, ()):  # the process may have an older optap
            sums[tuple(key)] += value
    return sums


def _figures(counts: Counter[Any], window_s: float) -> list[str]:
    """Return the rate, the quantiles of those that succeeded, and the number that failed."""
    sound = {ns: count for ns, count in counts.items() if ns is not None}
    quantiles = [microseconds(_quantile_ns(sound, share)) for share in _QUANTILES]
    return [f"{counts.total() / window_s:,.1f}", *quantiles, f"{counts[None]:,}"]


def _quantile_ns(counts: dict[int, int], share: float) -> int | None:
    rank, ordered = share * sum(counts.values()), sorted(counts)
    ranks = itertools.accumulate(counts[ns] for ns in ordered)
    return next((ns for ns, reached in zip(ordered, ranks, strict=True) if reached >= rank), None)
