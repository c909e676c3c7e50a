"""PrometheusSink: a tracer's runs, into metrics."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from instrument import UsageError
from sinks.delivery.queue import DEFAULT_CAPACITY, Output, QueuedEventSink
from sinks.prometheus import metrics, store
from sinks.prometheus.tally import Tally, Weigher

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

__all__ = ["MetricsFolderSink"]


class MetricsFolderSink(QueuedEventSink):
    """Adds to the metrics in a folder, which other processes may add to as well, and another may serve."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder)
        super().__init__("the Prometheus metrics", DEFAULT_CAPACITY, "drop")

    def _open(self, *, is_child: bool) -> _MetricsOutput:
        return _MetricsOutput(self._folder)


class PrometheusSink(MetricsFolderSink):
    """Keeps metrics on a `prometheus_client.CollectorRegistry`, by default the library's own.

    The metrics stay after the sink is closed, and another sink on the registry adds to them. So do forked
    children, and all processes that share a PROMETHEUS_MULTIPROC_DIR.
    """

    def __init__(self, registry: CollectorRegistry | None = None) -> None:
        try:
            from sinks.prometheus.collector import FolderCollector
        except ImportError as error:
            raise UsageError(f"{error}; install it with: pip install 'optap[prometheus]'") from None
        self._collector = FolderCollector.on(registry)
        super().__init__(self._collector.folder)
        self._collector.sinks.add(self)


class _MetricsOutput(Output[Tally]):
    """What could not be stored is kept, and tried again in the next round."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._weigher = Weigher()
        self._unstored = self.new_batch()
        self._unstored.add(metrics.DROPPED, (), 0)
        self._dropped_runs = 0

    def new_batch(self) -> Tally:
        return Tally(self._weigher)

    def write(self, batch: Tally) -> None:
        self._unstored.absorb(batch)

    def tend(self, dropped_runs: int) -> None:
        if dropped_runs > self._dropped_runs:
            self._unstored.add(metrics.DROPPED, (), dropped_runs - self._dropped_runs)
            self._dropped_runs = dropped_runs
        self.finish()

    def finish(self) -> None:
        unstored = self._unstored.changes
        for type in store.FILES:
            if changes := {series: values for series, values in unstored.items() if series[0].type == type}:
                store.apply_changes(self._folder, type, changes)
                for series in changes:
                    del unstored[series]
