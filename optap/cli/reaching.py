"""What the commands that reach a running process have in common."""

from __future__ import annotations

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from instrument import UsageError

if TYPE_CHECKING:
    from optap.live.client import Family
    from optap.live.recipe import Recipe

PidArgument = Annotated[
    int, typer.Argument(help="A process that `optap ps` lists, or its server's master.", show_default=False)
]
ModelOption = Annotated[str | None, typer.Option(help="Observe only the model with this name or hash.")]
EveryOption = Annotated[int | None, typer.Option(min=1, help="Observe one run in this many.")]
BudgetOption = Annotated[
    float | None, typer.Option(help="Observe as many runs as add this share to the serving time.")
]


def checked_recipe(kind: str, **fields: Any) -> Recipe:
    from optap.live.protocol import RequestError
    from optap.live.recipe import Recipe

    try:
        return Recipe(kind, **fields)
    except RequestError as error:
        raise UsageError(str(error)) from None


def problems(family: Family) -> list[str]:
    return sorted({problem for peer in family.peers for problem in peer.progress.get("problems", ())})


def has_failed(family: Family) -> bool:
    """Whether some process has lost all its observers to errors."""
    return any(peer.progress.get("has_failed") for peer in family.peers)


def cannot_write(family: Family) -> bool:
    """Whether some process has failed to write what it observed."""
    return any(peer.progress.get("cannot_write") for peer in family.peers)


def warn(message: str) -> None:
    logging.getLogger("optap").warning("%s", message)


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether Ctrl-C or SIGTERM has come. A second one acts as it usually does.

    An exception in the middle of an exchange would leave its reply unread.
    """
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(number, usual[signal.Signals(number)])

    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number in usual:
        signal.signal(number, note)
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
