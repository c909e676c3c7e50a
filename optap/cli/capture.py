"""Runs the program of `optap tune -- COMMAND`, and gives back the models and inputs that it used."""

from __future__ import annotations

import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from instrument import UsageError
from optap.cli.run import flag_that_skips_the_bootstrap, why_not_started
from optap.live.safeguards import say
from optap.live.settings import Settings
from runtime.tuning import Subject, private_folder
from runtime.tuning.capture import MAX_SAMPLES, most_calls, read_capture

_POLL_S = 0.25
_PATIENCE_S = 5
"""A program that has run this long may be a server. One that is told to stop has as long to do so."""
_STOPS = signal.SIGINT, signal.SIGTERM


@contextmanager
def captured(command: Sequence[str]) -> Iterator[tuple[list[Subject], list[str]]]:
    """Run a program, and yield its models and notes about them. Their files last as long as the block."""
    with private_folder() as folder:
        _run(command, folder)
        subjects, notes = read_capture(folder)
        if not subjects:
            no_model = "the program called no model of onnxruntime, LiteRT or PyTorch; give it work to do"
            raise UsageError(f"nothing can be tuned. {notes[0]}" if notes else no_model)
        yield subjects, notes


def _run(command: Sequence[str], folder: Path) -> None:
    """Return when the program has ended well, or Ctrl-C has stopped it."""
    if flag := flag_that_skips_the_bootstrap(command):
        raise UsageError(f"{flag} keeps Python from loading optap; start the program without it")
    for name in "models", "uses", "problems":
        (folder / name).mkdir(0o700)
    environment = Settings(capture=str(folder)).environment()
    try:
        # Its output joins the messages, so that the command's own is only the result.
        program = subprocess.Popen(command, env=environment, stdout=sys.__stderr__ or subprocess.DEVNULL)
    except OSError as error:
        raise UsageError(why_not_started(command, error)) from error
    family = {psutil.Process(program.pid)}
    try:
        status = _wait(program, family, folder)
    except KeyboardInterrupt:
        status = 0
        with suppress(subprocess.TimeoutExpired):  # a terminal sends Ctrl-C to the program too
            program.wait(1)
        _stop(program, family, signal.SIGINT)
    except BaseException:
        _stop(program, family, signal.SIGTERM)
        raise
    if status and status not in [form for stop in _STOPS for form in (-stop, 128 + stop)]:
        ending = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        raise UsageError(
            f"the program {ending}, so nothing was tuned; see that it runs: {shlex.join(command)}"
        )


def _wait(program: subprocess.Popen[bytes], family: set[psutil.Process], folder: Path) -> int:
    """Tell the user how to go on, and note the program's descendants while they can still be found."""
    start_s, has_explained, has_enough = time.monotonic(), False, False
    while True:
        with suppress(subprocess.TimeoutExpired):
            return program.wait(_POLL_S)
        with suppress(psutil.Error):
            family.update(psutil.Process(program.pid).children(recursive=True))
        if not has_explained and time.monotonic() - start_s > _PATIENCE_S:
            has_explained = True
            say("taking samples until the program ends. For a server, send requests, then press Ctrl-C")
        if has_explained and not has_enough and (has_enough := most_calls(folder) >= MAX_SAMPLES):
            say("there are enough samples; Ctrl-C now stops the program and starts the trials")


def _stop(program: subprocess.Popen[bytes], family: set[psutil.Process], first_signal: int) -> None:
    """The first signal goes to the program alone, which may want to stop its workers itself."""
    # Whoever sends SIGTERM may soon send SIGKILL, and the files must be gone by then.
    patience_s = _PATIENCE_S if first_signal == signal.SIGINT else 1
    try:
        program.send_signal(first_signal)
        with suppress(subprocess.TimeoutExpired):
            program.wait(patience_s)
        _send(family, signal.SIGTERM)
        psutil.wait_procs(list(family), patience_s)
    finally:
        _send(family, signal.SIGKILL)
        program.wait()


def _send(processes: set[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):  # it has ended
            process.send_signal(number)
