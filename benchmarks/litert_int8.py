"""How quick and how small optap's int8 LiteRT files are, beside float and beside litert-quantizer's."""

import io
import tempfile
import warnings
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import sinks
from benchmarks.harness import CORPUS, Result, compare, repeated
from runtime import Session, calibrate
from runtime.model.loading import load_model
from runtime.quantization import quantize
from runtime.quantization.litert.format import tflite_bytes, with_constants_folded
from runtime.quantization.recipe import ranges_by_name, uniquely_named

MODELS = {
    "BlazeFace": ("face_detection_short_range_fp16.tflite", 128, 1.1),
    "MobileNet v1 0.25": ("mobilenet_v1_025_224_float.tflite", 224, None),
}


def photos(side):
    """The corpus's photos at this size, each as a batch of one, from -1 to 1."""
    rows = np.arange(side) * 224 // side
    images = np.load(CORPUS / "data" / "photos_224.npz")["x"][:, rows][:, :, rows]
    return np.ascontiguousarray(images[:, None] / 127.5 - 1, np.float32)


def stock_int8(path, ranges):
    """litert-quantizer's file from the same ranges. It cannot read float16 weights, so it gets float32."""
    from litert_quantizer import algorithm_manager, quantizer, recipe

    model = uniquely_named(with_constants_folded(load_model(path)))
    engine = quantizer.Quantizer(bytearray(tflite_bytes(model)), recipe.static_wi8_ai8())
    for end in "INPUT", "OUTPUT":
        engine.update_quantization_recipe(
            ".*", end, algorithm_key=algorithm_manager.AlgorithmName.NO_QUANTIZE
        )
    statistics = {
        name: {"min": np.full((1,), low, np.float32), "max": np.full((1,), high, np.float32)}
        for name, (low, high) in ranges_by_name(model, sinks.read_ranges(ranges).ranges()).items()
    }
    with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):  # it draws a bar
        return bytes(engine.quantize(statistics, enable_progress_report=False).quantized_model)


def runner(content):
    engine = Interpreter(model_content=content, num_threads=1)
    engine.allocate_tensors()
    source, result = engine.get_input_details()[0]["index"], engine.get_output_details()[0]["index"]

    def answer(image):
        engine.set_tensor(source, image)
        engine.invoke()
        return engine.get_tensor(result)

    return answer


def measured(name, path, images, bar, rounds):
    calibration, held_out = images[::2], images[1::2]
    with tempfile.TemporaryDirectory() as folder, Session(path) as session:
        ranges = Path(folder, "ranges.bin")
        calibrate(session, calibration[:, None], ranges)
        ours = quantize(path, ranges, Path(folder, "int8.tflite")).read_bytes()
        files = {"optap": (ours, bar), "litert-quantizer": (stock_int8(path, ranges), None)}
    in_float = runner(path.read_bytes())
    wanted = np.array([in_float(image) for image in held_out])
    for maker, (content, limit) in files.items():
        answer = runner(content)
        error = np.array([answer(image) for image in held_out]) - wanted
        timers = [repeated(lambda call=call: call(held_out[0]), 10) for call in (answer, in_float)]
        result = compare(f"{name}, {maker}'s int8: latency over float", *timers, limit, rounds)
        sqnr_db = 10 * np.log10(np.sum(wanted**2) / np.sum(error**2))
        yield replace(result, note=f"{result.note}; first output at {sqnr_db:.1f} dB")
        yield Result(f"{name}, {maker}'s int8: size over the original", len(content) / path.stat().st_size)


def run(rounds=41):
    for name, (file, side, bar) in MODELS.items():
        yield from measured(name, CORPUS / "models" / file, photos(side), bar, rounds)
