"""Finding the sizes of an axis at which a user's Python takes another path.

A trace shows only the path that was taken. So the code is traced with sizes that know what they
would be at every other size of the axis, and keep that through arithmetic. Each comparison then
tells which other sizes would have gone the same way, and the next trace is of one that would not.

What is found is a list of sizes to try. The traces here are thrown away, and prove nothing.
"""

from __future__ import annotations

import collections
import contextlib
import operator
import sys
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ranvier.core import tracing
from ranvier.core.conversion import PYTHON_SCALARS
from ranvier.core.spec import Shape
from ranvier.nn.graph.analysis.guesses import LARGEST, numbers_near

_MOST_PATHS = 256  # A Python loop over the axis has one for each size.
_TELLING_SIZES = np.array([1, 2, 1009, LARGEST])

#: What a number would be at each of these sizes of the axis.
_Rule: TypeAlias = Callable[[NDArray[np.int64]], Any]

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift")
_BITWISE = ("and", "or", "xor")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def turning_sizes(
    trace: Callable[[int], object], known: int, sizes: range, *, guesses: bool = True
) -> list[int]:
    """Some of `sizes` for each path through users' code but the one that it takes at `known`.

    `trace(size)` runs that code on tracers, and may fail. Where a size has become a plain number,
    there can only be `guesses`, from the numbers that the code could compare it with.
    """
    search = _Search()
    first = _Run(known, search).of(trace)
    if not first.shapes or len(sizes) < 2:
        return []
    beside = known - 1 if known > sizes.start else known + 1
    search.rules = _rules(first, _Run(beside, search).of(trace))
    every = np.arange(sizes.start, sizes.stop)
    untried, size, found = every, known, set()
    for _ in range(_MOST_PATHS):
        is_alike = _Run(size, search).of(trace).agrees_with(untried) | (untried == size)
        if size != known:
            # At the least size, the two paths may happen to do the same.
            found |= {size, int(untried[is_alike & (untried < known)].max(initial=size))}
        untried = untried[~is_alike]
        if not untried.size:
            break
        size = int(untried[0])
    for rank in search.ranks.values() if guesses else ():
        with _as_far_as_numpy_goes():
            found.update(every[np.unique(rank(every), return_index=True)[1]].tolist())
    return sorted(found - {known})


class _Search:
    """What the runs of one search learn from each other."""

    def __init__(self) -> None:
        #: For each size that code reads, by its place.
        self.rules: dict[Hashable, _Rule] = {}
        #: For each that became a plain number, its rank among the numbers that it may meet.
        self.ranks: dict[Hashable, _Rule] = {}
        #: The places at which one did.
        self.escapes: set[Hashable] = set()
        #: For each comparison, the first plain number that a size was equal to.
        self.equals: dict[Hashable, object] = {}


