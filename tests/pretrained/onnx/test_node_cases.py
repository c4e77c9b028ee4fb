"""ONNX's own cases for each operator: every one is right, or is refused with an `rv.Error`."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import ranvier as rv
from ranvier.pretrained.onnx import rules
from ranvier.pretrained.onnx.graph import every_node

LEAST_RIGHT = 1590
LEAST_OPERATORS = 150
# These expect what LogSoftmax gives, but their graphs are `log(sum(exp(x)))`, which rounds it to 0.
# They are held to what ONNX's own evaluator makes of the graphs.
NOT_THEIR_GRAPHS = r"test_logsoftmax_small_log_probability_.*_expanded.*"


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # ONNX's generators overflow on purpose.
        return collect_testcases()


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def imported(model, inputs, path):
    """The model, with the inputs that shapes are made from turned into initializers."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    while True:
        path.write_bytes(model.SerializeToString())
        try:
            return rv.pretrained.from_onnx(path)
        except rv.Error as error:
            name = next((n for n in inputs if f"values of the input {n!r}" in str(error)), None)
            if name is None:
                raise
            model.graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop(name), name))


def operators_if_right(case, path):
    ((given, expected), *_), graph = case.data_sets, case.model.graph
    inputs = {x.name: as_array(value) for x, value in zip(graph.input, given, strict=False)}
    inputs = {name: np.asarray(x) if np.isscalar(x) else x for name, x in inputs.items()}
    if re.fullmatch(NOT_THEIR_GRAPHS, case.name):
        expected = ReferenceEvaluator(case.model).run(None, inputs)
    model, weights = imported(case.model, inputs, path)
    found = model.build()[1](weights, inputs)
    found = list(found.values()) if isinstance(found, dict) else [found]
    for ours, theirs in zip(map(np.asarray, found), map(as_array, expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs)
        else:
            # As in ONNX's own runner, bfloat16 gets two of its steps.
            rtol = max(case.rtol, 2**-6) if ours.dtype == rv.bfloat16 else case.rtol
            np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol, case.atol)
    return {node["operator"] for node in every_node(model.layers["onnx"].graph)}


def test_every_case_is_right_or_refused(cases, tmp_path):
    right, wrong, operators = [], {}, set()
    for case in cases:
        try:
            operators |= operators_if_right(case, tmp_path / "case.onnx")
            right.append(case.name)
        except rv.Error:
            pass
        except Exception as error:
            wrong[case.name] = error
    assert wrong == {}
    assert len(right) >= LEAST_RIGHT
    assert len(operators) >= LEAST_OPERATORS
    # The cases of these have sequences as inputs or outputs, so `test_graphs.py` has its own.
    assert {name for name in rules.RULES.keys() - operators if "Sequence" not in name} == {"Loop"}
