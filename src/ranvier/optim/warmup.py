"""Schedules that rise before they fall."""

from ranvier.core.arguments import finite
from ranvier.core.errors import ArgumentError
from ranvier.optim.schedules import (
    Cosine,
    Schedule,
    exponential_decay,
    interpolated,
    join_schedules,
    linear_schedule,
)
from ranvier.optim.settings import Number, factory, number, positive


@factory
def warmup_constant_schedule(init_value: Number, peak_value: Number, warmup_steps: int) -> Schedule:
    """A straight line up to `peak_value`, where it stays.

    With no `warmup_steps` it starts at the peak; Optax's stays at `init_value`.

    >>> optim.warmup_constant_schedule(0.0, 1.0, 2)(rv.arange(4)).tolist()
    [0.0, 0.5, 1.0, 1.0]
    """
    return _after_warmup(init_value, peak_value, warmup_steps, peak_value)


@factory
def warmup_cosine_decay_schedule(
    init_value: Number,
    peak_value: Number,
    warmup_steps: int,
    decay_steps: int,
    end_value: Number = 0.0,
    exponent: float = 1.0,
) -> Schedule:
    """A straight line up to `peak_value`, then half a cosine. `decay_steps` includes the warm-up.

    >>> optim.warmup_cosine_decay_schedule(0.0, 1.0, 1, 3)(rv.arange(4)).tolist()
    [0.0, 1.0, 0.5, 0.0]
    """
    steps = number("decay_steps", decay_steps) - number("warmup_steps", warmup_steps)
    decay = Cosine(
        number("peak_value", peak_value),
        number("end_value", end_value),
        positive("decay_steps includes the warm-up, so decay_steps - warmup_steps", steps),
        finite("exponent", exponent, least=0),
    )
    return _after_warmup(init_value, peak_value, warmup_steps, decay)


@factory
def warmup_exponential_decay_schedule(
    init_value: Number,
    peak_value: Number,
    warmup_steps: int,
    transition_steps: int,
    decay_rate: Number,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: Number | None = None,
) -> Schedule:
    """A straight line up to `peak_value`, then `exponential_decay` from there.

    >>> optim.warmup_exponential_decay_schedule(0.0, 1.0, 1, 1, 0.5)(rv.arange(4)).tolist()
    [0.0, 1.0, 0.5, 0.25]
    """
    decay = exponential_decay(
        peak_value, transition_steps, decay_rate, transition_begin, staircase, end_value
    )
    return _after_warmup(init_value, peak_value, warmup_steps, decay)


@factory
def cosine_onecycle_schedule(
    transition_steps: int,
    peak_value: Number,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> Schedule:
    """Up from `peak_value / div_factor` for `pct_start` of the steps, then down, on half cosines.

    It ends `final_div_factor` times below its start.

    >>> optim.cosine_onecycle_schedule(10, 1.0)(3).item()
    1.0
    """
    rise, fall = _divisors(div_factor, final_div_factor)
    boundaries = _boundaries(transition_steps, pct_start=pct_start)
    scales = list(zip(boundaries, (rise, 1 / (rise * fall)), strict=True))
    return interpolated("cosine", number("peak_value", peak_value) / rise, scales)


@factory
def linear_onecycle_schedule(
    transition_steps: int,
    peak_value: Number,
    pct_start: float = 0.3,
    pct_final: float = 0.85,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> Schedule:
    """Up from `peak_value / div_factor` until `pct_start` of the steps, back until `pct_final`.

    It then falls `final_div_factor` times further. All three parts are straight lines.

    >>> optim.linear_onecycle_schedule(10, 1.0)(3).item()
    1.0
    """
    rise, fall = _divisors(div_factor, final_div_factor)
    boundaries = _boundaries(transition_steps, pct_start=pct_start, pct_final=pct_final)
    scales = list(zip(boundaries, (rise, 1 / rise, 1 / fall), strict=True))
    return interpolated("linear", number("peak_value", peak_value) / rise, scales)


def _after_warmup(start: Number, peak: Number, steps: int, after: Schedule | Number) -> Schedule:
    number("warmup_steps", steps, least=0)
    return join_schedules([linear_schedule(start, peak, steps), after], [steps])


def _divisors(div_factor: float, final_div_factor: float) -> tuple[float, float]:
    rise, fall = positive("div_factor", div_factor), positive("final_div_factor", final_div_factor)
    return float(rise), float(fall)


def _boundaries(transition_steps: int, **shares: float) -> list[int]:
    steps = float(positive("transition_steps", transition_steps))
    marks = [0.0, *(finite(name, share) for name, share in shares.items()), 1.0]
    if marks != sorted(marks):
        raise ArgumentError(f"Shares of the steps must rise from 0 to 1, but got {shares}.")
    return [int(mark * steps) for mark in marks[1:]]
