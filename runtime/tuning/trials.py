"""Runs a variant of a program's models in a child process: its answers, and its turns at being timed."""

from __future__ import annotations

import ctypes
import gc
import itertools
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter, perf_counter_ns, process_time_ns
from typing import Any, TypeVar

import psutil

from instrument import OptapError
from runtime.comparing.timing import Turn
from runtime.errors import engine_message
from runtime.model.graph import Array
from runtime.quantization.sandbox import Sandbox
from runtime.tuning.calling import BATCH, PADDING, Variant, answers_by_sample
from runtime.tuning.subject import Change, Feeds, Subject

Result = TypeVar("Result")
Answers = list[dict[str, Array]]
"""The outputs for each sample."""

_TURN_NS = 40_000_000
_WARMING_NS = 10_000_000
_MIXED_TURN_NS = 120_000_000
_FEWEST_MIXED_CALLS, _MOST_CALLS = 4, 32
_MOST_ANSWER_BYTES = 256 << 20
_FEWEST_ANSWERS, _MOST_ANSWERING_S = 16, 2.5

# With the folder's name gone, a program that still runs can write no more there.
_REMOVAL = """
import os, shutil, sys
sys.stdin.readline()
if os.path.isdir(folder := sys.argv[1]):
    os.rename(folder, folder + "-ended")
    shutil.rmtree(folder + "-ended")
"""


@contextmanager
def private_folder() -> Iterator[Path]:
    """Yield a folder for copies of models and inputs. Another process removes it if this one is killed."""
    folder = tempfile.TemporaryDirectory(prefix="optap-tune-", ignore_cleanup_errors=True)
    command = [sys.executable, "-I", "-S", "-c", _REMOVAL, folder.name]
    remover = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        with folder:
            yield Path(folder.name)
    finally:
        remover.communicate(b"\n")


class TrialError(OptapError):
    """A variant could not be made or run, crashed its process, or hung."""


class _Model:
    """One loaded model in the child, and the calls on which it is timed."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.runner = variant.subject.runner(variant.subject)
        self.timed: list[Any] = []
        self.inputs_per_pass = self.inputs_per_call = 1.0

    def answers(self, samples: Sequence[Feeds], may_stop: bool) -> Answers:
        answers: dict[int, dict[str, Array]] = {}
        size_bytes, end_s = 0, perf_counter() + _MOST_ANSWERING_S
        for call in self.variant.calls(samples):
            outputs = self.runner.outputs(self.runner.run(self.runner.prepare(call.feeds)))
            parts = answers_by_sample(call, list(outputs.values()), samples)
            for position, arrays in zip(call.positions, parts, strict=True):
                answers[position] = {name: x.copy() for name, x in zip(outputs, arrays, strict=True)}
            size_bytes += sum(x.nbytes for x in outputs.values())
            is_late = len(answers) >= _FEWEST_ANSWERS and perf_counter() > end_s
            if may_stop and (is_late or size_bytes > _MOST_ANSWER_BYTES):
                break
        return [answers[position] for position in sorted(answers)]

    def choose_calls(self, count: int | None) -> int:
        """Choose calls that are spread evenly over the sizes of all, as many as suit a turn, and warm up."""
        samples = self.variant.subject.samples
        samples = list(itertools.islice(itertools.cycle(samples), max(len(samples), self.variant.batch)))
        calls = sorted((call.feeds for call in self.variant.calls(samples)), key=_size)
        if count is None or self.variant.has(PADDING) or self.variant.has(BATCH):
            middle = self.runner.prepare(calls[len(calls) // 2])
            call_ns = self.time_ns(middle)
            if call_ns < _MIXED_TURN_NS:
                call_ns = self.time_ns(middle)
            is_mixed = _size(calls[0]) != _size(calls[-1])
            fewest = _FEWEST_MIXED_CALLS // (2 if self.variant.has(BATCH) else 1)
            count = max(fewest, _MIXED_TURN_NS // call_ns) if is_mixed else _TURN_NS // call_ns
        count = max(1, min(count, len(calls), _MOST_CALLS))
        chosen = [calls[int((at + 0.5) * len(calls) / count)] for at in range(count)]
        self.timed = list(map(self.runner.prepare, chosen))
        self.inputs_per_pass = len(samples) * sum(map(_size, chosen)) / sum(map(_size, calls))
        self.inputs_per_call = len(samples) / len(calls)
        for prepared in self.timed:
            self.runner.run(prepared)
        return count

    def time_ns(self, prepared: Any) -> int:
        start_ns = perf_counter_ns()
        self.runner.run(prepared)
        return max(1, perf_counter_ns() - start_ns)


class _Program:
    """What a child holds. It calls the models in turn, since one's idle threads may slow the next."""

    def __init__(self) -> None:
        self._models: list[_Model] = []
        self._pass_ns = 0

    def make(self, change: Change, subject: Subject, out: Path) -> None:
        assert change.make
        self._models = []
        change.make(subject, out)

    def load(self, variants: Sequence[Variant]) -> None:
        self._models, self._pass_ns = [], 0
        gc.collect()
        if cores := variants[0].subject.cores:
            for thread in psutil.Process().threads():
                with suppress(AttributeError, OSError):
                    os.sched_setaffinity(thread.id, cores)
        self._models = list(map(_Model, variants))

    def answers(self, samples: Sequence[Sequence[Feeds]], may_stop: bool) -> list[Answers]:
        return [model.answers(own, may_stop) for model, own in zip(self._models, samples, strict=True)]

    def choose_calls(self, counts: Sequence[int | None]) -> list[int]:
        with suppress(AttributeError, OSError, TypeError):
            ctypes.CDLL(None).malloc_trim(0)  # or what loading and earlier trials freed would count
        return [model.choose_calls(count) for model, count in zip(self._models, counts, strict=True)]

    def turn(self) -> Turn:
        """Return the cost of one of the program's calls, weighing each model by how often it is called."""
        steps = max(len(model.timed) for model in self._models)
        start_ns = perf_counter_ns()
        # The caches are cold and the threads asleep, which matters unless the calls are long.
        while self._pass_ns < _TURN_NS * steps and perf_counter_ns() - start_ns < _WARMING_NS:
            for model in self._models:
                model.time_ns(model.timed[0])
        totals_ns = [[0] * len(model.timed) for model in self._models]
        counts = [[0] * len(model.timed) for model in self._models]
        start_ns, start_cpu_ns, passes = perf_counter_ns(), process_time_ns(), 0
        while not passes or perf_counter_ns() - start_ns < _TURN_NS:
            for step in range(steps):
                for model, times_ns, runs in zip(self._models, totals_ns, counts, strict=True):
                    at = step % len(model.timed)
                    times_ns[at] += model.time_ns(model.timed[at])
                    runs[at] += 1
            passes += 1
        elapsed_ns, cpu_ns = perf_counter_ns() - start_ns, process_time_ns() - start_cpu_ns
        self._pass_ns = elapsed_ns // passes
        all_calls = sum(model.variant.subject.calls for model in self._models)
        wall_ns = call_ns = 0.0
        for model, times_ns, runs in zip(self._models, totals_ns, counts, strict=True):
            pass_ns = sum(time_ns / count for time_ns, count in zip(times_ns, runs, strict=True))
            weighed_ns = pass_ns / model.inputs_per_pass * model.variant.subject.calls / all_calls
            wall_ns += weighed_ns
            call_ns += weighed_ns * model.inputs_per_call
        return Turn(wall_ns, wall_ns * cpu_ns / elapsed_ns, call_ns, psutil.Process().memory_info().rss)


