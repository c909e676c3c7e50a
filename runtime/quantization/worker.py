"""The folder in which a job on the device keeps its progress, and the work that it leaves to a sandbox."""

from __future__ import annotations

import hashlib
import json
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np

from runtime.comparing.answers import SQNR_LIMIT_DB
from runtime.comparing.timing import OnProgress
from runtime.errors import AccuracyError, InputError
from runtime.inputs.samples import read_arrays
from runtime.model.graph import Array
from runtime.model.loading import load_model
from runtime.quantization.accuracy import Target
from runtime.quantization.quantizing import quantize_with_outcome
from runtime.quantization.recipe import CancelledError
from runtime.quantization.samples import split
from runtime.quantization.sandbox import Sandbox
from runtime.quantization.verification import OperatorDamage, OperatorNoise, OutputNoise, Report, verify
from sinks.files import written_atomically

_VERDICT_VERSION = 1

_FEWEST_TO_SEARCH, _MOST_TO_SEARCH = 20, 1000

_POLL_S = 0.1


class JobFolder:
    """The files of one job, in a folder that several processes may share.

    Samples or a verdict that cannot be read count as absent, so that their step is done again.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.samples = folder / "samples.npz"
        self.ranges = folder / "minmax.bin"
        self.recorded = folder / "recorded"
        """An empty file that exists once enough ranges are recorded."""
        self.quantized_model = folder / "int8.tflite"
        self.verdict = folder / "verdict.json"
        self.scratch = folder / "scratch"
        """The worker's temporary files, which it cannot remove itself if it is killed."""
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


def write_quantized(
    files: JobFolder,
    content: bytes,
    model_hash: str,
    samples: Sequence[Sequence[Array]],
    target: Target,
    progress: OnProgress,
) -> Report:
    """Quantize everything. If that misses the target, search on half of the samples and judge on the rest.

    This runs in a process of its own.
    """
    files.scratch.mkdir(exist_ok=True)
    tempfile.tempdir = str(files.scratch)
    # The copy of a .circle model has other bytes than the file that the ranges name.
    model, out = replace(load_model(content), hash=model_hash), files.quantized_model
    with Sandbox() as sandbox:
        quantize = partial(quantize_with_outcome, overwrite=True, progress=progress, sandbox=sandbox)
        quantize(model, files.ranges, out)
        report = verify(content, out, samples)
        if target.is_met_by(report) or report.samples < _FEWEST_TO_SEARCH or not target.is_possible():
            return report
        samples = samples[:_MOST_TO_SEARCH]
        same_answers = None if report.same_answers is None else max(0, target.same_answers or 0)
        sqnr_db = max(-SQNR_LIMIT_DB, target.sqnr_db or 0)
        try:
            tuning = quantize(
                model, files.ranges, out, samples=samples, min_same_answers=same_answers, min_sqnr_db=sqnr_db
            ).tuning
        except AccuracyError as error:  # the verdict on the attempt is kept, and decides whether it serves
            error.attempt.replace(out)
            tuning = error.outcome.tuning
    return verify(content, out, split(samples)[1], damage=tuning.damage if tuning else ())
