"""A plan is one way to run a model, built and ready."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from time import perf_counter_ns
from typing import Any

from instrument import SUBGRAPH_TAG, EventType, Probe, Recorder, Step, Steps
from runtime.errors import InferenceError, engine_message
from runtime.model.graph import Array
from runtime.model.state import State

FUSED = "fused"
TIMED = "timed"
TAPPED = "tapped"
STEPWISE = "stepwise"
PROFILING = "profiling"
KERNELS = "kernels"

_DEFAULT = int(EventType.DEFAULT)

Inputs = tuple[int, Sequence[Array]]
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

    def run_if_accepted(self, request: Any, probe: Probe, accepts: Callable[[Any], bool]) -> None:
        """Publish what the probe wants, if `accepts` is true of the outputs. A tap's twin runs so."""
        if accepts(self.run(request, None)):
            self.run(request, probe)

    def read_state(self) -> Any:
        """Return a copy of what the model remembers between runs, if the engine's `state` is "movable"."""
        return {}

    def write_state(self, state: Any) -> None:  # noqa: B027
        """Take over a state that another plan of the same engine has given."""


class WrapperPlan(Plan):
    """Adds something to the runs of another plan, which keeps the model's state."""

    inner: Plan

    def read_state(self) -> Any:
        return self.inner.read_state()

    def write_state(self, state: Any) -> None:
        self.inner.write_state(state)


class WholeModel(ABC):
    """A whole model in one backend, control flow and state included. One thread uses it at a time."""

    @abstractmethod
    def run(self, subgraph: int, inputs: Sequence[Array]) -> list[Array]:
        """The subgraph's outputs, which the caller owns."""

    def run_borrowed(self, subgraph: int, inputs: Sequence[Array]) -> list[Array]:
        """The same, but the engine may reuse the outputs' memory in its next run."""
        return self.run(subgraph, inputs)

    def read_state(self) -> State:
        return {}

    def write_state(self, state: State) -> None:  # noqa: B027
        """Take over the entries of `state`; other variables keep their values."""


class InvokeRecorder(Recorder):
    """Publishes a whole call as the `Invoke` event of a subgraph. Its `inputs` are that subgraph's index."""

    def start(self, probe: Probe, inputs: Any) -> Any:
        if not probe.wants & _DEFAULT:
            return None
        if not probe.wants_live & _DEFAULT:
            return inputs, None, perf_counter_ns()
        probe.set_plan(probe.plan, cold=probe.cold)  # a live event names its plan from the start
        return inputs, probe.begin(SUBGRAPH_TAG, 0, subgraph=inputs, type=EventType.DEFAULT), 0

    def stop(self, probe: Probe, token: Any, result: Any, error: BaseException | None) -> None:
        if token is None:
            return
        subgraph, event, start_ns = token
        if start_ns:
            failed = () if error is None else (0,)
            probe.spans(_invoke_of(subgraph), (start_ns, perf_counter_ns()), failed=failed)
        else:
            probe.end(event, failed=error is not None)


class WholeModelPlan(Plan):
    """The fused plan of a model that lies on one backend: one call into it."""

    def __init__(self, whole: WholeModel) -> None:
        self.whole = whole
        self._call, self._invokes = whole.run, InvokeRecorder()

    def run(self, request: Inputs, probe: Probe | None) -> list[Array]:
        subgraph, inputs = request
        try:
            if probe is None or not probe.wants & _DEFAULT:
                return self._call(subgraph, inputs)
            outputs: list[Array] = probe.record(self._invokes, subgraph, self._call, subgraph, inputs)
            return outputs
        except Exception as error:
            raise InferenceError(f"the run failed: {engine_message(error)}") from error

    def read_state(self) -> State:
        return self.whole.read_state()

    def write_state(self, state: State) -> None:
        self.whole.write_state(state)


class timing_subgraph:
    """A context manager that publishes its body as a subgraph's `Invoke` event, if `wants` has that type."""

    def __init__(self, probe: Probe | None, wants: int, subgraph: int) -> None:
        self._probe, self._subgraph = probe if wants & _DEFAULT else None, subgraph

    def __enter__(self) -> None:
        if self._probe:
            self._event = self._probe.begin(SUBGRAPH_TAG, 0, subgraph=self._subgraph, type=EventType.DEFAULT)

    def __exit__(self, error_type: object, *exc_info: object) -> None:
        if self._probe:
            self._probe.end(self._event, failed=error_type is not None)


@cache
def _invoke_of(subgraph: int) -> Steps:
    return Steps([Step(SUBGRAPH_TAG, 0, None, subgraph, EventType.DEFAULT)])