class _Run:
    """What users' code read and decided in one trace, where the axis had this `size`."""

    def __init__(self, size: int, search: _Search) -> None:
        self.size = size
        #: By the place in the code, and how often that had been reached.
        self.shapes: dict[Hashable, Shape] = {}
        self.decisions: list[tuple[_Rule, int]] = []
        self._search = search
        self._visits: collections.Counter[Hashable] = collections.Counter()

    def of(self, trace: Callable[[int], object]) -> _Run:
        # What led up to a failure counts too: other sizes may get past it.
        with tracing.reading_sizes(self._read), contextlib.suppress(Exception):
            trace(self.size)
        return self

    def agrees_with(self, sizes: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Whether each decision would have been the same at each of `sizes`."""
        agrees = np.ones(sizes.shape, bool)
        for rule, outcome in self.decisions:
            with _as_far_as_numpy_goes():
                agrees[agrees] = rule(sizes[agrees]) == outcome
        return agrees

    def note_comparison(self, rule: _Rule, outcome: bool, frame: FrameType, met: object) -> None:
        """`met` is the plain number that the size was equal to, if any."""
        place = self._place(frame, "comparison")
        # One that keeps up with the size is a copy of it, as in `len(x) == mask.shape[0]`.
        if met is None or self._search.equals.setdefault(place, met) == met:
            self.decisions.append((rule, outcome))

    def note_escape(self, rule: _Rule, frame: FrameType) -> None:
        """A size that is now a key or a plain number may meet any other that `frame` can reach."""
        if tracing.is_our_frame(frame):
            return
        if (place := self._place(frame, "escape")) in self._search.escapes:
            return
        self._search.escapes.add(place)
        numbers = numbers_near(frame)

        def rank(sizes: NDArray[np.int64]) -> Any:
            values = np.floor(rule(sizes))
            return numbers.searchsorted(values, "left") + numbers.searchsorted(values, "right")

        # Like layers give like rules, which a few values tell apart.
        with _as_far_as_numpy_goes():
            self._search.ranks[numbers.tobytes(), rule(_TELLING_SIZES).tobytes()] = rank

    def _place(self, frame: FrameType, event: str) -> Hashable:
        # By line, since an instruction's place changes as Python specializes a call.
        line = frame.f_code, frame.f_lineno, event
        self._visits[line] += 1
        return line, self._visits[line]

    def _read(self, frame: FrameType, shape: Shape, is_len: bool) -> Shape:
        if tracing.is_our_frame(frame):
            return shape
        place = self._place(frame, "read")
        self.shapes[place] = shape
        sizes = tuple(self._followed(size, (place, axis)) for axis, size in enumerate(shape))
        # Python's `len` gives only plain integers.
        if is_len and sizes and isinstance(sizes[0], _Number):
            self.note_escape(sizes[0].rule, frame)
        return sizes

    def _followed(self, size: int, key: Hashable) -> int:
        """`size` with its rule. On a path not seen before, any rule that gives it will do."""
        rules = self._search.rules
        for rule in [rules[key]] if key in rules else rules.values():
            if rule is not _fixed and rule(np.array(self.size)) == size:
                return _Integer(size).following(rule, self)
        return size


@contextlib.contextmanager
def _as_far_as_numpy_goes() -> Iterator[None]:
    """NumPy refuses a few things that Python takes, such as integers past 64 bits."""
    with np.errstate(all="ignore"), contextlib.suppress(ArithmeticError, ValueError):
        yield


def _fixed(sizes: NDArray[np.int64]) -> None:
    """Marks a size that does not depend on the axis."""


def _rules(one: _Run, other: _Run) -> dict[Hashable, _Rule]:
    """For each size that both runs read, the line through its two values."""

    def line(own: int, theirs: int) -> _Rule:
        slope = (theirs - own) // (other.size - one.size)
        return (lambda sizes: own + (sizes - one.size) * slope) if slope else _fixed

    return {
        (place, axis): line(*pair)
        for place, shape in one.shapes.items()
        for axis, pair in enumerate(zip(shape, other.shapes.get(place, ()), strict=False))
    }


class _Number:
    """A number that depends on the axis, and tells its run what it is compared with."""

    rule: _Rule
    run: _Run

    def following(self, rule: _Rule, run: _Run) -> Self:
        self.rule, self.run = rule, run
        return self

    def _note_escape(self) -> None:
        self.run.note_escape(self.rule, sys._getframe(2))

    def __bool__(self) -> bool:
        return bool(_applied(operator.ne, self, self, 0))

    def __neg__(self) -> Any:
        return _applied(operator.neg, self, self)

    def __abs__(self) -> Any:
        return _applied(operator.abs, self, self)

    def __divmod__(self, other: Any) -> Any:
        return tuple(_applied(op, self, self, other) for op in (operator.floordiv, operator.mod))


class _Integer(_Number, int):
    def __hash__(self) -> int:
        self._note_escape()
        return int.__hash__(self)

    def __int__(self) -> int:
        self._note_escape()
        return int.__int__(self)

    def __float__(self) -> float:
        self._note_escape()
        return int.__float__(self)


class _Real(_Number, float):
    __hash__ = float.__hash__

    def __int__(self) -> int:
        self._note_escape()
        return float.__int__(self)


PYTHON_SCALARS.update({_Integer: int, _Real: float})


def _applied(operation: Callable[..., Any], own: _Number, *operands: Any) -> Any:
    """The result of an operator on `operands`, of which `own` is one."""
    if not all(isinstance(x, int | float | np.integer | np.floating) for x in operands):
        return NotImplemented
    plain = [x.real if isinstance(x, _Integer | _Real) else x for x in operands]
    result, caller = operation(*plain), sys._getframe(2)
    # `Tracer.size` multiplies on a user's behalf.
    if tracing.is_our_frame(caller) and caller.f_code.co_name != "size":
        return result

    def rule(sizes: NDArray[np.int64]) -> Any:
        return operation(*[x.rule(sizes) if isinstance(x, _Number) else x for x in operands])

    if isinstance(result, bool | np.bool_):
        met = [x for x in operands if not isinstance(x, _Number) and plain[0] == plain[1]]
        own.run.note_comparison(rule, bool(result), caller, met[0] if met else None)
    elif isinstance(result, int | np.integer):
        return _Integer(result).following(rule, own.run)
    elif isinstance(result, float):
        return _Real(result).following(rule, own.run)
    return result


def _define(name: str) -> None:
    operation = getattr(operator, f"__{name}__")
    setattr(_Number, f"__{name}__", lambda a, b: _applied(operation, a, a, b))
    if name not in _COMPARISONS:
        setattr(_Number, f"__r{name}__", lambda a, b: _applied(operation, a, b, a))


for _name in (*_ARITHMETIC, *_BITWISE, *_COMPARISONS):
    _define(_name)
