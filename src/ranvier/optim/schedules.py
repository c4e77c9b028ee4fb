"""Schedules: values that depend on the number of updates so far. They compute in float64."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any, TypeAlias

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.arguments import finite
from ranvier.core.errors import ArgumentError, ShapeError, unknown_name
from ranvier.core.tensor import Tensor
from ranvier.optim.settings import (
    TUNABLE,
    Number,
    Settings,
    factory,
    number,
    positive,
    run_time,
)


class Schedule(Settings, ABC):
    """A built-in schedule. Calling it with a count of updates, or a tensor of them, gives float32.

    Optimizers also take any function of that count, which they pass as a traced int64 scalar.

    >>> optim.linear_schedule(1.0, 0.0, 4)(rv.arange(6)).tolist()
    [1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """

    def __call__(self, count: Any) -> Tensor:
        counts = ops.asarray(count)
        values = self._bound(self._numbers())._at(counts)
        return ops.broadcast_to(ops.astype(values, dtypes.float32), counts.shape)

    @abstractmethod
    def _at(self, count: Tensor) -> Tensor:
        """The float64 value. It runs on a copy whose tunable numbers are tensors."""


ScheduleLike: TypeAlias = Number | Callable[[Tensor], Any]


class Constant(Schedule):
    value: Number = field(metadata=TUNABLE)

    def _at(self, count: Tensor) -> Tensor:
        return run_time(self.value)


class Function(Schedule):
    function: Callable[[Tensor], Any]

    def _at(self, count: Tensor) -> Tensor:
        value = run_time(self.function(ops.astype(count, dtypes.int64)))
        if value.shape not in ((), count.shape):
            raise ShapeError(f"A schedule must give one number, but it gave shape {value.shape}.")
        return value


class Polynomial(Schedule):
    init_value: Number = field(metadata=TUNABLE)
    end_value: Number = field(metadata=TUNABLE)
    power: float
    transition_steps: Number = field(metadata=TUNABLE)
    transition_begin: Number = field(metadata=TUNABLE)

    def _at(self, count: Tensor) -> Tensor:
        left = 1 - _progress(count - self.transition_begin, self.transition_steps)
        return _between(self.end_value, self.init_value, _power(left, self.power))


class Exponential(Schedule):
    init_value: Number = field(metadata=TUNABLE)
    transition_steps: Number = field(metadata=TUNABLE)
    decay_rate: Number = field(metadata=TUNABLE)
    transition_begin: Number = field(metadata=TUNABLE)
    staircase: bool
    end_value: Number | None = field(metadata=TUNABLE)

    def _at(self, count: Tensor) -> Tensor:
        periods = ops.maximum(count - self.transition_begin, 0) / self.transition_steps
        value = self.init_value * self.decay_rate ** (
            ops.floor(periods) if self.staircase else periods
        )
        if self.end_value is None:
            return value
        falling = run_time(self.decay_rate) < 1
        past_end = ops.where(falling, value < self.end_value, value > self.end_value)
        return ops.where(past_end, self.end_value, value)


class Cosine(Schedule):
    init_value: Number = field(metadata=TUNABLE)
    end_value: Number = field(metadata=TUNABLE)
    decay_steps: Number = field(metadata=TUNABLE)
    exponent: float

    def _at(self, count: Tensor) -> Tensor:
        left = (1 + ops.cos(_progress(count, self.decay_steps) * math.pi)) * 0.5
        return _between(self.end_value, self.init_value, _power(left, self.exponent))


class Joined(Schedule):
    schedules: tuple[Schedule, ...] = field(metadata=TUNABLE)
    boundaries: tuple[Number, ...] = field(metadata=TUNABLE)

    def _at(self, count: Tensor) -> Tensor:
        value = self.schedules[0]._at(count)
        for boundary, schedule in zip(self.boundaries, self.schedules[1:], strict=True):
            later = schedule._at(ops.maximum(count - boundary, 0))
            value = ops.where(count < boundary, value, later)
        return value


def _progress(count: Tensor, steps: Number) -> Tensor:
    # A transition of no steps stays at its start.
    length = run_time(steps)
    return ops.minimum(ops.maximum(count, 0), length) / ops.where(length == 0, 1, length)


def _between(start: Number, end: Number, share: Tensor) -> Tensor:
    # Exact at both ends, which start + (end - start) * share is not.
    return (1 - share) * start + share * end


def _power(base: Tensor, exponent: float) -> Tensor:
    return base if exponent == 1 else base**exponent


def as_schedule(name: str, value: ScheduleLike, least: float = -math.inf) -> Schedule:
    """The schedule for the argument `name`: a number of at least `least`, or a function."""
    if isinstance(value, Schedule):
        return value
    return Function(value) if callable(value) else Constant(number(name, value, least))


@factory
def constant_schedule(value: Number) -> Schedule:
    """Always `value`.

    >>> optim.constant_schedule(0.5)(7).item()
    0.5
    """
    return Constant(number("value", value))


@factory
def polynomial_schedule(
    init_value: Number,
    end_value: Number,
    power: float,
    transition_steps: int,
    transition_begin: int = 0,
) -> Schedule:
    """From `init_value` to `end_value` as `(1 - progress) ** power`, from `transition_begin` on.

    With no `transition_steps` it stays at `init_value`.

    >>> optim.polynomial_schedule(1.0, 0.0, 2, 4)(2).item()
    0.25
    """
    return Polynomial(
        number("init_value", init_value),
        number("end_value", end_value),
        finite("power", power, least=0),
        number("transition_steps", transition_steps, least=0),
        number("transition_begin", transition_begin, least=0),
    )


@factory
def linear_schedule(
    init_value: Number, end_value: Number, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """A straight line from `init_value` to `end_value`, from `transition_begin` on.

    >>> optim.linear_schedule(0.0, 1.0, 4)(1).item()
    0.25
    """
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


@factory
def exponential_decay(
    init_value: Number,
    transition_steps: int,
    decay_rate: Number,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: Number | None = None,
) -> Schedule:
    """`init_value`, times `decay_rate` for every `transition_steps`, as far as `end_value`.

    With `staircase` it moves in jumps.

    >>> optim.exponential_decay(1.0, 10, 0.5, staircase=True)(25).item()
    0.25
    """
    return Exponential(
        number("init_value", init_value),
        positive("transition_steps", transition_steps),
        positive("decay_rate", decay_rate),
        number("transition_begin", transition_begin, least=0),
        bool(staircase),
        None if end_value is None else number("end_value", end_value),
    )


@factory
def cosine_decay_schedule(
    init_value: Number, decay_steps: int, alpha: Number = 0.0, exponent: float = 1.0
) -> Schedule:
    """Half a cosine, to the power `exponent`, from `init_value` down to `alpha * init_value`.

    >>> optim.cosine_decay_schedule(1.0, 10)(5).item()
    0.5
    """
    start = number("init_value", init_value)
    steps = positive("decay_steps", decay_steps)
    power = finite("exponent", exponent, least=0)
    return Cosine(start, start * number("alpha", alpha), steps, power)


@factory
def join_schedules(schedules: Sequence[ScheduleLike], boundaries: Sequence[int]) -> Schedule:
    """Each schedule in turn. At each boundary the next takes over, with its count at 0.

    >>> optim.join_schedules([1.0, optim.linear_schedule(0.5, 0.0, 2)], [3])(4).item()
    0.25
    """
    if len(schedules) != len(boundaries) + 1:
        raise ArgumentError(
            f"{len(schedules)} schedules need a boundary between each two, but got "
            f"{len(boundaries)} boundaries."
        )
    limits = tuple(finite("A boundary", boundary, least=0) for boundary in boundaries)
    if list(limits) != sorted(limits):
        raise ArgumentError(f"Boundaries must not go down, but got {list(boundaries)}.")
    return Joined(tuple(as_schedule("A schedule", part) for part in schedules), limits)


@factory
def piecewise_constant_schedule(
    init_value: Number, boundaries_and_scales: Mapping[int, float] | None = None
) -> Schedule:
    """`init_value`, times each scale from its boundary on.

    >>> optim.piecewise_constant_schedule(1.0, {10: 0.5, 20: 0.5})(20).item()
    0.25
    """
    boundaries, values = _corners(init_value, sorted((boundaries_and_scales or {}).items()))
    return join_schedules(values, boundaries)


@factory
def piecewise_interpolate_schedule(
    interpolate_type: str,
    init_value: Number,
    boundaries_and_scales: Mapping[int, float] | None = None,
) -> Schedule:
    """As `piecewise_constant_schedule`, but it nears each value on a "linear" or "cosine" path.

    >>> optim.piecewise_interpolate_schedule("linear", 1.0, {2: 3.0})(1).item()
    2.0
    """
    scales = sorted((boundaries_and_scales or {}).items())
    return interpolated(interpolate_type, init_value, scales)


def interpolated(kind: str, init_value: Number, scales: Sequence[tuple[int, float]]) -> Schedule:
    """The path through `(boundary, scale)` corners, which are in order but may share a boundary."""
    if kind not in ("linear", "cosine"):
        raise unknown_name("interpolate_type", kind, ("linear", "cosine"))
    boundaries, values = _corners(init_value, scales)
    pieces: list[ScheduleLike] = [
        linear_schedule(start, end, last - first)
        if kind == "linear"
        else Cosine(start, end, float(last - first), 1.0)
        for (first, start), (last, end) in itertools.pairwise(
            zip([0, *boundaries], values, strict=True)
        )
    ]
    return join_schedules([*pieces, values[-1]], boundaries)


def _corners(
    init_value: Number, scales: Sequence[tuple[int, float]]
) -> tuple[list[int], list[Number]]:
    values = [number("init_value", init_value)]
    for _, scale in scales:
        values.append(values[-1] * finite("A scale", scale, least=0))
    return [boundary for boundary, _ in scales], values
