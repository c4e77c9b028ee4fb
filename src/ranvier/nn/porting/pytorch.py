"""Bringing in weights that have other names, or PyTorch's order of axes."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ranvier.core import dtypes
from ranvier.core.dtypes import DTypeLike
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError, unknown_name
from ranvier.nn import layers
from ranvier.nn.layer import Layer
from ranvier.nn.model import Model
from ranvier.nn.paths import by_path
from ranvier.nn.porting.feature_order import NORMS, feature_orders
from ranvier.nn.weights import Faults, Weights

Arrays: TypeAlias = dict[str, NDArray[Any]]

_NORM_NAMES = {"weight": "scale", "running_mean": "mean", "running_var": "variance"}
# What attention's separate projections are called in PyTorch's models.
_PROJECTIONS = {
    "query": ("query", "q_proj", "q_lin", "wq", "q"),
    "key": ("key", "k_proj", "k_lin", "wk", "k"),
    "value": ("value", "v_proj", "v_lin", "wv", "v"),
    "output": ("output", "out_proj", "o_proj", "out_lin", "wo", "o"),
}
_RECURRENT = (layers.LSTM, layers.GRU)


def rename_paths(tensors: Mapping[str, Any], renames: Mapping[str, str | None]) -> dict[str, Any]:
    """Nested or flat `tensors` as one flat dict, with the starts of their paths replaced.

    A start is whole segments, parted by `/` or `.`, and the longest that matches is used. None
    drops the tensors. A start that matches nothing is an error.

    >>> nn.rename_paths({"fc.weight": 1, "aux.weight": 2}, {"fc": "head", "aux": None})
    {'head.weight': 1}
    """
    starts = sorted(renames, key=len, reverse=True)
    renamed: dict[str, Any] = {}
    used = set()
    for path, value in by_path(tensors).items():
        start = next((s for s in starts if _starts(path, s)), None)
        if start is not None:
            used.add(start)
            if (replacement := renames[start]) is None:
                continue
            rest = path[len(start) :]
            path = replacement + rest if replacement else rest[1:]
        if path in renamed:
            raise ArgumentError(f"After renaming, two tensors would have the path {path!r}.")
        renamed[path] = value
    if unused := [start for start in renames if start not in used]:
        tops = sorted({_dotted(path).partition(".")[0] for path in by_path(tensors)})
        raise ArgumentError(f"No path starts with {unused}. The paths start with {tops}.")
    return renamed


def from_pytorch(
    model: Model,
    state: Mapping[str, Any],
    example: Any,
    *,
    fresh: str | Sequence[str] = (),
    partial: bool = False,
    seed: int = 0,
    dtype: DTypeLike = dtypes.float32,
) -> Weights:
    """The weights of `model` for inputs like `example`, from a PyTorch state dict.

    The module `a.b` fills the layer named `a/b` or `a.b`; `rename_paths` bridges other names.
    Kernels, gates and attention's projections are put in Ranvier's order, and so are the layers
    that read flattened feature maps or whose output is reshaped into them. The projections may be
    packed, or be linear modules with names such as `query` or `q_proj`. Any missing, extra or
    misshapen tensor is an error. The layers or blocks named in `fresh`, such as a new head, keep
    their initial values, drawn from `seed`. With `partial`, so does everything that does not fit.

    >>> model = nn.Input("x") >> nn.Dense(1, name="fc")
    >>> state = {"fc.weight": np.array([[1.0, 2.0]]), "fc.bias": np.zeros(1)}
    >>> nn.from_pytorch(model, state, np.zeros((1, 2))).params["fc"]["kernel"].tolist()
    [[1.0], [2.0]]
    """
    if not isinstance(state, Mapping):
        raise DTypeError(
            f"from_pytorch takes a dict of tensors, not a {type(state).__name__}. Pass "
            "module.state_dict(), or rv.load(path) for a safetensors file."
        )
    weights = model.init(example, seed, dtype)
    names = [fresh] if isinstance(fresh, str) else fresh
    for name in names:
        if not any(_starts(path, name) for path in model.layers):
            raise unknown_name("layer", name, model.layers)

    def to_load(tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {p: x for p, x in by_path(tensors).items() if not any(_starts(p, n) for n in names)}

    current = {"params": to_load(weights.params), "buffers": to_load(weights.buffers)}
    found: dict[str, Arrays] = {"params": {}, "buffers": {}}
    faults = Faults()
    for path, value in _convert_all(model, to_load(state)).items():
        group = "buffers" if path in current["buffers"] else "params"
        if path not in current[group]:
            faults.extra[path] = value.shape
        elif value.shape != current[group][path].shape:
            faults.misshapen[path] = (value.shape, current[group][path].shape, "")
        else:
            found[group][path] = value
    for group, tensors in current.items():
        absent = tensors.keys() - found[group].keys() - faults.misshapen.keys()
        faults.missing.update({path: tensors[path].shape for path in sorted(absent)})
    if faults and not (partial and found["params"]):
        raise faults.error(
            "PyTorch's tensors do not fit this model. Match their names with nn.rename_paths, and "
            "name the layers that are new in fresh=."
        )
    orders = feature_orders(model, example, found["params"].keys() | found["buffers"].keys())
    for arrays in found.values():
        for path in arrays:
            for axis, order in orders.get(path, {}).items():
                arrays[path] = arrays[path].take(order, axis)
    return weights.merge(params=found["params"], buffers=found["buffers"])


def _convert_all(model: Model, state: Mapping[str, Any]) -> Arrays:
    """The state under Ranvier's paths. A tensor that belongs to no layer keeps its name."""
    by_name = model.layers
    paths = {_dotted(path): path for path in by_name}
    owned: dict[str, Arrays] = collections.defaultdict(dict)
    converted: Arrays = {}
    for key, value in by_path(state).items():
        owner = name = _dotted(key)
        while owner and owner not in paths:
            owner = owner.rpartition(".")[0]
        if owner and owner != name:
            owned[paths[owner]][name[len(owner) + 1 :]] = _to_array(value)
        else:
            converted[key] = _to_array(value)
    for path, arrays in owned.items():
        layer = by_name[path]
        try:
            own = _convert(layer, arrays)
        except (ValueError, IndexError) as error:
            shapes = {name: array.shape for name, array in arrays.items()}
            raise ShapeError(f"{shapes} are not the tensors of {layer} at {path!r}.") from error
        converted.update({f"{path}/{name}": array for name, array in own.items()})
    return converted


