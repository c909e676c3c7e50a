"""A module's trials, run in this process: what each change does, and that its lines do the same."""

import copy
import sys

import numpy as np
import onnxruntime
import pytest

import optap
from optap.cli.capture import captured
from runtime.tuning.calling import Variant, calling_changes
from runtime.tuning.pytorch import subject_of
from runtime.tuning.results import lines_to_paste
from tests.conftest import ROOT

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


class Keywords(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.linear = torch.nn.Embedding(50, 16), torch.nn.Linear(16, 16)

    def forward(self, ids, mask=None, unread=None, scale=1):
        states = self.linear(self.words(ids)) * mask[..., None] * scale
        return {"states": states, "mean": states.sum(1) / mask.sum(1, keepdim=True)}


class Features(Keywords):
    def forward(self, features):
        features.update(super().forward(features["ids"], features["mask"]))
        return features


def tokens(rows, length):
    return {"ids": torch.randint(50, (rows, length)), "mask": torch.ones(rows, length, dtype=torch.int64)}


def scripted():
    return torch.jit.script(torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()))


def answers(subject):
    runner = subject.runner(subject)
    return list(runner.outputs(runner.run(runner.prepare(subject.samples[0]))).values())


def changed(subject, name, folder):
    (change,) = (change for change in subject.runner.changes(subject) if change.name.startswith(name))
    made = change.make and folder / f"made{change.suffix}"
    if made:
        change.make(subject, made)
    return change, Variant(subject).changed(change, made)


@pytest.fixture(autouse=True)
def seeded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("make", "sample", "call"),
    [
        (
            Keywords,
            lambda *size: {**tokens(*size), "unread": torch.ones(size), "scale": 2},
            lambda m, s: m(**s),
        ),
        (Features, lambda *size: {**tokens(*size), "kind": "text"}, lambda m, s: m(dict(s))),
        (scripted, lambda rows, _: torch.rand(rows, 4), lambda m, s: {"y": m(s)}),
    ],
    ids=["keywords", "features", "script"],
)
def test_the_lines_of_an_export_replace_the_module(tmp_path, make, sample, call):
    model = make().eval()
    subject = subject_of(model, [sample(1, 5)], tmp_path)
    _, variant = changed(subject, "export", tmp_path)
    for ours, theirs in zip(answers(subject), answers(variant.subject), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)

    other = sample(3, 7)
    expected = call(model, other)
    names = {"model": model, "torch": torch, "optap": optap, "onnxruntime": onnxruntime}
    exec("\n".join(lines_to_paste([subject], [variant], {})), names)
    for weight in model.parameters():
        weight.data.zero_()  # so that only the export can give the answer
    actual = call(model, other)
    assert actual.pop("kind", None) == expected.pop("kind", None)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_batches_after_an_export_still_hold_tensors(tmp_path):
    model, waiting = Keywords().eval(), [tokens(1, 5) for _ in range(3)]
    subject, expected = subject_of(model, waiting, tmp_path), model(**waiting[0])["mean"]
    _, variant = changed(subject, "export", tmp_path)
    (batching,) = calling_changes(variant.subject, 8)
    exec("\n".join(lines_to_paste([subject], [variant.changed(batching)], {})), names := {"model": model})
    ((_, batch),) = names["batches"](waiting)
    torch.testing.assert_close(model(**batch)["mean"][:1], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "dtype", "grad"),
    [("float32", "bfloat16", False), ("PyTorch's dynamic", "float32", False), ("inference", "float32", True)],
)
def test_the_lines_of_a_change_do_what_was_tried(tmp_path, name, dtype, grad):
    dtype = getattr(torch, dtype)
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8)).to(dtype).eval(), torch.rand(2, 8).to(dtype)
    subject = subject_of(model, [x], tmp_path)
    change, variant = changed(subject, name, tmp_path)
    exec("\n".join(change.lines), names := {"model": model, "torch": torch, "input": x})
    pasted = model(names["input"])
    np.testing.assert_array_equal(pasted.detach(), answers(variant.subject)[0])
    assert pasted.is_inference() == grad
    assert np.array_equal(pasted.detach(), answers(subject)[0]) == grad


def test_a_module_in_training_is_left_alone_and_eval_counts_as_lossy(tmp_path):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 2).eval())
    samples = [torch.rand(4, 8)]
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    subject = subject_of(model, samples, tmp_path)
    optap.export_onnx(model, tmp_path / "model.onnx", samples)
    torch.testing.assert_close(model.state_dict(), before)
    assert [part.training for part in model] == [True, True, False]
    assert torch.equal(torch.get_rng_state(), random_state)
    assert changed(subject, "eval", tmp_path)[0].is_lossy and "dropout" in subject.runner.notes(subject)[0]
    _, variant = changed(subject, "inference", tmp_path)
    np.testing.assert_array_equal(answers(subject), answers(variant.subject))


@pytest.mark.parametrize(
    ("samples", "cause"),
    [(None, "list of samples"), ([], "no samples"), ([torch.ones(3)], "fails on"), ([object()], "no tensor")],
)
def test_bad_samples_are_refused(samples, cause):
    with pytest.raises(optap.InputError, match=cause):
        optap.tune(torch.nn.Linear(2, 2), samples)


def test_of_endless_samples_the_first_are_copied(tmp_path):
    def endless(buffer):
        while True:
            yield buffer.add_(1)

    subject = subject_of(torch.nn.Linear(2, 2), endless(torch.zeros(1, 2)), tmp_path)
    assert [sample["input"].max() for sample in subject.samples] == list(range(1, 257))


PROGRAM = """
import torch

def make():
    class Local(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.jit.script(torch.nn.Identity())
        def forward(self, x, *, factor):
            return self.inner(x) * factor * OFFSET
    return Local()

OFFSET = 5
torch.set_num_threads(1)
model = make().eval()
with torch.no_grad():
    for number in range(3):
        model(torch.full((1, 2), number, dtype=torch.bfloat16), factor=2)
"""


def test_a_class_that_cannot_be_imported_is_taken_from_a_program(tmp_path, monkeypatch):
    (tmp_path / "serve.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    threads = torch.get_num_threads()
    with captured([sys.executable, "-c", "import serve"]) as ((subject,), notes):
        assert (subject.name, subject.calls, notes) == ("Local", 3, [])
        assert (subject.settings["threads"], subject.settings["grad"]) == (1, "off")
        runner = subject.runner(subject)
        result, _ = runner.run(runner.prepare(subject.samples[2]))
    torch.set_num_threads(threads)
    assert result.dtype == torch.bfloat16 and result.tolist() == [[20, 20]]
    assert "serve" not in sys.modules
