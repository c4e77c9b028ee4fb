"""Layers that change the shape of one tensor."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Literal

from ranvier import ops
from ranvier.core.errors import ShapeError, UnsupportedError
from ranvier.core.tensor import Tensor
from ranvier.nn import checks, functional
from ranvier.nn.casting import one_tensor
from ranvier.nn.functional.masked_windows import enlarged
from ranvier.nn.functional.masks import example_mask, position_mask
from ranvier.nn.functional.resizing import CONVENTIONS, METHODS
from ranvier.nn.functional.shapes import Sizes, spatial_rank
from ranvier.nn.layer import Layer
from ranvier.nn.scope import Scope
from ranvier.ops.padding import window_padding


class Flatten(Layer):
    """Makes each example one row: `(batch, ...)` becomes `(batch, features)`.

    Masked positions become zeros among the features. Sequences of unequal length are refused,
    unless each step is one number.
    """

    rearranges = True

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        rows = ops.reshape(x, (*one_tensor(x).shape[:1], math.prod(x.shape[1:])))
        mask = scope.mask_of(x)
        if scope.examples is None or mask is None or mask.ndim == 1:
            return scope.masked(rows, example_mask(mask))
        if rows.shape != x.shape[:2]:
            raise UnsupportedError(
                "Sequences of unequal length would flatten to unequal numbers of features. End "
                "their steps with a global or adaptive pool, or with a recurrent layer."
            )
        return scope.masked(rows, ops.reshape(mask, rows.shape))


class FirstStep(Layer):
    """Step 0 of each sequence: `(batch, steps, ...)` becomes `(batch, ...)`.

    >>> model = nn.Input("x") >> nn.FirstStep()
    >>> x = [[1.0, 2.0], [3.0]]
    >>> model.predict(model.init(x), x).tolist()
    [1.0, 3.0]
    """

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        if one_tensor(x).ndim < 2 or not x.shape[1]:
            raise ShapeError(f"Expected shape (batch, steps, ...) with a step, but got {x.shape}.")
        return x[:, 0]


class Unmask(Layer):
    """Ends the mask that travels with its input. Later layers see zeros where it was false."""

    ends_masks = True

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        return x if scope.mask_of(one_tensor(x)) is None else scope.masked(x, None)


class Reshape(Layer):
    """Gives each example this shape, which leaves out the batch axis. One size may be -1.

    >>> model = nn.Input("x") >> nn.Reshape((2, -1))
    >>> x = np.zeros((5, 6))
    >>> model.predict(model.init(x), x).shape
    (5, 2, 3)
    """

    shape: Sequence[int]

    rearranges = True

    def __post_init__(self) -> None:
        wanted = "a tuple of positive sizes, with at most one -1"
        shape = checks.integers(self, "shape", wanted)
        if shape.count(-1) > 1 or any(size < 1 and size != -1 for size in shape):
            raise checks.bad_option(self, "shape", wanted)

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        count = math.prod(one_tensor(x).shape[1:])
        # Worked out from one example, so that an empty batch can be reshaped too.
        shape = [count // -math.prod(self.shape) if size == -1 else size for size in self.shape]
        if math.prod(shape) != count:
            raise ShapeError(
                f"An example of shape {x.shape[1:]} cannot take the shape {self.shape}. "
                "Leave out the batch axis."
            )
        return ops.reshape(x, (*x.shape[:1], *shape))


class Transpose(Layer):
    """Reorders all the axes, the batch's included: `Transpose((0, 2, 1))`."""

    axes: Sequence[int]

    rearranges = True

    def __post_init__(self) -> None:
        wanted = "an ordering of all the axes, such as (0, 2, 1)"
        axes = checks.integers(self, "axes", wanted)
        if sorted(axis + len(axes) * (axis < 0) for axis in axes) != list(range(len(axes))):
            raise checks.bad_option(self, "axes", wanted)

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        return ops.permute_dims(one_tensor(x), tuple(self.axes))


class Pad(Layer):
    """Pads the spatial axes of `(batch, *space, channels)`.

    `padding` is an integer, or an integer or `(before, after)` pair for each axis. `mode` is
    `"constant"`, which pads with `value`, or `"reflect"`, `"edge"`, `"symmetric"` or `"wrap"`.
    """

    padding: int | Sequence[int | Sequence[int]]
    _: KW_ONLY
    mode: Literal["constant", "reflect", "edge", "symmetric", "wrap"] = "constant"
    value: float = 0.0

    def __post_init__(self) -> None:
        checks.padding(self, ())
        checks.choice(self, "mode", ("constant", "reflect", "edge", "symmetric", "wrap"))
        checks.number(self, "value", -math.inf, ends="[]")

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        # Other modes would read the padding, and so are refused like any layer that mixes.
        kept = position_mask(scope.mask_of(x), x) if self.mode == "constant" else None
        x = scope.floating(x)
        ones = (1,) * spatial_rank(x)
        widths = ((0, 0), *window_padding(self.padding, x.shape[1:-1], ones, ones), (0, 0))
        if kept is None:
            return ops.pad(x, widths, self.mode, constant_values=self.value)
        y = ops.pad(ops.where(kept[..., None], x, self.value), widths, constant_values=self.value)
        return scope.masked(y, enlarged(kept, y.shape[:-1], ones))


class Resize(Layer):
    """Resamples the spatial axes to `size`; see `nn.functional.resize`."""

    size: Sizes
    _: KW_ONLY
    method: str = "linear"
    antialias: bool = False
    convention: str = "keras"
    align_corners: bool = False

    def __post_init__(self) -> None:
        checks.sizes(self, "size")
        checks.choice(self, "method", METHODS)
        checks.choice(self, "convention", CONVENTIONS)
        checks.flags(self, "antialias", "align_corners")

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        return functional.resize(
            scope.floating(x),
            self.size,
            self.method,
            antialias=self.antialias,
            convention=self.convention,
            align_corners=self.align_corners,
        )


class Split(Layer):
    """Cuts an axis into a tuple of `parts`: so many equal ones, or ones of these sizes.

    >>> left, right = nn.Input("x") >> nn.Split((1, 3))
    >>> x = np.zeros((5, 4))
    >>> right.predict(right.init(x), x).shape
    (5, 3)
    """

    parts: Sizes
    _: KW_ONLY
    axis: int = -1

    def __post_init__(self) -> None:
        checks.sizes(self, "parts")
        checks.axis(self)

    @property
    def output_count(self) -> int:
        return len(self.parts) if isinstance(self.parts, Sequence) else self.parts

    def apply(self, scope: Scope, x: Tensor) -> tuple[Tensor, ...]:
        if not -one_tensor(x).ndim <= self.axis < x.ndim:
            raise ShapeError(f"There is no axis {self.axis}.")
        length, parts = x.shape[self.axis], self.parts
        sizes = parts if isinstance(parts, Sequence) else [length // parts] * parts
        if sum(sizes) != length:
            raise ShapeError(f"An axis of size {length} cannot be cut into {parts} parts.")
        return tuple(ops.split(x, list(itertools.accumulate(sizes[:-1])), axis=self.axis))
