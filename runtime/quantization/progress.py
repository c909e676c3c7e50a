"""The folder in which quantization on a device keeps its progress."""

from __future__ import annotations

import hashlib
import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from runtime.errors import InputError
from runtime.model.graph import Array
from runtime.model.numpy_files import read_arrays
from runtime.quantization.errors import CancelledError
from runtime.quantization.report import OperatorDamage, OperatorNoise, OutputNoise, Report
from sinks.files import written_atomically

_VERDICT_VERSION = 1
_POLL_S = 0.1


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
                with written_atomically(self.samples, overwrite=True) as draft, draft.open("wb") as file:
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
