"""What an engine brings to the one path of a call: a recorder, and the layouts of its tapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from instrument.core.batches import Steps
from instrument.core.facts import Shapes


class Layout:
    """Says how to read the tapes of all the runs that did the same steps. Keep it and reuse it.

    A tape is the bytes of native 64-bit integers. `read()` returns the steps, and the position on the tape of
    each step's start and end. It is called when somebody first needs them, which a sink does on its own
    thread, so it must not touch the engine. Two threads may call it at once. `types` is the mask of the event
    types that it may give, and `size` is about how many steps.
    """

    def __init__(self, read: Callable[[], tuple[Steps, Sequence[int]]], types: int, size: int) -> None:
        self.types, self.size, self._read = types, size, read
        self._found: tuple[Steps, Sequence[int]] | None = None

    def decode(self, tape: bytes) -> tuple[Steps, list[int]]:
        """Return the steps of a run, and each one's start and end."""
        steps, picks = self._found = self._found or self._read()
        return steps, list(map(memoryview(tape).cast("q").__getitem__, picks))


class Recorder:
    """The part of observing a call that is particular to an engine. `Publisher.observe` does the rest.

    Its methods run on the request's thread, so they only switch a clock and copy its tape. `inputs` is
    whatever the engine gave to `observe`. If a method raises, the request goes on, there is one warning, and
    the recorder's later calls are plain.

    A signal's exception may cut any method short, and `stop` is then called without a token or not at all. So
    `start` must work whatever state the last call was left in.
    """

    is_sealed = True
    """Whether the call runs none of the program's own code. If it may, that code's scopes join the run."""

    is_off = False
    """Whether its calls go unobserved. The bus sets it after a fault, and so may an engine that leaves."""

    def input_shapes(self, inputs: Any) -> Shapes:
        """Return the shapes of a call's inputs. It may be asked of every call, so it must be quick."""
        return ()

    def start(self, probe: Any, inputs: Any) -> Any:
        """Get ready for a call that some observer takes, and return a token for `stop`.

        Set `probe.plan`, and switch the clock on if `probe.wants` times. `probe.input_shapes` is set already.
        """

    def stop(self, probe: Any, token: Any, result: Any, error: BaseException | None) -> None:
        """Switch the clock off, and publish through the `Probe`, as a rule with `probe.tape`.

        `token` is None if `start` did not return. It must not finish the probe.
        """
