"""The variables in which handlers keep counts and figures, outside the state.

A new process starts them afresh. So a checkpoint has those that the run has changed, and a resume
puts them back. The user's text is never among them, because it may be a secret.
"""

import ast
import collections
import copy
import itertools
import json
import random
import sys
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

_NUMBERS = (type(None), bool, int, float)
#: The key under which a saved number of NumPy's has its type, which decides how it rounds.
_DTYPE = "numpy dtype"
_SEQUENCES = (list, collections.deque)
_MOST_NUMBERS = 100_000
_DEEPEST = 8

# A script may read a clock before it imports Ranvier, but hardly this long before.
_SECONDS_BEFORE_IMPORT = 600
_CLOCKS = {clock: clock() for clock in (time.time, time.monotonic, time.perf_counter)}


class Variable(NamedTuple):
    """A value that some code reads, and how to give it another."""

    value: Any
    #: None for a default or an argument, which can change only in place.
    assign: Callable[[Any], None] | None = None


def is_clock_reading(value: object) -> bool:
    """Whether `value` is a time during this process. A number that somebody typed is round."""
    return (
        isinstance(value, float)
        and value != round(value, 3)
        and any(max(at - _SECONDS_BEFORE_IMPORT, 1) < value <= now() for now, at in _CLOCKS.items())
    )


def position_of(value: Any) -> str | None:
    """Where a random generator or an `itertools.count` stands. None for anything else."""
    state: object
    if type(value) is itertools.count:
        return repr(value)
    if type(value) is random.Random:
        state = value.getstate()
    elif type(value) is np.random.RandomState:
        state = value.get_state(legacy=False)
    elif type(value) is np.random.Generator:
        state = value.bit_generator.state
    elif _is_pytorchs_generator(value):
        state = value.get_state().tolist()
    else:
        return None
    return json.dumps(state, default=np.ndarray.tolist)


def saved(variables: Mapping[str, Variable], changed: Collection[str]) -> dict[str, Any]:
    """The values that a file can hold, of the variables in or around the `changed` paths."""
    values: dict[str, Any] = {}
    lists: tuple[str, ...] = ()
    for path, (value, _) in variables.items():
        if path.startswith(lists) or not any(_are_nested(path, each) for each in changed):
            continue
        if position := position_of(value):
            values[path] = position
        elif isinstance(value, (*_SEQUENCES, dict)):
            value = dict(value) if isinstance(value, dict) else list(value)
        if _count(value, 0) <= _MOST_NUMBERS:
            values[path] = _plain(value)
            lists += (f"{path}[",) if isinstance(value, list) else ()
    return values


def put_back(variables: Mapping[str, Variable], values: Mapping[str, Any]) -> Callable[[], None]:
    """Give `variables` their saved `values`. The result undoes that."""
    found = [variables[path] for path in values if path in variables]
    olds = [(each, position_of(each.value) or copy.copy(each.value)) for each in found]
    for path in filter(variables.__contains__, values):
        variable, value = variables[path], _typed(values[path])
        if isinstance(variable.value, dict) and isinstance(value, dict):
            # Its items that the code reads are variables too, and the user may edit the others.
            value |= variable.value
        _set(variable, value)

    def undo() -> None:
        for variable, old in olds:
            _set(variable, old)

    return undo


def _set(variable: Variable, value: Any) -> None:
    """A list or a dict is filled in place, since other code may hold it."""
    held = variable.value
    if isinstance(value, str) and position_of(held):
        _move(variable, value)
    elif isinstance(held, _SEQUENCES) and isinstance(value, _SEQUENCES):
        held.clear()
        held.extend(value)
    elif isinstance(held, dict) and isinstance(value, dict):
        held.clear()
        held.update(value)
    elif variable.assign is not None:
        variable.assign(value)


def _move(variable: Variable, position: str) -> None:
    held = variable.value
    if isinstance(held, random.Random):
        version, words, spare = json.loads(position)
        held.setstate((version, tuple(words), spare))
    elif isinstance(held, np.random.RandomState):
        held.set_state(json.loads(position))
    elif isinstance(held, np.random.Generator):
        held.bit_generator.state = json.loads(position)
    elif _is_pytorchs_generator(held):
        held.set_state(held.get_state().new_tensor(json.loads(position)))
    elif variable.assign is not None:
        arguments = position.removeprefix("count(").removesuffix(")")
        variable.assign(itertools.count(*ast.literal_eval(f"[{arguments}]")))


def _is_pytorchs_generator(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("torch"), "Generator", None)


def _are_nested(one: str, other: str) -> bool:
    outer, inner = sorted((one, other), key=len)
    return inner.startswith(outer) and inner[len(outer) :][:1] in ("", "[", ".", " ")


def _count(value: Any, depth: int) -> float:
    """How many numbers `value` is made of. Infinity, if it has anything else."""
    if type(value) in _NUMBERS or _is_numpy_number(value):
        return 1
    if type(value) is dict and all(type(key) in (str, int) for key in value):
        value = list(value.values())
    if type(value) not in (list, tuple) or depth > _DEEPEST or len(value) > _MOST_NUMBERS:
        return np.inf
    total = 0.0
    for part in value:
        if (total := total + _count(part, depth + 1)) > _MOST_NUMBERS:
            break
    return total


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    return {_DTYPE: value.dtype.name, "value": value.item()} if _is_numpy_number(value) else value


def _typed(value: Any) -> Any:
    """The inverse of `_plain`."""
    if isinstance(value, dict) and _DTYPE in value:
        return np.dtype(value[_DTYPE]).type(value["value"])
    if isinstance(value, dict):
        return {key: _typed(part) for key, part in value.items()}
    return type(value)(map(_typed, value)) if isinstance(value, list | tuple) else value


def _is_numpy_number(value: object) -> bool:
    return isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8
