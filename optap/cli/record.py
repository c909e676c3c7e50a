"""`optap record`."""

from __future__ import annotations

import logging
import math
import time
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

import sinks
from instrument import OptapError, UsageError
from optap.cli.options import BudgetOption, EveryOption, ModelOption, PidArgument
from optap.cli.tables import print_summary, progress_bar, say, terminal
from optap.live.client import Family, shared_count_file, stop_requests
from optap.live.protocol import NAN, RANGES, TIMES, Recipe, model_label
from optap.live.settings import DEFAULT_BUDGET, MAX_SIZE_HELP, size_limit
from sinks.files import is_uri, local_path, without_keys
from sinks.text import counted

_log = logging.getLogger("optap")

_DEFAULT_RUNS = 100
_SHOWN_ROWS = 40
_POLL_S = 0.2
_STALL_S = 3


def record(
    pid: PidArgument,
    out: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="The new log (a folder or URI), ranges file or, with --nan, .npz for the inputs at fault.",
        ),
    ] = None,
    runs: Annotated[
        int | None,
        typer.Option(
            min=1,
            help=f"Runs in detail, in all workers together; {_DEFAULT_RUNS} without --seconds or --nan.",
        ),
    ] = None,
    seconds: Annotated[float | None, typer.Option(min=0, help="Leave after this long at most.")] = None,
    ranges: Annotated[bool, typer.Option("--ranges", help="Record ranges for `optap quantize`.")] = False,
    nan: Annotated[bool, typer.Option("--nan", help="Wait for the first NaN or infinity.")] = False,
    model: ModelOption = None,
    every: EveryOption = None,
    budget: BudgetOption = None,
    max_size: Annotated[str | None, typer.Option(metavar="SIZE", help=MAX_SIZE_HELP)] = None,
) -> None:
    """Attach to a running process, record it, leave, and print the summary.

    A log gets every call and request meanwhile. Unless told otherwise, detail keeps to a budget of 0.02.
    """
    if ranges and nan:
        raise UsageError("give --ranges or --nan, not both")
    if runs is None and seconds is None and not nan:
        runs = _DEFAULT_RUNS
    if not (ranges or nan) and every is None and budget is None:
        budget = DEFAULT_BUDGET
    with Family(pid) as family, shared_count_file() as count_file:
        kind = RANGES if ranges else NAN if nan else TIMES
        path = _place_for(out, kind) if out else None
        tally, limit = count_file.name if runs else None, _limit_for(path, kind, max_size)
        recipe = Recipe(kind, path, model, every, budget, runs, tally, *limit).checked()
        if out:
            _refuse_existing(path or out, is_folder=kind == TIMES)
        models = family.models(model)
        if ranges and len(models) > 1:
            names = ", ".join(model_label(*each) for each in models)
            raise UsageError(
                f"a ranges file holds one model; give --model the name or hash of one of {names}"
            )
        if ranges and models:  # so that a model that is loaded later stays out of the file
            recipe = recipe._replace(model=models[0][1] or models[0][0])
        if not models:
            _log.warning("process %d has no model yet; waiting for one", pid)
        with stop_requests() as is_asked_to_stop, progress_bar("Recording", runs) as show:
            family.attach(recipe)
            end = _End(family, runs, count_file, seconds)
            while not (is_asked_to_stop() or end.has_come()):
                time.sleep(_POLL_S)
                family.refresh()
                show(completed=family.runs)
            if family.has_ended:
                _log.warning("process %d has ended", pid)
            family.leave()
    _report(terminal(), family, kind, path, without_keys(out or ""))


