"""Stable sorts: by merging for short rows, and a byte at a time for long ones."""

import functools

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit.polling import SORT_CYCLES, Poll
from ranvier.backends.native.compiler.ir import Function, Index, Module, Pointer, Variable
from ranvier.core.dtypes import int64, uint64

_LONGEST_MERGED = 64
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS


def sort_function(module: Module, rows: int, length: int, look: str | None) -> str:
    """A function of (keys, order, space) that sorts each row. `space` holds four rows.

    If it is to poll with the function `look`, the arena and the thread's countdown follow.
    """
    function = Function(module)
    all_keys, all_order, space = (function.pointer_parameter() for _ in range(3))
    poll = Poll.from_parameters(function, look)
    with function.loop(rows) as row:
        keys, order = all_keys.at(row * length, uint64), all_order.at(row * length, int64)
        if length > _LONGEST_MERGED:
            _sort_by_digits(keys, order, space, length, poll)
        else:
            _sort_by_merging(keys, order, space, length)
            if poll:
                poll.count(length * length.bit_length() * SORT_CYCLES)
    return module.define(function, "sort")


def _sort_by_digits(
    keys: Pointer, order: Pointer, space: Pointer, length: int, poll: Poll | None
) -> None:
    """A counting sort by each digit in which the keys differ, from the lowest. Ids have few."""
    function = keys.function
    loop = functools.partial(poll.loop, cycles=SORT_CYCLES) if poll else function.loop
    counts, differences = (function.allocate(n * int64.itemsize) for n in (_DIGITS, 1))

    def entry(side: Index, place: Index) -> Pointer:
        """A key, and after it its first place. Each pass moves them to the other side."""
        return space.at((side + place) * 2, uint64)

    def counter(key: ir.Value, shift: ir.Value) -> Pointer:
        return counts.at(ir.bitcast((key >> shift) & (_DIGITS - 1), int64), int64)

    first = keys.load(uint64)
    differences.store(function.constant(0, uint64))
    with loop(length) as place:
        key = keys.at(place, uint64).load(uint64)
        entry(0, place).store(key)
        entry(0, place).at(1, int64).store(function.index(place))
        differences.store(differences.load(uint64) | (key ^ first))
    side = Variable(function.index(0))
    with function.loop(64, step=_DIGIT_BITS, changing=[side]) as bit:
        shift = ir.bitcast(function.index(bit), uint64)
        with function.when((differences.load(uint64) >> shift) & (_DIGITS - 1) != 0, [side]):
            with function.loop(_DIGITS, step=4) as digit:
                counts.at(digit, int64).store(function.index(0).spread(4))
            with loop(length) as place:
                count = counter(entry(side.value, place).load(uint64), shift)
                count.store(count.load(int64) + 1)
            other = length - side.value
            start = Variable(other)
            with function.loop(_DIGITS, changing=[start]) as digit:
                size = counts.at(digit, int64).load(int64)
                counts.at(digit, int64).store(start.value)
                start.value = start.value + size
            with loop(length) as place:
                moved = entry(side.value, place)
                count = counter(moved.load(uint64), shift)
                target = count.load(int64)
                count.store(target + 1)
                entry(0, target).store(moved.load(uint64, 2))
            side.value = other
    with loop(length) as place:
        order.at(place, int64).store(entry(side.value, place).at(1, int64).load(int64))


def _sort_by_merging(keys: Pointer, order: Pointer, space: Pointer, length: int) -> None:
    function = keys.function
    merge, passes = _merge_function(function.module), (length - 1).bit_length()
    # Each pass moves to the other side, and the last must end in the result.
    orders = [order, space]
    with function.loop(length) as place:
        orders[passes % 2].at(place, int64).store(function.index(place))
    for done in range(passes):
        side = (passes - done) % 2
        merged = space.at((1 + side) * length, uint64)
        function.call(merge, keys, orders[side], merged, orders[1 - side], length, 1 << done)
        keys = merged


def _merge_function(module: Module) -> str:
    """A function that merges each pair of neighbouring sorted runs of `width`, with no branch."""
    function = Function(module)
    keys, order, merged_keys, merged_order = (function.pointer_parameter() for _ in range(4))
    length, width = function.index_parameter(), function.index_parameter()
    start = Variable(function.index(0))
    with function.repeat(lambda: start.value < length, [start]):
        middle = ir.minimum(start.value + width, length)
        end = ir.minimum(middle + width, length)
        left, right = Variable(start.value), Variable(middle)
        with function.loop(end, start=start.value, changing=[left, right]) as place:
            left_key = keys.at(ir.minimum(left.value, length - 1), uint64).load(uint64)
            right_key = keys.at(ir.minimum(right.value, length - 1), uint64).load(uint64)
            takes_right = (right.value < end) & ((left.value >= middle) | (right_key < left_key))
            step = ir.cast(takes_right, int64)
            source = left.value + (right.value - left.value) * step
            merged_keys.at(place, uint64).store(keys.at(source, uint64).load(uint64))
            merged_order.at(place, int64).store(order.at(source, int64).load(int64))
            left.value, right.value = left.value + (1 - step), right.value + step
        start.value = end
    return module.define(function, "merge")
