"""The kernels plan: XNNPACK's partitions whole, with LiteRT's profiler on, and the other operators singly."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from graphlib import TopologicalSorter
from time import perf_counter_ns

from instrument import Bus, EventType, OperatorInfo, bulk
from instrument.core.batches import Steps
from runtime.backends.base import Kernel
from runtime.backends.litert.backend import XnnpackBackend
from runtime.backends.litert.kernel_times import Lineup, ProfiledKernel
from runtime.executors.base import Channel
from runtime.executors.function_sequence import Function
from runtime.executors.job import Job
from runtime.executors.linear import LinearExecutor
from runtime.graph.model import Array, Model, Operator, Subgraph
from runtime.graph.region import Region
from runtime.planning.executor_plan import ExecutorPlan
from runtime.planning.placement import Placement

PARTITION_TAG = "TfLiteXNNPackDelegate"

_KERNEL = EventType.DELEGATE_OPERATOR_INVOKE_EVENT
_DEFAULT_BIT, _KERNEL_BIT = int(EventType.DEFAULT), int(_KERNEL)


class KernelsPlan(ExecutorPlan):
    """For a model that is placed on `backend` alone."""

    def __init__(self, model: Model, placement: Placement, backend: XnnpackBackend, bus: Bus) -> None:
        """`model` has its constants folded."""
        self._backend = backend
        super().__init__(model, placement, bus, self._partitions, LinearExecutor)
        for executor in self.executors.values():
            positions = itertools.count()
            for job in executor.jobs:
                if isinstance(job.kernel, ProfiledKernel):
                    job.sequence.wrap(partial(_TimedPartition, self._channel, job, next(positions)))
                elif (executor.subgraph.index, job.operator.index) in placement:
                    job.sequence.wrap(partial(_TimedOperator, self._channel, job))

    def run(self, subgraph: int, inputs: Sequence[Array], mask: int) -> list[Array]:
        return super().run(subgraph, inputs, mask & (_DEFAULT_BIT | _KERNEL_BIT))

    def _compile(self, region: Region) -> Kernel:
        if self._backend.takes(region):
            return ProfiledKernel(region, threads=self._backend.threads)
        return super()._compile(region)

    def _partitions(self, subgraph: Subgraph, placement: Placement) -> list[list[Operator]]:
        group_of = {i: -1 - number for i, number in self._backend.partitions(self._model, subgraph).items()}
        groups: dict[int, list[Operator]] = {}
        order: TopologicalSorter[int] = TopologicalSorter()
        for operator in subgraph.operators:
            group = group_of.setdefault(operator.index, operator.index)
            groups.setdefault(group, []).append(operator)
            before = {
                group_of[subgraph.producers[i].index] for i in operator.inputs if i in subgraph.producers
            }
            order.add(group, *sorted(before - {group}))
        return [groups[group] for group in order.static_order()]


class _TimedOperator(Function):
    """An operator that XNNPACK declines is one kernel, which we time ourselves."""

    def __init__(self, channel: Channel, job: Job, function: Function) -> None:
        self._channel = channel
        self._function = function
        kernel = job.operator.type, job.operator.index, OperatorInfo(job.info.name, "litert")
        self._steps = Steps(job.region.subgraph.index, [kernel], _KERNEL)

    def run(self) -> None:
        start_ns = perf_counter_ns()
        self._function.run()
        bulk.add_finished_steps(self._channel.bus, self._steps, [start_ns, perf_counter_ns()])


class _TimedPartition(Function):
    """The profiler gives no start times, so the kernels are laid end to end from the start of the call."""

    def __init__(self, channel: Channel, job: Job, position: int, function: Function) -> None:
        assert isinstance(job.kernel, ProfiledKernel)
        self._channel = channel
        self._kernel = job.kernel
        self._position = position
        self._function = function
        covers = tuple(f"{operator.index} {operator.type}" for operator in job.region.operators)
        self._info = OperatorInfo(backend="xnnpack", covers=covers)
        self._lineup: Lineup = []
        self._steps = Steps(job.region.subgraph.index, [], _KERNEL)

    def run(self) -> None:
        start_ns = perf_counter_ns()
        self._function.run()
        end_ns = perf_counter_ns()
        bus, mask, subgraph = self._channel.bus, self._channel.mask, self._steps.subgraph
        if not mask & _KERNEL_BIT:
            return
        lineup, elapsed_us = self._kernel.timings()
        if lineup != self._lineup:
            info = OperatorInfo(backend="xnnpack")
            self._lineup = lineup
            self._steps = Steps(subgraph, [(tag, index, info) for tag, index in lineup], _KERNEL)
        parent = bulk.add_span(bus, PARTITION_TAG, self._position, subgraph, self._info, start_ns, end_ns)
        times_ns = []
        for duration_us in elapsed_us:
            times_ns.append(start_ns)
            start_ns += duration_us * 1000
            times_ns.append(start_ns)
        bulk.add_finished_steps(bus, self._steps, times_ns, parent)
