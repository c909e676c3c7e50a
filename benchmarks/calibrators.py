"""The engines' own calibrators, as peers for min/max recording."""

import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import RESNET, bare_litert, cifar_images, compare, repeated, seconds
from benchmarks.minilm import SEQUENCE_LENGTH, bare_onnxruntime
from runtime.model.graph import SignatureDef
from runtime.model.loading import load_model
from runtime.model.tflite_writer import write_tflite


def of_litert():
    from litert_quantizer import quantizer, recipe

    model, images = load_model(RESNET), cifar_images()[:200]
    (graph,) = model.subgraphs
    signature = SignatureDef("main", 0, {"x": graph.inputs[0]}, {"y": graph.outputs[0]})  # it insists on one
    engine = quantizer.Quantizer(
        bytearray(write_tflite(replace(model, signatures=(signature,)))), recipe.static_wi8_ai8()
    )

    def calibrating():
        with warnings.catch_warnings(action="ignore"):
            return seconds(lambda: engine.calibrate({"main": [{"x": x} for x in images]})) / len(images)

    bare = repeated(bare_litert(RESNET, images[0]), 200)
    return compare("litert-quantizer's default calibration / bare LiteRT", calibrating, bare, rounds=3)


def of_onnxruntime(runs=8):
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import create_calibrator

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ones = np.ones((1, SEQUENCE_LENGTH), np.int64)
    feeds = {"input_ids": ones * 2000, "attention_mask": ones, "token_type_ids": ones * 0}
    with tempfile.TemporaryDirectory() as folder:
        augmented = Path(folder, "augmented.onnx")
        create_calibrator(path, augmented_model_path=augmented)
        sessions = [bare_onnxruntime(str(model)) for model in (augmented, path)]
    pair = (repeated(lambda session=session: session.run(None, feeds), runs) for session in sessions)
    return compare("onnxruntime's calibration model, MiniLM / bare", *pair, rounds=5)


def run():
    yield of_litert()
    yield of_onnxruntime()
