"""Matching what the caller gives to a model's inputs, and checking its weights and key."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ranvier import ops
from ranvier.core import dtypes, intake, tree
from ranvier.core.columns import Columns, listed, require_distinct
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.core.ragged import Padded, Ragged, require_steps
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.core.tracing import Tracer
from ranvier.nn.graph.plan import Plan
from ranvier.nn.names import NO_NAMES, Names
from ranvier.nn.weights import Weights

_PLAIN = frozenset({np.ndarray, Tensor, Tracer, Spec, Padded, Ragged})
_BARE = _PLAIN | {list}


def by_name(plan: Plan, x: Any, names: Names = NO_NAMES) -> dict[str, Any]:
    """The arrays, tensors, specs or sequences in `x` by input name, with columns matched."""
    given, encoders = _assigned(plan, x), encoders_of(plan)
    if any(map(_may_have_names, given.values())):
        intake.require_paired_rows({_where(name): value for name, value in given.items()})
        for name, wanted in wanted_columns(plan, names).items():
            if name in given and name not in encoders:
                given[name] = intake.select(given[name], wanted, _where(name))
    for name in encoders.keys() & given.keys():
        given[name] = encoders[name](given[name], _where(name))
    return {name: _as_input(value, name) for name, value in given.items()}


def bind_inputs(plan: Plan, x: Any, names: Names = NO_NAMES) -> dict[str, Tensor | Padded]:
    """The tensors in `x` by input name, with their columns matched and their shapes checked."""
    inputs, encoders = plan.inputs, encoders_of(plan)
    bound: dict[str, Tensor | Padded] = {}
    for name, value in by_name(plan, x, names).items():
        if name not in encoders:  # A declared shape is that of the raw table.
            inputs[name].check(tuple(value.shape))
        value = value.padded() if isinstance(value, Ragged) else value
        bound[name] = _checked(value, name) if isinstance(value, Padded) else ops.asarray(value)
    return bound


def specs_of(plan: Plan, example: Any) -> dict[str, Spec]:
    """The type of each input in `example`. Sequences count as padded to the longest."""
    specs = {}
    for name, value in by_name(plan, example).items():
        dtype = (value.values if isinstance(value, Padded | Ragged) else value).dtype
        specs[name] = Spec(value.shape, dtype if dtype.isnative else dtype.newbyteorder())
    return specs


def checked_weights(weights: object) -> Weights:
    """The weights that a pass was given."""
    if not isinstance(weights, Weights):
        raise DTypeError(
            f"A model takes its Weights first, then the input, but got a {type(weights).__name__}. "
            "Make weights with model.init(example), and change them with weights.merge(...)."
        )
    return weights


def checked_key(key: object) -> Tensor:
    """The random key that a training pass was given."""
    if getattr(key, "shape", None) != (2,) or getattr(key, "dtype", None) != np.uint32:
        raise ArgumentError(f"Expected a key such as rv.random.key(0), but got {key!r}.")
    return ops.asarray(key)


def given_lists(plan: Plan, x: Any) -> list[list[Any]]:
    """The inputs in `x` that are lists of examples."""
    return [value for value in _assigned(plan, x).values() if type(value) is list and value]


def names_for(plan: Plan, example: Any) -> Names:
    """The names of weights that are made for `example`."""
    found = {}
    wanted = wanted_columns(plan, NO_NAMES)
    for name, value in _assigned(plan, example).items():
        first = value[0] if intake.is_list_of_frames(value) else value
        if name not in wanted and (columns := intake.columns_of(first)):
            require_distinct(columns, columns, _where(name))
            found[name] = columns
    return NO_NAMES.filled(inputs=wanted_columns(plan, NO_NAMES.filled(inputs=found)))


def wanted_columns(plan: Plan, names: Names) -> dict[str, Columns]:
    """By input: the columns of the weights, or else those of a layer that was made from a frame."""
    wanted = dict(names.inputs)
    expecting = [
        (step, own) for step in plan.steps if (own := getattr(step.layer, "input_columns", None))
    ]
    for step, own in expecting:
        if (source := plan.steps[step.inputs[0]].path) in plan.inputs:
            wanted.setdefault(source, own)
    for step, own in expecting:
        for name, columns in wanted.items():
            is_direct = plan.steps[step.inputs[0]].path == name
            if columns != own and (is_direct or set(columns) == set(own)):
                raise ArgumentError(
                    f"Layer {step.path!r} was made from the columns {listed(own)}, but "
                    f"{_where(name)} has {listed(columns)}. Make it from the same columns in the "
                    "same order, or from an array if a layer before it moves them."
                )
    return wanted


def encoders_of(plan: Plan) -> dict[str, Callable[[Any, str], Any]]:
    """By input that takes a raw table: the `encode_input(value, where)` of the layer after it."""
    encoders = {}
    for step in plan.steps:
        encode = getattr(step.layer, "encode_input", None)
        if encode is None or (source := plan.steps[step.inputs[0]].path) not in plan.inputs:
            continue
        for other in plan.steps:
            if step.inputs[0] in other.sources and other.layer is not step.layer:
                raise ArgumentError(
                    f"Layer {step.path!r} reads {_where(source)} as a raw table, so {other.path!r} "
                    "cannot take it too. Branch after the first, or give the other its own Input."
                )
        encoders[source] = encode
    return encoders


def _is_bare_table(plan: Plan, x: Mapping[Any, Any]) -> bool:
    """Whether the dict `x` holds the columns of the model's one input, rather than its inputs."""
    sole = sole_input(plan)
    if sole not in encoders_of(plan):
        return False
    if sole not in x or sole not in wanted_columns(plan, NO_NAMES)[sole]:
        return sole not in x
    own = x[sole]  # A column has the input's name.
    first = own[0] if type(own) is list and own else None
    is_table = isinstance(own, Mapping) or isinstance(first, Mapping | list)
    return not is_table and len(getattr(own, "shape", ())) < 2


