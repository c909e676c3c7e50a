"""What each Python process under `optap run` does at its start and its end.

It imports no numpy and no engine itself. Once the program has, it does optap's imports and proves its clocks,
ahead of the request that would otherwise wait for them.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from optap.live.control import listen
from optap.live.hooks import call_after_import, hooks, known_engines
from optap.live.isolation import PACKAGES, PRIVATE, ROOT, is_ours
from optap.live.safeguards import (
    contained,
    forks_held_back,
    guard_forks,
    ignored,
    say,
    start_thread,
    unpatched,
    warn_once,
)
from optap.live.settings import DEFAULT_BUDGET, Settings, hold_metrics, outermost_pid, unobserved_environment

if TYPE_CHECKING:
    from subprocess import Popen

    from instrument import Request
    from optap.live.following import Follower
    from optap.live.functions import WantedFunctions
    from runtime import Session, Tap
    from runtime.tuning.capture import Capture


_FILE_CLOCK_LAG_S = 0.05
_POLL_S = 0.02
_SHORT_PROGRAM_S = 300
_SUMMARY_TIMEOUT_S = 20
_TOP_ROWS = 20
_STDERR = 2
_NO_MODEL = "the program ran no model that could be observed"
_SUMMARY = "import sys; sys.path.insert(0, sys.argv.pop(1)); from optap.cli import main; main()"
_REQUESTS = "instrument.core.requests"
_MAX_WAITING_REQUESTS = 10_000
_IDLE = Settings()
_NEEDED = "optap", PRIVATE, *PACKAGES, "flatbuffers", "onnx", "opentelemetry", "pyarrow"


def start() -> None:
    """Watch for models, and open the control socket."""
    settings = Settings.inherited()
    process = _Process(settings)
    guard_forks()
    if settings.capture:
        hooks().install(process.capture)
        return
    if settings.metrics:
        with contained("the metrics are not served"):
            hold_metrics(settings.metrics)
    if settings.records:
        from sinks.delivery.at_exit import call_at_end

        call_at_end(process.finish)
        os.register_at_fork(after_in_child=lambda: call_at_end(process.finish))
    hooks().install(process.tap, process.record)
    load_with_the_program(settings, process.note_loaded)
    if settings.records:
        call_after_import([_REQUESTS, f"{PRIVATE}.{_REQUESTS}"], process.follow_requests)
    if settings.requests:
        with contained("--request has no effect"):
            from optap.live.functions import WantedFunctions

            process.functions = WantedFunctions(settings.requests.split())
            process.functions.watch()
    with contained("`optap record` cannot reach this process"):
        listen()


class _Process:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.functions: WantedFunctions | None = None
        self._sinks: list[Any] | None = None
        """None until there is something to record."""
        self._follower: Follower | None = None
        self._requests: _EveryRequest | None = None
        self._capture: Capture | None = None
        self._is_loaded = False
        self._opening = unpatched("_thread", "RLock")()
        self._exit_summary = _ExitSummary(settings.out, settings.since) if settings.out else None

    def tap(self, model: object, *arguments: object) -> None:
        with contained("a model is not observed"):
            from optap.live.agent import agent

            agent().tap(model, *arguments)

    def capture(self, model: object, *arguments: object) -> None:
        with contained("a model is not tuned"):
            from pathlib import Path

            from runtime.tuning.capture import Capture

            self._capture = self._capture or Capture(Path(str(self.settings.capture)))
            self._capture.take(model, *arguments)

    def record(self, model: Session | Tap, *_: object) -> None:
        """Each session and each tap comes here, whether the program or the agent made it."""
        with contained("a model is not recorded"):
            from optap.live.agent import agent

            agent().meet(model)
            if self.settings.records and (follower := self._open_log()):
                follower.follow(model)

    def note_loaded(self) -> None:
        self._is_loaded = True

    def follow_requests(self, module: ModuleType) -> None:
        if is_ours(module.__file__) and not self._requests:
            self._requests = _EveryRequest(module.follow_requests, self._on_waiting_request)

    def _on_waiting_request(self, count: int) -> None:
        """A log needs numpy, which the program may yet want to set up. So only a long wait goes first."""
        if self._is_loaded:
            self._write_requests()
        elif count == _MAX_WAITING_REQUESTS:
            start_thread(self._write_requests)

    def _write_requests(self) -> None:
        with contained("requests are not recorded"):
            self._open_log()

    def _open_log(self) -> Follower | None:
        """A process that has neither a model nor a request, such as a server's master, never gets here."""
        if self._sinks is not None:
            return self._follower
        with forks_held_back():
            from optap.live.following import Follower, sampler_for

            new_sampler = partial(sampler_for, self.settings.every, self.settings.budget or DEFAULT_BUDGET)
            with self._opening:
                sinks = _open_sinks(self.settings) if self._sinks is None else self._sinks
                if sinks and not self._follower:
                    self._follower = Follower.tracing(sinks, new_sampler, is_temporary=False)
                self._sinks, follower = sinks, self._follower
                if self._requests:
                    self._requests.send_to(follower.observer.functions_for("on_request") if follower else [])
        return follower

    def finish(self) -> None:
        if self._requests and self._requests.waiting:
            self._write_requests()
        if self.functions:
            self.functions.say_what_is_missing()
        with contained("the last runs may be missing"):
            for sink in self._sinks or ():
                sink.close()
        with contained("there is no summary"):
            if self._exit_summary:
                self._exit_summary.say(has_models=self._sinks is not None)


