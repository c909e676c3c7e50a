"""Saves one run's inputs in the form that `--inputs` reads."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sinks.files import StrPath, refuse_existing, written_atomically


class ReplaySink:
    """Writes the .npz file `path`, for its owner alone, with one sample under each input's name."""

    def __init__(self, path: StrPath, *, overwrite: bool = False) -> None:
        refuse_existing(path, overwrite)
        self.path = Path(path).absolute()
        self._overwrite = overwrite

    def write_inputs(self, inputs: Mapping[str, NDArray[Any]]) -> None:
        # Not `savez`, whose own arguments would clash with an input called "file".
        with (
            written_atomically(self.path, overwrite=self._overwrite, private=True) as draft,
            zipfile.ZipFile(draft, "w") as npz,
        ):
            for name, array in inputs.items():
                with npz.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array[None], allow_pickle=False)
