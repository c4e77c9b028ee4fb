"""Fetching a packed weight from memory while tiles work on the part of it that has come.

Panels lie in the order in which they are read. A lone tile fetches what it is about to read. Where
several tiles pass over a block in turn, each fetches its share of the next block, so that memory is
as busy during the last pass as during the first.

A core gets more from memory when it reads several pages at once, because the hardware runs ahead
in each. So a product with few passes, which memory bounds, takes turns at the pages that follow.
"""

import math
from typing import NamedTuple

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit.blocks import TermBlock, longest_block
from ranvier.backends.native.compiler.emit.steps import KernelFunction
from ranvier.backends.native.compiler.emit.tiling import Tiling
from ranvier.backends.native.compiler.ir import Function, Index, Pointer
from ranvier.backends.native.target import LINE_BYTES
from ranvier.core.dtypes import int64

_PAGE_BYTES = 4096
_PAGES = 8
# A page is fetched in `_PAGES` parts, one during each of as many pages before it. The further page
# of two neighbours is a part behind, so this is the distance from one turn to the next.
_TURN_BYTES = _PAGE_BYTES - _PAGE_BYTES // _PAGES
# For each line of a page, how far ahead to fetch. Each later line gets one such turn.
_TURNS = [
    _PAGE_BYTES + (line % _PAGES + 1) * _TURN_BYTES + (line // _PAGES - line) * LINE_BYTES
    for line in range(_PAGE_BYTES // LINE_BYTES)
]
_LINE_BITS = LINE_BYTES.bit_length() - 1
# With more passes, or fewer bytes for each term of one, arithmetic is what bounds a product.
_FEW_PASSES = 6
_LEAST_STEP = 32


class Stream(NamedTuple):
    """What one pass of a tile fetches: `step` bytes for each term, from `start` on."""

    start: Pointer
    step: int
    #: The cache to fetch into.
    level: int
    #: The end of the kernel's panels, if the stream takes turns at pages.
    last: Pointer | None

    @property
    def pointers(self) -> list[Pointer]:
        """What to pass to a function that has this stream `as_parameters`."""
        return [self.start] if self.last is None else [self.start, self.last]

    def as_parameters(self, function: Function) -> "Stream":
        """The same stream, as the next parameters of `function`."""
        start, *last = [function.pointer_parameter() for _ in self.pointers]
        return self._replace(start=start, last=last[0] if last else None)

    def fetch(self, place: Index) -> None:
        """Ask for the bytes of term `place` in the block."""
        term = self.start.at(place * self.step)
        if self.last is None:
            for offset in range(0, self.step, LINE_BYTES):
                term.at(offset).prefetch(level=self.level)
            return
        # Neighbouring lines take neighbouring turns, so one look at the table finds several.
        size = max(LINE_BYTES, math.gcd(self.step, _PAGES * LINE_BYTES))
        for offset in range(0, self.step, size):
            address = term.at(offset).address
            within = address & (_PAGE_BYTES - size)
            ahead = ir.lookup(_TURNS, int64, within >> _LINE_BITS)
            nearest = Pointer.to(ir.minimum((address & -size) + ahead, self.last.address))
            for line in range(size // LINE_BYTES):
                nearest.at(line * _TURN_BYTES).prefetch(level=self.level)


def stream(
    code: KernelFunction, plan: Tiling, index: list[Index], block: TermBlock, turn: Index
) -> Stream | None:
    """The stream of pass number `turn` over a block of the panel that the result `index` has."""
    if not plan.reduction.streams or plan.reduction.is_cached:
        return None
    function, panel, size = code.function, plan.panel, plan.panel.dtype.itemsize
    term_bytes, passes = panel.view.strides[-1] * size, plan.strips * plan.stack
    here = code.elements(panel, [*index[:-1], 0, *block.start]).at()
    # What lies beyond this kernel's panels may be another thread's to read.
    last = code.elements(panel, [n - 1 for n in plan.shape + plan.reduction.shape]).at()
    if passes == 1:
        return Stream(here, term_bytes, 1, last)
    step, terms = math.ceil(term_bytes / passes), function.index(1)
    for extent in block.extents:
        terms = terms * extent
    lead = terms * (turn * step) + longest_block(plan.reduction) * term_bytes
    if passes <= _FEW_PASSES and step >= _LEAST_STEP:
        return Stream(here.at(lead), step, 2, last)
    return Stream(here.at(ir.select(here.at(lead).address < last.address, lead, 0)), step, 2, None)
