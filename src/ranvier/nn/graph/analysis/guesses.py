"""The numbers that a user's code could compare a size with, for where no trace shows that."""

import dis
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray

from ranvier.core.exports import is_ours
from ranvier.transforms.reads import reachable

#: No size beyond this is tried.
LARGEST = 2**20
_MOST_NUMBERS = 256  # Each costs a few traces, and code may reach a whole vocabulary of them.
_MOST_FACTORS = 12


def numbers_in(*roots: object) -> list[int]:
    """The numbers in users' code and objects that could be sizes, rounded down."""
    code, values = reachable(*roots)
    found = constants_in([*roots, *code, *values])
    numbers = [x for x in found if _is_plain(x) and 0 < x <= LARGEST]
    return list(dict.fromkeys(map(int, numbers)))[:_MOST_NUMBERS]


def constants_in(values: Iterable[object]) -> Iterator[object]:
    """`values`, and all that is written in those that are code."""
    for value in values:
        yield value
        if isinstance(value, CodeType | tuple | frozenset):
            yield from constants_in(value.co_consts if isinstance(value, CodeType) else value)


def numbers_near(frame: FrameType) -> NDArray[np.int64]:
    """In order, those that its code can reach or may multiply out, and one less than each."""
    named = [frame.f_globals.get(name) for name in frame.f_code.co_names]
    nearby = itertools.filterfalse(_is_data_set, [*named, *frame.f_locals.values()])
    numbers = numbers_in(frame.f_code, *nearby)
    if _compares_a_product(frame.f_code):
        pairs = itertools.combinations_with_replacement(numbers[:_MOST_FACTORS], 2)
        numbers += itertools.starmap(operator.mul, pairs)
    # One more than each is tried in any case, as the least size past it.
    return np.union1d(np.array(numbers, np.int64), np.array(numbers, np.int64) - 1)


@functools.lru_cache(256)
def _compares_a_product(code: CodeType) -> bool:
    """Whether any line both multiplies and compares."""
    steps = [(x.positions.lineno, x) for x in dis.get_instructions(code) if x.positions]
    compares = {line for line, x in steps if x.opname in ("COMPARE_OP", "CONTAINS_OP")}
    return any(
        line in compares and x.opname == "BINARY_OP" and x.argrepr == "*" for line, x in steps
    )


def _is_data_set(value: object) -> bool:
    return isinstance(value, list | tuple | dict | set) and len(value) > _MOST_NUMBERS


def _is_plain(value: object) -> TypeGuard[float]:
    """Whether it is a number, and not one of this package's that follow a size."""
    return isinstance(value, int | float | np.integer) and not is_ours(type(value).__module__)
