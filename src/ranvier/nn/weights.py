"""A model's parameters and buffers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ranvier import ops
from ranvier.core import dtypes, intake, tree
from ranvier.core.dtypes import DType
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError, printable
from ranvier.core.tensor import Tensor
from ranvier.nn.casting import float_dtype
from ranvier.nn.names import NO_NAMES, Names
from ranvier.nn.paths import abridge, by_path, matching, nest

#: What the name of a quantized parameter's scale has at its end.
SCALE = "_scale"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Weights:
    """The tensors of a model, as nested dicts by layer name. It is a tree, and it pickles.

    `params` are trained; `buffers` are statistics that layers keep. `frozen` lists the `/`-joined
    paths that training leaves alone, and floating inputs are cast to `dtype`. `names` keeps the
    `columns`, `target_columns` and `classes` that the weights were made for and trained on.

    >>> weights = (nn.Input("x") >> nn.Dense(3)).init(np.zeros((1, 2)))
    >>> weights.params["dense_0"]["kernel"].shape
    (2, 3)
    """

    params: dict[str, Any]
    buffers: dict[str, Any]
    frozen: tuple[str, ...] = ()
    dtype: DType = dtypes.float32
    names: Names = dataclasses.field(default=NO_NAMES, metadata={"format version": 2})

    @property
    def columns(self) -> dict[str, tuple[str, ...]]:
        """By input, the columns that a frame is matched to. An input given as an array has none.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"age": [30], "pay": [1.5]})
        >>> (nn.Input("x") >> nn.Dense(1)).init(frame).columns
        {'x': ('age', 'pay')}
        """
        return dict(self.names.inputs)

    @property
    def target_columns(self) -> tuple[str, ...] | dict[str, tuple[str, ...]]:
        """The columns of the frame of targets that was trained on, or a dict of them by output."""
        by_output = dict(self.names.targets)
        return by_output.get("", by_output or ())

    @property
    def classes(self) -> tuple[str, ...] | dict[str, tuple[str, ...]]:
        """The name of each label that was trained on, or a dict of them by output."""
        by_output = dict(self.names.classes)
        return by_output.get("", by_output or ())

    def without_names(self) -> Weights:
        """These weights with no columns or classes, to use on others. Training names them anew."""
        return dataclasses.replace(self, names=NO_NAMES)

    @property
    def trainable(self) -> dict[str, Any]:
        """`params` without the frozen ones. `merge(params=...)` puts them back."""
        frozen = set(self.frozen)
        return nest({p: value for p, value in by_path(self.params).items() if p not in frozen})

    def merge(
        self,
        other: Weights | None = None,
        *,
        params: Mapping[str, Any] | None = None,
        buffers: Mapping[str, Any] | None = None,
        partial: bool = False,
    ) -> Weights:
        """These weights with the given paths overwritten, each cast to the dtype it had.

        The dicts may be nested, or have `/`-joined keys. An unknown path or another shape is an
        error; with `partial=True` such entries are left out, and it is an error only if none fits.
        `other` weights give their parameters, their buffers and the columns that those were trained
        on, and their targets' names too if they overwrite every parameter.

        >>> weights = (nn.Input("x") >> nn.Dense(2)).init(np.zeros((1, 2)))
        >>> weights.merge(params={"dense_0": {"bias": [1, 2]}}).params["dense_0"]["bias"].tolist()
        [1.0, 2.0]
        """
        if other is not None:
            if not isinstance(other, Weights) or params is not None or buffers is not None:
                raise DTypeError("merge takes other Weights, or dicts as params= and buffers=.")
            merged_in = self.merge(params=other.params, buffers=other.buffers, partial=partial)
            return dataclasses.replace(merged_in, names=self._names_after(other))
        faults = Faults()
        merged, fitting = {}, 0
        for group, given in (("params", params), ("buffers", buffers)):
            if given is None:
                continue
            if not isinstance(given, Mapping):
                raise DTypeError(f"merge takes a dict for {group}, not a {type(given).__name__}.")
            current, values = by_path(getattr(self, group)), by_path(given)
            for path, value in values.items():
                if path not in current:
                    faults.extra[f"{group}/{path}"] = np.shape(value)
                    continue
                if is_quantized(current, path) != is_quantized(values, path):
                    raise DTypeError(
                        f"Only one side of this merge has {printable(path)} quantized, as int8 "
                        "with its scale. Merge floating weights, and then call nn.quantize."
                    )
                value = _like(current[path], value, path)
                if value.shape == current[path].shape:
                    current[path] = value
                    fitting += 1
                else:
                    faults.misshapen[f"{group}/{path}"] = (value.shape, current[path].shape, "")
            merged[group] = nest(current)
        if faults and not (partial and fitting):
            hint = "" if partial else " Pass partial=True to take only those that fit."
            raise faults.error(f"The given values do not fit these weights.{hint}")
        return dataclasses.replace(self, **merged)  # type: ignore[arg-type]

    def _names_after(self, other: Weights) -> Names:
        """The names of these weights once those of `other` that fit have overwritten them."""
        theirs = {path: np.shape(value) for path, value in by_path(other.params).items()}
        is_whole = all(theirs.get(path) == x.shape for path, x in by_path(self.params).items())
        taken = other.names if is_whole else NO_NAMES.filled(inputs=other.columns)
        return taken.filled(**self.names.to_tree())

    def freeze(self, *patterns: str) -> Weights:
        """These weights with the matching paths frozen; with no pattern, all of them.

        A pattern is whole segments of a path (`"encoder/dense_0"`), or a glob (`"*/bias"`). It is
        matched from the start of the path, and further in only if that finds nothing. A frozen
        batch norm uses its stored statistics in training, and keeps them.

        >>> model = nn.Input("x") >> nn.Dense(3) >> nn.Dense(1)
        >>> model.init(np.zeros((1, 2))).freeze("dense_0").frozen
        ('dense_0/bias', 'dense_0/kernel')
        """
        frozen = self._matching(patterns).union(self.frozen)
        return dataclasses.replace(self, frozen=tuple(sorted(frozen)))

    def unfreeze(self, *patterns: str) -> Weights:
        """These weights with the matching paths trained again; patterns are as for `freeze`."""
        chosen = self._matching(patterns)
        if fixed := [path for path in quantized_paths(self) if chosen & {path, path + SCALE}]:
            raise ArgumentError(
                f"Quantized weights cannot be trained: {abridge(fixed)}. Leave their layers out "
                "with nn.quantize(..., keep=), or give them adapters with nn.lora."
            )
        return dataclasses.replace(self, frozen=tuple(sorted(set(self.frozen) - chosen)))

    def to_tree(self) -> dict[str, Any]:
        """These weights as plain dicts, lists and strings.

        :meta private:
        """
        return {
            "params": self.params,
            "buffers": self.buffers,
            "frozen": list(self.frozen),
            "dtype": self.dtype.name,
            "names": self.names.to_tree(),
        }

    @classmethod
    def from_tree(cls, plain: Mapping[str, Any]) -> Weights:
        """The weights that `to_tree` described.

        :meta private:
        """
        params, buffers = (
            nest({path: ops.asarray(value) for path, value in by_path(plain[group]).items()})
            for group in ("params", "buffers")
        )
        frozen, names = tuple(map(str, plain["frozen"])), NO_NAMES.filled(**plain.get("names", {}))
        return cls(params, buffers, frozen, float_dtype(plain["dtype"]), names)

    def __repr__(self) -> str:
        params, buffers, trainable = (
            sum(math.prod(np.shape(value)) for value in by_path(group).values())
            for group in (self.params, self.buffers, self.trainable)
        )
        return (
            f"Weights({params:,} parameters, {params - trainable:,} frozen, "
            f"{buffers:,} buffered, {self.dtype})"
        )

    def _matching(self, patterns: tuple[str, ...]) -> set[str]:
        paths = [*by_path(self.params), *by_path(self.buffers)]
        found = set() if patterns else set(paths)
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise DTypeError(
                    f"A pattern is a string, not a {type(pattern).__name__}. Give several as "
                    "separate arguments: freeze('a', 'b')."
                )
            matches = matching(paths, pattern)
            if not matches:
                layers = dict.fromkeys(path.rpartition("/")[0] for path in paths)
                raise ArgumentError(
                    f"{pattern!r} matches no weights. A pattern is whole segments of a path, or a "
                    f"glob. The layers with weights are: {abridge(layers)}."
                )
            found.update(matches)
        return found


tree.register_dataclass(Weights, static=("frozen", "dtype", "names"))


class Faults:
    """The ways in which some weights fail to fit, gathered so that one error can list them all."""

    def __init__(self) -> None:
        self.missing: dict[str, tuple[int, ...]] = {}
        self.extra: dict[str, tuple[int, ...]] = {}
        #: The shape given, the shape needed, and why it is needed.
        self.misshapen: dict[str, tuple[tuple[int, ...], tuple[int, ...], str]] = {}

    def __bool__(self) -> bool:
        return bool(self.missing or self.extra or self.misshapen)

    def error(self, headline: str) -> ShapeError:
        """The error that lists every fault under `headline`."""
        lines = [f"missing: {path} of shape {shape}" for path, shape in self.missing.items()]
        lines += [f"extra: {path} of shape {shape}" for path, shape in self.extra.items()]
        lines += [
            f"misshapen: {path} has shape {given}, but needs {needed}{why}"
            for path, (given, needed, why) in self.misshapen.items()
        ]
        return ShapeError("\n  ".join([headline, *map(printable, lines)]))


def is_quantized(flat: Mapping[str, Any], path: str) -> bool:
    """Whether the tensor at `path` is int8 with a scale, as `nn.quantize` leaves a kernel."""
    return path + SCALE in flat and getattr(flat.get(path), "dtype", None) == dtypes.int8


def quantized_paths(weights: Weights) -> list[str]:
    """The paths of the parameters that are quantized."""
    params = by_path(weights.params)
    return [path for path in params if is_quantized(params, path)]


def with_scales(paths: Iterable[str]) -> tuple[str, ...]:
    """The paths of quantized kernels and of their scales, in the form of `Weights.frozen`."""
    return tuple(sorted(path + end for path in paths for end in ("", SCALE)))


def scale_shape(shape: tuple[int, ...], found: tuple[int, ...]) -> tuple[int, ...]:
    """The shape for the scale of a tensor of `shape` that is nearest to the one `found`."""
    return tuple(1 if found[axis : axis + 1] == (1,) else size for axis, size in enumerate(shape))


def _like(current: Tensor, value: Any, path: str) -> Tensor:
    if not isinstance(value, Tensor):
        # Python floats keep their precision until the cast.
        value = intake.read(value, f"the value for {path}")
    tensor = ops.asarray(value)
    if dtypes.is_complex(tensor.dtype) and not dtypes.is_complex(current.dtype):
        raise DTypeError(f"The value for {path} is complex, but the weights are {current.dtype}.")
    return tensor if tensor.dtype == current.dtype else ops.astype(tensor, current.dtype)
