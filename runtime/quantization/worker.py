"""The process that quantizes and verifies for a serving one, and the folder through which the two talk."""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from instrument import OptapError
from runtime.comparing.answers import SQNR_LIMIT_DB
from runtime.errors import AccuracyError, InputError
from runtime.inputs.samples import read_arrays
from runtime.model.graph import Array
from runtime.model.loading import load_model
from runtime.quantization.accuracy import Target, split
from runtime.quantization.quantizing import quantize_with_outcome
from runtime.quantization.recipe import CancelledError, QuantizationError
from runtime.quantization.sandbox import Sandbox, python_command, python_environment
from runtime.quantization.verification import OperatorDamage, OperatorNoise, OutputNoise, Report, verify
from sinks.files import written_atomically

_VERDICT_VERSION = 1

_FEWEST_TO_SEARCH, _MOST_TO_SEARCH = 20, 1000

_POLL_S = 0.1
_LOWEST_PRIORITY = 19


class Progress:
    """The files of one job, in a folder that several processes may share.

    Samples or a verdict that cannot be read count as absent, so that their step is done again.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.samples = folder / "samples.npz"
        self.ranges = folder / "minmax.bin"
        self.recorded = folder / "recorded"
        """An empty file that exists once enough ranges are recorded."""
        self.float_model = folder / "float.tflite"
        self.quantized_model = folder / "int8.tflite"
        self.verdict = folder / "verdict.json"
        self.lock = folder / ".quantizing.lock"

    @contextmanager
    def turn_to_quantize(self, cancelled: threading.Event) -> Iterator[None]:
        """Waits until no other job writes the models and the verdict, or raises once `cancelled` is set."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.lock)
        while not lock.is_locked:
            if cancelled.is_set():
                raise CancelledError
            with suppress(Timeout):
                lock.acquire(timeout=_POLL_S)
        try:
            yield
        finally:
            lock.release()

    def save_samples(self, samples: Sequence[Sequence[Array]]) -> None:
        """Save the samples, unless another job has already saved at least as many."""
        from filelock import FileLock

        arrays = {f"{n}.{i}": array for n, sample in enumerate(samples) for i, array in enumerate(sample)}
        with FileLock(self.folder / ".samples.lock"):
            if len(samples) > len(self.load_samples()):
                with (
                    written_atomically(self.samples, overwrite=True, private=True) as draft,
                    draft.open("wb") as file,
                ):
                    np.savez(file, **arrays)  # type: ignore[arg-type]

    def load_samples(self) -> list[list[Array]]:
        samples: dict[str, list[Array]] = {}
        with suppress(FileNotFoundError, InputError):
            for name, array in read_arrays(self.samples).items():
                samples.setdefault(name.partition(".")[0], []).append(array)
        return list(samples.values())

    def save_verdict(self, report: Report) -> None:
        verdict = {"version": _VERDICT_VERSION, "sha256": self._quantized_hash(), "report": asdict(report)}
        with written_atomically(self.verdict, overwrite=True) as draft:
            draft.write_text(json.dumps(verdict, indent=1))

    def load_verdict(self) -> Report | None:
        """Return the saved report, or None if there is none about the quantized file that is there now."""
        try:
            verdict = json.loads(self.verdict.read_bytes())
            if (verdict["version"], verdict["sha256"]) != (_VERDICT_VERSION, self._quantized_hash()):
                return None
            operators = tuple(OperatorNoise(**row) for row in verdict["report"].pop("operators"))
            outputs = tuple(OutputNoise(**row) for row in verdict["report"].pop("outputs", ()))
            damage = tuple(OperatorDamage(**row) for row in verdict["report"].pop("damage", ()))
            return Report(**verdict["report"], operators=operators, outputs=outputs, damage=damage)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def _quantized_hash(self) -> str:
        return hashlib.sha256(self.quantized_model.read_bytes()).hexdigest()


def main(folder: str, model_hash: str, min_same_answers: str, min_sqnr_db: str) -> None:
    """What the worker's process runs. It writes the quantized model and the verdict to `folder`."""
    progress, target = Progress(Path(folder)), Target(float(min_same_answers), float(min_sqnr_db))
    try:
        with Sandbox() as sandbox:
            progress.save_verdict(_quantize(progress, model_hash, target, sandbox))
    except (OptapError, OSError) as error:
        sys.exit(" ".join(str(error).split()))


def _quantize(progress: Progress, model_hash: str, target: Target, sandbox: Sandbox) -> Report:
    """Quantize everything. If that misses the target, search on half of the samples and judge on the rest."""
    # The copy of a .circle model has other bytes than the file that the ranges name.
    model = replace(load_model(progress.float_model), hash=model_hash)
    samples, out = progress.load_samples(), progress.quantized_model
    quantize_with_outcome(model, progress.ranges, out, overwrite=True, sandbox=sandbox)
    report = verify(progress.float_model, out, samples)
    if target.is_met_by(report) or report.samples < _FEWEST_TO_SEARCH or not target.is_possible():
        return report
    samples = samples[:_MOST_TO_SEARCH]
    try:
        tuning = quantize_with_outcome(
            model,
            progress.ranges,
            out,
            overwrite=True,
            samples=samples,
            min_same_answers=None if report.same_answers is None else max(0, target.same_answers or 0),
            min_sqnr_db=max(-SQNR_LIMIT_DB, target.sqnr_db or 0),
            sandbox=sandbox,
        ).tuning
    except AccuracyError as error:  # the verdict on the attempt is kept, and decides whether it serves
        error.attempt.replace(out)
        tuning = error.outcome.tuning
    return verify(progress.float_model, out, split(samples)[1], damage=tuning.damage if tuning else ())


def run_worker(folder: Path, model_hash: str, target: Target, cancelled: threading.Event) -> None:
    """Run the worker until it has written the verdict. If `cancelled` is set first, kill it and return."""
    log = folder / "worker.log"
    start = f"import sys; from {__name__} import main; main(*sys.argv[1:])"
    with log.open("wb") as output:
        process = subprocess.Popen(
            python_command(start, *map(str, (folder, model_hash, *target))),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=python_environment(),
            creationflags=getattr(subprocess, "IDLE_PRIORITY_CLASS", 0),
        )
    if hasattr(os, "setpriority"):
        with suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, process.pid, _LOWEST_PRIORITY)
    while process.poll() is None:
        if cancelled.wait(_POLL_S):
            process.kill()
            process.wait()
            return
    if process.returncode:
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise QuantizationError(f"the quantizing process ended with status {process.returncode}: {last_line}")
