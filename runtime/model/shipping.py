"""Writes a changed model as a .tflite file that can take the place of the user's own."""

from __future__ import annotations

from dataclasses import replace

from runtime.model.appended_zip import with_zip
from runtime.model.graph import Model
from runtime.model.operator_versions import with_versions
from runtime.model.tflite_metadata import updated_metadata
from runtime.model.tflite_writer import write_tflite


def write_replacement(model: Model, original: Model) -> bytes:
    """Encode `model`, which was made from `original`, with the latter's labels, description and metadata.

    Operator versions and metadata are brought in line with what the model now holds.
    """
    model = with_versions(model)
    model = replace(model, metadata=updated_metadata(model, original))
    return with_zip(write_tflite(model, description=original.description), original.appended_zip)
