"""`ranvier bench`: time and verify each primitive on a backend."""

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from cyclopts import Parameter, validators

from ranvier.bench.cases import Case, case_for, primitive_names
from ranvier.bench.comparison import check_seconds
from ranvier.bench.system import describe_system
from ranvier.bench.table import format_table
from ranvier.bench.trials import run_trial
from ranvier.bench.units import format_time
from ranvier.core import devices, dtypes
from ranvier.core.dtypes import DType
from ranvier.core.errors import ArgumentError, unknown_name

_DEFAULT_TYPES = (dtypes.uint8, dtypes.float32, dtypes.float64)
_SHORT_NAMES = {
    re.sub(r"(?<=[uifc])(int|nt|loat|omplex)", "", name): dtype
    for name, dtype in dtypes.BY_NAME.items()
}
_TIMES = ("mean", "std", "min", "max", "first_call")


def bench(
    *,
    backend: str | None = None,
    warm_up: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 1,
    repeat: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 5,
    cooldown: float = 0,
    time_unit: Literal["auto", "ns", "us", "ms", "s"] = "auto",
    data_types: str | None = None,
    ops: str | None = None,
    stop_on_error: bool = False,
    ignore_not_implemented: bool = False,
    as_json: Annotated[bool, Parameter(name="--json")] = False,
) -> int:
    """Time each primitive on a backend, and check its results against the numpy backend.

    The exit status is 1 if a primitive is wrong, fails or is missing.

    Parameters
    ----------
    backend
        A backend or device name, or module:object. The default is the default backend.
    warm_up
        Untimed calls between the first call, which compiles, and the timed ones.
    repeat
        Timed calls.
    cooldown
        Seconds of rest between rows.
    time_unit
        The unit of the table's times. JSON is always in seconds.
    data_types
        Dtypes separated by commas (u8, i32, bf16, float32), or "all". The default is u8,f32,f64,
        and for a primitive that takes none of those, one that it takes.
    ops
        Primitives separated by commas. The default is all.
    stop_on_error
        Stop after the first row that goes wrong.
    ignore_not_implemented
        Do not count a missing primitive as an error.
    as_json
        Print a list of rows as JSON.
    """
    check_seconds("--cooldown", cooldown)
    names = primitive_names() if ops is None else _primitives(ops)
    types = None if data_types is None else _data_types(data_types)
    device = devices.default_device() if backend is None else _start(backend)
    rows: list[dict[str, Any]] = []
    errors = 0
    for name, dtype, case in _cases(names, types):
        time.sleep(cooldown if rows else 0)
        trial = run_trial(case, device, warm_up, repeat)
        rows.append(
            {"op": name, "dtype": dtype.name, "succeeded": len(trial.seconds)}
            | trial.summary()
            | {"first_call": trial.first_call, "note": trial.note}
        )
        excused = ignore_not_implemented and trial.status == "not implemented"
        errors += trial.status != "ok" and not excused
        if errors and stop_on_error:
            break
    if not rows:
        raise ArgumentError(f"None of {', '.join(names)} takes any of the dtypes {data_types}.")
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        print(f"{describe_system()}\nDevice: {device}\n\n{_table(rows, repeat, time_unit)}")
    if errors:
        print(f"{errors} of {len(rows)} rows went wrong: see their notes.", file=sys.stderr)
    return int(errors > 0)


def _start(backend: str) -> str:
    """The device that a backend's name, a device's name or "module:object" stands for."""
    module, colon, attribute = backend.partition(":")
    if not colon or module in devices.backend_names():
        devices.backend_of(module)
        # A module may share its name with the backend that it installs, as in "tiny:TinyBackend".
        if not hasattr(sys.modules.get(module), attribute):
            return devices.resolve(backend)
    # Python puts the working folder on the path for `-m`, but not for an installed command.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    devices.register(module, backend)
    return devices.resolve(module)


def _cases(names: list[str], types: list[DType] | None) -> Iterator[tuple[str, DType, Case]]:
    def taken(name: str, choices: list[DType] | tuple[DType, ...]) -> list[tuple[str, DType, Case]]:
        return [(name, dtype, case) for dtype in choices if (case := case_for(name, dtype))]

    for name in names:
        if types is None:
            yield from taken(name, _DEFAULT_TYPES) or taken(name, dtypes.ALL)[:1]
        else:
            yield from taken(name, types)


def _primitives(text: str) -> list[str]:
    known, names = primitive_names(), _listed(text)
    for name in names:
        if name not in known:
            raise unknown_name("primitive", name, known)
    return names


def _data_types(text: str) -> list[DType]:
    if text == "all":
        return list(dtypes.ALL)
    # Short names count bits and come first, so u8 is not NumPy's type of eight bytes.
    chosen = [dtypes.as_dtype(_SHORT_NAMES.get(name, name)) for name in _listed(text)]
    return list(dict.fromkeys(chosen))


def _listed(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


def _table(rows: list[dict[str, Any]], repeat: int, unit: str) -> str:
    header = ["operation", "dtype", "succeeded", "mean", "std", "min", "max", "first call", "note"]
    lines = [
        [
            row["op"],
            row["dtype"],
            f"{row['succeeded']}/{repeat}",
            *["-" if row[name] is None else format_time(row[name], unit) for name in _TIMES],
            row["note"],
        ]
        for row in rows
    ]
    return format_table(header, lines, left=(0, 1, len(header) - 1))
