"""The numpy backend against a bare LiteRT Interpreter with XNNPACK. Run it with OPENBLAS_NUM_THREADS=1."""

from functools import partial

import numpy as np

from benchmarks.harness import CORPUS, RESNET, bare_litert, cifar_images, compare, repeated
from runtime import Config, Session


def against_litert(name, path, x, bar):
    with Session(path, Config(backends=("numpy",))) as session:
        ours, peer = repeated(partial(session.run, x), 20), repeated(bare_litert(path, x), 20)
        return compare(f"{name} on numpy / bare LiteRT", ours, peer, bar)


def run():
    yield against_litert("ResNet-8", RESNET, cifar_images()[0], 2.5)
    image = np.random.default_rng(0).random((1, 96, 96, 3), np.float32)
    yield against_litert("MobileNet (VWW)", CORPUS / "models" / "vww_float.tflite", image, 7)
