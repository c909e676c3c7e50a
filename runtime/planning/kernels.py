"""The kernels plan: fused, with LiteRT's profiler switched on."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter_ns
from typing import NamedTuple

from instrument import Bus, EventType, OperatorInfo, Status
from instrument.events import SUBGRAPH_TAG
from instrument.timetable import Steps
from runtime.backends.litert.interpreter import Interpreter
from runtime.backends.litert.profiler import Lineup, ProfiledModel
from runtime.errors import InferenceError
from runtime.formats.tflite_writer import write_tflite
from runtime.graph.model import Array, Model, Subgraph
from runtime.graph.region import Region
from runtime.graph.state import State
from runtime.planning.plans import Plan

PARTITION_TAG = "TfLiteXNNPackDelegate"

_DEFAULT = int(EventType.DEFAULT)
_KERNELS = int(EventType.DELEGATE_OPERATOR_INVOKE_EVENT)


class _Stretch(NamedTuple):
    """Neighbouring kernels: those of one partition, or builtin ones, which have no `partition`."""

    steps: Steps
    rows: slice
    partition: OperatorInfo | None
    partition_index: int


class KernelsPlan(Plan):
    """For a stateless model with no control flow."""

    is_repeatable = True

    def __init__(self, model: Model, bus: Bus, *, threads: int) -> None:
        self._model = model
        self._bus = bus
        self._engine = ProfiledModel(model, threads=threads)
        self._covers = {i: _partition_covers(model, model.subgraphs[i]) for i in model.entry_subgraphs}
        self._xnnpack = OperatorInfo(backend="xnnpack")
        self._latest: dict[int, tuple[Lineup, list[_Stretch]]] = {}

    def run(self, subgraph: int, inputs: Sequence[Array], mask: int) -> list[Array]:
        bus = self._bus
        handle = bus.begin_event(SUBGRAPH_TAG, EventType.DEFAULT, 0, subgraph) if mask & _DEFAULT else None
        try:
            start_ns = perf_counter_ns()
            try:
                outputs = self._engine.run(subgraph, inputs)
                lineup, elapsed_us = self._engine.timings(subgraph)
            except Exception as error:
                raise InferenceError(f"the run failed: {error}") from error
            if mask & _KERNELS:
                self._publish(subgraph, lineup, elapsed_us, start_ns, mask)
        except BaseException:
            bus.end_event(handle, status=Status.ERROR)
            raise
        if handle:
            bus.end_event(handle)
        return outputs

    def read_state(self) -> State:
        return {}

    def write_state(self, state: State) -> None:
        """There is none."""

    def _publish(self, subgraph: int, lineup: Lineup, elapsed_us: list[int], now_ns: int, mask: int) -> None:
        """The profiler gives no start times, so the kernels are laid end to end."""
        latest = self._latest.get(subgraph)
        if latest is None or latest[0] is not lineup:
            latest = self._latest[subgraph] = lineup, self._stretches(self._model.subgraphs[subgraph], lineup)
        for steps, rows, partition, index in latest[1]:
            times_ns = []
            for duration_us in elapsed_us[rows]:
                times_ns.append(now_ns)
                now_ns += duration_us * 1000
                times_ns.append(now_ns)
            parent = None
            if partition and mask & _DEFAULT:
                parent = self._bus._add_span(PARTITION_TAG, index, subgraph, partition, times_ns[0], now_ns)
            self._bus._add_finished_steps(steps, times_ns, parent)

    def _stretches(self, subgraph: Subgraph, lineup: Lineup) -> list[_Stretch]:
        groups: list[tuple[bool, list[tuple[str, int, OperatorInfo]]]] = []
        for tag, index, is_delegated in lineup.kernels:
            # XNNPACK numbers the kernels of each partition afresh.
            if (
                not groups
                or groups[-1][0] != is_delegated
                or (is_delegated and index <= groups[-1][1][-1][1])
            ):
                groups.append((is_delegated, []))
            info = self._xnnpack
            if not is_delegated:
                info = OperatorInfo(subgraph.operator_name(subgraph.operators[index]), "litert")
            groups[-1][1].append((tag, index, info))
        covers = self._covers[subgraph.index]
        partitions = sum(is_delegated for is_delegated, _ in groups)
        if partitions != len(covers):  # one ran no kernel, and we cannot tell which
            covers = [()] * partitions
        stretches, row, position = [], 0, 0
        for is_delegated, kernels in groups:
            steps = Steps(subgraph.index, kernels, EventType.DELEGATE_OPERATOR_INVOKE_EVENT)
            partition = OperatorInfo(backend="xnnpack", covers=covers[position]) if is_delegated else None
            stretches.append(_Stretch(steps, slice(row, row + len(kernels)), partition, position))
            row, position = row + len(kernels), position + is_delegated
        return stretches


def _partition_covers(model: Model, subgraph: Subgraph) -> list[tuple[str, ...]]:
    """The operators of each part that XNNPACK takes, in the order that the parts run."""
    alone, _ = Region(model, subgraph, subgraph.operators, subgraph.inputs, subgraph.outputs).as_model()
    interpreter = Interpreter(write_tflite(alone), threads=1, use_xnnpack=True)
    interpreter.wrapper.AllocateTensors(0)
    copy = alone.subgraphs[0]
    originals = {a.index: b for a, b in zip(copy.operators, subgraph.operators, strict=True)}
    return [
        tuple(f"{originals[i].index} {originals[i].type}" for i in sorted(part))
        for part in interpreter.delegated_parts(copy)
    ]
