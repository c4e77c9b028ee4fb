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
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from types import CodeType, FrameType
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ranvier.core import tracing
from ranvier.core.conversion import PYTHON_SCALARS
from ranvier.core.spec import Shape
from ranvier.transforms.reads import reachable

#: No size beyond this is tried.
LARGEST = 2**20
_MOST_PATHS = 256  # A Python loop over the axis has one for each size.
_MOST_NUMBERS = 256  # Each costs a few traces, and code may reach a whole vocabulary of them.

#: What a number would be at each of these sizes of the axis.
_Rule: TypeAlias = Callable[[NDArray[np.int64]], Any]

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift")
_BITWISE = ("and", "or", "xor")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

_shadowing = threading.RLock()


def turning_sizes(trace: Callable[[int], object], known: int, sizes: range) -> list[int]:
    """Some of `sizes` for each path through users' code but the one that it takes at `known`.

    `trace(size)` runs that code on tracers, and may fail.
    """
    first = _Run(known, {}).of(trace)
    if not first.shapes or len(sizes) < 2:
        return []
    beside = known - 1 if known > sizes.start else known + 1
    rules = _rules(first, _Run(beside, {}).of(trace))
    untried, size, found = np.arange(sizes.start, sizes.stop), known, set()
    with _shadowed_len(first.namespaces):
        for _ in range(_MOST_PATHS):
            is_alike = _Run(size, rules).of(trace).agrees_with(untried) | (untried == size)
            if size != known:
                # At the least size, the two paths may happen to do the same.
                found |= {size, int(untried[is_alike & (untried < known)].max(initial=size))}
            untried = untried[~is_alike]
            if not untried.size:
                break
            size = int(untried[0])
    return sorted(found)


def numbers_in(*roots: object) -> list[int]:
    """The numbers in users' code and objects that could be sizes, rounded down."""
    code, values = reachable(*roots)
    found = [x for x in constants_in([*roots, *code, *values]) if not isinstance(x, _Number)]
    numbers = [x for x in found if isinstance(x, int | float | np.integer) and 0 < x <= LARGEST]
    return list(dict.fromkeys(map(int, numbers)))[:_MOST_NUMBERS]


def constants_in(values: Iterable[object]) -> Iterator[object]:
    """`values`, and all that is written in those that are code."""
    for value in values:
        yield value
        if isinstance(value, CodeType | tuple | frozenset):
            yield from constants_in(value.co_consts if isinstance(value, CodeType) else value)


class _Run:
    """What users' code read and decided in one trace, where the axis had this `size`."""

    def __init__(self, size: int, rules: dict[Hashable, _Rule]) -> None:
        self.size = size
        #: By the place in the code, and how often that had been reached.
        self.shapes: dict[Hashable, Shape] = {}
        self.namespaces: dict[int, dict[str, Any]] = {}
        self.decisions: list[tuple[_Rule, int]] = []
        self._rules = rules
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
            # NumPy refuses a few things that Python takes, such as integers past 64 bits.
            with np.errstate(all="ignore"), contextlib.suppress(ArithmeticError, ValueError):
                agrees[agrees] = rule(sizes[agrees]) == outcome
        return agrees

    def _read(self, frame: FrameType, shape: Shape) -> Shape:
        if frame.f_code is _len.__code__ and frame.f_back:
            frame = frame.f_back
        if tracing.is_our_frame(frame):
            return shape
        # By line, since an instruction's place changes as Python specializes a call.
        line = frame.f_code, frame.f_lineno
        self._visits[line] += 1
        place = line, self._visits[line]
        self.shapes[place] = shape
        self.namespaces[id(frame.f_globals)] = frame.f_globals
        return tuple(self._followed(size, (place, axis)) for axis, size in enumerate(shape))

    def _followed(self, size: int, key: Hashable) -> int:
        """`size` with its rule. On a path not seen before, any rule that gives it will do."""
        for rule in [self._rules[key]] if key in self._rules else self._rules.values():
            if rule is not _fixed and rule(np.array(self.size)) == size:
                return _Integer(size).following(rule, self)
        return size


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
        """As a key or a plain number, it may meet any other that the calling code can reach."""
        caller = sys._getframe(2)
        if tracing.is_our_frame(caller):
            return
        named = [caller.f_globals.get(name) for name in caller.f_code.co_names]
        numbers = np.sort(numbers_in(caller.f_code, *named, *caller.f_locals.values()))

        def rank(sizes: NDArray[np.int64]) -> Any:
            values = np.floor(self.rule(sizes))
            return numbers.searchsorted(values, "left") + numbers.searchsorted(values, "right")

        self.run.decisions.append((rank, int(rank(np.array(self.run.size)))))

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
        own.run.decisions.append((rule, bool(result)))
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


def _len(x: Sized) -> int:
    return x.shape[0] if isinstance(x, tracing.Tracer) and x.ndim else len(x)


@contextlib.contextmanager
def _shadowed_len(namespaces: dict[int, dict[str, Any]]) -> Iterator[None]:
    """Python's `len` gives only plain integers, so these modules get an equal one meanwhile."""
    with _shadowing:
        shadowed = [names for names in namespaces.values() if "len" not in names]
        try:
            for names in shadowed:
                names["len"] = _len
            yield
        finally:
            for names in shadowed:
                names.pop("len", None)
