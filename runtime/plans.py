"""A plan is one way to run a model, built and ready."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from time import perf_counter_ns
from typing import Any

from instrument import SUBGRAPH_TAG, EventType, Probe, Step, Steps
from runtime.engine_messages import engine_message
from runtime.errors import InferenceError
from runtime.model.graph import Array
from runtime.model.state import State
from runtime.stepwise.backend import WholeModel
from runtime.stepwise.executor import timing_subgraph

FUSED = "fused"
TIMED = "timed"
TAPPED = "tapped"
STEPWISE = "stepwise"
PROFILING = "profiling"
KERNELS = "kernels"

_DEFAULT = int(EventType.DEFAULT)

Request = tuple[int, Sequence[Array]]
"""What a Session asks of a plan: the `subgraph` of the chosen signature, and the inputs in order."""


class Plan(ABC):
    """One instance of one way to run a model. An engine builds it, and optap gives it requests."""

    is_thread_safe = False
    """Whether it takes several requests at once. If not, optap builds more instances as they are needed."""

    gives_answer = False
    """Whether the outputs of its last run are sure to be the serving plan's, bit for bit.

    If not, optap also runs the request on the serving plan, and the caller gets those outputs.
    """

    witness: Callable[[Plan, Any], Any] | None = None
    """If set after a run that gave no answer, optap calls it in place of the serving plan's `run`.

    It gets that plan and the request, and returns the outputs. So it can compare the two plans' arithmetic.
    """

    publishes = -1
    """The mask of the event types that it can give. The serving plan is asked for the others."""

    @abstractmethod
    def run(self, request: Any, probe: Probe | None) -> Any:
        """Return the outputs, which the caller then owns. With a `probe`, publish what it `wants`."""

    def read_state(self) -> Any:
        """Return a copy of what the model remembers between runs, if the engine's `state` is "movable"."""
        return {}

    def write_state(self, state: Any) -> None:  # noqa: B027
        """Take over a state that another plan of the same engine has given."""


class WholeModelPlan(Plan):
    """The fused plan of a model that lies on one backend: one call into it."""

    def __init__(self, whole: WholeModel) -> None:
        self.whole = whole
        self._call = whole.run

    def run(self, request: Request, probe: Probe | None) -> list[Array]:
        subgraph, inputs = request
        try:
            if probe is None or not probe.wants & _DEFAULT:
                return self._call(subgraph, inputs)
            if probe.wants_live:
                with timing_subgraph(probe, probe.wants, subgraph):
                    return self._call(subgraph, inputs)
            start_ns, failed = perf_counter_ns(), [0]
            try:
                outputs, failed = self._call(subgraph, inputs), []
                return outputs
            finally:
                probe.spans(_invoke_of(subgraph), (start_ns, perf_counter_ns()), failed=failed)
        except Exception as error:
            raise InferenceError(f"the run failed: {engine_message(error)}") from error

    def read_state(self) -> State:
        return self.whole.read_state()

    def write_state(self, state: State) -> None:
        self.whole.write_state(state)


@cache
def _invoke_of(subgraph: int) -> Steps:
    return Steps([Step(SUBGRAPH_TAG, 0, None, subgraph, EventType.DEFAULT)])
