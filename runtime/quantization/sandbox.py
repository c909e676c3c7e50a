"""Calls functions in another process, so that an abort or an endless loop there is only an exception here."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Self, TypeVar

from runtime.comparing.timing import OnProgress
from runtime.libraries import NO_TELEMETRY
from runtime.quantization.recipe import CrashError, QuantizationError

Result = TypeVar("Result")

_TAIL_BYTES = 2000

_PR_SET_PDEATHSIG = 1
_LOWEST_PRIORITY = 19
_WALL_TIME_PER_CPU_TIME = 60


class Sandbox:
    """A process that holds one object, and calls functions on it. It serves one thread at a time.

    The process starts with the first call, and again after a crash. Starting takes about a second, so
    whoever quantizes many models may pass one sandbox to all the calls. It ends with its parent.
    With `in_background`, it has the lowest priority.
    """

    def __init__(self, *, in_background: bool = False) -> None:
        self._in_background = in_background
        self._child: _Child | None = None
        self._making: tuple[Callable[..., object], tuple[object, ...]] = object, ()
        self._is_made = False
        self.patience_s: float | None = None
        """If it is set, a call that takes longer ends the process, and raises CrashError."""

    def hold(self, make: Callable[..., object], *arguments: object) -> None:
        """Let `make(*arguments)` be the object from now on. Each new process makes it again."""
        self._making, self._is_made = (make, arguments), False

    def call(
        self, function: Callable[..., Result], *arguments: object, progress: OnProgress | None = None
    ) -> Result:
        """Return `function(the object, *arguments)`, or raise what it raises, or CrashError.

        Functions, arguments and results must be fit for pickle. If `progress` is given, the function gets
        a stand-in for it under that keyword.
        """
        if self._child is None:
            self._child, self._is_made = _Child(self._in_background), False
        if not self._is_made:
            self._ask(self._child, ("make", *self._making, False), None)
            self._is_made = True
        result: Result = self._ask(self._child, ("call", function, arguments, bool(progress)), progress)
        return result

    def pause(self) -> None:
        """Stop all threads of the process until the next call, so that none spins meanwhile."""
        if self._child:
            self._child.set_paused(True)

    def kill(self) -> None:
        """Make the call that is under way raise CrashError. Any thread may do this, and it does not block."""
        if child := self._child:
            child.process.kill()

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _ask(self, child: _Child, request: object, progress: OnProgress | None) -> Any:
        try:
            child.set_paused(False)
            child.send(request)
            kind, value = child.receive(self.patience_s)
            while kind == "progress" and progress:
                progress(*value)
                kind, value = child.receive(self.patience_s)
        except BaseException:  # after Ctrl-C too, or the next call would get this one's answer
            self.close()
            raise
        if kind == "raised":
            raise value
        return value


class _Child:
    """One life of the sandbox's process."""

    def __init__(self, in_background: bool) -> None:
        self._flags = getattr(subprocess, "IDLE_PRIORITY_CLASS", 0) if in_background else 0
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._replies: SimpleQueue[Any] = SimpleQueue()
        # Linux ends the child with the thread that started it, so that thread lives as long as the child.
        self._reader = threading.Thread(target=self._start_and_read, name="optap-sandbox", daemon=True)
        self._reader.start()
        started = self._replies.get()
        if isinstance(started, Exception):
            self._log.close()
            raise QuantizationError(f"cannot start a child process: {started}") from started
        self.process: subprocess.Popen[bytes] = started
        self._is_paused = False
        if in_background and hasattr(os, "setpriority"):
            with suppress(ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, started.pid, _LOWEST_PRIORITY)

    def set_paused(self, is_paused: bool) -> None:
        if is_paused != self._is_paused and hasattr(signal, "SIGSTOP"):
            self._is_paused = is_paused
            self.process.send_signal(signal.SIGSTOP if is_paused else signal.SIGCONT)

    def send(self, request: object) -> None:
        assert self.process.stdin
        with suppress(OSError):  # it has died, and `receive` says how
            pickle.dump(request, self.process.stdin, pickle.HIGHEST_PROTOCOL)
            self.process.stdin.flush()

    def receive(self, patience_s: float | None) -> tuple[str, Any]:
        try:
            reply: tuple[str, Any] | None = self._replies.get(timeout=patience_s)
        except Empty:
            raise CrashError(f"it did not finish within {patience_s:.0f} s") from None
        if reply is None:
            raise CrashError(self._cause_of_death())
        return reply

    def end(self) -> None:
        self.process.kill()
        self._reader.join()
        for file in (self.process.stdin, self.process.stdout, self._log):
            with suppress(OSError):
                assert file
                file.close()

    def _start_and_read(self) -> None:
        start = f"from runtime.quantization.sandbox import serve; serve({os.getpid()})"
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", start],  # -P: import nothing from the current folder
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=python_environment(),
                creationflags=self._flags,
            )
        except Exception as error:
            self._replies.put(error)
            return
        self._replies.put(process)
        assert process.stdout
        # Python's start-up may print, so the replies begin after a line of their own.
        while (line := process.stdout.readline()) and not line.endswith(b"\0ready\n"):
            pass
        with suppress(Exception):
            while True:
                self._replies.put(pickle.load(process.stdout))
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()
        process.wait()
        self._replies.put(None)

    def _cause_of_death(self) -> str:
        status = self.process.returncode
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _TAIL_BYTES))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        if -status == getattr(signal, "SIGPROF", None):
            return "it never finished"
        if status < 0:
            return f"the process was ended by a signal: {signal.strsignal(-status)}"
        return f"the process ended with status {status}" + "".join(f": {line}" for line in lines[-1:])