class _End:
    """Says when a recording has all that it will get."""

    def __init__(self, family: Family, runs: int | None, count_file: Path, seconds: float | None) -> None:
        self._family, self._runs, self._count_file = family, runs or math.inf, count_file
        self._deadline_s = time.monotonic() + (math.inf if seconds is None else seconds)
        self._last_runs, self._last_change_s = 0, time.monotonic()

    def has_come(self) -> bool:
        family, now_s = self._family, time.monotonic()
        if family.runs != self._last_runs or self._count_file.stat().st_size < self._runs:
            self._last_runs, self._last_change_s = family.runs, now_s
        # Every run is taken and yet some never end if, say, a worker died in the middle of one.
        is_stalled = now_s - self._last_change_s > _STALL_S
        is_satisfied = family.runs >= self._runs or _finding(family) is not None
        is_cut_short = family.has_ended or family.has_failed or now_s >= self._deadline_s
        return is_satisfied or is_stalled or is_cut_short or family.cannot_write


def _place_for(out: str, kind: str) -> str:
    """Return an absolute path or, for a log in a store, its URI."""
    if kind != TIMES or not is_uri(out):
        return str(local_path(out))
    from sinks.arrow.reader import LogFolder

    if local := LogFolder.at(out).local:
        return str(local)
    LogFolder.created(out)
    return out


def _limit_for(path: str | None, kind: str, max_size: str | None) -> tuple[int | None, str | None]:
    if kind != TIMES and max_size is not None:
        raise UsageError("--max-size limits a log, so it does not go with --ranges or --nan")
    try:
        return size_limit(path if kind == TIMES else None, max_size)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _refuse_existing(out: str, *, is_folder: bool) -> None:
    path = Path(out)
    is_empty_folder = is_folder and path.is_dir() and not any(path.iterdir())
    if _has_runs(out, TIMES) if is_uri(out) else path.exists() and not is_empty_folder:
        raise sinks.OutputExistsError(f"{without_keys(out)} exists; remove it, or give --out another name")


def _finding(family: Family) -> str | None:
    """Of several, return the one whose inputs were saved."""
    finders = [peer for peer in family.peers if "finding" in peer.progress]
    first = max(finders, key=lambda peer: peer.progress["has_saved_inputs"], default=None)
    return f"Process {first.pid}, {first.progress['finding']}." if first else None


def _report(console: Console, family: Family, kind: str, path: str | None, out: str) -> None:
    """`out` is what the user called the `path`."""
    finding, problems = _finding(family), family.problems
    is_written = path is not None and (is_uri(path) or Path(path).exists())
    if family.cannot_write:
        raise OptapError(f"the recording failed: {'; '.join([finding, *problems] if finding else problems)}")
    if family.has_failed and not finding:
        kept = f"; {out} has the runs before that" * bool(is_written and family.runs)
        raise OptapError(f"the recording failed: {'; '.join(problems)}{kept}")
    if kind != NAN and family.runs and not (path and is_written and _has_runs(path, kind)):
        raise OptapError(
            f"the recording failed: {out} has none of the {counted(family.runs, 'run')} observed"
        )
    for problem in problems:
        _log.warning("%s", problem)
    if kind == NAN:
        if is_written and not finding:  # the process ended before it was asked
            finding = "The process found a NaN or an infinity, and logged where."
        say(console, finding or f"No operator made a NaN or an infinity in {counted(family.runs, 'run')}.")
        if is_written:
            say(console, f"That run's inputs are in {out}.")
        if bad := sum(peer.progress.get("runs_with_bad_inputs", 0) for peer in family.peers):
            say(console, f"The inputs themselves held NaN or infinity in {counted(bad, 'run')}.")
    # A process that has ended may have written runs of which it never told.
    elif not (path and is_written and (family.runs or _has_runs(path, kind))):
        say(console, "No run was observed.")
    elif kind == RANGES:
        recording = sinks.read_ranges(path)
        say(
            console,
            f"{out} holds {counted(recording.runs, 'run')},"
            f" with ranges for {counted(len(recording.extremes), 'tensor')}.",
        )
    else:
        print_summary(sinks.summarize([path]), console, _SHOWN_ROWS)
        console.print()
        say(console, f"The log is in {out}.")


def _has_runs(out: str, kind: str) -> bool:
    from sinks.arrow.reader import LogFolder

    return bool(sinks.read_ranges(out).runs if kind == RANGES else LogFolder.at(out).files("events"))
