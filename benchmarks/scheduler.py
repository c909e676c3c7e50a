"""Scheduled placement against the best single backend."""

import tempfile

from benchmarks.harness import CORPUS, compare, repeated, seconds
from runtime import BackendRegistry, Config, Session
from runtime.inputs.samples import random_samples
from tests import models
from tests.backends import toy_backend

FLOAT_MODELS = ("*_float.tflite", "*_fp16.tflite", "basic_pitch*.tflite", "toy_transformer*.tflite")
ROUND_S = 0.03  # long enough that warming the caches after the other side does not decide it


def scheduled(case, model, backends, bar, registry=None):
    def serving(**settings):
        session = Session(model, Config(**settings), registry=registry)
        (inputs,) = random_samples(session.inputs, 1)
        seconds(lambda: session.run(*inputs), 9)
        once = seconds(lambda: session.run(*inputs))
        return repeated(lambda: session.run(*inputs), int(ROUND_S / once) + 1)

    with tempfile.TemporaryDirectory() as workspace:
        serving(backends=backends, workspace=workspace, profiling_mode=True)
        ours = serving(backends=backends, workspace=workspace, use_scheduler=True)
    singles = [serving(backends=[name]) for name in backends]
    best = min(singles, key=lambda measure: min(measure() for _ in range(5)))
    return compare(case, ours, best, bar)


def run():
    for path in sorted(path for pattern in FLOAT_MODELS for path in (CORPUS / "models").glob(pattern)):
        yield scheduled(f"{path.stem} / its best backend", path, ["litert", "numpy", "xnnpack"], 1.05)
    registry = BackendRegistry()
    registry.register(toy_backend("a", slow_on=["NEG"], delay_s=0.0005))
    registry.register(toy_backend("b", slow_on=["ABS"], delay_s=0.0005))
    model = models.chain("NEG", "ABS", "NEG", "ABS")
    yield scheduled("two toy backends with injected delays / the better", model, ["a", "b"], 0.70, registry)
