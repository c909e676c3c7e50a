"""The dataflow executor."""

from __future__ import annotations

from collections.abc import Sequence

from runtime.model.graph import Subgraph
from runtime.stepwise.executor import Channel
from runtime.stepwise.job import Job, Values
from runtime.stepwise.job_graph import JobGraph, ReadyJobs
from runtime.stepwise.linear import LinearExecutor


class DataflowExecutor(LinearExecutor):
    """Runs the highest-ranked ready job first. On one thread the order is fixed, so we find it once."""

    def __init__(
        self, subgraph: Subgraph, jobs: Sequence[Job], values: Values, channel: Channel, graph: JobGraph
    ) -> None:
        ready, order = ReadyJobs(graph), []
        while ready:
            order.append(ready.take())
            ready.finish(order[-1])
        super().__init__(subgraph, [jobs[position] for position in order], values, channel)