def sole_input(plan: Plan) -> str | None:
    """The input that takes an array which is given outside a dict."""
    inputs = plan.inputs
    names = [name for name, layer in inputs.items() if not layer.optional] or [*inputs]
    return names[0] if len(names) == 1 else None


def _assigned(plan: Plan, x: Any) -> dict[str, Any]:
    """The parts of `x` by input name, without the absent ones."""
    inputs = plan.inputs
    if len(inputs) == 1 and type(x) in _BARE:
        return dict.fromkeys(inputs, x)
    if isinstance(x, Mapping) and not _is_bare_table(plan, x):
        given = {name: v for name, v in x.items() if v is not None and name not in plan.spare}
    elif x is None:
        given = {}
    elif (sole := sole_input(plan)) is not None:
        given = {sole: x}
    else:
        raise ArgumentError(
            f"This model has the inputs {list(inputs)}, so it takes a dict with those keys, "
            f"not a {type(x).__name__}."
        )
    if given.keys() == inputs.keys():
        return given
    missing = [name for name, layer in inputs.items() if not layer.optional and name not in given]
    unknown = [name for name in given if name not in inputs]
    if missing or unknown:
        faults = [
            f"{what}: {names}"
            for what, names in (("missing", missing), ("unknown", unknown))
            if names
        ]
        raise ArgumentError(f"This model has the inputs {list(inputs)}; {'; '.join(faults)}.")
    return given


def _may_have_names(value: object) -> bool:
    return intake.is_list_of_frames(value) if type(value) is list else type(value) not in _PLAIN


def _checked(batch: Padded, name: str) -> Padded:
    values, mask = ops.asarray(batch.values), ops.asarray(batch.mask)
    if mask.dtype != dtypes.bool_ or mask.ndim != 2 or mask.shape != values.shape[:2]:
        raise ShapeError(
            f"The mask of a Padded is booleans of shape (batch, steps), but {_where(name)} has "
            f"values of {values.spec} and a mask of {mask.spec}."
        )
    return Padded(values, mask, tree.map(ops.asarray, batch.examples))


def _as_input(value: Any, name: str) -> Any:
    if type(value) is not list:
        return _as_array(value, name)
    try:
        array = _as_array(value, name)
    except ShapeError:
        return Ragged.read(value, _where(name))
    if array.shape[1:2] == (0,):
        require_steps(array[:1], [0], _where(name))
    return array


def _as_array(value: Any, name: str) -> Any:
    """Python's floats keep their precision here, since the model's dtype may be float64."""
    if isinstance(value, (Tensor, Spec, Padded, Ragged)):
        return value
    if isinstance(value, tuple | list) and any(isinstance(item, Tensor) for item in value):
        return ops.asarray(value)
    try:
        return intake.read(value, _where(name), finite=True)
    except (ShapeError, DTypeError) as error:
        if isinstance(value, tuple):
            error.add_note(
                "A model takes its input without the targets, and init a shape as rv.Spec."
            )
        raise


def _where(name: str) -> str:
    return f"input {name!r}"
