"""Models, losses and their options as the text that checkpoints keep.

It holds public names. A user's function or class goes by its name, and never by its code.
"""

import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ranvier.core import exports
from ranvier.core.call_text import call_text, not_at_defaults
from ranvier.core.tensor import Tensor
from ranvier.nn import Layer, Model
from ranvier.nn.graph.description import is_built_in
from ranvier.nn.initializers import Initializer
from ranvier.nn.layer import options_of
from ranvier.storage.arrays import memory_of

_PLAIN = (type(None), bool, int, float, complex, str, bytes, slice, range)


def outline(model: Model) -> dict[str, str]:
    """By the name of each layer: its class, its options, and the layers that it is applied to."""
    steps = model.plan.steps
    layers: dict[str, list[str]] = {}
    labels = []
    for step in steps:
        parts = layers.setdefault(step.path, [])
        labels.append(f"{step.path}#{len(parts)}" if parts else step.path)
        parts += [] if parts else [as_text(step.layer)]
        inputs = [labels[index] for index in step.inputs]
        # A block gives its mask to every member. It is spelt where `apply` takes it, as files have.
        takes = inspect.signature(step.layer.apply).parameters
        is_open = any(each.kind is each.VAR_KEYWORD for each in takes.values())
        inputs += [f"{name}={labels[i]}" for name, i in step.keywords if is_open or name in takes]
        parts += [f"({', '.join(inputs)})"] if inputs else []
    texts = {repr(path): " of ".join(parts) for path, parts in layers.items()}
    for path, rank, scale in model.plan.adapters:
        texts[f"the adapter of {path!r}"] = f"rank {rank}, alpha {scale * rank}"
    for path, own in model.plan.precisions:
        texts[f"the precision of {path!r}"] = "full" if own is None else own.name
    dtype = model.plan.compute_dtype
    return texts if dtype is None else texts | {"mixed_precision": dtype.name}


def as_text(value: Any) -> str:
    """An option, a layer or a loss, much as a user would write it."""
    if type(value) in _PLAIN:
        return repr(value)
    if isinstance(value, np.generic):
        return repr(value.item())
    if isinstance(value, Tensor | np.ndarray):
        return f"array {digest_of([value])[:16]}"
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, tuple | list):
        return f"({', '.join(map(as_text, value))})"
    if isinstance(value, Mapping):
        pairs = sorted(f"{as_text(key)}: {as_text(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, functools.partial):
        return call_text(
            as_text(value.func),
            sorted((n, as_text(v)) for n, v in value.keywords.items()),
            map(as_text, value.args),
        )
    if isinstance(value, Layer):
        return call_text(as_text(type(value)), _chosen(value, options_of(value)))
    if isinstance(value, Initializer) and is_built_in(type(value)):
        return call_text(value.name, _chosen(value, vars(value)))
    named = value if hasattr(value, "__name__") else type(value)
    is_ours = exports.is_ours(getattr(named, "__module__", ""))
    return named.__name__ if is_ours else f"your {named.__name__}"


def digest_of(arrays: Iterable[Any]) -> str:
    """A hash of the dtypes, shapes and values of `arrays`."""
    digest = hashlib.sha256()
    for array in map(np.asarray, arrays):
        digest.update(f"{array.dtype.name}{array.shape}".encode())
        if array.nbytes and not array.dtype.hasobject:
            digest.update(memory_of(np.ravel(array)))
    return digest.hexdigest()


def _chosen(owner: Any, options: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The options that are not defaults, as text."""
    fields = dataclasses.fields(owner)
    if is_built_in(type(owner)):
        # Such as the names of columns, which decide no result once the data has been matched.
        remarks = {field.name for field in fields if not field.compare}
        shown = {name: value for name, value in options.items() if name not in remarks}
    else:  # A user's layer may hold lists that change as it runs.
        shown = {name: value for name, value in options.items() if type(value) in _PLAIN}
    defaults = {field.name: field.default for field in fields}
    return sorted(not_at_defaults(shown, defaults, as_text).items())
