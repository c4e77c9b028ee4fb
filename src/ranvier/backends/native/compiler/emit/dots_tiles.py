"""The innermost loops of a kernel with several dots: one block of terms, in tiles of registers.

They are a function of their own, which kernels with equal blocks share.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit.blocks import even_parts
from ranvier.backends.native.compiler.emit.factors import moved
from ranvier.backends.native.compiler.emit.steps import pieces
from ranvier.backends.native.compiler.ir import Function, Index, Pointer, Value, Variable
from ranvier.backends.native.target import LINE_BYTES, Target
from ranvier.core.dtypes import float32, int64

_MOST_ROWS = 16


class Matrices(NamedTuple):
    """One matrix for each dot. The strides are between dots, rows and columns."""

    start: Pointer
    strides: tuple[int, int, int]

    def at(self, *index: Index) -> Pointer:
        """Where the element at `index` is."""
        return moved(self.start, float32, index, self.strides)

    def beyond(self, *index: Index) -> Matrices:
        """The matrices that start at `index`."""
        return self._replace(start=self.at(*index))


class Size(NamedTuple):
    """Of each dot, or of a piece of it."""

    rows: int
    columns: int
    terms: int


class Ahead(NamedTuple):
    """Memory to fetch between tiles, and the count of the tiles so far."""

    stretches: list[tuple[Pointer, int]]  # A start, and the bytes to fetch with each tile.
    tiles: Pointer

    def fetch(self) -> None:
        """Fetch one tile's share."""
        count = self.tiles.load(int64)
        for start, step in self.stretches:
            for offset in range(0, step, LINE_BYTES):
                start.at(count * step).at(offset).prefetch(level=2)
        self.tiles.store(count + 1)


def tile_shape(size: Size, target: Target) -> tuple[int, int]:
    """The rows and the columns of a whole tile."""
    width, spare = target.vector_bytes // float32.itemsize, target.registers - 2
    count = even_parts(math.ceil(size.columns / width), 4 if spare > 16 else 2)
    rows = even_parts(size.rows, min(_MOST_ROWS, spare // count - 1), 2 if count == 1 else 1)
    return rows, count * width


def multiply(
    caller: Function,
    target: Target,
    matrices: list[Matrices],
    dots: int,
    size: Size,
    first_term: Index | None,
    ahead: Ahead,
) -> None:
    """Add the products of scalars and panels to the sums, which are the three `matrices`.

    The sums start afresh where `first_term` is 0 or None. Their rows hold whole vectors.
    """
    function = Function(caller.module)
    scalars, panels, sums = (
        each._replace(start=function.pointer_parameter(read_only=place < 2, unaliased=True))
        for place, each in enumerate(matrices)
    )
    arguments: list[Pointer | Index] = [each.start for each in matrices]
    arguments += [*[start for start, _ in ahead.stretches], ahead.tiles]
    stretches = [(function.pointer_parameter(), step) for _, step in ahead.stretches]
    ahead = Ahead(stretches, function.pointer_parameter(unaliased=True))
    is_later = None if first_term is None else function.index_parameter() > 0
    width, (height, strip) = target.vector_bytes // float32.itemsize, tile_shape(size, target)
    with function.loop(dots) as dot:
        for column, columns in pieces(function, size.columns, strip):
            for row, rows in pieces(function, size.rows, height):
                ahead.fetch()
                tile = _paired_tile if columns == width and rows % 2 == 0 else _tile
                factors = scalars.beyond(dot, row), panels.beyond(dot, 0, column)
                totals = tile(*factors, Size(rows, columns, size.terms), width)
                _add_to(sums.beyond(dot, row, column), totals, is_later)
    arguments += [] if first_term is None else [first_term]
    caller.call(function.module.define(function, "dots"), *arguments)


def _zeros(function: Function, rows: int, count: int, width: int) -> list[list[Variable]]:
    zero = function.constant(0, float32).spread(width)
    return [[Variable(zero) for _ in range(count)] for _ in range(rows)]


def _tile(scalars: Matrices, panel: Matrices, size: Size, width: int) -> list[list[Variable]]:
    """The vectors of totals in each row."""
    function, starts = scalars.start.function, range(0, size.columns, width)
    totals = _zeros(function, size.rows, len(starts), width)
    with function.loop(size.terms, changing=[each for row in totals for each in row]) as term:
        left, right = scalars.beyond(0, 0, term), panel.beyond(0, term)
        columns = [
            right.at(0, 0, start).load(float32, min(width, size.columns - start), 1, width)
            for start in starts
        ]
        for place, row in enumerate(totals):
            _accumulate(row, left.at(0, place).load(float32), columns)
    return totals


def _paired_tile(
    scalars: Matrices, panel: Matrices, size: Size, width: int
) -> list[list[Variable]]:
    """`_tile` for a single vector of columns, where a load for each product would set the pace.

    One load fills a vector with the scalars of two rows in turn. It meets the even columns, each
    twice, and then the odd ones.
    """
    function, pairs = scalars.start.function, size.rows // 2
    _, down, across = scalars.strides
    if down == 1:
        paired = scalars._replace(strides=(0, 2, across))
    else:
        paired = _interleaved(scalars, size, width)
    totals = _zeros(function, pairs, 2, width)
    with function.loop(size.terms, changing=[each for row in totals for each in row]) as term:
        left, vector = paired.beyond(0, 0, term), panel.at(0, term).load(float32, width)
        halves = [
            ir.shuffle(vector, vector, [n & -2 | odd for n in range(width)]) for odd in (0, 1)
        ]
        for place, row in enumerate(totals):
            pair = left.at(0, place).load(float32, 2)
            _accumulate(row, ir.shuffle(pair, pair, [n % 2 for n in range(width)]), halves)
    orders = [[n % 2 * width + (n & -2 | second) for n in range(width)] for second in (0, 1)]
    return [[Variable(ir.shuffle(a.value, b.value, order))] for a, b in totals for order in orders]


def _interleaved(scalars: Matrices, size: Size, width: int) -> Matrices:
    """A copy with a row for each two of `scalars`, whose terms are pairs."""
    function, pitch = scalars.start.function, 2 * (size.terms + -size.terms % width)
    copy = Matrices(function.allocate(size.rows // 2 * pitch * float32.itemsize), (0, pitch, 2))
    order = [n % 2 * width + n // 2 for n in range(2 * width)]
    with function.loop(size.terms, step=width) as term:
        for pair in range(size.rows // 2):
            a, b = (scalars.at(0, 2 * pair + n, term).load(float32, width) for n in (0, 1))
            copy.at(0, pair, term).store(ir.shuffle(a, b, order))
    return copy


def _accumulate(totals: list[Variable], scalar: Value, columns: list[Value]) -> None:
    for total, vector in zip(totals, columns, strict=True):
        total.value = ir.fma(scalar, vector, total.value)


def _add_to(sums: Matrices, totals: list[list[Variable]], is_later: Value | None) -> None:
    places = {
        total: sums.at(0, row, number * total.value.lanes)
        for row, vectors_of_row in enumerate(totals)
        for number, total in enumerate(vectors_of_row)
    }
    if is_later is not None:
        with sums.start.function.when(is_later, list(places)):
            for total, place in places.items():
                total.value = place.load(float32, total.value.lanes) + total.value
    for total, place in places.items():
        place.store(total.value)
