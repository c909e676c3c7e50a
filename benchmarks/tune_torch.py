"""What `optap tune` gains on padded, unbatched MiniLM on PyTorch, and whether its promise holds."""

from benchmarks.tune import tuned_minilm


def run():
    yield from tuned_minilm("torch")
