"""The dumps that a session's settings ask for: ordinary observers, wired to files in its workspace."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from enum import IntEnum, IntFlag
from pathlib import Path

import sinks
from instrument import MinMaxRecorder, Observer, ProfileObserver, Subscription, TracingObserver
from instrument.errors import UsageError
from runtime.config.settings import Config
from runtime.engines.litert.engine import Planner
from runtime.graph.dot import as_dot
from runtime.graph.operator_names import onert_name
from sinks.delivery.background import BackgroundSink
from sinks.exec_time import ExecTimes, ExecTimeSink, read_exec_times
from sinks.files import written_atomically

EXEC_TIME_FILE = "exec_time.json"


class PrepareConfig(IntEnum):
    PROFILE = 0


class RunConfig(IntFlag):
    DUMP_MINMAX = 1
    TRACE = 2
    PROFILE = 4


def exec_time_sink(path: Path | None) -> ExecTimeSink:
    return ExecTimeSink(path, spell=onert_name)


def stored_times(config: Config) -> ExecTimes:
    path = config.workspace and config.workspace / EXEC_TIME_FILE
    return read_exec_times(path) if config.use_scheduler and path and path.exists() else ExecTimes()


def configured_dumps(config: Config) -> RunConfig:
    return RunConfig(
        RunConfig.TRACE * bool(config.tracing_mode or config.trace_path)
        | RunConfig.DUMP_MINMAX * bool(config.minmax_dump or config.minmax_path)
        | RunConfig.PROFILE * config.profiling_mode
    )


def dump_graphs(config: Config, planners: Sequence[Planner]) -> None:
    for position, planner in enumerate(planners if config.graph_dot_dump else ()):
        path = _in_workspace(config, "GRAPH_DOT_DUMP", f"graph{position or ''}.dot")
        text = as_dot(planner.model, planner.backend_names(), with_constants=config.graph_dot_dump > 1)
        with written_atomically(path, overwrite=True) as draft:
            draft.write_text(text, encoding="utf-8")


class Dumps:
    """A file stays open until `close`, so a dump that is switched off and on again goes on in it."""

    def __init__(self, attach: Callable[[Observer], Subscription]) -> None:
        self._subscriptions: dict[RunConfig, Subscription] = {}
        self._sinks: dict[Path, BackgroundSink] = {}
        self._attach = attach

    def start(self, dumps: RunConfig, config: Config) -> None:
        wanted = [d for d in dumps if d not in self._subscriptions or not self._subscriptions[d].active]
        paths = {dump: _path_of(dump, config) for dump in wanted}
        for dump, path in paths.items():
            self._subscriptions[dump] = self._attach(self._observer(dump, path))

    def stop(self, dumps: RunConfig) -> None:
        for dump in dumps:
            if subscription := self._subscriptions.pop(dump, None):
                subscription.detach()
        for sink in self._sinks.values():
            sink.flush()

    def close(self) -> None:
        for sink in self._sinks.values():
            sink.close()

    def _observer(self, dump: RunConfig, path: Path) -> Observer:
        if dump == RunConfig.PROFILE:
            return ProfileObserver(exec_time_sink(path))
        if dump == RunConfig.DUMP_MINMAX:
            self._sinks[path] = self._sinks.get(path) or sinks.MinMaxSink(path)
            return MinMaxRecorder(self._sinks[path])  # type: ignore[arg-type]
        if path not in self._sinks:
            _set_old_trace_aside(path)
            self._sinks[path] = sinks.ChromeTraceSink(path)
        return TracingObserver(self._sinks[path])  # type: ignore[arg-type]


def _path_of(dump: RunConfig, config: Config) -> Path:
    own, name = {
        RunConfig.TRACE: (config.trace_path, "trace.chrome.json"),
        RunConfig.DUMP_MINMAX: (config.minmax_path, "minmax.bin"),
        RunConfig.PROFILE: (None, EXEC_TIME_FILE),
    }[dump]
    return (config.workspace or Path()) / own if own else _in_workspace(config, str(dump.name), name)


def _in_workspace(config: Config, purpose: str, name: str) -> Path:
    if config.workspace is None:
        raise UsageError(
            f"{purpose} needs a workspace to write {name} in;"
            " set OPTAP_WORKSPACE_DIR for the command, or call set_workspace"
        )
    return config.workspace / name


def _set_old_trace_aside(path: Path) -> None:
    """A service must be able to restart, and its last trace may be the one that matters."""
    from sinks.chrome.encoder import HEADER

    if path.is_file():
        with path.open("rb") as file:
            is_trace = file.read(len(HEADER)).startswith((HEADER.encode(), b'{"traceEvents"'))
        if is_trace:
            names = (path.with_suffix(f".old{number}{path.suffix}") for number in itertools.count(1))
            path.rename(next(name for name in names if not name.exists()))
