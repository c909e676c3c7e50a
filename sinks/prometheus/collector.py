"""Shows a folder of sums on a registry of prometheus-client."""

from __future__ import annotations

import multiprocessing.util
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from instrument import UsageError
from sinks.prometheus.store import FILES, OWN_METRICS, STANDARD_METRICS

__all__ = ["FolderCollector"]

_SCRAPE_WAIT_S = 0.5


class FolderCollector:
    """Without a `folder`, it makes a temporary one, which forked children share."""

    def __init__(self, folder: str | None = None) -> None:
        self._is_temporary = folder is None
        self.sinks: weakref.WeakSet[Any] = weakref.WeakSet()
        """The sinks of this process, which a scrape brings up to date."""
        self.folder = Path(folder or self._temporary_folder()).absolute()
        self._registry: CollectorRegistry | None = None

    @classmethod
    def on(cls, registry: CollectorRegistry | None) -> FolderCollector:
        """Return the registry's one collector, which all its sinks share and which outlives them."""
        registry = REGISTRY if registry is None else registry
        if not isinstance(registry, CollectorRegistry):
            raise UsageError(f"registry takes a prometheus_client.CollectorRegistry, not {registry!r}")
        for known in _collectors(registry):
            if isinstance(known, cls):
                return known
        shared = os.environ.get("PROMETHEUS_MULTIPROC_DIR") or os.environ.get("prometheus_multiproc_dir")  # noqa: SIM112
        if shared and not os.access(shared, os.W_OK):
            raise UsageError(f"PROMETHEUS_MULTIPROC_DIR is {shared}; make that a folder that can be written")
        collector = cls(shared or None)
        collector._registry = weakref.proxy(registry)
        registry.register(collector)
        return collector

    def describe(self) -> Iterable[Metric]:
        # In multiprocess mode, the application's own collector may claim these names.
        return [Metric(each.name, each.help, each.type) for each in OWN_METRICS if self._is_temporary]

    def collect(self) -> Iterable[Metric]:
        for sink in list(self.sinks):
            sink.flush(_SCRAPE_WAIT_S)
        others = _collectors(self._registry)
        if not self._is_temporary and any(isinstance(other, MultiProcessCollector) for other in others):
            return []  # that one reads the same files
        paths = [self.folder / name for name in FILES.values()]
        found = MultiProcessCollector.merge([str(path) for path in paths if path.exists()])  # type: ignore[no-untyped-call]
        taken = {each.name for each in STANDARD_METRICS} & _names(self._registry)
        return [metric for metric in found if metric.name not in taken]

    def _temporary_folder(self) -> str:
        try:
            folder = tempfile.mkdtemp(prefix="optap-metrics-")
        except OSError as error:
            raise UsageError(f"the metrics need a temporary folder: {error}; set TMPDIR") from None
        # Unlike an atexit hook, this also runs in a multiprocessing worker, and a forked child skips it.
        multiprocessing.util.Finalize(self, _remove, (folder, self.sinks), exitpriority=-1)
        return folder


def _remove(folder: str, sinks: Iterable[Any]) -> None:
    for sink in list(sinks):
        sink.close()
    shutil.rmtree(folder, ignore_errors=True)


def _collectors(registry: CollectorRegistry | None) -> list[object]:
    return list(getattr(registry, "_collector_to_names", ()))  # the library has no public list of them


def _names(registry: CollectorRegistry | None) -> set[str]:
    return set(getattr(registry, "_names_to_collectors", ()))
