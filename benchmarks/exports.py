"""Whether `compare` names the layer of a fault planted in an export, and finds nothing in a faithful one."""

import contextlib
import copy
import importlib.util
import io
import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np

from benchmarks.harness import Result, cifar_images
from runtime import compare

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A man is eating bread.",
    "The service was slow, but nobody could tell which model was to blame.",
]
STAGES = "resnet.encoder.stages"


def minilm():
    from transformers import AutoModel, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(MINILM)
    batches = [
        tokens(texts, padding="max_length", max_length=24, return_tensors="pt")
        for texts in (SENTENCES, SENTENCES[::-1])
    ]
    return AutoModel.from_pretrained(MINILM).eval(), [dict(batch) for batch in batches]


def resnet18():
    """Its weights are random, and its normalizations have the statistics of real photos."""
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    config = ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = ResNetForImageClassification(config)
    photos = torch.from_numpy(np.concatenate(cifar_images()[:16]) / 128 - 1).permute(0, 3, 1, 2)
    photos = torch.nn.functional.interpolate(photos, 128)
    with torch.no_grad():
        for part in model.modules():
            if isinstance(part, torch.nn.BatchNorm2d):
                part.momentum = 1.0
                part.weight.uniform_(0.5, 1.5), part.bias.uniform_(-0.3, 0.3)
        model(photos)
    return model.eval(), [{"pixel_values": photos[at : at + 1]} for at in range(2)]


def setting(name, value):
    return lambda layer: setattr(layer, name, value)


def shaken(layer):
    layer.weight.data *= 1 + 0.02 * layer.weight.new_empty(layer.weight.shape).normal_()


def faults():
    """Return, for each model, what is wrong, in which layer, and the function that makes it so."""
    from torch.nn import functional

    def without_residual(layer):
        layer.forward = lambda hidden, _: layer.LayerNorm(layer.dense(hidden))

    def tanh_gelu(x):
        return functional.gelu(x, approximate="tanh")

    block = f"{STAGES}.1.layers.1.layer"
    return {
        minilm: [
            ("other weights", "encoder.layer.2.attention.self.value", shaken),
            ("another epsilon", "embeddings.LayerNorm", setting("eps", 1e-5)),
            (
                "gelu by tanh",
                "encoder.layer.3.intermediate.intermediate_act_fn",
                setting("forward", tanh_gelu),
            ),
            ("attention not scaled", "encoder.layer.4.attention.self", setting("scaling", 1.0)),
            ("no residual", "encoder.layer.1.output", without_residual),
        ],
        resnet18: [
            ("other weights", f"{STAGES}.2.layers.0.shortcut.convolution", shaken),
            ("another epsilon", f"{block}.0.normalization", setting("eps", 1e-3)),
            ("training mode", f"{STAGES}.0.layers.1.layer.1.normalization", lambda layer: layer.train()),
            (
                "leaky relu",
                f"{STAGES}.3.layers.0.layer.0.activation",
                setting("forward", functional.leaky_relu),
            ),
            ("other padding", f"{block}.1.convolution", setting("padding_mode", "reflect")),
        ],
    }


def export(model, sample, path, *, dynamo):
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.training = model, False

        def forward(self, *tensors):
            return self.model(**dict(zip(sample, tensors, strict=True))).to_tuple()

    mode = {"verbose": False}
    if not dynamo and any(part.training for part in model.modules()):
        mode["training"] = torch.onnx.TrainingMode.PRESERVE
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        torch.onnx.export(
            Wrapper(), (*sample.values(),), path, input_names=list(sample), dynamo=dynamo, **mode
        )
    return path


def run():
    import torch

    torch.set_num_threads(1)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    exporters = {"TorchScript": False} | ({"dynamo": True} if importlib.util.find_spec("onnxscript") else {})
    right = findings = 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "export.onnx")
        for make, planted in faults().items():
            model, samples = make()
            for name, dynamo in exporters.items():
                result = compare(model, export(model, samples[0], path, dynamo=dynamo), samples, rounds=6)
                findings += result.first_difference is not None
                yield Result(f"{make.__name__}, faithful {name} export: SQNR in dB", result.sqnr_db)
            for number, (fault, layer, plant) in enumerate(planted):
                changed = copy.deepcopy(model)
                plant(changed.get_submodule(layer))
                name, dynamo = list(exporters.items())[number % len(exporters)]
                result = compare(model, export(changed, samples[0], path, dynamo=dynamo), samples, rounds=6)
                right += (is_right := result.first_difference == layer)
                note = f"{result.first_difference}: {result.likely_reason}"
                yield Result(f"{make.__name__}, {fault}, {name} export: found", is_right, note=note)
    yield Result("planted faults, of 10, whose layer is named", right, 9, is_floor=True)
    yield Result(f"findings in {2 * len(exporters)} faithful exports", findings, 0)