def python_environment() -> dict[str, str]:
    """Return the environment in which a child imports what this process does, and takes one core."""
    search_path = os.pathsep.join(entry or str(Path.cwd()) for entry in map(str, sys.path))
    return {NO_TELEMETRY: "1", **os.environ, "PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"}


def serve(parent_pid: int) -> None:
    """Answer the requests on stdin until it closes. What anyone prints goes to stderr, which is a file."""
    _end_with(parent_pid)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    replies.write(b"\0ready\n")

    def reply(kind: str, value: object) -> None:
        replies.write(pickle.dumps((kind, value), pickle.HIGHEST_PROTOCOL))
        replies.flush()

    held = None
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        kind, function, arguments, has_progress = pickle.load(sys.stdin.buffer)
        options: dict[str, Any] = {"progress": lambda *step: reply("progress", step)} if has_progress else {}
        try:
            if kind == "make":
                held = function(*arguments)
            reply("returned", None if kind == "make" else function(held, *arguments, **options))
        except Exception as error:
            reply("raised", _portable(error))


@contextmanager
def time_limit(cpu_s: float) -> Iterator[None]:
    """End this process if the block takes more processor time, or is stuck without taking any.

    Processor time does not grow on a busy machine. Neither timer needs Python to be running.
    """
    faulthandler.dump_traceback_later(cpu_s * _WALL_TIME_PER_CPU_TIME, exit=True, file=2)
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
    try:
        yield
    finally:
        if hasattr(signal, "setitimer"):
            signal.setitimer(signal.ITIMER_PROF, 0)
        faulthandler.cancel_dump_traceback_later()


def _portable(error: Exception) -> Exception:
    """Return the error, or a stand-in if pickle cannot carry it."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note("In the sandbox:\n" + "".join(traceback.format_tb(error.__traceback__)))
    return copy


def _end_with(parent_pid: int) -> None:
    """Also leave no core dump, since a crash here is expected and handled."""
    if sys.platform == "win32":
        return  # it ends when it finds its pipe closed
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform != "linux":
        threading.Thread(target=watch, daemon=True).start()
