"""What a training step costs, in time and memory."""

import gc

import numpy as np
import psutil

from benchmarks.harness import RESNET, Result, cifar_images, compare, repeated, seconds
from runtime import Config, Session, sample
from runtime.training import Trainer


def run():
    images, labels = cifar_images()[:32, 0], np.arange(32) % 10
    forward, trainer = (
        Session(RESNET, Config(backends=["numpy"])),
        Trainer(Session(RESNET), loss="cross-entropy", optimizer="adam"),
    )
    pair = repeated(lambda: trainer.step(images, labels), 1), repeated(lambda: forward.run(images), 1)
    yield compare("a full ResNet-8 step of 32 / the numpy forward pass", *pair, 4)
    digits, small, resident = (
        [a[:32] for a in sample.digits()],
        Trainer(Session(sample.MODEL), optimizer="adam"),
        [],
    )
    for steps in (100, 900):
        seconds(lambda: small.step(*digits), steps)
        gc.collect()
        resident.append(psutil.Process().memory_info().rss)
    yield Result("resident memory after 1,000 steps / after 100", resident[1] / resident[0], 1.05)
