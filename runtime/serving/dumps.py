"""The dumps that a session's settings ask for: ordinary observers, wired to files in its workspace."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from enum import IntEnum, IntFlag
from pathlib import Path
from typing import Any

import sinks
from instrument import MinMaxRecorder, Observer, ProfileObserver, Subscription, TracingObserver, UsageError
from runtime.config.settings import Config
from runtime.engines.base import Engine
from runtime.stepwise.scheduler import EXEC_TIME_FILE, exec_time_sink
from sinks.files import written_atomically

_TRACE_STARTS = b'[{"ph":"M","name":"process_name","pid":0,', b'{"traceEvents"'  # ours, and onert's


class PrepareConfig(IntEnum):
    PROFILE = 0


class RunConfig(IntFlag):
    DUMP_MINMAX = 1
    TRACE = 2
    PROFILE = 4


def configured_dumps(config: Config) -> RunConfig:
    return RunConfig(
        RunConfig.TRACE * bool(config.tracing_mode or config.trace_path)
        | RunConfig.DUMP_MINMAX * bool(config.minmax_dump or config.minmax_path)
        | RunConfig.PROFILE * config.profiling_mode
    )


def dump_graphs(config: Config, engines: Sequence[Engine]) -> None:
    for position, engine in enumerate(engines if config.graph_dot_dump else ()):
        path = _in_workspace(config, "GRAPH_DOT_DUMP", f"graph{position or ''}.dot")
        if text := engine.as_dot(with_constants=config.graph_dot_dump > 1):
            with written_atomically(path, overwrite=True) as draft:
                draft.write_text(text, encoding="utf-8")


class Dumps:
    """A file stays open until `close`, so a dump that is switched off and on again goes on in it."""

    def __init__(self, attach: Callable[[Observer], Subscription]) -> None:
        self._subscriptions: dict[RunConfig, Subscription] = {}
        self._sinks: dict[Path, Any] = {}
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
            return MinMaxRecorder(self._sinks[path])
        if path not in self._sinks:
            _set_old_trace_aside(path)
            self._sinks[path] = sinks.ChromeTraceSink(path)
        return TracingObserver(self._sinks[path])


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
    if path.is_file():
        with path.open("rb") as file:
            is_trace = file.read(64).startswith(_TRACE_STARTS)
        if is_trace:
            names = (path.with_suffix(f".old{number}{path.suffix}") for number in itertools.count(1))
            path.rename(next(name for name in names if not name.exists()))