def _open_sinks(settings: Settings) -> list[Any]:
    """Open those that can be opened, so that one's fault does not stop the others."""
    import sinks
    from sinks.files import without_keys

    opened: list[Any] = []
    if out := settings.out:
        with contained(f"cannot record to {without_keys(out)}"):
            opened.append(sinks.ArrowSink(out, max_total_bytes=settings.max_bytes, group=settings.group))
    if settings.metrics:
        with contained("there are no metrics"):
            from sinks.prometheus.sink import MetricsFolderSink

            opened.append(MetricsFolderSink(settings.metrics))
    if settings.otel:
        with contained("there are no spans"):
            from optap.live.spans import RunSpanSink

            opened.append(RunSpanSink())
    return opened


class _EveryRequest:
    """A subscription to the process's requests that needs no model. It keeps them until there is a log."""

    def __init__(self, follow: Callable[..., None], on_waiting: Callable[[int], None]) -> None:
        self.waiting: deque[Request] = deque(maxlen=10 * _MAX_WAITING_REQUESTS)
        self.hooks = SimpleNamespace(requests=[self._keep])
        self._follow, self._on_waiting, self._has_log = follow, on_waiting, False
        follow(self, is_following=True)
        os.register_at_fork(after_in_child=self.waiting.clear)

    def send_to(self, hooks: Sequence[Callable[[Request], object]]) -> None:
        if not self._has_log:
            self._follow(self, is_following=False)
            self.hooks.requests, self._has_log = hooks, True
            self._follow(self, is_following=True)
        with suppress(IndexError):
            while request := self.waiting.popleft():
                for hook in hooks:
                    hook(request)

    def fail(self, error: Exception) -> None:
        warn_once("a request is not recorded", repr(error))

    def _keep(self, request: Request) -> None:
        self.waiting.append(request)
        if self._has_log:  # another thread has just opened it
            self.send_to(self.hooks.requests)
        else:
            self._on_waiting(len(self.waiting))


def load_with_the_program(settings: Settings = _IDLE, on_loaded: Callable[[], None] = lambda: None) -> None:
    """Load what these settings need as soon as the program has imported numpy, and then each engine.

    No earlier, because a program sets numpy's number of threads before it imports it. A fault is passed over,
    since the first model meets it again and reports it.
    """

    watched = [next(iter(entry.watches)) for entry in known_engines()]
    libraries = {"numpy", *watched, *(name.partition(".")[0] for name in watched)}

    def load(module: ModuleType) -> None:
        ours = [name for name in list(sys.modules) if name.partition(".")[0] in _NEEDED]
        awaited = [*ours, *libraries - {module.__name__}]
        if "numpy" in sys.modules and not any(map(_is_half_imported, awaited)):
            with forks_held_back(), ignored(Exception):
                _load_for(settings)
                on_loaded()

    call_after_import(libraries, load)


