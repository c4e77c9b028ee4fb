"""Running a kernel whose padded image lies nowhere. See `schedule/strips`.

for each piece of the kernel:
    find the stretch of the padded image that the piece reads
    if it has any padding, lay it out as a strip, after the thread's workspace
    call the piece's function on it
"""

import dataclasses
import math
from collections.abc import Callable, Iterator

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit.blocks import unravel
from ranvier.backends.native.compiler.emit.polling import Poll, cycles_of, is_long
from ranvier.backends.native.compiler.emit.steps import WORKSPACE_BYTES, grid_rank, pieces
from ranvier.backends.native.compiler.ir import Function, Index, Module, Pointer, Value, Variable
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.program import Place
from ranvier.backends.native.compiler.schedule.strip_shape import MOST_BYTES, Strips
from ranvier.backends.native.compiler.schedule.views import Buffer, Padded, View
from ranvier.backends.native.target import LINE_BYTES
from ranvier.core.dtypes import uint32
from ranvier.core.spec import Shape

_WORD, _ADDRESS_BYTES = uint32.itemsize, 8
_FunctionFor = Callable[[Kernel], tuple[str, list[Place]]]


def emit_in_strips(
    function: Function, kernel: Kernel, function_for: _FunctionFor, look: str | None
) -> list[Place]:
    """Fill in the function of `kernel`, as for `KernelFunction`, and give its places."""
    padded, rank, kernel = kernel.padded, grid_rank(kernel), kernel.arranged()
    assert padded is not None
    strips = Strips.of(kernel, padded)
    assert strips.bytes(strips.shape) <= MOST_BYTES
    strip = Buffer(strips.bytes(strips.shape))
    _, places = function_for(_piece(kernel, strips, strips.shape, strip, rank))
    source = function.pointer_parameter()
    pointers = {b: function.pointer_parameter() for b, _ in places if b is not strip}
    workspace = function.pointer_parameter()
    chunk = [function.index_parameter() for _ in range(rank)]
    poll, room = Poll.from_parameters(function, look), workspace.at(WORKSPACE_BYTES)
    lay_out, found = _layout_function(function.module, padded), function.allocate(_ADDRESS_BYTES)
    for corner, shape in _pieces(function, kernel.shape, strips.shape):
        view, piece = strips.view, _piece(kernel, strips, shape, strip, rank)
        moves = [*zip(chunk, view.drift, strict=False), *zip(corner, view.strides, strict=True)]
        first = function.index(view.reach(shape)[0])
        for steps, stride in moves:
            first += steps * stride
        words = first * (strips.item_size // _WORD)
        function.call(lay_out, found, room, source, words, words + strips.bytes(shape) // _WORD)
        name, own = function_for(piece)
        image = found.load_pointer(0)
        starts = [image.at(offset) if b is strip else pointers[b] for b, offset in own]
        extra = [poll.arena, poll.countdown] if poll and is_long(piece) else []
        function.call(name, *starts, workspace, *[*chunk, *corner][: grid_rank(piece)], *extra)
        if poll:
            poll.count(cycles_of(piece))
    start = Place(padded.source, padded.start * strips.item_size)
    return [start, *[place for place in places if place.buffer is not strip]]


def _pieces(function: Function, whole: Shape, piece: Shape) -> Iterator[tuple[list[Index], Shape]]:
    """Loop over the pieces, with the corner and the shape of each."""
    if not whole:
        yield [], ()
        return
    for start, count in pieces(function, whole[0], piece[0]):
        for corner, shape in _pieces(function, whole[1:], piece[1:]):
            yield [start, *corner], (count, *shape)


def _piece(kernel: Kernel, strips: Strips, shape: Shape, strip: Buffer, rank: int) -> Kernel:
    """The kernel for a piece that reads `strip`. Its corner follows the chunk's `rank` numbers."""
    first, _ = strips.view.reach(shape)

    def moved(view: View) -> View:
        if view.buffer is strips.view.buffer:
            return View(strip, view.offset - first, view.strides)
        drift = (*view.drift, *[0] * (rank - len(view.drift)), *view.strides[: len(shape)])
        return view._replace(drift=drift)

    return dataclasses.replace(kernel.map_views(moved), shape=shape).arranged()


def _layout_function(module: Module, padded: Padded) -> str:
    """The function of `(found, strip, source, first, end)`, for those words of the padded image.

    It sets `found` to their address: in the source if none is padding, and otherwise `strip`.
    A row is all that lies within the last axis that has padding, and has one run of the source.
    """
    function, shape, widths = Function(module), padded.spec.shape, padded.widths
    found, strip = function.pointer_parameter(), function.pointer_parameter()
    source = function.pointer_parameter(read_only=True)
    first, end = function.index_parameter(), function.index_parameter()
    sizes, last = padded.source_shape, max(axis for axis, pair in enumerate(widths) if any(pair))
    inner = math.prod(shape[last + 1 :]) * padded.spec.dtype.itemsize // _WORD
    pitch, before, length = (n * inner for n in (shape[last], widths[last][0], sizes[last]))
    found.store_pointer(0, strip)
    strip, done = strip.at(-first, uint32), Variable(first)
    with function.loop((end - 1) // pitch + 1, start=first // pitch, changing=[done]) as row:
        start = function.index(row) * pitch + before
        low, high = ir.maximum(start, first), ir.minimum(start + length, end)
        has_pixels, source_row = low < high, function.index(0)
        for axis, place in enumerate(unravel(row, shape[:last]) if last else ()):
            pixel = function.index(place) - widths[axis][0]
            has_pixels &= (pixel >= 0) & (pixel < sizes[axis])
            source_row = source_row * sizes[axis] + pixel
        with function.when(has_pixels, [done]):
            pixels = source.at(source_row * length - start, uint32)
            is_inside = high - low == end - first
            with function.when(is_inside):
                found.store_pointer(0, pixels.at(first, uint32))
            function.return_if(is_inside)
            _clear(strip, done.value, low)
            _copy(strip, pixels, low, high, length)
            done.value = high
    _clear(strip, done.value, end)
    return module.define(function, "strip")


def _clear(target: Pointer, start: Value, end: Value) -> None:
    """Write zeros from `start` to `end`, and up to a line further."""
    function, width = target.function, LINE_BYTES // _WORD
    with function.loop(end, start=start, step=width) as word:
        target.at(word, uint32).store(function.constant(0, uint32).spread(width))


def _copy(target: Pointer, source: Pointer, start: Value, end: Value, longest: int) -> None:
    """Copy the words from `start` to `end`, and touch no others."""
    function, widest = target.function, min(LINE_BYTES // _WORD, ir.lanes_for(longest + 1) // 2)
    is_long = end - start >= widest
    for condition, width in ((is_long, widest), (~is_long, 1)):
        with function.when(condition), function.loop(end, start=start, step=width) as wanted:
            word = ir.minimum(wanted, end - width)  # The last vector moves back.
            target.at(word, uint32).store(source.at(word, uint32).load(uint32, width))
