"""Between a checkpoint's tensors and a model's weights, both ways, by one table of names.

A quantized checkpoint is for Ranvier alone, and holds each tensor as it is, under its own path.
"""

from __future__ import annotations

import collections
import fnmatch
from collections.abc import Iterable, Mapping

import numpy as np

from ranvier.core import dtypes
from ranvier.core.errors import DTypeError, FormatError, printable
from ranvier.core.tensor import Tensor
from ranvier.nn.graph.execution import Need, survey
from ranvier.nn.graph.feeding import specs_of
from ranvier.nn.graph.initialization import initial_weights
from ranvier.nn.paths import by_path, nest
from ranvier.nn.weights import (
    SCALE,
    Faults,
    Weights,
    is_quantized,
    quantized_paths,
    scale_shape,
    with_scales,
)
from ranvier.pretrained.network import Network, Stored
from ranvier.storage.arrays import Array, host_tensor
from ranvier.storage.errors import quoted

_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "variance": "running_var"}
# Checkpoints that came from TensorFlow name a norm's tensors so.
_OLD_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}

#: The `quantization_config` of such a checkpoint. With no `quant_method`, transformers refuses it.
QUANTIZED = {"ranvier": "int8"}


def read_weights(
    network: Network, tensors: dict[str, Tensor], origin: str, *, new_head: bool
) -> tuple[Weights, dict[str, Tensor]]:
    """The model's weights, and the spare tensors. It empties `tensors`, to free each in turn."""
    plan = network.model.plan
    needs = survey(plan, specs_of(plan, network.example), dtypes.float32, debug=False).needs
    quantized = [path for path in needs["params"] if is_quantized(tensors, path)]
    if quantized:
        places = _quantized_places(network, needs, tensors, new_head)
    else:
        _rename(network, tensors, new_head)
        _drop_copies(network, tensors, origin)
        places = {path: _place_of(network, path) for group in needs.values() for path in group}
    fresh = {
        path
        for path, place in places.items()
        if new_head and _under(path, ["head", *network.optional * (place.name not in tensors)])
    }
    places = {path: place for path, place in places.items() if path not in fresh}
    uses = collections.Counter(place.name for place in places.values())
    spare = {}
    for name in [name for name in tensors if name not in uses]:
        if _matches(name, network.redundant):
            del tensors[name]
        elif _matches(name, network.spare):
            spare[name] = tensors.pop(name)
    _check(places, needs["params"] | needs["buffers"], tensors, origin)

    to_draw = {kind: {p: n for p, n in needs[kind].items() if p in fresh} for kind in needs}
    drawn = initial_weights(plan, to_draw, 0, dtypes.float32)
    values = by_path(drawn.params) | by_path(drawn.buffers)
    for path, place in places.items():
        uses[place.name] -= 1
        stored = tensors[place.name] if uses[place.name] else tensors.pop(place.name)
        values[path] = _in_our_order(stored, place)
    params, buffers = (nest({p: values[p] for p in needs[kind]}) for kind in ("params", "buffers"))
    fixed = with_scales(path for path in quantized if path not in fresh)
    return Weights(params, buffers, fixed), spare


def _quantized_places(
    network: Network, needs: dict[str, dict[str, Need]], tensors: dict[str, Tensor], new_head: bool
) -> dict[str, Stored]:
    """Where a quantized checkpoint has each. Its scales join `needs`, and a replaced head goes."""
    for name in list(tensors) if new_head else ():
        is_wanted = any(name.removesuffix(SCALE) in group for group in needs.values())
        if _under(name, ["head"]) or not (is_wanted or name.startswith(network.prefix)):
            del tensors[name]
    for path, (shape, init) in list(needs["params"].items()):
        if is_quantized(tensors, path):
            fitting = scale_shape(shape, tensors[path + SCALE].shape)
            needs["params"][path + SCALE] = Need(fitting, init)
    # A new head may use a tensor that was spare, and so has kept its first name.
    paths = [path for group in needs.values() for path in group]
    return {path: Stored(path) if path in tensors else _place_of(network, path) for path in paths}


