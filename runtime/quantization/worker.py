"""The process that quantizes and verifies for a serving one.

Arguments: a progress folder, a model hash, the least share of same answers and the least SQNR.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path

from instrument import OptapError
from runtime.comparing.noise import SQNR_LIMIT_DB
from runtime.model.loading import load_model
from runtime.quantization.judging import Target
from runtime.quantization.progress import Progress
from runtime.quantization.quantizing import quantize_with_outcome
from runtime.quantization.report import Report
from runtime.quantization.sandbox import Sandbox
from runtime.quantization.tuning import split
from runtime.quantization.verification import verify

_FEWEST_TO_SEARCH, _MOST_TO_SEARCH = 20, 1000


def main(folder: str, model_hash: str, min_same_answers: str, min_sqnr_db: str) -> None:
    progress, target = Progress(Path(folder)), Target(float(min_same_answers), float(min_sqnr_db))
    try:
        with Sandbox() as sandbox:
            progress.save_verdict(_quantize(progress, model_hash, target, sandbox))
    except (OptapError, OSError) as error:
        sys.exit(" ".join(str(error).split()))


def _quantize(progress: Progress, model_hash: str, target: Target, sandbox: Sandbox) -> Report:
    """Quantize everything. If that misses the target, search on half of the samples and judge on the rest."""
    # The copy of a .circle model has other bytes than the file that the ranges name.
    model = replace(load_model(progress.float_model), hash=model_hash)
    samples, out = progress.load_samples(), progress.quantized_model
    quantize_with_outcome(model, progress.ranges, out, overwrite=True, sandbox=sandbox)
    report = verify(progress.float_model, out, samples)
    if target.is_met_by(report) or report.samples < _FEWEST_TO_SEARCH or not target.is_possible():
        return report
    samples = samples[:_MOST_TO_SEARCH]
    tuning = quantize_with_outcome(
        model,
        progress.ranges,
        out,
        overwrite=True,
        samples=samples,
        min_same_answers=None if report.same_answers is None else max(0, target.same_answers or 0),
        min_sqnr_db=max(-SQNR_LIMIT_DB, target.sqnr_db or 0),
        sandbox=sandbox,
    ).tuning
    return verify(progress.float_model, out, split(samples)[1], damage=tuning.damage if tuning else ())


if __name__ == "__main__":
    main(*sys.argv[1:])
