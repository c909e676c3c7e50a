"""Which job waits for which, and which is the most urgent."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence

from runtime.model.graph import Operator
from runtime.model.state import has_side_effects
from runtime.stepwise.job import Job

Cost = Callable[[Operator], float]


class JobGraph:
    """The dependencies between jobs, which are identified by their position in a runnable order."""

    def __init__(self, jobs: Sequence[Job], cost: Cost) -> None:
        producers = {tensor: position for position, job in enumerate(jobs) for tensor in job.region.outputs}
        self.followers: list[list[int]] = [[] for _ in jobs]
        self.waits: list[int] = []
        last_with_effects: list[int] = []
        for position, job in enumerate(jobs):
            before = {producers[tensor] for tensor in job.region.inputs if tensor in producers}
            if any(map(has_side_effects, job.region.operators)):
                before.update(last_with_effects)
                last_with_effects = [position]
            self.waits.append(len(before))
            for earlier in before:
                self.followers[earlier].append(position)
        self.ranks = [0.0] * len(jobs)
        """The cost of the longest path from a job to the end."""
        for position in reversed(range(len(jobs))):
            rest = max((self.ranks[follower] for follower in self.followers[position]), default=0.0)
            self.ranks[position] = sum(map(cost, jobs[position].region.operators)) + rest
        self.first = sorted((-self.ranks[i], i) for i, count in enumerate(self.waits) if not count)


class ReadyJobs:
    """One run's progress through a graph."""

    def __init__(self, graph: JobGraph) -> None:
        self._graph = graph
        self._waits = graph.waits.copy()
        self._heap = graph.first.copy()

    def __len__(self) -> int:
        return len(self._heap)

    def take(self) -> int:
        """Remove the ready job of the highest rank and return its position."""
        return heapq.heappop(self._heap)[1]

    def finish(self, position: int) -> None:
        for follower in self._graph.followers[position]:
            self._waits[follower] -= 1
            if not self._waits[follower]:
                heapq.heappush(self._heap, (-self._graph.ranks[follower], follower))
