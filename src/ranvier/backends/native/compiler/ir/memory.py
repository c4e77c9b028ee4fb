"""Pointers, and moving vectors to and from memory without touching a byte beyond their lanes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ranvier.backends.native.compiler.ir.values import (
    Index,
    Value,
    cast,
    literal,
    shuffle,
    type_name,
    type_suffix,
)
from ranvier.core import dtypes
from ranvier.core.dtypes import DType

if TYPE_CHECKING:
    from ranvier.backends.native.compiler.ir.function import Function

# Up to this stride, one wide masked access and a shuffle beat an access for each lane.
SHUFFLED_STRIDE = 4


def lanes_for(count: int) -> int:
    """The lanes of the narrowest vector that holds `count` elements."""
    return 1 << (count - 1).bit_length()


class Pointer:
    """An address. Loads through one that is `read_only` are shared where they repeat."""

    __slots__ = ("function", "read_only", "ref")

    def __init__(self, function: Function, ref: str, read_only: bool = False) -> None:
        self.function = function
        self.ref = ref
        self.read_only = read_only

    def __str__(self) -> str:
        return f"ptr {self.ref}"

    @classmethod
    def to(cls, address: Value) -> Pointer:
        """The pointer whose `address` this is."""
        return cls(address.function, address.function.pure(f"inttoptr {address} to ptr"))

    @property
    def address(self) -> Value:
        """The address as an int64."""
        return Value(self.function, self.function.pure(f"ptrtoint {self} to i64"), dtypes.int64)

    def at(self, index: Index, dtype: DType = dtypes.uint8) -> Pointer:
        """The address `index` elements of `dtype` further on."""
        if isinstance(index, int) and index == 0:
            return self
        offset = f"i64 {index}" if isinstance(index, int) else index
        ref = self.function.pure(f"getelementptr i{dtype.itemsize * 8}, {self}, {offset}")
        return Pointer(self.function, ref, self.read_only)

    def load(self, dtype: DType, count: int = 1, stride: int = 1, lanes: int = 0) -> Value:
        """`count` elements, `stride` apart, in the first of `lanes` lanes.

        By default the vector is the narrowest that holds them. Other lanes hold zero.
        """
        lanes = lanes or lanes_for(count)
        if dtype == dtypes.bool_:
            return self.load(dtypes.uint8, count, stride, lanes) != 0
        if lanes == 1 or (stride == 1 and count == lanes):
            return self._read(f"load {type_name(dtype, lanes)}, {self}, align 1", dtype, lanes)
        if count == 1 or not 0 < stride <= SHUFFLED_STRIDE:
            return self.gather(dtype, [lane * stride for lane in range(count)], lanes)
        if stride == 1 and self.function.module.masks_are_slow:
            return self._load_ends(dtype, count, lanes)
        width = lanes_for(lanes * stride)
        vector, mask = type_name(dtype, width), self._mask(count, stride, width)
        name = f"llvm.masked.load.{type_suffix(dtype, width)}.p0"
        self.function.module.declare(vector, name, ["ptr", mask.type, vector])
        call = f"call {vector} @{name}(ptr align 1 {self.ref}, {mask}, {vector} zeroinitializer)"
        wide = self._read(call, dtype, width)
        return wide if stride == 1 else shuffle(wide, wide, range(0, lanes * stride, stride))

    def gather(self, dtype: DType, indices: Sequence[Index], lanes: int) -> Value:
        """The elements at `indices`, read one by one, which beats most CPUs' gather instruction."""
        vector = self.function.constant(0, dtype).spread(lanes)
        for lane, index in enumerate(indices):
            vector = vector.with_lane(lane, self.at(index, dtype).load(dtype))
        return vector

    def store(self, value: Value, count: int = 0, stride: int = 1) -> None:
        """Write the first `count` lanes of `value`, by default all, `stride` elements apart."""
        count = count or value.lanes
        if value.dtype == dtypes.bool_:
            value = cast(value, dtypes.uint8)
        if count == 1:
            self.function.effect(f"store {value.lane(0)}, {self}, align 1")
        elif stride == 1 and count == value.lanes:
            self.function.effect(f"store {value}, {self}, align 1")
        elif stride == 1:
            # Two overlapping stores. A masked one would stall any load of the bytes that follow.
            part = lanes_for(count + 1) // 2
            for first in sorted({0, count - part}):
                self.at(first, value.dtype).store(shuffle(value, value, range(first, first + part)))
        elif not 0 < stride <= SHUFFLED_STRIDE:
            for lane in range(count):
                self.at(lane * stride, value.dtype).store(value.lane(lane))
        else:
            width = lanes_for(value.lanes * stride)
            value = shuffle(value, value, [lane // stride for lane in range(width)])
            mask = self._mask(count, stride, width)
            name = f"llvm.masked.store.{type_suffix(value.dtype, width)}.p0"
            self.function.module.declare("void", name, [value.type, "ptr", mask.type])
            self.function.effect(f"call void @{name}({value}, ptr align 1 {self.ref}, {mask})")

    def prefetch(self, *, to_write: bool = False, level: int = 1) -> None:
        """Start bringing this line into the cache of `level`. A prefetch never faults."""
        self.function.module.declare("void", "llvm.prefetch.p0", ["ptr", "i32", "i32", "i32"])
        options = f"i32 {to_write:d}, i32 {4 - level}, i32 1"
        self.function.effect(f"call void @llvm.prefetch.p0({self}, {options})")

    def load_pointer(self, index: int) -> Pointer:
        """Entry `index` of the table of pointers at this address."""
        entry = self.at(index, dtypes.int64)
        return Pointer(self.function, self.function.result(f"load ptr, {entry}"))

    def store_pointer(self, index: int, pointer: Pointer) -> None:
        """Set entry `index` of the table of pointers at this address."""
        self.function.effect(f"store {pointer}, {self.at(index, dtypes.int64)}")

    def load_atomic(self) -> Value:
        """The int64 here. The atomic operations that read are sequentially consistent."""
        return self._atomic(f"load atomic i64, {self} seq_cst, align 8")

    def store_atomic(self, value: Index) -> None:
        """Set the int64 here, after all earlier writes, and go on without waiting for it."""
        self.function.effect(f"store atomic {self.function.index(value)}, {self} release, align 8")

    def exchange(self, value: Index) -> Value:
        """Set the int64 here, and give what it was."""
        return self._atomic(f"atomicrmw xchg {self}, {self.function.index(value)} seq_cst")

    def fetch_add(self, value: Index) -> Value:
        """Add to the int64 here, and give what it was."""
        return self._atomic(f"atomicrmw add {self}, {self.function.index(value)} seq_cst")

    def compare_exchange(self, expected: Index, value: Index) -> Value:
        """Set the int64 here if it is `expected`, and give whether it was."""
        function = self.function
        operands = f"{self}, {function.index(expected)}, {function.index(value)}"
        pair = function.result(f"cmpxchg {operands} seq_cst seq_cst")
        return Value(function, function.pure(f"extractvalue {{i64, i1}} {pair}, 1"), dtypes.bool_)

    def _atomic(self, instruction: str) -> Value:
        return Value(self.function, self.function.result(instruction), dtypes.int64)

    def _load_ends(self, dtype: DType, count: int, lanes: int) -> Value:
        """A short vector from two overlapping loads, which match the two that `store` makes."""
        part = lanes_for(count + 1) // 2
        low, high = (self.at(first, dtype).load(dtype, part) for first in (0, count - part))
        joined = shuffle(low, high, [*range(part), *range(3 * part - count, 2 * part)])
        zeros = self.function.constant(0, dtype).spread(count)
        return shuffle(joined, zeros, [min(lane, count) for lane in range(lanes)])

    def _read(self, instruction: str, dtype: DType, lanes: int) -> Value:
        emit = self.function.pure if self.read_only else self.function.result
        return Value(self.function, emit(instruction), dtype, lanes)

    def _mask(self, count: int, stride: int, width: int) -> Value:
        wanted = range(0, count * stride, stride)
        return self.function.vector([lane in wanted for lane in range(width)], dtypes.bool_)


def load_transposed(rows: Sequence[Pointer], dtype: DType, count: int, lanes: int) -> list[Value]:
    """For each of the `count` elements from `rows` on, a vector with one lane for each row.

    It swaps blocks of 1, 2, 4, ... across the diagonal of a square. Lanes with no row hold zero.
    """
    square = [row.load(dtype, count, 1, lanes) for row in rows]
    square += [rows[0].function.constant(0, dtype).spread(lanes)] * (lanes - len(rows))
    block = 1
    while block < lanes:
        upper = [lanes + lane - block if lane & block else lane for lane in range(lanes)]
        lower = [lanes + lane if lane & block else lane + block for lane in range(lanes)]
        for row in (row for row in range(lanes) if not row & block):
            pair = square[row], square[row + block]
            square[row], square[row + block] = shuffle(*pair, upper), shuffle(*pair, lower)
        block *= 2
    return square[:count]


def lookup(table: Sequence[float], dtype: DType, index: Value) -> Value:
    """`table[index]` for each lane. Every lane's index must be in range, whatever the input."""
    function, element = index.function, type_name(dtype)
    entries = ", ".join(f"{element} {literal(entry, dtype)}" for entry in table)
    name = function.module.constant(f"[{len(table)} x {element}] [{entries}]")
    start = Pointer(function, name, read_only=True)
    wide = cast(index, dtypes.int64)
    if index.lanes == 1:
        return start.at(wide, dtype).load(dtype)
    return start.gather(dtype, [wide.lane(lane) for lane in range(index.lanes)], index.lanes)
