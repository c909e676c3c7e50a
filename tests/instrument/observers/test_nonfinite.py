"""Which operator NonFiniteWatch names, and which infinities it lets through."""

import numpy as np
import pytest

import optap
from tests.runtime.engines.onnxruntime.common import parsed

MASKED = "m = Where(keep, x, minus) "
BRANCHES = (
    "y = If(yes) <then_branch = a () => (TYPE[2,2] p) { p = Sqrt(x) },"
    " else_branch = b () => (TYPE[2,2] q) { q = Neg(x) }>"
)
CASES = [
    ("a = Exp(x) b = Sub(a, a) c = Tanh(b) y = Neg(c)", 100, "Exp"),
    (MASKED + "y = Softmax(m)", 1, None),
    ("y = Add(x, mask)", 1, None),
    ("a = Log(x) y = Softmax(a)", [1, 0], None),
    ("a = Log(x) y = Tanh(a)", [1, 0], "Log"),
    ("a = Log(x) y = Softmax(a)", 0, "Log"),
    ("a = Reciprocal(x) y = Softmax(a)", [1, -0.0], "Reciprocal"),
    (MASKED + "s = Softmax(m) a = Mul(s, x) y = Sqrt(a)", -1, "Sqrt"),
    (MASKED + "y = Mul(m, x)", 0, "Mul"),
    (BRANCHES, -1, "If"),
    (BRANCHES, np.nan, None),
]


def model_of(body, dtype):
    text = f"g (TYPE[2,2] x) => (TYPE[2,2] y) {{ {body} }}"
    text = text.replace("TYPE", {"float32": "float", "float64": "double"}.get(dtype, dtype))
    constants = {
        "keep": np.tri(2, dtype=bool),
        "minus": np.array(-np.inf, dtype),
        "mask": np.array([[0, -np.inf], [0, 0]], dtype),
        "yes": np.array(True),
    }
    return parsed(text, **{name: value for name, value in constants.items() if name in body})


def watched(body, x, dtype="float32"):
    with optap.Session(model_of(body, dtype).SerializeToString()) as session:
        session.attach(watch := optap.NonFiniteWatch())
        session.run(np.ones((2, 2), dtype))
        with optap.annotate(request="a17"):
            session.run(np.broadcast_to(np.array(x, dtype), (2, 2)))
    return watch


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("body", "x", "culprit"), CASES)
def test_accidents_are_named_and_masks_are_not(body, x, culprit, dtype):
    watch = watched(body, x, dtype)
    assert (watch.finding and watch.finding.tensor.operator_type) == culprit
    assert watch.runs_with_bad_inputs == np.isnan(x).any()


def test_a_sum_that_overflows_is_no_mask_and_its_run_is_named():
    finding = watched("y = Add(x, x)", -3e38).finding
    assert (finding.run, finding.attributes) == (1, {"request": "a17"})
    assert str(finding).endswith("in run 1 (request='a17')")


@pytest.mark.parametrize("is_absorbed", [True, False])
def test_a_mask_between_torch_modules_is_let_through_if_it_goes_away(is_absorbed):
    torch = pytest.importorskip("torch")
    last = torch.nn.Softmax(-1) if is_absorbed else torch.nn.Identity()
    model = torch.nn.Sequential(torch.nn.Threshold(0, -np.inf), last)
    with optap.tap(model) as tap:
        tap.attach(watch := optap.NonFiniteWatch())
        model(torch.tensor([1.0, -1.0]))
    assert (watch.finding and watch.finding.tensor.operator_type) == (None if is_absorbed else "Threshold")
