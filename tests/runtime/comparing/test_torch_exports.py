"""A PyTorch module against its export, faithful or with one fault."""

import copy
import json
import random
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from typer.testing import CliRunner

from optap.cli.app import build_app
from runtime import Config, InputError, ModelError, Session, compare

torch = pytest.importorskip("torch")
nn = torch.nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(6, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU()
        self.norm.running_var.uniform_(0.05, 0.5), self.norm.running_mean.normal_()
        self.skip = 1

    def forward(self, x):
        return self.act(self.norm(self.conv(x))) + (x if self.skip else 0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Conv2d(3, 6, 1), nn.Sequential(Block(), Block())
        self.drop, self.left, self.right = nn.Dropout(), nn.Linear(6, 6), nn.Linear(6, 6)
        self.norm, self.act = nn.LayerNorm(6), nn.GELU()

    def forward(self, x):
        rows = self.drop(self.blocks(self.stem(x))).flatten(2).transpose(1, 2)
        return self.act(self.norm(self.left(rows) * self.right(rows).tanh()))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.up(x) if x.sum() > 0 else self.down(x)


@pytest.fixture
def net():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield Net().eval()


IMAGES = [[x] for x in np.random.default_rng(0).standard_normal((3, 1, 3, 8, 8), np.float32)]


@pytest.fixture
def export(tmp_path):
    def write(module, sample=IMAGES[0], *, has_names=True, **options):
        path = tmp_path / "export.onnx"
        with warnings.catch_warnings(action="ignore"):
            # Only the default mode folds a batch normalization into its convolution.
            if any(part.training for part in module.modules()):
                options["training"] = torch.onnx.TrainingMode.PRESERVE
            torch.onnx.export(module, tuple(map(torch.from_numpy, sample)), path, dynamo=False, **options)
        if not has_names:
            model = onnx.load(path)
            for node in model.graph.node:
                node.name = ""
            onnx.save(model, path)
        return path

    return write


def found(a, b, samples=IMAGES):
    result = compare(a, b, samples, rounds=6)
    return result.first_difference, result.likely_reason


def test_a_faithful_export_in_every_form(net, export):
    path = export(net)
    with Session(path) as session:
        result = compare(net, session, IMAGES, rounds=6)
    assert result.first_difference is None and result.sqnr_db > 100 and result.a_name == "Net"
    engine = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert found(engine, net, [{"x": torch.from_numpy(x)} for (x,) in IMAGES]) == (None, None)


def setting(name, value):
    return lambda layer: setattr(layer, name, value)


def shake(layer):
    layer.weight.data += 0.01 * torch.randn_like(layer.weight)


@pytest.mark.parametrize("has_names", [True, False])
@pytest.mark.parametrize(
    ("layer", "plant", "reason"),
    [
        ("right", shake, "other weights for right.weight"),
        ("blocks.1.conv", shake, "other weights"),
        ("blocks.0.norm", setting("eps", 1e-3), "epsilon of the normalization differs, by about +0.00099"),
        ("blocks.1.norm", nn.Module.train, "the export runs this layer in training mode"),
        ("blocks.0.act", setting("forward", nn.functional.silu), "the export applies silu"),
        ("blocks.0", setting("skip", 0), "computes add"),
        ("norm", setting("eps", 1e-3), "epsilon"),
        ("act", setting("approximate", "tanh"), "tanh approximation"),
        ("left", lambda layer: layer.half().float(), "lower precision"),
    ],
)
def test_a_fault_is_placed_and_explained(net, export, layer, plant, reason, has_names):
    changed = copy.deepcopy(net)
    plant(changed.get_submodule(layer))
    place, why = found(net, export(changed, has_names=has_names))
    assert place == layer and reason in why


def test_swapped_layers_do_not_vouch_for_each_other(net, export):
    changed = copy.deepcopy(net)
    changed.left, changed.right = changed.right, changed.left
    assert found(export(changed), net)[0] == "left"


def test_a_module_in_training_mode_is_named_and_left_as_it_was(net, export):
    path, calls = export(net), []
    net.train().blocks[0].eval()
    net.stem.register_forward_hook(lambda *_: calls.append(random.random()))
    net.register_forward_pre_hook(lambda module, _: setattr(module, "cache", 1))

    def state():
        parts = [
            (p.training, [*vars(p)], [*p._forward_hooks], [*p._forward_pre_hooks]) for p in net.modules()
        ]
        values = [(x.data_ptr(), x._version, x.tolist()) for x in net.state_dict().values()]
        return parts, values, torch.get_rng_state().tolist(), random.getstate()

    before = state()
    place, why = found(net, path)
    assert place == "blocks.1.norm" and "the module runs this layer in training mode" in why
    assert calls and state() == before


def test_a_branch_and_a_size_that_tracing_fixed(net, export):
    gate, rows = Gate().eval(), np.linspace(1, 2, 8, dtype=np.float32)[None]
    place, why = found(gate, export(gate, [rows]), [[rows], [-rows]])
    assert place == "down" and "tracing fixed that branch" in why

    class Rows(nn.Module):
        def forward(self, x):
            return x.reshape(len(x), 2, 4).exp()

    model, pair = nn.Sequential(nn.Tanh(), Rows()).eval(), np.concatenate([rows, rows])
    path = export(model, [rows], input_names=["x"], dynamic_axes={"x": [0]})
    place, why = found(model, path, [[rows], [pair]])
    assert place == "1" and "fails on [2, 8]" in why
    with pytest.raises(InputError, match="at 1, the export fails"):
        found(model, path, [[pair]])


def test_only_the_fused_form_differs(net, export):
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)).eval()
    config = Config(onnx_options={"optimization.enable_gelu_approximation": "1"})
    with Session(export(model, opset_version=17), config) as session:
        place, why = found(model, session)
    assert place in ("0", "1") and "only the fused form of the export differs" in why


def test_an_export_with_fewer_inputs_and_outputs(net, export):
    class Masked(nn.Module):
        def forward(self, x, mask=None):
            return (x.exp(), x.sin() if mask is None else x.sin() * mask)[mask is None :]

    (x,), model = IMAGES[0], Masked().eval()
    path = export(model, input_names=["x"])
    result = compare(model, path, [[x, np.ones_like(x)]], rounds=6)
    assert result.first_difference is None and "'output_1' with" in result.notes[0]
    assert "ignores an input" in found(model, path, [[x, np.full_like(x, 0.9)]])[1]


def test_the_command_takes_a_program(net, export, tmp_path):
    program = tmp_path / "net.pt2"
    torch.export.save(torch.export.export(net, (torch.from_numpy(IMAGES[0][0]),)), program)
    shake(net.right)
    arguments = ["compare", str(program), str(export(net)), "--rounds", "6"]
    run = CliRunner().invoke(build_app(), [*arguments, "--json"], catch_exceptions=False)
    assert json.loads(run.stdout)["first_difference"] == "right" and "only one that you trust" in run.stderr
    program.write_bytes(b"no archive")
    with pytest.raises(ModelError, match=r"write it with torch\.export\.save"):
        found(program, net)
