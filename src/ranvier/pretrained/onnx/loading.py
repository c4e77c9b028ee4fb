"""An ONNX file as a model and its weights."""

from collections import Counter
from collections.abc import Mapping

from ranvier.core import conversion, dtypes, lazy
from ranvier.core.errors import MissingExtraError, UnsupportedError
from ranvier.nn import Model, Weights
from ranvier.nn.graph.plan import Plan, PlanStep
from ranvier.nn.graph.structure import InputLayer
from ranvier.nn.model import from_plan
from ranvier.pretrained.onnx import rules
from ranvier.pretrained.onnx.folding import needed_early
from ranvier.pretrained.onnx.graph import every_node, label
from ranvier.pretrained.onnx.layer import OnnxGraph
from ranvier.pretrained.onnx.weights import described, split
from ranvier.storage.errors import StrPath


def from_onnx(path: StrPath) -> tuple[Model, Weights]:
    """The `(model, weights)` of an ONNX file (extra `onnx`), to predict with, train or save.

    Inputs keep their names and layout, and take any size that the file allows. `predict` gives one
    array, or a dict by output name. The model is one layer, "onnx", whose parameters are the file's
    floating initializers and whose buffers are its batch norms' statistics. An operator, attribute
    or opset that Ranvier does not have is an error that names it.

    >>> original, x = nn.Input("x") >> nn.Dense(2), np.ones((1, 3), np.float32)
    >>> rv.export.to_onnx("model.onnx", original, original.init(x), x)
    >>> model, weights = rv.pretrained.from_onnx("model.onnx")
    >>> model.predict(weights, np.ones((5, 3))).shape
    (5, 2)
    """
    try:
        with lazy.importing():
            from ranvier.pretrained.onnx.reading import read
    except ImportError as error:
        raise MissingExtraError.of("pretrained.from_onnx", "onnx") from error
    graph, opset, inputs, initializers = read(path)
    rules.check(list(every_node(graph)), opset)
    fixed = needed_early(graph, opset, (rules.Known,))
    for name in inputs:
        if name in fixed:
            raise UnsupportedError(
                f"The shape or settings of {label(fixed[name])} depend on the values of the input "
                f"{name!r}, and Ranvier needs them before it has any data. Export the model with "
                "them fixed, or made from the inputs' shapes."
            )
    graph, params, buffers = split(graph, initializers, fixed)
    types = [(x.dtype.name, None if x.shape is None else len(x.shape)) for x in inputs.values()]
    layer = OnnxGraph(graph, opset, types, described(params), described(buffers), name="onnx")
    steps = _input_steps({name: x.shape for name, x in inputs.items()})
    steps.append(PlanStep(layer, "onnx", tuple(range(len(steps))), ()))

    # Half types are too coarse to train in. The layer casts each weight back to the file's type.
    found = {x.dtype for group in (inputs, params, buffers) for x in group.values()}
    dtype = dtypes.float64 if dtypes.float64 in found else dtypes.float32
    groups = [
        {table[value][0]: conversion.from_array(arrays.pop(value).astype(dtype)) for value in table}
        for arrays, table in ((params, layer.params), (buffers, layer.buffers))
    ]
    trained, kept = ({"onnx": group} if group else {} for group in groups)
    return from_plan(Plan(tuple(steps))), Weights(trained, kept, (), dtype)


def _input_steps(shapes: Mapping[str, tuple[int | None, ...] | None]) -> list[PlanStep]:
    """An input such as "gpu_0/data" is a layer "data" at that path, if that is a path at all."""
    endings = Counter(name.rpartition("/")[2] for name in shapes)
    steps = []
    for name, shape in shapes.items():
        parts = name.split("/")
        path = name if all(parts) and endings[parts[-1]] == 1 else ".".join(parts)
        steps.append(PlanStep(InputLayer(shape, name=path.rpartition("/")[2]), path, (), ()))
    return steps
