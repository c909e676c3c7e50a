"""Writes the embedded model and its data."""

from __future__ import annotations

import itertools

import numpy as np

from runtime import Session, sample
from runtime.model.builder import SubgraphBuilder
from runtime.model.graph import Model
from runtime.model.tflite_writer import write_tflite
from runtime.training import Trainer

_HELD_OUT = 400
_CHANNELS = (1, 32, 64)
_FEATURES = 4 * 4 * _CHANNELS[-1]
_EPOCHS, _BATCH = 20, 32


def _untrained() -> bytes:
    generator = np.random.default_rng(0)
    graph = SubgraphBuilder()
    x = graph.input((-1, 8, 8, 1), name="image")
    for layer, (depth, filters) in enumerate(itertools.pairwise(_CHANNELS), start=1):
        weights = generator.normal(0, (2 / (9 * depth)) ** 0.5, (filters, 3, 3, depth)).astype(np.float32)
        x = graph.apply(
            "CONV_2D", [x, weights, np.zeros(filters, np.float32)], (-1, 8, 8, filters), "Conv2DOptions",
            name=f"conv{layer}", padding="SAME", stride_w=1, stride_h=1, fused_activation_function="RELU",
        )  # fmt: skip
    x = graph.apply(
        "MAX_POOL_2D", [x], (-1, 4, 4, _CHANNELS[-1]), "Pool2DOptions",
        name="pool", padding="VALID", stride_w=2, stride_h=2, filter_width=2, filter_height=2,
    )  # fmt: skip
    x = graph.apply("RESHAPE", [x, np.array([-1, _FEATURES], np.int32)], (-1, _FEATURES), name="flatten")
    dense = [np.zeros((10, _FEATURES), np.float32), np.zeros(10, np.float32)]
    x = graph.apply("FULLY_CONNECTED", [x, *dense], (-1, 10), "FullyConnectedOptions", name="logits")
    x = graph.apply("SOFTMAX", [x], (-1, 10), "SoftmaxOptions", name="scores", beta=1.0)
    return write_tflite(Model((graph.build(x),)))


def _write_data() -> None:
    from sklearn.datasets import load_digits

    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    images, labels = data.images[order].astype(np.uint8), data.target[order].astype(np.uint8)
    np.savez_compressed(
        sample.DATA,
        training_images=images[_HELD_OUT:],
        training_labels=labels[_HELD_OUT:],
        held_out_images=images[:_HELD_OUT],
        held_out_labels=labels[:_HELD_OUT],
    )


def main() -> None:
    _write_data()
    images, labels = sample.digits(training=True)
    trainer = Trainer(Session(_untrained()), loss="cross-entropy", optimizer="adam")
    generator = np.random.default_rng(0)
    for _ in range(_EPOCHS):
        for rows in np.array_split(generator.permutation(len(images)), len(images) // _BATCH):
            trainer.step(images[rows], labels[rows])
    trainer.export(sample.MODEL, overwrite=True)
    images, labels = sample.digits()
    print(f"held-out accuracy: {np.mean(Session(sample.MODEL).run(images)[0].argmax(1) == labels):.1%}")


if __name__ == "__main__":
    main()
