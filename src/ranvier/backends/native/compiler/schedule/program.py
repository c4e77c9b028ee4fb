"""A program: kernels and the instructions that order, repeat and share them out."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.slabs import SQUARE, Slabs
from ranvier.backends.native.compiler.schedule.views import Buffer, Row
from ranvier.core.dtypes import NAMES, DType
from ranvier.core.spec import Shape, Spec

Block: TypeAlias = "list[Instruction]"

_MANY_REPEATS = 8


class Place(NamedTuple):
    """Where a row-major tensor starts: a buffer, and an offset in bytes."""

    buffer: Buffer
    offset: int = 0


@dataclasses.dataclass(eq=False)
class Routine:
    """An instruction that sees whole tensors in memory, and so fuses with nothing."""

    inputs: list[Place]
    outputs: list[Buffer]

    @property
    def reads(self) -> set[Buffer]:
        return {place.buffer.storage for place in self.inputs}

    @property
    def writes(self) -> set[Buffer]:
        return {buffer.storage for buffer in self.outputs}


@dataclasses.dataclass(eq=False)
class HostCall(Routine):
    """A primitive that NumPy runs. `key` names the equation."""

    key: str

    def __str__(self) -> str:
        return f"NumPy: {self.key}"


@dataclasses.dataclass(eq=False)
class Sort(Routine):
    """The stable order of each row of uint64 keys. Its second output is its working space."""

    rows: int
    length: int

    def __str__(self) -> str:
        return f"int64[{self.rows}, {self.length}] argsort"


@dataclasses.dataclass(eq=False)
class Elimination(Routine):
    """Work on `batch` matrices in slabs, in place: its last input is also its first output."""

    dtype: DType
    batch: int
    layout: Slabs

    @property
    def units(self) -> int:
        """The slabs, which threads share."""
        return self.batch * self.layout.number

    @property
    def rounds(self) -> int:
        """How often each slab is visited. With several rounds, the last output counts them."""
        return 1

    @property
    def cycles(self) -> int:
        """A rough cost on one core, of the work in squares and that in products."""
        rows, columns = self.layout
        return self.batch * rows * (columns + SQUARE) * (4 + self._terms // 32)

    @property
    def _terms(self) -> int:
        return self.layout.rows

    def __str__(self) -> str:
        return f"{NAMES[self.dtype]}{[self.batch, *self.layout]}"


@dataclasses.dataclass(eq=False)
class Factoring(Elimination):
    """Cholesky or LU. The outputs are the factors and their diagonal, and at last the round.

    Between those, LU has the first place of each row, and the row that each pivot came from.
    """

    is_cholesky: bool

    @property
    def rounds(self) -> int:
        layout = self.layout
        return math.ceil(layout.pivots / layout.width) + (layout.number > 1)

    @property
    def _terms(self) -> int:
        return self.layout.pivots

    def __str__(self) -> str:
        return f"{super().__str__()} {'cholesky' if self.is_cholesky else 'lu'}"


@dataclasses.dataclass(eq=False)
class Substitution(Elimination):
    """Triangular systems. The inputs are the triangles, and right sides with this `layout`."""

    lower: bool
    unit_diagonal: bool

    def __str__(self) -> str:
        return f"{super().__str__()} {'forward' if self.lower else 'back'} substitution"


class Fence(Routine):
    """No work. It counts as writing what it reads, so nothing that uses those moves above it."""

    def __str__(self) -> str:
        return "barrier"


class Carry(NamedTuple):
    """A value that a block replaces, and where the block puts the next one."""

    current: Buffer
    next: Buffer
    spec: Spec


class Nest:
    """An instruction that runs blocks of others."""

    @property
    def blocks(self) -> list[Block]:
        raise NotImplementedError

    @property
    def reads(self) -> set[Buffer]:
        return {buffer for block in self.blocks for each in block for buffer in each.reads}

    @property
    def writes(self) -> set[Buffer]:
        return {buffer for block in self.blocks for each in block for buffer in each.writes}


@dataclasses.dataclass(eq=False)
class Loop(Nest):
    """`body`, `length` times, or with no length for as long as `test` leaves `control` true.

    With a length, `control` holds the count that the body's `Row`s follow.
    """

    body: Block
    carries: list[Carry]
    control: Buffer
    length: int | None = None
    reverse: bool = False
    test: Block = dataclasses.field(default_factory=list)
    rows: list[Row] = dataclasses.field(default_factory=list)

    @property
    def blocks(self) -> list[Block]:
        return [self.test, self.body]

    @property
    def reads(self) -> set[Buffer]:
        return self._whole(self.inner_reads)

    @property
    def writes(self) -> set[Buffer]:
        return self._whole(self.inner_writes)

    @property
    def inner_reads(self) -> set[Buffer]:
        """What one round reads."""
        return super().reads

    @property
    def inner_writes(self) -> set[Buffer]:
        """What one round writes."""
        return super().writes

    def _whole(self, buffers: set[Buffer]) -> set[Buffer]:
        """What the rest of the program sees: each row's parent, the carries and the control."""
        seen = {
            b.parent.storage if isinstance(b, Row) and b.counter is self.control else b
            for b in buffers
        }
        return seen | {carry.current.storage for carry in self.carries} | {self.control}

    @property
    def lone_region(self) -> Region | None:
        """The body, if it is one region whose chunks can each run all the rounds by themselves."""
        match self.body:
            case [Region(is_self_contained=True) as region] if self.length is not None:
                return region
        return None

    def __str__(self) -> str:
        if self.length is None:
            return "while"
        return f"repeat {self.length} times{', chunk by chunk' if self.lone_region else ''}"


