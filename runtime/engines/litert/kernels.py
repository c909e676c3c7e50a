"""Kernel events for an install without the clock: a twin of whole partitions, with LiteRT's profiler on."""

from __future__ import annotations

import itertools
from functools import partial
from graphlib import TopologicalSorter
from time import perf_counter_ns

from instrument import EventType, OperatorInfo, Step, Steps
from runtime.engines.litert.backend import XnnpackBackend
from runtime.engines.litert.kernel_times import Lineup, ProfiledKernel
from runtime.engines.litert.layout import PARTITION_TAG
from runtime.model.graph import Model, Operator, Subgraph
from runtime.model.region import Region
from runtime.stepwise.backend import Kernel
from runtime.stepwise.executor import Channel
from runtime.stepwise.executor_plan import ExecutorPlan
from runtime.stepwise.function_sequence import Function
from runtime.stepwise.job import Job
from runtime.stepwise.linear import LinearExecutor
from runtime.stepwise.placement import Placement

_KERNEL = EventType.DELEGATE_OPERATOR_INVOKE_EVENT


class KernelsPlan(ExecutorPlan):
    """For a model that is placed on `backend` alone."""

    publishes = ~int(EventType.OPERATOR_INVOKE_EVENT)

    def __init__(self, model: Model, placement: Placement) -> None:
        """`model` has its constants folded."""
        backend = next(iter(placement.values()))
        assert isinstance(backend, XnnpackBackend)
        self._backend = backend
        super().__init__(model, placement, self._partitions, LinearExecutor)
        for executor in self.executors.values():
            positions = itertools.count()
            for job in executor.jobs:
                if isinstance(job.kernel, ProfiledKernel):
                    job.sequence.wrap(partial(_TimedPartition, self._channel, job, next(positions)))
                elif (executor.subgraph.index, job.operator.index) in placement:
                    job.sequence.wrap(partial(_TimedOperator, self._channel, job))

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
        info, subgraph = OperatorInfo(job.info.name, "litert"), job.region.subgraph.index
        self._steps = Steps([Step(job.operator.type, job.operator.index, info, subgraph, _KERNEL, -1, True)])

    def run(self) -> None:
        start_ns = perf_counter_ns()
        self._function.run()
        if self._channel.probe:
            self._channel.probe.spans(self._steps, [start_ns, perf_counter_ns()])


class _TimedPartition(Function):
    """The profiler gives no start times, so the kernels are laid end to end from the start of the call."""

    def __init__(self, channel: Channel, job: Job, position: int, function: Function) -> None:
        assert isinstance(job.kernel, ProfiledKernel)
        self._channel = channel
        self._kernel = job.kernel
        self._function = function
        covers = tuple(f"{operator.index} {operator.type}" for operator in job.region.operators)
        info, subgraph = OperatorInfo(backend="xnnpack", covers=covers), job.region.subgraph.index
        self._lineup: Lineup = []
        self._steps = Steps([Step(PARTITION_TAG, position, info, subgraph, EventType.DEFAULT, -1, True)])

    def run(self) -> None:
        start_ns = perf_counter_ns()
        self._function.run()
        times_ns = [start_ns, perf_counter_ns()]
        if self._channel.probe:
            lineup, elapsed_us = self._kernel.timings()
            if lineup != self._lineup:
                partition, info = self._steps[0], OperatorInfo(backend="xnnpack")
                kernels = [
                    Step(tag, index, info, partition.subgraph, _KERNEL, 0, True) for tag, index in lineup
                ]
                self._lineup, self._steps = lineup, Steps([partition, *kernels])
            for duration_us in elapsed_us:
                times_ns += start_ns, (start_ns := start_ns + duration_us * 1000)
            self._channel.probe.spans(self._steps, times_ns)
