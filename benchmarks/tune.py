"""What `optap tune` gains on padded, unbatched MiniLM on onnxruntime, and whether its promise holds."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks._sentences import PADDED_LENGTH, padded_sentences
from benchmarks.harness import Result


def printed(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[1], check=True, stdout=subprocess.PIPE).stdout


def tuned_minilm(engine):
    with tempfile.TemporaryDirectory() as folder:
        sentences, cure = Path(folder, "sentences.npz"), Path(folder, "cure.py")
        np.savez(sentences, **padded_sentences())
        program, start_s = ["benchmarks._embedding", engine, sentences], time.monotonic()
        options = "--json", "--out", Path(folder, "better.onnx")
        best = json.loads(printed("optap", "tune", *options, "--", sys.executable, "-m", *program))["best"]
        note = f"{best['change']}; cosine {best['cosine']:.4f}; {time.monotonic() - start_s:.0f} s"
        case, promised = f"MiniLM padded to {PADDED_LENGTH}, {engine}", best["throughput_ratio"]
        yield Result(f"{case}: throughput, tuned / as it was", promised, 8, note, 25, is_floor=True)
        cure.write_text("\n".join(best["lines"]))
        real = float(printed(*program)) / float(printed(*program, cure))
        note = f"promised {promised:.1f}, pasted {real:.1f}"
        yield Result(f"{case}: error of the promised gain", abs(promised / real - 1), 0.2, note)


def run():
    yield from tuned_minilm("onnxruntime")