@dataclasses.dataclass(eq=False)
class Branch(Nest):
    """One block if the boolean at `condition` is true, and otherwise the other."""

    condition: Place
    if_true: Block
    if_false: Block

    @property
    def blocks(self) -> list[Block]:
        return [self.if_true, self.if_false]

    @property
    def reads(self) -> set[Buffer]:
        return super().reads | {self.condition.buffer.storage}

    def __str__(self) -> str:
        return "if"


@dataclasses.dataclass(eq=False)
class Region:
    """Independent chunks, which threads share. Each goes through all `stages` while in cache.

    They are numbered through `grid` in row-major order. If those at the end of its first axis are
    shorter than the others, they run `last` instead.
    """

    grid: Shape
    stages: list[Kernel]
    last: list[Kernel]
    # Whether a chunk reads nothing that another writes, however often each of them runs.
    is_self_contained: bool

    @property
    def chunks(self) -> int:
        return math.prod(self.grid)

    @property
    def whole_chunks(self) -> int:
        """How many of the chunks run `stages`."""
        return (self.grid[0] - bool(self.last)) * math.prod(self.grid[1:])

    @property
    def reads(self) -> set[Buffer]:
        return {buffer for stage in self.stages for buffer in stage.reads}

    @property
    def writes(self) -> set[Buffer]:
        return {buffer for stage in self.stages for buffer in stage.writes}

    def __str__(self) -> str:
        return f"in parallel, {' by '.join(map(str, self.grid))} chunks of"


Instruction: TypeAlias = Kernel | HostCall | Sort | Elimination | Fence | Loop | Branch | Region


@dataclasses.dataclass(eq=False)
class Program:
    """What a graph compiles to. The arena ends with `scratch_size` bytes for each thread."""

    body: Block
    arguments: list[Buffer]
    results: list[Buffer]  # Those that are not in `state`.
    state: list[Carry]  # The arguments that it overwrites with results.
    arena_size: int = 0
    scratch_offset: int = 0
    scratch_size: int = 0
    strip_size: int = 0  # What each thread needs besides, if kernels pad their images in strips.

    def __str__(self) -> str:
        return "\n".join([f"arena of {self.arena_size:,} bytes", *_lines(self.body)])


def walk(block: Block) -> Iterator[Instruction]:
    """Every instruction, each before those inside it."""
    for instruction in block:
        yield instruction
        for inner in instruction.blocks if isinstance(instruction, Nest) else ():
            yield from walk(inner)


def can_fail(instruction: Instruction) -> bool:
    """Whether it may stop the program with an error."""
    return any(isinstance(each, HostCall) for each in walk([instruction]))


def copies_in(instruction: Instruction) -> list[tuple[Buffer, Buffer]]:
    """The source and the target of each copy of a whole buffer that it makes."""
    kernels = (each for each in walk([instruction]) if isinstance(each, Kernel))
    return [ends for kernel in kernels if (ends := kernel.copied)]


def _without_repeats(lines: list[str]) -> Iterator[str]:
    """`lines`, with each stretch that runs for many pieces of a chunk given once."""
    while lines:
        stretch = lines[: lines.index(lines[0], 1)] if lines[0] in lines[1:] else lines
        size, count = len(stretch), 1
        while lines[count * size : (count + 1) * size] == stretch:
            count += 1
        if count < _MANY_REPEATS:
            yield lines.pop(0)
        else:
            yield from (f"{count} times", *[f"  {line}" for line in stretch])
            del lines[: count * size]


def _lines(block: Block) -> Iterator[str]:
    for instruction in block:
        scope = instruction.scope if isinstance(instruction, Kernel) else ""
        yield f"{instruction}  # {scope}" if scope else str(instruction)
        if isinstance(instruction, Region):
            yield from (f"  {line}" for line in _without_repeats([*_lines([*instruction.stages])]))
        elif isinstance(instruction, Nest):
            first, second = instruction.blocks
            yield from (f"  {line}" for line in _lines(first))
            if first and second:
                yield "else" if isinstance(instruction, Branch) else "do"
            yield from (f"  {line}" for line in _lines(second))
