"""Timing and verifying one primitive on one backend."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Literal

import numpy as np

from ranvier.bench.cases import Array, Case
from ranvier.bench.verification import find_mismatch
from ranvier.core import devices
from ranvier.core.backend import Interpreter
from ranvier.core.primitive import spelled_out
from ranvier.core.tensor import Tensor

_MEASURES: dict[str, Callable[[list[float]], float]] = {
    "mean": statistics.fmean,
    "std": statistics.pstdev,
    "min": min,
    "max": max,
}


@dataclass
class Trial:
    """How a primitive fared. `seconds` has the time of each call whose results were right."""

    status: Literal["ok", "wrong", "failed", "not implemented"] = "ok"
    note: str = ""
    first_call: float | None = None
    seconds: list[float] = field(default_factory=list)

    def summary(self) -> dict[str, float | None]:
        """The mean, standard deviation, least and greatest of `seconds`, or None if it is empty."""
        return {name: of(self.seconds) if self.seconds else None for name, of in _MEASURES.items()}


class _WrongResultError(Exception):
    pass


def run_trial(case: Case, device: str, warm_up: int, repeat: int) -> Trial:
    """Check `case` un-jitted, then compile it, call it `warm_up` times and time `repeat` calls."""
    trial = Trial()
    expected = _un_jitted(case, "numpy")
    try:
        _measure(trial, case, device, expected, warm_up, repeat)
    except _WrongResultError as error:
        trial.status, trial.note = "wrong", str(error)
    except NotImplementedError:
        trial.status, trial.note = "not implemented", "not implemented"
    except Exception as error:  # The backend is on trial, and may fail in any way.
        trial.status, trial.note = "failed", f"{type(error).__name__}: {error}"
    return trial


def _measure(
    trial: Trial, case: Case, device: str, expected: Sequence[Array], warm_up: int, repeat: int
) -> None:
    def check(how: str, results: Sequence[Array]) -> None:
        mismatch = find_mismatch(case.graph.equations[0].primitive.name, results, expected)
        if mismatch is not None:
            raise _WrongResultError(f"wrong result {how}: {mismatch}")

    check("un-jitted", _un_jitted(case, device))
    backend = devices.backend_of(device)
    arguments = [
        Tensor(spec, backend.put(operand, device), device)
        for spec, operand in zip(case.graph.input_specs, case.operands, strict=True)
    ]
    devices.wait(arguments)

    def call() -> list[Tensor]:
        results = executable(arguments, device)
        devices.wait(results)
        return results

    start = perf_counter()
    executable = backend.compile(spelled_out(case.graph, backend.replaces), device)
    results = call()
    trial.first_call = perf_counter() - start
    check("compiled", [np.asarray(result) for result in results])
    for _ in range(warm_up):
        call()
    for _ in range(repeat):
        start = perf_counter()
        results = call()
        elapsed = perf_counter() - start
        check("on a later call", [np.asarray(result) for result in results])
        trial.seconds.append(elapsed)


def _un_jitted(case: Case, device: str) -> list[Array]:
    backend = devices.backend_of(device)
    buffers = [backend.put(operand, device) for operand in case.operands]
    results = Interpreter(backend, spelled_out(case.graph, backend.replaces), device).run(buffers)
    return [np.asarray(backend.get(result)) for result in results]
