"""A small real model with its data: a CNN that reads the UCI handwritten digits. See README.md here."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from runtime.model.graph import Array

MODEL = Path(__file__).with_name("digits.tflite")
DATA = Path(__file__).with_name("digits.npz")

_WHITE = 16


def digits(*, training: bool = False) -> tuple[Array, Array]:
    """The held-out or the training images, as float32 [n, 8, 8, 1] in 0..1, and their labels."""
    part = "training" if training else "held_out"
    with np.load(DATA) as data:
        return data[f"{part}_images"][..., None].astype(np.float32) / _WHITE, data[f"{part}_labels"]


__all__ = ["MODEL", "digits"]
