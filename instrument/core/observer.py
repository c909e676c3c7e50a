"""The base class of everything that attaches to a bus."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from instrument.core.events import Event, EventType

if TYPE_CHECKING:
    from instrument.core.runs import Run
    from instrument.core.subscription import Subscription


class Observer:
    """Override the hooks you need; the others cost nothing.

    Hooks run on the thread that publishes, so several may run at once, and their time is the request's.
    A hook that raises detaches its observer, and the inference goes on.
    """

    mask: EventType = EventType.DEFAULT | EventType.OPERATOR_INVOKE_EVENT
    """The event types to hear. Read once, at attach."""

    satisfied: bool = False
    """Set it to leave: the observer gets the rest of the runs in flight, and no new one."""

    def on_attach(self, subscription: Subscription) -> None:
        """Before any other hook. An error here goes to the caller of `attach`."""

    def on_run_begin(self, run: Run) -> None:
        """A run that this observer will hear in full starts."""

    def on_begin(self, event: Event) -> None:
        """An event starts. Time spent here is not counted in its duration."""

    def on_end(self, event: Event) -> None:
        """An event ends, with its duration and status."""

    def on_add(self, event: Event) -> None:
        """An event that was already finished when it was published."""

    def on_tensor(self, event: Event) -> None:
        """`event.data` is a read-only array whose memory is reused after this call: copy to keep.

        `tag` is its name, `metadata1` its operator, `metadata2` its subgraph and `metric` its position among
        the operator's outputs. For a subgraph's input, `metric` is -1 and `metadata1` its position.
        """

    def on_run_end(self, run: Run) -> None:
        """The run is over, whether it failed or not."""

    def on_detach(self, subscription: Subscription) -> None:
        """Once, after the runs in flight have ended."""

    def _after_fork(self) -> None:
        """In a child, whose copy of a lock may be held by a thread that it does not have."""

    def _in_bulk(self, hook: str) -> Callable[[Any], object] | None:
        """A stand-in for this hook that takes a whole Timetable or Capture or, for `on_tensor`, Tensors."""
        return None


def overridden_hook(observer: Observer, name: str) -> bool:
    """Whether calling this hook would do anything."""
    hook = getattr(observer, name)
    return getattr(hook, "__func__", None) is not getattr(Observer, name)
