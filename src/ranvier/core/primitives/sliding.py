"""Sliding windows, and their transpose. Pooling is a reduction over windows."""

from ranvier.core import dtypes
from ranvier.core.errors import ShapeError
from ranvier.core.primitive import Linear, Tangents
from ranvier.core.primitives.layout import Axes, move_axis, reshape_to
from ranvier.core.spec import Shape, Spec
from ranvier.core.tensor import Tensor


def window_counts(shape: Shape, window: Shape, strides: Axes, dilation: Axes) -> Shape:
    """How many whole windows fit along each axis."""
    settings = (window, strides, dilation)
    if any(len(values) != len(shape) or min(values, default=1) < 1 for values in settings):
        raise ShapeError(
            f"The window {window}, strides {strides} and dilation {dilation} each need one "
            f"positive entry for every axis of {shape}."
        )
    return tuple(
        max(0, (size - (width - 1) * gap - 1) // stride + 1)
        for size, width, stride, gap in zip(shape, *settings, strict=True)
    )


class Windows(Linear):
    """Shape `(*window, *counts)`, where element `(*w, *c)` is `x[c * strides + w * dilation]`."""

    def infer(self, x: Spec, *, window: Shape, strides: Axes, dilation: Axes) -> Spec:
        return x.with_shape(window + window_counts(x.shape, window, strides, dilation))

    def transpose(
        self, cotangent: Tensor, x: Spec, *, window: Shape, strides: Axes, dilation: Axes
    ) -> Tangents:
        return [overlap_add(cotangent, shape=x.shape, strides=strides, dilation=dilation)]

    def stacked(self, x: Tensor, *, window: Shape, strides: Axes, dilation: Axes) -> Tensor:
        result = self(x, window=(1, *window), strides=(1, *strides), dilation=(1, *dilation))
        return move_axis(reshape_to(result, result.shape[1:]), len(window), 0)


class OverlapAdd(Linear):
    """Windows added back into zeros of `shape`, in row-major order of the place in the window."""

    def infer(self, x: Spec, *, shape: Shape, strides: Axes, dilation: Axes) -> Spec:
        dtypes.require(self.name, x.dtype, "iufc")
        window, counts = x.shape[: len(shape)], x.shape[len(shape) :]
        if counts != window_counts(shape, window, strides, dilation):
            raise ShapeError(f"{x.shape} is not the shape of windows over {shape}.")
        return x.with_shape(shape)

    def transpose(
        self, cotangent: Tensor, x: Spec, *, shape: Shape, strides: Axes, dilation: Axes
    ) -> Tangents:
        window = x.shape[: len(shape)]
        return [windows(cotangent, window=window, strides=strides, dilation=dilation)]

    def stacked(self, x: Tensor, *, shape: Shape, strides: Axes, dilation: Axes) -> Tensor:
        moved = move_axis(x, 0, len(shape))
        return self(
            reshape_to(moved, (1, *moved.shape)),
            shape=(x.shape[0], *shape),
            strides=(1, *strides),
            dilation=(1, *dilation),
        )


windows = Windows("windows")
overlap_add = OverlapAdd("overlap_add")
