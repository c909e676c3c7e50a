"""Cutting the weights out of an ONNX file's bytes, against the same done with protobuf."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from runtime.model.onnx_reader import stored_tensors
from runtime.model.onnx_weights import without_weights


def model_with_weights_everywhere():
    def large(name):
        return numpy_helper.from_array(np.arange(40_000, dtype=np.float32), name)

    constant = helper.make_node("Constant", [], ["c"], value=large("in a node"), doc_string="é" * 2000)
    branch = helper.make_graph([constant], "branch", [], [], [large("in a branch")])
    nodes = [
        helper.make_node("If", ["x"], ["y"], then_branch=branch, else_branch=branch),
        helper.make_node("LeakyRelu", ["y"], ["z"], alpha=0.1),
    ]
    weights = [
        large("raw"),
        helper.make_tensor("floats", TensorProto.FLOAT, [1000], range(1000)),
        helper.make_tensor("integers", TensorProto.INT64, [1000], range(-1000, 0)),
        numpy_helper.from_array(np.array([1, -1]), "shape"),
    ]
    return helper.make_model(helper.make_graph(nodes, "main", [], [], weights), model_version=-1)


def test_only_the_numbers_of_large_tensors_go():
    model = model_with_weights_everywhere()
    shortened = without_weights(model.SerializeToString())
    for tensor in stored_tensors(model.graph):
        for field in ("raw_data", "float_data", "int64_data") if tensor.name != "shape" else ():
            tensor.ClearField(field)
    assert onnx.load_model_from_string(shortened) == model


@pytest.mark.parametrize("end", [1, 4, 5000, 400_000, -1])
def test_a_file_that_is_cut_short_is_refused(end):
    with pytest.raises(ValueError, match="cut short"):
        without_weights(model_with_weights_everywhere().SerializeToString()[:end])
