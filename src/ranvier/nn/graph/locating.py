"""Saying in an error which layer it came from, and what that layer was given."""

from typing import Any

from ranvier.core import tree
from ranvier.core.errors import Error
from ranvier.nn.layer import Layer


def describe_inputs(inputs: Any) -> str:
    """The shapes in a tree of inputs, as a phrase."""
    shapes = [str(value.shape) for value in tree.leaves(inputs) if hasattr(value, "shape")]
    if len(shapes) == 1:
        return f"an input of shape {shapes[0]}"
    return f"inputs of shapes {', '.join(shapes)}" if shapes else "no input"


def locate(error: Exception, path: str, layer: Layer, inputs: Any, debug: bool) -> None:
    """Name the innermost layer that an error came from."""
    if vars(error).setdefault("layer", path) != path:
        return
    place = f"In layer {path!r} ({type(layer).__name__}), with {describe_inputs(inputs)}"
    if debug and "_origin" in vars(layer):
        place += ", made at {}:{}".format(*vars(layer)["_origin"])
    if isinstance(error, Error) and len(error.args) == 1:
        error.args = (f"{place}: {error.args[0]}",)
    else:
        error.add_note(f"{place}.")
