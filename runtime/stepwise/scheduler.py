"""The heterogeneous scheduler: places operators by their measured times."""

from __future__ import annotations

import statistics
from pathlib import Path

from runtime.config.operator_names import onert_name
from runtime.config.settings import Config
from runtime.model.graph import Model, Operator, Subgraph
from runtime.stepwise.backend import Backend
from runtime.stepwise.job import describe_operator
from runtime.stepwise.planning import Candidates, OperatorKey, Placement
from runtime.stepwise.trials import WHOLE_SUBGRAPH
from sinks.exec_time import UNSUPPORTED_US, ExecTimes, ExecTimeSink, read_exec_times

EXEC_TIME_FILE = "exec_time.json"

_BYTES_PER_US_UNMEASURED = 400  # onert's figure
_PARTITION_US = 8.0  # the executor's own work for one more job
_MIXED_MUST_GAIN = 0.1  # timings are noisy, and one backend keeps the engine's whole-graph optimisations


def exec_time_sink(path: Path | None) -> ExecTimeSink:
    """Make a sink that spells operator types as onert does."""
    return ExecTimeSink(path, spell=onert_name)


def stored_times(config: Config) -> ExecTimes:
    """Read the times in the workspace, if there are any."""
    path = config.workspace and config.workspace / EXEC_TIME_FILE
    return read_exec_times(path) if path and path.exists() else ExecTimes()


class Scheduler:
    def __init__(self, times: ExecTimes, candidates: Candidates) -> None:
        self._times = times
        self._candidates = candidates
        self.placement: Placement = {key: backends[0] for key, backends in candidates.items()}
        self.costs_us: dict[OperatorKey, float] = {}
        """Each measured operator's mean time over its backends, from which the executors rank jobs."""

    def schedule(self, model: Model) -> None:
        """Update `placement` for a folded model. An unmeasured operator stays on its first backend."""
        for subgraph in model.subgraphs:
            operators = [op for op in subgraph.operators if (subgraph.index, op.index) in self._candidates]
            if operators:
                for operator, backend in zip(operators, self._choose(subgraph, operators), strict=True):
                    self.placement[subgraph.index, operator.index] = backend

    def _choose(self, subgraph: Subgraph, operators: list[Operator]) -> list[Backend]:
        """Return a backend for each operator, along the path that finishes earliest overall.

        Choosing greedily would pay for a transfer out and not see the one back.
        """
        times_us = self._fused_times_us(subgraph, operators)
        finishes_us = dict(times_us[0])
        came_from: list[dict[Backend, Backend]] = []
        for operator, options in zip(operators[1:], times_us[1:], strict=True):
            size_bytes = sum(
                t.size_bytes for i in operator.inputs if i >= 0 and not (t := subgraph.tensors[i]).is_constant
            )
            best_last, next_us = {}, {}
            for backend, own_us in options.items():
                starts = {b: us + self._transfer_us(b, backend, size_bytes) for b, us in finishes_us.items()}
                best_last[backend] = min(starts, key=starts.__getitem__)
                next_us[backend] = starts[best_last[backend]] + own_us
            came_from.append(best_last)
            finishes_us = next_us
        path = [min(finishes_us, key=finishes_us.__getitem__)]
        for step in reversed(came_from):
            path.append(step[path[-1]])
        alone_us = {b: sum(us[b] for us in times_us) for b in times_us[0] if all(b in us for us in times_us)}
        if alone_us and min(finishes_us.values()) > (1 - _MIXED_MUST_GAIN) * min(alone_us.values()):
            # The earlier backend in the list keeps a near tie.
            bar_us = min(alone_us.values()) * (1 + _MIXED_MUST_GAIN / 3)
            return [next(backend for backend, us in alone_us.items() if us <= bar_us)] * len(operators)
        return path[::-1]

    def _fused_times_us(self, subgraph: Subgraph, operators: list[Operator]) -> list[dict[Backend, float]]:
        """Return each operator's time on each backend, scaled by what fusing the subgraph gained there."""
        times_us, size_bytes = [], 0
        infos = [describe_operator(subgraph, operator, "", {}) for operator in operators]
        for operator, info in zip(operators, infos, strict=True):
            key = subgraph.index, operator.index
            size_bytes += info.size_bytes
            names = [backend.name for backend in self._candidates[key]]
            stored_us = self._times.lookup_operator(names, operator.type, info, spell=onert_name)
            found = dict(zip(self._candidates[key], stored_us, strict=True))
            usable = [backend for backend, us in found.items() if us != UNSUPPORTED_US] or list(found)
            measured = {b: float(us) for b in usable if (us := found[b]) is not None and us != UNSUPPORTED_US}
            if measured:
                self.costs_us[key] = statistics.fmean(measured.values())
            times_us.append(measured or {usable[0]: 0.0})
        for backend in times_us[0].copy():
            records = self._times.records(backend.name, WHOLE_SUBGRAPH, infos[0].is_quantized)
            if size_bytes in records and all(backend in us for us in times_us):
                share = records[size_bytes] / max(1.0, sum(us[backend] for us in times_us))
                for options in times_us:
                    options[backend] *= share
        return times_us

    def _transfer_us(self, source: Backend, target: Backend, size_bytes: int) -> float:
        if source is target:
            return 0.0 if target.fuses else _PARTITION_US
        measured_us = self._times.lookup(source.name, target.name, False, size_bytes)
        return _PARTITION_US + (size_bytes / _BYTES_PER_US_UNMEASURED if measured_us is None else measured_us)
