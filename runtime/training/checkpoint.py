"""A trainer's state, and its file: an .npz of plain arrays."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from runtime.graph.model import Array
from runtime.training.objective import Moments
from sinks.errors import FormatError
from sinks.files import StrPath, written_atomically

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TrainingState:
    """Never changed in place, so that a step that fails leaves it whole and inference can read it."""

    weights: Mapping[int, Array]
    moments: Mapping[int, Moments]
    steps: int


def save(path: StrPath, state: TrainingState, fingerprint: str, optimizer: str, *, overwrite: bool) -> None:
    arrays = {f"tensor_{i}": np.stack([w, *state.moments.get(i, ())]) for i, w in state.weights.items()}
    labels = {
        "version": FORMAT_VERSION,
        "fingerprint": fingerprint,
        "optimizer": optimizer,
        "steps": state.steps,
    }
    with written_atomically(path, overwrite=overwrite) as draft, draft.open("wb") as file:
        np.savez(file, **labels, **arrays)  # type: ignore[arg-type]


def load(path: StrPath, like: TrainingState, fingerprint: str, optimizer: str) -> TrainingState:
    try:
        with np.load(path, allow_pickle=False) as file:
            if file["version"] > FORMAT_VERSION:
                raise FormatError(f"{path} is a checkpoint of version {file['version']}; upgrade optap")
            if file["fingerprint"] != fingerprint or file["optimizer"] != optimizer:
                raise FormatError(f"{path} is of another model, choice of operators or optimizer")
            stacks = {
                i: file[f"tensor_{i}"].astype(np.float32).reshape(-1, *w.shape)
                for i, w in like.weights.items()
            }
            weights, moments = (
                {i: s[0] for i, s in stacks.items()},
                {i: tuple(s[1:]) for i, s in stacks.items()},
            )
            return TrainingState(weights, moments, int(file["steps"]))
    except FormatError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        EOFError,
        NotImplementedError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise FormatError(f"{path} is not a whole optap checkpoint") from error
