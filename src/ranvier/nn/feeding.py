"""Matching what the caller gives to a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ranvier import ops
from ranvier.core.dtypes import DType
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.nn.plan import Plan
from ranvier.nn.scope import cast_floats


def by_name(plan: Plan, x: Any) -> dict[str, Any]:
    """The arrays or specs in `x` by input name, without the absent ones."""
    inputs = plan.inputs
    required = [name for name, layer in inputs.items() if not layer.optional]
    if isinstance(x, Mapping):
        given = {name: v for name, v in x.items() if v is not None and name not in plan.spare}
    elif x is None:
        given = {}
    elif len(required or inputs) == 1:
        given = {next(iter(required or inputs)): x}
    else:
        raise ArgumentError(
            f"This model has the inputs {list(inputs)}, so it takes a dict with those keys, "
            f"not a {type(x).__name__}."
        )
    missing = [name for name in required if name not in given]
    unknown = [name for name in given if name not in inputs]
    if missing or unknown:
        faults = [
            f"{what}: {names}"
            for what, names in (("missing", missing), ("unknown", unknown))
            if names
        ]
        raise ArgumentError(f"This model has the inputs {list(inputs)}; {'; '.join(faults)}.")
    return {name: as_array(value, name) for name, value in given.items()}


def bind_inputs(plan: Plan, x: Any, dtype: DType) -> dict[str, Tensor]:
    """The tensors in `x` by input name, with their shapes checked and their floats in `dtype`."""
    inputs = plan.inputs
    bound = {}
    for name, value in by_name(plan, x).items():
        inputs[name].check(tuple(value.shape))
        bound[name] = cast_floats(ops.asarray(value), dtype)
    return bound


def as_array(value: Any, name: str) -> Tensor | Spec | np.ndarray[Any, Any]:
    """One input as a tensor, spec or NumPy array. Python floats keep their precision."""
    if isinstance(value, Tensor | Spec):
        return value
    if isinstance(value, tuple | list) and any(isinstance(item, Tensor) for item in value):
        return ops.asarray(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ShapeError(
            f"Input {name!r} is not one array: its rows differ in shape. Pad them to one length; "
            "and give a model its input alone, without the targets."
        ) from error
    if array.dtype.hasobject and _has_numeric_columns(value):
        array = array.astype(np.float64)
    if array.dtype.kind in "OSUMm":
        raise DTypeError(
            f"Input {name!r} must be an array of numbers, but this {type(value).__name__} holds "
            f"{array.dtype}. Convert it first. For a shape alone, init takes an rv.Spec."
        )
    return array


def _has_numeric_columns(frame: Any) -> bool:
    """Whether this is a pandas frame of numbers and booleans, a mix that NumPy reads as objects."""
    kinds = list(frame.dtypes) if hasattr(frame, "columns") else [None]
    return all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in kinds)
