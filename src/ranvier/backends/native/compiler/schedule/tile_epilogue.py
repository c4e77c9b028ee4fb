"""Giving a kernel of several dots an epilogue, such as a bias and a ReLU after Winograd's tiles.

Each of its indices stores a whole tile of results. So it takes a copy of the elementwise work for
each place in the tile, and that may write straight into the next layer's padded image.
"""

import dataclasses
import functools

from ranvier.backends.native.compiler.schedule.formula import StepList, Steps, map_views, views_of
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.views import View, along, dense
from ranvier.core.spec import Shape

_MOST_STEPS = 160


def with_epilogue(tiles: Kernel, reader: Kernel) -> Kernel | None:
    """One kernel that does the work of both, if `reader` takes each of the results just once."""
    written = tiles.writes
    links = [view for view in views_of(reader.steps) if view.buffer in written]
    # Tiles near an edge are computed twice, so nothing that they read may change.
    is_pure = reader.writes.isdisjoint(tiles.reads | written | reader.reads)
    is_plain = not (reader.reduction or reader.ordered or any(s.is_indirect for s in reader.steps))
    if not (links and is_pure and is_plain):
        return None
    reader = reader.arranged(links[0])
    link = next(view for view in views_of(reader.steps) if view.buffer in written)
    places = [view for view in views_of(tiles.stores) if view.buffer is link.buffer]
    if link != dense(link.buffer, reader.shape) or len(places) * tiles.size != reader.size:
        return None
    steps = StepList()
    values = steps.extend(tiles.steps)
    stored = {step.view: values[step.operands[0]] for step in tiles.stores}
    for place in places:
        part = _steps_at(reader, place, tiles.shape)
        if part is None or any(v.buffer in written and v not in stored for v in views_of(part)):
            return None
        steps.extend(part, stored)
    merged = dataclasses.replace(tiles, steps=steps.finish())
    is_contiguous = all(view.strides[-1] in (0, 1) for view in views_of(merged.steps))
    return merged if is_contiguous and len(merged.steps) <= _MOST_STEPS else None


def _steps_at(reader: Kernel, place: View, shape: Shape) -> Steps | None:
    """The reader's steps along `shape`, for the elements whose row-major numbers `place` gives.

    There are none if an axis of `place` runs from one axis of the reader into another.
    """
    units, axes = dense(None, reader.shape).strides, along()
    start = [place.offset // unit % size for unit, size in zip(units, reader.shape, strict=True)]
    last = [*start]
    for stride, size in zip(place.strides, shape, strict=True):
        axis = next((axis for axis, unit in enumerate(units) if unit <= stride), None)
        if axis is None:
            if size > 1:
                return None
            axes.append((None, 1))
            continue
        step, rest = divmod(stride, units[axis])
        last[axis] += step * (size - 1)
        if rest or last[axis] >= reader.shape[axis]:
            return None
        axes.append((axis, step))
    if place.reach(shape)[1] >= reader.size:
        return None
    move = functools.partial(View.reindex, shape=shape, axes=axes, start=start)
    return map_views(reader.steps, move)
