"""A trainer's state, and its file: an .npz of plain arrays."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime.model.graph import Array
from runtime.model.numpy_files import read_arrays
from runtime.training.objective import Moments
from sinks import FormatError
from sinks.files import StrPath, written_atomically

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TrainingState:
    """Weights and optimizer state. It never changes, so a failed step or a reader cannot see it torn."""

    weights: Mapping[int, Array]
    moments: Mapping[int, Moments]
    steps: int


def save(path: StrPath, state: TrainingState, fingerprint: str, optimizer: str, *, overwrite: bool) -> None:
    arrays = {f"tensor_{i}": np.stack([w, *state.moments.get(i, ())]) for i, w in state.weights.items()}
    labels = {"version": FORMAT_VERSION, "fingerprint": fingerprint, "optimizer": optimizer}
    with written_atomically(path, overwrite=overwrite) as draft, draft.open("wb") as file:
        np.savez(file, **labels, steps=state.steps, **arrays)  # type: ignore[arg-type]


def load(path: StrPath, like: TrainingState, fingerprint: str, optimizer: str) -> TrainingState:
    """Load a state with the tensors and shapes of `like`. Raise FormatError for another trainer's file."""
    try:
        file = read_arrays(Path(path))
        if file["version"] > FORMAT_VERSION:
            raise FormatError(f"{path} is a checkpoint of version {file['version']}; upgrade optap")
        if file["fingerprint"] != fingerprint or file["optimizer"] != optimizer:
            raise FormatError(f"{path} is of another model, choice of operators or optimizer")
        weights, moments = {}, {}
        for i, old in like.weights.items():
            stack = file[f"tensor_{i}"].astype(np.float32).reshape(-1, *old.shape)
            weights[i], moments[i] = stack[0], tuple(stack[1:])
        return TrainingState(weights, moments, int(file["steps"]))
    except FormatError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise FormatError(f"{path} is not a whole optap checkpoint") from error
