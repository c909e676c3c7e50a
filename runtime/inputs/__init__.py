"""Samples of a model's inputs, read from files or made at random."""

from runtime.inputs.files import InputFiles
from runtime.inputs.labels import read_targets
from runtime.inputs.samples import random_samples, read_batch, read_samples
from runtime.inputs.signature import format_shape

__all__ = [
    "InputFiles",
    "format_shape",
    "random_samples",
    "read_batch",
    "read_samples",
    "read_targets",
]
