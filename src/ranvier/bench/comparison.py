"""`compare`: time several ways of doing one thing."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real

from ranvier.bench import sampling
from ranvier.bench.report import Report, Statistics
from ranvier.bench.system import describe_system
from ranvier.core.errors import ArgumentError, DTypeError


def compare(
    functions: Mapping[str, Callable[..., object]],
    warmup: float = 2.0,
    time: float = 5.0,
    *,
    inputs: Mapping[str, object] | None = None,
    memory: bool = False,
) -> Report:
    """Time each of the named `functions`, and give a report that prints as a table.

    Each function is called once, so that it compiles, then for `warmup` seconds, and is then timed
    for `time` seconds and at least once. Tensors and JAX arrays in what it returns are waited for.
    The garbage collector stays on, as it is in real use.

    Functions take no arguments or, with named `inputs`, one; each then runs on every input, and
    the report is indexed as `report[name, input]`. `memory=True` also measures the peak of what
    Python and NumPy allocate in one call, which leaves out XLA's and PyTorch's own buffers.

    >>> from ranvier.bench import compare
    >>> numbers = list(range(1000))
    >>> ways = {"sum": lambda: sum(numbers), "formula": lambda: 999 * 1000 // 2}
    >>> report = compare(ways, warmup=0, time=0.01)
    >>> list(report), report["sum"].median <= report["sum"].p99
    (['sum', 'formula'], True)
    """
    _check_named("functions", functions)
    for name, function in functions.items():
        if not callable(function):
            raise DTypeError(
                f"compare needs a function for {name!r} but got {type(function).__name__}. "
                "Pass the function itself, or wrap the call in a lambda."
            )
    check_seconds("warmup", warmup)
    check_seconds("time", time)
    arguments: dict[str | None, tuple[object, ...]] = {None: ()}
    if inputs is not None:
        _check_named("inputs", inputs)
        arguments = {name: (value,) for name, value in inputs.items()}

    results = []
    for input_name, args in arguments.items():
        for name, function in functions.items():
            try:
                call = sampling.settled(partial(function, *args))
                if warmup:
                    sampling.sample(call, warmup)
                seconds, calls = sampling.sample(call, time)
                peak = sampling.peak_allocation(call) if memory else None
            except Exception as error:
                where = "" if input_name is None else f" on the input {input_name!r}"
                error.add_note(f"Raised while timing {name!r}{where}.")
                raise
            results.append(Statistics.of(name, input_name, seconds, calls, peak))
    return Report(describe_system(), results)


def check_seconds(option: str, value: object) -> None:
    """Refuse a length of time that is negative, endless or not a number."""
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ArgumentError(f"{option} must be a number of seconds, 0 or more, but is {value!r}.")


def _check_named(option: str, named: object) -> None:
    if not isinstance(named, Mapping) or not all(isinstance(name, str) for name in named):
        raise DTypeError(f"{option} must be a dict whose keys are names, such as {{'first': ...}}.")
    if not named:
        raise ArgumentError(f"{option} is empty: give at least one.")
