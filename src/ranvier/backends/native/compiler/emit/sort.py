"""A stable merge sort with no branch on the data."""

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit import outside
from ranvier.backends.native.compiler.emit.polling import MERGE_CYCLES, PIECE_CYCLES, Poll
from ranvier.backends.native.compiler.ir import Function, Module, Variable
from ranvier.core.dtypes import int64, uint64

_PIECE = PIECE_CYCLES // MERGE_CYCLES  # Elements between two counts. It is a power of two.


def sort_function(module: Module, rows: int, length: int, look: str | None) -> str:
    """A function of (keys, order, space) that sorts each row. `space` holds three rows.

    If it is to poll with the function `look`, the arena and the thread's countdown follow.
    """
    function = Function(module)
    all_keys, all_order, space = (function.pointer_parameter() for _ in range(3))
    polling = [function.pointer_parameter() for _ in range(2)] if look else []
    merge = _merge_function(module, look, min(length, _PIECE))
    passes = (length - 1).bit_length()
    with function.loop(rows) as row:
        keys = all_keys.at(row * length, uint64)
        # Each pass moves to the other side, and the last must end in the result.
        orders = [all_order.at(row * length, int64), space]
        with function.loop(length) as place:
            orders[passes % 2].at(place, int64).store(function.index(place))
        for done in range(passes):
            side = (passes - done) % 2
            merged = space.at((1 + side) * length, uint64)
            buffers = keys, orders[side], merged, orders[1 - side]
            function.call(merge, *buffers, length, 1 << done, *polling)
            if polling:
                outside.return_if_stopped(function, polling[0])
            keys = merged
    return module.define(function, "sort")


def _merge_function(module: Module, look: str | None, piece: int) -> str:
    """A function that merges each pair of neighbouring sorted runs of `width`."""
    function = Function(module)
    keys, order, merged_keys, merged_order = (function.pointer_parameter() for _ in range(4))
    length, width = function.index_parameter(), function.index_parameter()
    poll = Poll(look, function.pointer_parameter(), function.pointer_parameter()) if look else None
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
            if poll:
                with function.when(function.index(place) & (_PIECE - 1) == 0):
                    poll.count(piece * MERGE_CYCLES)
        start.value = end
    return module.define(function, "merge")
