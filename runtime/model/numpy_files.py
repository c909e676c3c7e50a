"""Reads .npy and .npz files that may be damaged or foreign. It never loads a pickle."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from runtime.errors import InputError
from runtime.model.graph import Array


def read_arrays(file: Path) -> dict[str, Array]:
    """Return the arrays by name; an .npy is mapped and named by its stem. InputError omits the path."""
    try:
        loaded = np.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {file.stem: loaded}
        with loaded:
            return {name: array for name, array in loaded.items() if isinstance(array, np.ndarray)}
    except MemoryError as error:
        raise InputError(f"it is damaged or too large ({error}); split it into a folder of files") from error
    except Exception as error:  # numpy, zipfile and each decompressor have errors of their own
        if isinstance(error, OSError) and error.filename:  # it could not be opened
            raise
        raise InputError(
            "not a whole .npy or .npz file of plain numbers; write it with numpy.save"
        ) from error
