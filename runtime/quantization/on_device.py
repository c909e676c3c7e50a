"""A serving session samples its own traffic, has itself quantized, and switches over."""

from __future__ import annotations

import atexit
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path

import numpy as np

import sinks
from instrument import (
    EndReason,
    Event,
    EventType,
    Every,
    MinMaxRecorder,
    Observer,
    Run,
    Runs,
    Sampler,
    TensorInfo,
    UsageError,
    call_after_fork,
)
from runtime.engines.answers import are_finite
from runtime.engines.base import GraphEngine
from runtime.errors import SessionClosedError
from runtime.model.graph import Array, Model, OnnxModel
from runtime.quantization.accuracy import Target
from runtime.quantization.formats import format_of
from runtime.quantization.litert.format import tflite_bytes
from runtime.quantization.recipe import CancelledError
from runtime.quantization.sandbox import Sandbox
from runtime.quantization.verification import Report
from runtime.quantization.worker import JobFolder, write_quantized
from runtime.session import Session, served_model

_MAX_BYTES = 64 << 20

_log = logging.getLogger("optap")
_POLL_S = 0.25
_SAVE_EVERY_SAMPLES = 20


class State(StrEnum):
    """How far the job has come. The float model is serving in every state but SWAPPED."""

    SAMPLING = "sampling"
    QUANTIZING = "quantizing"
    SWAPPED = "swapped"
    REJECTED = "rejected"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass(frozen=True)
class _Settings:
    sample: Sampler
    kept_samples: int
    settle: float
    max_runs: int
    target: Target


def quantize_on_device(
    session: Session,
    *,
    sample: Sampler | None = None,
    kept_samples: int = 200,
    settle: float = 0.02,
    max_runs: int = 2000,
    min_same_answers: float = 0.95,
    min_sqnr_db: float = 15.0,
) -> OnDeviceQuantization:
    """Move a serving session to int8 in the background, if the result is close enough to float.

    If all int8 misses the two minimums, the job searches for the least to keep in float before it rejects.

    Of the runs that `sample` picks, by default one in ten, the first `kept_samples` are kept to verify with.
    The next are recorded until their ranges settle or there are `max_runs`. With a workspace, a later call
    goes on from there, and a finished model is serving when the call returns. Processes may share the
    workspace; each makes this call itself, after any fork. Training the session meanwhile fails the job.
    """
    if min(kept_samples, max_runs) < 1 or not settle > 0:
        raise UsageError("kept_samples, max_runs and settle must be above 0")
    served = served_model(session)
    renewals, prepared = served.renewals, served.current()  # in this order, so that no training is missed
    engine, *others = prepared.package.engines
    if others or not isinstance(engine, GraphEngine) or len((model := engine.model).entry_subgraphs) > 1:
        raise UsageError("quantize_on_device takes one model with one entry point; use `optap quantize`")
    if prepared.is_stateful:
        raise UsageError("a model with state cannot be swapped while it serves; use `optap quantize`")
    if isinstance(model, OnnxModel):
        raise UsageError("an ONNX model cannot be quantized while it serves; use `optap quantize`")
    format_of(model).check("int8", float_io=True)
    target = Target(min_same_answers, min_sqnr_db)
    settings = _Settings(sample or Every(10), kept_samples, settle, max_runs, target)
    return OnDeviceQuantization(session, model, settings, renewals)


