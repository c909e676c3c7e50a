"""The process that quantizes and verifies for a serving one. Arguments: a progress folder, a model hash."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path

from instrument import OptapError
from runtime.formats.loading import load_model
from runtime.quantization.progress import Progress
from runtime.quantization.quantizing import quantize
from runtime.quantization.verification import verify


def main(folder: str, model_hash: str) -> None:
    progress = Progress(Path(folder))
    try:
        # The copy of a .circle model has other bytes than the file that the ranges name.
        model = replace(load_model(progress.float_model), hash=model_hash)
        quantize(model, progress.ranges, progress.quantized_model, overwrite=True)
        progress.save_verdict(verify(progress.float_model, progress.quantized_model, progress.load_samples()))
    except (OptapError, OSError) as error:
        sys.exit(" ".join(str(error).split()))


if __name__ == "__main__":
    main(*sys.argv[1:])