def _size(feeds: Feeds) -> int:
    return 1 + sum(math.prod(x.shape) for x in feeds.values())


class Child:
    """The parent's handle on one such process, which is stopped whenever it is not at work."""

    def __init__(self) -> None:
        self._sandbox = Sandbox()
        self._sandbox.hold(_Program)
        self.longest_s = 0.0
        """How long its slowest step took."""
        self.loaded: Sequence[Variant] | None = None

    def set_patience(self, patience_s: float) -> None:
        """Let a step that takes longer count as a hang."""
        self._sandbox.patience_s = patience_s

    def make(self, change: Change, subject: Subject, out: Path) -> None:
        self.loaded = None
        self._call(_Program.make, change, subject, out)

    def load(self, variants: Sequence[Variant], *, is_fresh: bool) -> None:
        if is_fresh:
            self.close()
        self._call(_Program.load, variants)
        self.loaded = variants

    def answers(self, samples: Sequence[Sequence[Feeds]], *, may_stop: bool = False) -> list[Answers]:
        """Return each model's answers. With `may_stop`, only the first ones if they are slow or large."""
        return self._call(_Program.answers, samples, may_stop)

    def choose_calls(self, counts: Sequence[int | None]) -> list[int]:
        """Get ready for turns. Given the original's counts, a model with its calls is timed on the same."""
        return self._call(_Program.choose_calls, counts)

    def turn(self, round_number: int) -> Turn:
        return self._call(_Program.turn)

    def close(self) -> None:
        self._sandbox.close()

    def _call(self, function: Callable[..., Result], *arguments: object) -> Result:
        start_s = perf_counter()
        try:
            result = self._sandbox.call(function, *arguments)
        except Exception as error:  # the engines' errors share no base class
            self.loaded = None
            raise TrialError(engine_message(error)) from error
        finally:
            self._sandbox.pause()
        self.longest_s = max(self.longest_s, perf_counter() - start_s)
        return result
