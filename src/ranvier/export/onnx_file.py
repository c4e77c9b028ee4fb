"""Writing a model as an ONNX file."""

from collections.abc import Iterable
from typing import Any

from ranvier import storage
from ranvier.core import lazy
from ranvier.core.errors import DTypeError, MissingExtraError, UnsupportedError
from ranvier.export.tracing.inference import Inference
from ranvier.nn import Model, Weights
from ranvier.nn.graph.feeding import by_name
from ranvier.nn.paths import abridge
from ranvier.nn.weights import quantized_paths
from ranvier.storage.errors import StrPath


def to_onnx(
    path: StrPath,
    model: Model,
    weights: Weights,
    example: Any,
    *,
    batched: Iterable[str] | None = None,
    sequences: Iterable[str] = (),
) -> None:
    """Write the model's inference, with its weights, as an ONNX file (extra `onnx`).

    `example` is what `predict` would take, or specs. Inputs keep their names, dtypes and layout.
    Their first axis is dynamic, and the others have the example's sizes. If only some inputs have
    the batch axis, name those in `batched`; with `batched=()` that axis is fixed. One output is
    named "output", and a dict's are named by their keys. Users' layers export like any other.

    A ragged input `x` has a dynamic length too, and a boolean input `x_mask`. An output that keeps
    its steps comes with `output_mask`. To give arrays a dynamic length, name them in `sequences`.

    >>> import onnxruntime
    >>> model = nn.Input("x") >> nn.Dense(2, "softmax")
    >>> example = np.zeros((1, 3), np.float32)
    >>> rv.export.to_onnx("model.onnx", model, model.init(example), example)
    >>> session = onnxruntime.InferenceSession("model.onnx")
    >>> session.run(["output"], {"x": np.zeros((5, 3), np.float32)})[0].shape
    (5, 2)
    """
    try:
        with lazy.importing():
            from ranvier.export.writing.assembly import assemble
    except ImportError as error:
        raise MissingExtraError.of("export.to_onnx", "onnx") from error
    if not (isinstance(model, Model) and isinstance(weights, Weights)):
        given = ", ".join(type(value).__name__ for value in (path, model, weights))
        raise DTypeError(f"to_onnx takes (path, model, weights, example), not ({given}, ...).")
    if quantized := quantized_paths(weights):
        raise UnsupportedError(
            f"ONNX has no form for the products of quantized weights: {abridge(quantized)}. Export "
            "the weights from before nn.quantize, and quantize the file with the runtime's tools."
        )
    inputs = by_name(model.plan, example, weights.names)
    inference = Inference(model, weights, inputs, batched, sequences)
    storage.write_atomically(path, assemble(inference).SerializeToString())
