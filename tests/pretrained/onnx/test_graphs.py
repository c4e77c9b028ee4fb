"""Graphs of several nodes, against ONNX Runtime: layouts, shapes, older opsets and control flow."""

import numpy as np
import onnx
import onnxruntime
import pytest

import ranvier as rv

# It makes `c`, which is held channels-last.
CONV = "c = Conv <pads = [1, 1, 1, 1]> (x, k)"
INTS = "int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] second = {1}"

GRAPHS = {
    "bias by channel": (13, "float[4,1,1] b = {1,2,3,4}", "y = Add (b, c)"),
    "bias by column": (13, "float[6] b = {1,2,3,4,5,6}", "y = Mul (c, b)"),
    "more axes": (13, "float[2,1,1,1,1] b = {1,2}", "y = Add (c, b)"),
    "both layouts": (13, "", "t = Transpose <perm = [0,1,2,3]> (c) y = Sub (t, c)"),
    "powers": (13, "float[4,1,1] p = {1,2,3,0}, float h = {2}", "s = Pow (c, h) y = Pow (s, p)"),
    "concat": (13, "", "t = Concat <axis = -3> (c, x) y = Concat <axis = 3> (t, t)"),
    "split": (11, "", "a, b = Split <axis = 1, split = [1, 3]> (c) y = Mul (a, b)"),
    "slice": (9, "", "y = Slice <axes = [1, 3], starts = [1, -4], ends = [3, 99]> (c)"),
    "pad": (10, "", "y = Pad <pads = [0,1,2,-1, 0,0,0,3], value = 2.0> (c)"),
    "clip": (10, "", "y = Clip <min = -0.5, max = 0.25> (c)"),
    "mean": (13, "", "y = ReduceMean <axes = [2], keepdims = 0> (c)"),
    "kept sum": (11, "", "s = ReduceSum <axes = [1]> (c) y = Add (s, c)"),
    "softmax": (13, "", "y = Softmax <axis = 1> (c)"),
    "old softmax": (11, "", "y = Softmax <axis = 2> (c)"),
    "squeeze": (11, "", "g = GlobalMaxPool (c) y = Squeeze <axes = [2, 3]> (g)"),
    "squeeze of no axes": (
        13,
        "int64[0] none = {}",
        "g = GlobalMaxPool (c) y = Squeeze (g, none)",
    ),
    "backwards with no end": (
        13,
        f"{INTS}, int64[1] back = {{-1}}, int64[1] end = {{{2**63 - 1}}}",
        "y = Slice (c, back, end, second, back)",
    ),
    "a row with no steps": (
        13,
        "int64[3] s = {-1,2,1}, float[1,1,1] w = {0.5}, int32[2] n = {0,2}, float[1,2,1] h = {1,2}",
        'r = Reshape (c, s) o, y = RNN <hidden_size = 1> (r, w, w, "", n, h)',
    ),
    "top": (9, "", "y, i = TopK <k = 2> (c)"),
    "upsample": (7, "", "y = Upsample <scales = [1.0, 1.0, 2.0, 1.5]> (c)"),
    "old resize": (10, "float[4] s = {1,1,2,1.5}", 'y = Resize <mode = "linear"> (c, s)'),
    "resize": (13, "float[4] s = {1,1,1.4,0.7}", 'y = Resize <mode = "cubic"> (c, "", s)'),
    "transposed": (
        13,
        "",
        "y = ConvTranspose <strides = [2,3], pads = [1,0,2,1], output_padding = [1,2], group = 2>"
        "(c, k)",
    ),
    "ceiling": (
        13,
        "",
        "y = AveragePool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1], ceil_mode = 1,"
        "count_include_pad = 1> (c)",
    ),
    "shapes": (
        13,
        f"{INTS}, int64[1] rest = {{-1}}",
        "s = Shape (c) n = Gather (s, zero) u = Unsqueeze (n, first)"
        "t = Concat <axis = 0> (u, rest) y = Reshape (c, t)",
    ),
    "branch on a shape": (
        13,
        INTS,
        "s = Shape (c) n = Gather (s, zero) e = Equal (n, one) y = If (e) <"
        "then_branch = a () => (p) {p = Squeeze (c, first)},"
        "else_branch = b () => (q) {q = Neg (c)}>",
    ),
    "branch on data": (
        13,
        "float z = {0}",
        "m = ReduceMean <keepdims = 0> (c) e = Less (m, z) y = If (e) <"
        "then_branch = a () => (p) {p = Relu (c)}, else_branch = b () => (q) {q = Neg (c)}>",
    ),
    "counted loop": (
        13,
        f"{INTS}, bool yes = {{1}}",
        "s = Shape (c) n = Gather (s, zero) last, y = Loop (n, yes, c)"
        "<body = b (int64 i, bool g, v)"
        "=> (h, w, o) {h = Identity (g) w = Add (v, c) o = Gather (w, i)}>",
    ),
    "open loop": (
        13,
        "float most = {99}, bool yes = {1}",
        'y = Loop ("", yes, c) <body = b (int64 i, bool g, v) => (h, w) {w = Add (v, v) '
        "m = ReduceMax <keepdims = 0> (w) h = Less (m, most)}>",
    ),
    "sequences": (
        13,
        INTS,
        "s = SplitToSequence <axis = 1, keepdims = 0> (c) n = SequenceLength (s) l = Sub (n, one)"
        "a = SequenceAt (s, l) t = SequenceErase (s, zero) u = SequenceInsert (t, a, one)"
        "y = ConcatFromSequence <axis = -1, new_axis = 1> (u)",
    ),
    "made sequences": (
        13,
        INTS,
        "e = SequenceEmpty () s = SequenceConstruct (c, x) a = SequenceAt (s, one)"
        "t = SequenceInsert (e, a) y = ConcatFromSequence <axis = 1> (t)",
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_matches_onnx_runtime_at_any_size(name, tmp_path):
    opset, constants, nodes = GRAPHS[name]
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : {opset}]> g (float[N,3,H,6] x) => (y) <{constants}>'
        f"{{{CONV} {nodes}}}"
    )
    rng, path = np.random.default_rng(0), tmp_path / "model.onnx"
    kernel = rng.normal(0, 0.2, (4, 3, 3, 3)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(kernel, "k"))
    onnx.save(model, path)
    rv.nn.save(tmp_path / "saved", *rv.pretrained.from_onnx(path))
    ours, weights = rv.nn.load(tmp_path / "saved")
    session = onnxruntime.InferenceSession(path)
    for shape in [(1, 3, 5, 6), (3, 3, 10, 6)]:
        x = rng.normal(size=shape).astype(np.float32)
        (expected,) = session.run(None, {"x": x})
        np.testing.assert_allclose(ours.predict(weights, x), expected, 1e-4, 1e-5, strict=True)
