"""Showing a layer's values to a user's function, from compiled code too."""

from __future__ import annotations

from typing import Any

from ranvier import transforms
from ranvier.core import dtypes, tree
from ranvier.nn.nodes import Hook
from ranvier.transforms.debug import callback

OCCASIONS = ("initial", "forward", "backward")


def watch(hook: Hook, output: Any) -> Any:
    """A layer's `output`, set up to call `hook` with its value or its gradient."""
    if hook.on == "forward":
        callback(hook.function, output)
    if hook.on != "backward" or not any(dtypes.is_inexact(x.dtype) for x in tree.leaves(output)):
        return output

    def backward(_: None, gradient: Any) -> tuple[Any]:
        callback(hook.function, gradient)
        return (gradient,)

    # The result is a new tensor with no logits on record. So a loss starts from it, and the
    # gradient does pass the hook.
    tap = transforms.custom_vjp(lambda value: value)
    tap.defvjp(lambda value: (value, None), backward)
    return tap(output)
