"""`optap top`."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable
from typing import Annotated

import typer

from instrument import OptapError, UsageError
from optap.cli import reaching
from optap.cli.tables import say, terminal
from optap.cli.top_board import Board
from optap.live.recipe import TOP

_DEFAULT_BUDGET = 0.02
_MIN_INTERVAL_S, _MAX_INTERVAL_S = 0.05, 60
_NAP_S = 0.05


def top(
    pid: reaching.PidArgument,
    interval: Annotated[float, typer.Option(help="Seconds between refreshes.")] = 1.0,
    count: Annotated[int | None, typer.Option("--count", "-n", min=1, help="Stop after this many.")] = None,
    rows: Annotated[int, typer.Option(min=1, help="How many operators to show for each model.")] = 12,
    model: reaching.ModelOption = None,
    every: reaching.EveryOption = None,
    budget: reaching.BudgetOption = None,
) -> None:
    """Show a live table of where a running process's time goes.

    Unless told otherwise, it samples within a budget of 0.02. Ctrl-C ends it.
    """
    from optap.live.client import Family

    if not _MIN_INTERVAL_S <= interval <= _MAX_INTERVAL_S:
        raise UsageError(f"--interval must be between {_MIN_INTERVAL_S} and {_MAX_INTERVAL_S} seconds")
    if every is None and budget is None:
        budget = _DEFAULT_BUDGET
    recipe = reaching.checked_recipe(TOP, model=model, every=every, budget=budget)
    console = terminal()
    with Family(pid) as family, reaching.stop_requests() as is_asked_to_stop:
        if model:
            family.models(model)
        family.attach(recipe)
        board = Board()
        for refreshes in itertools.count(1):
            if not _has_slept(interval, is_asked_to_stop):
                break
            family.refresh()
            if reaching.has_failed(family):
                raise OptapError(f"cannot observe process {pid}: {'; '.join(reaching.problems(family))}")
            if family.has_ended:
                say(console, f"Process {pid} has ended.")
                break
            peers = [peer for peer in family.peers if peer.is_open]
            board.add([peer.progress["totals"] for peer in peers if "totals" in peer.progress])
            with console:  # one write, so that the screen does not flicker
                console.clear() if console.is_terminal else console.line(int(refreshes > 1))
                workers = f" ({len(peers)} processes)" * (len(peers) > 1)
                say(console, f"Process {pid}{workers} at {time.strftime('%H:%M:%S')}", "bold")
                board.print(console, rows)
                for problem in reaching.problems(family):
                    say(console, problem)
            if refreshes >= (count or math.inf):
                break
        family.leave()


def _has_slept(seconds: float, is_asked_to_stop: Callable[[], bool]) -> bool:
    deadline_s = time.monotonic() + seconds
    while not is_asked_to_stop() and (left_s := deadline_s - time.monotonic()) > 0:
        time.sleep(min(left_s, _NAP_S))
    return not is_asked_to_stop()