def stored_arrays(
    network: Network, weights: Weights, spare: Mapping[str, Tensor]
) -> dict[str, Array]:
    """The checkpoint that `read_weights` would make these of. Its arrays may be strided views."""
    values = by_path(weights.params) | by_path(weights.buffers)
    if quantized_paths(weights):
        return {name: np.asarray(value) for name, value in {**spare, **values}.items()}
    pieces = collections.defaultdict(list)
    for path, value in values.items():
        place = _place_of(network, path)
        pieces[place.name].append((place, np.asarray(value)))
    arrays = {name: np.asarray(value) for name, value in spare.items()}
    for name, parts in pieces.items():
        places, ordered = zip(*sorted(parts, key=lambda part: part[0].part), strict=True)
        whole = ordered[0] if places[0].part[1] == 1 else np.concatenate(ordered, axis=-1)
        turned = whole.transpose(np.argsort(places[0].axes)) if places[0].axes else whole
        arrays[name] = turned[(None,) * places[0].leading]
    # A body alone has no prefix. A head that is tied is there, though it stores nothing.
    if all(name.startswith(network.prefix) for name in [*arrays, *network.copies]):
        return {name.removeprefix(network.prefix): array for name, array in arrays.items()}
    return arrays


def _place_of(network: Network, path: str) -> Stored:
    """Where the tensor at `path` is stored."""
    segments = path.split("/")
    numbers = [segment for segment in segments if segment.isdigit()]
    key = "/".join("{}" if segment.isdigit() else segment for segment in segments)
    layer, _, leaf = key.rpartition("/")
    entry = network.names.get(key) or network.names[layer]
    name, axes, part, leading = Stored(entry) if isinstance(entry, str) else entry
    if key not in network.names:
        name, axes = f"{name}.{_LEAVES.get(leaf, leaf)}", axes if leaf == "kernel" else None
    return Stored(name.format(*numbers), axes, part, leading)


def _rename(network: Network, tensors: dict[str, Tensor], new_head: bool) -> None:
    """Give the tensors the names of the table, and drop those of a head that is replaced."""
    has_prefix = any(name.startswith(network.prefix) for name in tensors)
    for old in list(tensors):
        name, tensor = old if has_prefix else network.prefix + old, tensors.pop(old)
        for ending, modern in _OLD_ENDINGS.items():
            if name.endswith(ending):
                name = name.removesuffix(ending) + modern
        if name.startswith(network.prefix) or not new_head:
            tensors[name] = tensor


def _drop_copies(network: Network, tensors: dict[str, Tensor], origin: str) -> None:
    """Leave one of each pair of tied tensors. A checkpoint may hold either, or both."""
    for copy, original in network.copies.items():
        if (tensor := tensors.pop(copy, None)) is None:
            continue
        if not np.array_equal(tensors.setdefault(original, tensor), tensor):
            raise FormatError(
                f"The config.json of {quoted(origin)} ties {copy} to {original}, but the two "
                "differ. To use both, set tie_word_embeddings to false."
            )


def _check(
    places: Mapping[str, Stored],
    needs: Mapping[str, Need],
    tensors: Mapping[str, Tensor],
    origin: str,
) -> None:
    faults = Faults()
    faults.extra = {name: tensor.shape for name, tensor in tensors.items()}
    for path, (name, axes, (_, parts), leading) in places.items():
        *others, last = needs[path].shape
        shape = (*others, last * parts)
        shape = (1,) * leading + (tuple(shape[a] for a in np.argsort(axes)) if axes else shape)
        faults.extra.pop(name, None)
        if name not in tensors:
            faults.missing[name] = shape
        elif tensors[name].shape != shape:
            faults.misshapen[name] = (tensors[name].shape, shape, "")
        elif not (dtypes.is_floating(tensors[name].dtype) or name + SCALE in places):
            raise DTypeError(
                f"The tensor {printable(name)} of {quoted(origin)} is {tensors[name].dtype}. Use a "
                "copy of the model in float32, float16 or bfloat16."
            )
    if faults:
        raise faults.error(f"The tensors of {quoted(origin)} do not fit its config.json.")


def _in_our_order(stored: Tensor, place: Stored) -> Tensor:
    array = np.asarray(stored)[(0,) * place.leading]
    index, parts = place.part
    turned = array.transpose(place.axes) if place.axes else array
    return host_tensor(np.ascontiguousarray(np.split(turned, parts, axis=-1)[index]))


def _under(path: str, layers: Iterable[str]) -> bool:
    return any(path.startswith(f"{layer}/") for layer in layers)


def _matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)
