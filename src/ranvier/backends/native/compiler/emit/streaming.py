"""Fetching a packed weight from memory while tiles work on the part of it that has come.

Panels lie in the order in which they are read. A lone tile fetches what it is about to read. Where
several tiles pass over a block in turn, each fetches its share of the next block, so that memory is
as busy during the last pass as during the first.
"""

import math
from typing import NamedTuple

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit.blocks import TermBlock, longest_block
from ranvier.backends.native.compiler.emit.steps import KernelFunction
from ranvier.backends.native.compiler.emit.tiling import LINE_BYTES, Tiling
from ranvier.backends.native.compiler.ir import Index, Pointer

_LEAD_BYTES = 4096  # More than memory delivers to one core in the time that a fetch takes.


class Stream(NamedTuple):
    """What one pass of a tile fetches: `step` bytes for each term, from `start` on."""

    start: Pointer
    step: int

    def fetch(self, place: Index) -> None:
        """Ask for the bytes of term `place` in the block."""
        for offset in range(0, self.step, LINE_BYTES):
            self.start.at(place * self.step).at(offset).prefetch(level=2)


def stream(
    code: KernelFunction, plan: Tiling, index: list[Index], block: TermBlock, turn: Index
) -> Stream | None:
    """The stream of pass number `turn` over a block of the panel that the result `index` has."""
    if not plan.reduction.streams or not plan.reduction.shape:
        return None
    function, panel, size = code.function, plan.panel, plan.panel.dtype.itemsize
    term_bytes, passes = panel.view.strides[-1] * size, plan.strips * plan.stack
    here = code.elements(panel, [*index[:-1], 0, *block.start]).at()
    if passes == 1:
        return Stream(here.at(_LEAD_BYTES), term_bytes)
    step, terms = math.ceil(term_bytes / passes), function.index(1)
    for extent in block.extents:
        terms = terms * extent
    lead = terms * (turn * step) + longest_block(plan.reduction) * term_bytes
    # What lies beyond this kernel's panels may be another thread's to read.
    last = code.elements(panel, [n - 1 for n in plan.shape + plan.reduction.shape]).at()
    return Stream(here.at(ir.select(here.at(lead).address < last.address, lead, 0)), step)