class _ExitSummary:
    """What `optap run --out` says when the program has ended.

    Only the outermost Python process says it, and only once. Making it imports nothing.
    """

    def __init__(self, log: str, since: str | None) -> None:
        self._log = log
        self._own_part = ["--since", since] if since else []
        self._start_s = time.time() - _FILE_CLOCK_LAG_S
        self._pid: int | None = outermost_pid()
        self._summary: Popen[bytes] | None = None

    def say(self, *, has_models: bool) -> None:
        """Say where the log is. Print its summary first, unless the program ran long or was told to stop."""
        if self._summary:  # a signal has come in the middle of it
            self._summary.kill()
        if self._pid != os.getpid():
            return
        self._pid = None
        import shlex
        from pathlib import Path

        from sinks.delivery.at_exit import is_terminated

        log = self._log
        if "://" in log:  # reading it back could hold up the exit
            from sinks.files import without_keys

            log = without_keys(log)
        elif not any(file.stat().st_mtime >= self._start_s for file in Path(log).glob("sources/*.arrow")):
            say(f"{'no run reached the log' if has_models else _NO_MODEL}, so nothing was recorded")
            return
        elif time.time() - self._start_s < _SHORT_PROGRAM_S and not is_terminated():
            self._print_summary()
        if self._own_part:
            say("--since leaves out the log's earlier runs; for `optap diff`, give each run a new folder")
        say(f"to read the log: optap summary {shlex.join([log, *self._own_part])}")

    def _print_summary(self) -> None:
        """It takes a process of its own, since this one is shutting down."""
        import subprocess

        from sinks.delivery.at_exit import is_terminated

        for stream in sys.stdout, sys.stderr:
            with ignored(AttributeError, OSError, ValueError, RuntimeError):
                stream.flush()
        command = [sys.executable, "-P", "-c", _SUMMARY, ROOT, "summary", self._log, "--top", str(_TOP_ROWS)]
        command += self._own_part
        deadline_s = time.monotonic() + _SUMMARY_TIMEOUT_S
        self._summary = summary = subprocess.Popen(
            command, env=unobserved_environment(), stdin=subprocess.DEVNULL, stdout=_STDERR
        )
        try:
            with suppress(KeyboardInterrupt):  # which is meant for the summary: the program has ended
                while summary.poll() is None and not is_terminated() and time.monotonic() < deadline_s:
                    time.sleep(_POLL_S)
        finally:
            summary.kill()
            summary.wait()


def _load_log_writer() -> None:
    """Import pyarrow and the sink, and leave `ssl` unimported if it was.

    pyarrow asks `ssl` for a path. gevent warns, and advises against its use, if it finds that module imported
    before it patches. With other threads about, one of them may have imported the module too, so it stays.
    """
    had_ssl = "ssl" in sys.modules
    import sinks

    sinks.ArrowSink  # noqa: B018  # which imports it
    if not had_ssl and threading.active_count() == 1:
        sys.modules.pop("ssl", None)


def _load_for(settings: Settings) -> None:
    from optap.live.agent import load_engines

    if settings.records:
        import optap.live.following  # noqa: F401
        import sinks.files
    if settings.out:
        _load_log_writer()
    if settings.metrics:
        import sinks.prometheus.sink  # noqa: F401
    if settings.otel:
        import importlib.util

        from optap.live.spans import load_exporters

        # They keep hold of `ssl`, which would break the program's requests if gevent patched it afterwards.
        if "ssl" in sys.modules or not importlib.util.find_spec("gevent"):
            load_exporters()
    load_engines(times_operators=settings.records)


def _is_half_imported(name: str) -> bool:
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)
