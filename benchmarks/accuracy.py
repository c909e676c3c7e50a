"""How many answers int8 changes in MobileNet v1 0.25, beside litert-quantizer, on crops of the photos."""

import io
import tempfile
import warnings
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import CORPUS, Result
from benchmarks.quantization import answers
from runtime import Session, calibrate
from runtime.model.graph import SignatureDef
from runtime.model.loading import load_model
from runtime.model.tflite_writer import write_tflite
from runtime.quantization import quantize
from runtime.quantization.recipe import keyed_tensors
from sinks import read_ranges

MOBILENET = CORPUS / "models" / "mobilenet_v1_025_224_float.tflite"
SIDE = 224


def crops(count, seed):
    """Random squares of 60% to 100% of each photo's side, flipped half the time, as the model takes them."""
    photos, generator = np.load(CORPUS / "data" / "photos_224.npz")["x"], np.random.default_rng(seed)
    images = np.empty((count, 1, SIDE, SIDE, 3), np.float32)
    for number in range(count):
        side = generator.integers(0.6 * SIDE, SIDE, endpoint=True)
        image = photos[number % len(photos)] / np.float32(127.5) - 1
        for start in generator.integers(0, SIDE - side, 2, endpoint=True):
            places = np.linspace(start, start + side - 1, SIDE)
            before = np.minimum(places.astype(int), SIDE - 2)
            share = (places - before)[:, None, None]
            image = (image[before] * (1 - share) + image[before + 1] * share).swapaxes(0, 1)
        images[number] = image[:, ::-1] if generator.random() < 0.5 else image
    return images


def by_litert_quantizer(*, images=None, ranges=None):
    """The stock quantizer's file, calibrated by itself on `images`, or with optap's recorded `ranges`.

    With the ranges, it gives the same answers as the file of commit a5cf341, which called it in that way.
    """
    from litert_quantizer import algorithm_manager, qtyping, quantizer, recipe

    model = load_model(MOBILENET)
    (graph,) = model.subgraphs
    signature = SignatureDef("main", 0, {"x": graph.inputs[0]}, {"y": graph.outputs[0]})  # it insists on one
    content = bytearray(write_tflite(replace(model, signatures=(signature,))))
    engine = quantizer.Quantizer(content, recipe.static_wi8_ai8())
    for end in (qtyping.TFLOperationName.INPUT, qtyping.TFLOperationName.OUTPUT):
        engine.update_quantization_recipe(
            ".*", end, algorithm_key=algorithm_manager.AlgorithmName.NO_QUANTIZE
        )
    with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):  # its progress bar
        if ranges is None:
            statistics = engine.calibrate({"main": [{"x": image} for image in images]})
        else:
            bounds = read_ranges(ranges).ranges("percentile")
            statistics = {
                tensor.name: {
                    end: np.full((1,) * len(tensor.shape), value, np.float32)
                    for end, value in zip(("min", "max"), bounds[key], strict=True)
                }
                for key, tensor in keyed_tensors(model)
            }
        result = engine.quantize(statistics, enable_progress_bar=False, enable_progress_report=False)
    return bytes(result.quantized_model)


def run(count=700):
    calibration, tuning, test = crops(count // 5, 0), crops(count // 2, 1)[:, None], crops(count, 2)
    expected = answers(MOBILENET, test)

    def changed(model):
        return 100 * np.mean(answers(model, test) != expected)

    with tempfile.TemporaryDirectory() as folder, Session(MOBILENET) as session:
        ranges, out = Path(folder, "ranges.bin"), Path(folder, "int8.tflite")
        calibrate(session, calibration[:, None], ranges)
        stock, released = (
            changed(by_litert_quantizer(images=calibration)),
            changed(by_litert_quantizer(ranges=ranges)),
        )
        yield Result("MobileNet v1 0.25, litert-quantizer: changed answers, %", stock)
        yield Result("MobileNet v1 0.25, commit a5cf341: changed answers, %", released)
        for case, samples in (("from ranges alone", None), ("with samples", tuning)):
            ours = changed(quantize(MOBILENET, ranges, out, samples=samples, overwrite=True))
            yield Result(f"{case}: changed answers / a5cf341", ours / released, 0.75, f"{ours:.1f}% changed")
        quantize(MOBILENET, ranges, out, samples=tuning, min_same_answers=0.9, overwrite=True)
        yield Result("asked for 90% same answers: same answers, %", 100 - changed(out), 85, is_floor=True)
        yield Result(
            "asked for 90% same answers: size / float", out.stat().st_size / MOBILENET.stat().st_size, 0.5
        )