class OnDeviceQuantization:
    """The job that `quantize_on_device` starts. Its errors are logged and kept, and never reach a request."""

    def __init__(self, session: Session, model: Model, settings: _Settings, renewals: int) -> None:
        self.state = State.SAMPLING
        self.report: Report | None = None
        """The verification, once there is one."""
        self.error: Exception | None = None
        """The cause, once the state is FAILED."""
        self._session, self._model, self._settings = session, model, settings
        self._renewals = renewals
        self._refuse_trained = partial(served_model(session).refuse_renewed_since, renewals)
        self._cancelled, self._finished = threading.Event(), threading.Event()
        self._sandbox = Sandbox(in_background=True)
        self._temporary_pid: int | None = None
        """The process that removes the folder, if there is no workspace."""
        if (workspace := session.config.workspace) is not None:
            self._files = JobFolder(Path(workspace).absolute() / "quantization" / model.hash)
        else:
            self._files = JobFolder(Path(tempfile.mkdtemp(prefix="optap-quantization-")))
            self._temporary_pid = os.getpid()
            atexit.register(self._remove_temporary_folder)  # the thread is a daemon
        call_after_fork(self._after_fork)
        self.report = self._files.load_verdict()
        if self.report:
            self._run()
        else:
            threading.Thread(target=self._run, name="optap-quantization", daemon=True).start()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the job to end, which takes traffic. Return False if `timeout` seconds pass first."""
        return self._finished.wait(timeout)

    def cancel(self) -> None:
        """Ask the job to stop and keep its progress. This does not block, and does not undo a swap."""
        self._cancelled.set()
        self._sandbox.kill()

    def _after_fork(self) -> None:
        """The thread stayed in the parent, so nothing here would ever end the job."""
        if self.state in (State.SAMPLING, State.QUANTIZING):
            self.state = State.CANCELLED
        self._cancelled, self._finished = threading.Event(), threading.Event()
        self._sandbox = Sandbox()
        self._finished.set()

    def _run(self) -> None:
        try:
            self.report = self.report or self._quantize_from_traffic()
            if not self._settings.target.is_met_by(self.report):
                _log.warning("the int8 form of %s failed verification; float keeps serving", self._model.name)
                self.state = State.REJECTED
            else:
                content, name = self._files.quantized_model.read_bytes(), f"{self._model.name}_int8"
                served_model(self._session).swap_in(content, name, renewals=self._renewals)
                self.state = State.SWAPPED
                if self.report.is_slower:
                    text = "%s now serves, and took %.1f times as long as the float model in its trial"
                    _log.warning(text, name, self.report.slowdown)
        except Exception as error:
            if self._cancelled.is_set() or isinstance(error, CancelledError | SessionClosedError):
                self.state = State.CANCELLED
            else:
                _log.error("cannot quantize %s, so float keeps serving: %s", self._model.name, error)
                self.error, self.state = error, State.FAILED
        finally:
            self._remove_temporary_folder()
            atexit.unregister(self._remove_temporary_folder)
            self._finished.set()

    def _remove_temporary_folder(self) -> None:
        if self._temporary_pid == os.getpid():
            shutil.rmtree(self._files.folder, ignore_errors=True)

    def _quantize_from_traffic(self) -> Report:
        files, samples = self._files, self._kept_inputs()
        earlier = (
            sinks.read_ranges(files.ranges) if files.ranges.exists() and files.ranges.stat().st_size else None
        )
        if earlier and earlier.runs and not earlier.hashes:  # they may be any model's
            files.recorded.unlink(missing_ok=True)
            files.ranges.unlink(missing_ok=True)
            earlier = None
        if not (files.recorded.exists() and files.ranges.exists()):
            self._record_ranges(self._settings.max_runs - (earlier.runs if earlier else 0))
            files.recorded.touch()
        self._refuse_trained()
        self.state = State.QUANTIZING
        with files.turn_to_quantize(self._cancelled):
            return files.load_verdict() or self._quantize_and_verify(samples)

    def _quantize_and_verify(self, samples: list[list[Array]]) -> Report:
        def stop_if_cancelled(*_: object) -> None:
            if self._cancelled.is_set():  # `cancel` may have come before there was a process to kill
                raise CancelledError

        arguments = tflite_bytes(self._model), self._model.hash, samples, self._settings.target
        self._sandbox.hold(JobFolder, self._files.folder)
        try:
            report = self._sandbox.call(write_quantized, *arguments, progress=stop_if_cancelled)
        finally:
            self._sandbox.close()
            shutil.rmtree(self._files.scratch, ignore_errors=True)
        self._files.save_verdict(report)
        stop_if_cancelled()
        return report

    def _kept_inputs(self) -> list[list[Array]]:
        """They are users' data, so they are saved only in a workspace, where a later job can take them up."""
        subgraph, earlier = self._session.signature().subgraph, self._files.load_samples()
        keeper = _InputKeeper(subgraph, self._settings.kept_samples, earlier)
        saved = len(keeper.samples)

        def save(at_least: int = _SAVE_EVERY_SAMPLES) -> None:
            nonlocal saved
            if not self._temporary_pid and len(samples := keeper.samples[:]) >= saved + at_least:
                self._files.save_samples(samples)
                saved = len(samples)

        try:
            if not keeper.satisfied:
                self._observe(keeper, None, save)
        finally:
            save(1)
        return keeper.samples

    def _record_ranges(self, most_runs: int) -> None:
        if most_runs < 1:
            return
        with sinks.MinMaxSink(self._files.ranges, on_full="drop") as sink:
            recorder = _CheckedRecorder(sink, self._settings.settle, self._refuse_trained)
            self._observe(recorder, Runs(most_runs), lambda: None)
        statistics = sink.statistics()
        if statistics.error:
            raise statistics.error
        if statistics.dropped:
            _log.warning("%d sampled runs are not in the ranges: the disk fell behind", statistics.dropped)

    def _observe(self, observer: Observer, until: Runs | None, meanwhile: Callable[[], None]) -> None:
        with self._session.attach(observer, sample=self._settings.sample, until=until) as tap:
            while not tap.wait(_POLL_S) and not self._cancelled.is_set():
                self._refuse_trained()
                meanwhile()
        tap.wait()
        if tap.error:
            raise tap.error
        if tap.reason not in (EndReason.SATISFIED, EndReason.RUNS):
            raise CancelledError


class _CheckedRecorder(MinMaxRecorder):
    """Stops before a run on other weights can reach the ranges, which a later job may take up."""

    def __init__(self, sink: sinks.MinMaxSink, settle: float, check: Callable[[], None]) -> None:
        super().__init__(sink, settle=settle)
        self._check = check

    def on_run_end(self, run: Run) -> None:
        self._check()
        super().on_run_end(run)


class _InputKeeper(Observer):
    """Adds the finite inputs of good runs to `samples`, in memory, until there are `count` or 64 MiB."""

    mask = EventType.TENSOR_EVENT

    def __init__(self, subgraph: int, count: int, earlier: list[list[Array]]) -> None:
        self.samples: list[list[Array]] = []
        self._subgraph, self._count, self._size_bytes = subgraph, count, 0
        self._in_flight: dict[Run | None, dict[int, Array]] = {}
        self._lock = threading.Lock()
        for sample in earlier:
            self._keep(sample)

    def on_tensor(self, event: Event) -> None:
        if event.metric == TensorInfo.INPUT and event.metadata2 == self._subgraph:
            self._in_flight.setdefault(event.run, {})[event.metadata1] = np.array(event.data)

    def on_run_end(self, run: Run) -> None:
        inputs = self._in_flight.pop(run, None)
        if inputs and not run.status and are_finite(inputs.values()):
            self._keep([inputs[position] for position in sorted(inputs)])

    def _keep(self, sample: list[Array]) -> None:
        with self._lock:
            if not self.satisfied:
                self.samples.append(sample)
                self._size_bytes += sum(array.nbytes for array in sample)
                self.satisfied = len(self.samples) >= self._count or self._size_bytes >= _MAX_BYTES