def _convert(layer: Layer, arrays: Arrays) -> Arrays:
    """One module's tensors under the layer's names. Unknown ones pass through unchanged."""
    if isinstance(layer, NORMS):
        arrays.pop("num_batches_tracked", None)
        return {_NORM_NAMES.get(name, name): array for name, array in arrays.items()}
    if isinstance(layer, _RECURRENT):
        return _recurrent(layer, arrays, "_l0") | arrays
    if isinstance(layer, layers.Bidirectional):
        sides = {"forward": "_l0", "backward": "_l0_reverse"}
        both = {side: _recurrent(layer.layer, arrays, suffix) for side, suffix in sides.items()}
        return by_path(both) | arrays
    if isinstance(layer, layers.MultiHeadAttention):
        return _attention(arrays) | arrays
    if "weight" in arrays and (kernel := _kernel(layer, arrays["weight"])) is not None:
        del arrays["weight"]
        arrays["kernel"] = kernel
    return arrays


def _kernel(layer: Layer, weight: NDArray[Any]) -> NDArray[Any] | None:
    if isinstance(layer, layers.Embedding | layers.PositionEmbedding):
        return weight
    if isinstance(layer, layers.Dense | layers.Bilinear):
        return np.moveaxis(weight, 0, -1)
    if isinstance(layer, layers.Conv):
        return np.moveaxis(weight, (0, 1), (-1, -2))
    if isinstance(layer, layers.DepthwiseConv):
        grouped = np.moveaxis(weight, (0, 1), (-1, -2)).squeeze(-2)
        return grouped.reshape(*grouped.shape[:-1], -1, layer.multiplier)
    if isinstance(layer, layers.ConvTranspose):
        groups = np.split(np.moveaxis(weight, (0, 1), (-2, -1)), layer.groups, axis=-2)
        return np.concatenate(groups, axis=-1)
    return None


def _recurrent(layer: Layer, arrays: Arrays, suffix: str) -> Arrays:
    """Take the tensors of one direction out of `arrays`."""
    names = {
        "weight_ih": "kernel",
        "weight_hh": "recurrent_kernel",
        "bias_ih": "bias",
        "bias_hh": "recurrent_bias",
    }
    own = {new: arrays.pop(old + suffix) for old, new in names.items() if old + suffix in arrays}
    if isinstance(layer, layers.GRU):
        for name, array in own.items():
            reset, update, candidate = np.split(array, 3)
            own[name] = np.concatenate([update, reset, candidate])
    elif {"bias", "recurrent_bias"} <= own.keys():
        own["bias"] = own["bias"] + own.pop("recurrent_bias")
    return {name: array.T for name, array in own.items()}


def _attention(arrays: Arrays) -> Arrays:
    """Take the projections out of `arrays`."""
    roles = ("query", "key", "value")
    own: Arrays = {}
    for old, new in (("weight", "kernel"), ("bias", "bias")):
        if f"in_proj_{old}" in arrays:
            parts = np.split(arrays.pop(f"in_proj_{old}"), 3)
            own.update({f"{role}/{new}": part for role, part in zip(roles, parts, strict=True)})
        for role, modules in _PROJECTIONS.items():
            for module in modules:  # A second tensor for one role stays, to be reported as extra.
                if f"{module}.{old}" in arrays and f"{role}/{new}" not in own:
                    own[f"{role}/{new}"] = arrays.pop(f"{module}.{old}")
    for role in roles:
        if f"{role[0]}_proj_weight" in arrays:
            own[f"{role}/kernel"] = arrays.pop(f"{role[0]}_proj_weight")
    return {name: array.T for name, array in own.items()}


def _to_array(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):  # A PyTorch tensor. NumPy cannot read its bfloat16.
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    array = np.asarray(value)
    # An LSTM's two biases are added, which must not round them.
    return array.astype(np.float32) if dtypes.is_half(array.dtype) else array


def _starts(path: str, start: str) -> bool:
    return f"{_dotted(path)}.".startswith(f"{_dotted(start)}.")


def _dotted(path: str) -> str:
    return path.replace("/", ".")
