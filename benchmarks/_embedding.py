"""A program that embeds padded sentences one by one with MiniLM, and prints the seconds that each takes.

Its arguments are an engine, an .npz of sentences and, if it is cured, a file of the lines that tune gave.
"""

import sys
import time
from pathlib import Path

import numpy as np

from benchmarks._sentences import MINILM

engine, sentences, *cure = sys.argv[1:]
arrays = dict(np.load(sentences))
if engine == "torch":
    import torch
    from transformers import AutoModel

    torch.set_grad_enabled(False)
    model = AutoModel.from_pretrained(MINILM).eval()
    arrays = {name: torch.from_numpy(array) for name, array in arrays.items()}
else:
    import onnxruntime

    from benchmarks.minilm import minilm_path

    session = onnxruntime.InferenceSession(minilm_path())
waiting = [{name: array[at : at + 1] for name, array in arrays.items()} for at in range(128)]
trimmed = batches = None
if cure:
    feeds = waiting[0]
    exec(Path(*cure).read_text())


def embed(feeds):
    feeds = trimmed(feeds) if trimmed else feeds
    return model(**feeds) if engine == "torch" else session.run(None, feeds)


passes_s = []
for _ in range(4 if cure else 1):
    embed(waiting[0])
    start_s = time.perf_counter()
    for feeds in (batch for _, batch in batches(waiting)) if batches else waiting:
        embed(feeds)
    passes_s.append(time.perf_counter() - start_s)
print(np.median(passes_s) / len(waiting))
