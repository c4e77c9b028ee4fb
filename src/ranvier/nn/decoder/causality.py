"""Proving from a model's graph that it can be run a few steps at a time.

The model is traced at several lengths. What a layer does through its `History` is causal by
construction, and is replaced by a value that depends on the position alone. All that is left must
keep rows and steps apart, and learn neither how many steps there are nor which one it is at.
"""

from __future__ import annotations

import bisect
import contextlib
import enum
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ranvier import ops, transforms
from ranvier.core import dtypes, passes, tracing, tree
from ranvier.core import primitives as p
from ranvier.core.dtypes import DType
from ranvier.core.errors import UnsupportedError
from ranvier.core.graph import Equation, Graph, Var
from ranvier.core.spec import Shape, Spec
from ranvier.core.tensor import Tensor
from ranvier.core.tracing import Traced
from ranvier.core.tree import Tree
from ranvier.nn.casting import tensors_in
from ranvier.nn.decoder.passes import DecodingPass
from ranvier.nn.decoder.prefill import PREFILL_STEPS
from ranvier.nn.functional.masks import with_rank
from ranvier.nn.graph.analysis import branches, growth, mixing
from ranvier.nn.graph.analysis.guesses import LARGEST
from ranvier.nn.graph.analysis.mixing import MixingError
from ranvier.nn.graph.description import describe
from ranvier.nn.graph.execution import no_weights
from ranvier.nn.graph.plan import Plan
from ranvier.nn.history import History, Update
from ranvier.nn.paths import is_within

_ROWS = 2
# The long one shows code that treats long sequences otherwise. A layer may refuse it.
_SHORT, _MIDDLE, _LONG = 5, 7, 1031
# A user's code is also tried at the lengths that a decoder runs, and those at which it branches.
_OTHERS = (1, 2, 3, 4, *PREFILL_STEPS)

_REMEDY = (
    'Attention needs causal=True, and a window padding="causal" and a stride of 1. A layer of your '
    "own can use scope.positions, scope.scan and scope.attend. Name an input that is read whole, "
    "such as an encoder's, in context=."
)


class _Role(enum.Enum):
    """What a value must be."""

    ANY = enum.auto()
    STEPS = enum.auto()
    FIXED = enum.auto()
    OUTPUT = enum.auto()


class _Claim(NamedTuple):
    """The roles of some of a trial's outputs, which belong to one step of the plan."""

    role: _Role
    values: Sequence[Var]


class _Trial(NamedTuple):
    """A pass over specs, with zeros for weights."""

    length: int
    traced: Traced
    #: The inputs of the graph that have steps.
    sequences: Sequence[Var]
    #: By step of the plan.
    claims: list[list[_Claim]]
    needs: dict[str, Shape]


class _Rehearsal(History):
    """Gives stand-ins for what is vouched for, and notes what that rests on."""

    def __init__(self, positions: Tensor) -> None:
        super().__init__(positions)
        self.claims: list[tuple[str, _Role, Tree]] = []

    def vouched(self, path: str, y: Any, reads: Tree, fixed: Tree = (), last: bool = False) -> Any:
        self.claims += [(path, _Role.STEPS, reads), (path, _Role.FIXED, fixed)]
        places = self.positions[:, -1] if last else self.positions
        return tree.map(lambda each: _spread(places, each.shape, each.dtype), y)

    def scan(
        self, path: str, update: Update, initial: Tree, xs: Tree, mask: Tensor | None
    ) -> tuple[Any, Any]:
        # Mapped over the steps, `update` shows whatever it closes over.
        leading = self.positions.shape
        before = tree.map(
            lambda each: _spread(self.positions, (*leading, *each.shape[1:]), each.dtype), initial
        )
        after, ys = transforms.vmap(update, in_axes=1, out_axes=1)(before, xs)
        final = self.vouched(path, initial, (xs, mask, after), initial, last=True)
        return final, ys


def outputs_with_steps(
    plan: Plan, sequences: Mapping[str, Spec], context: Mapping[str, Spec], dtype: DType
) -> list[bool]:
    """Whether each output has steps, or is the result after the last. Raises unless all is causal.

    The specs are those of one step of a row of `sequences`, and of a row of `context`.
    """
    small = _trial(plan, sequences, context, dtype, _SHORT)
    try:
        large = _trial(plan, sequences, context, dtype, _LONG)
    except Exception:
        large = _trial(plan, sequences, context, dtype, _MIDDLE)
    _require_causal(plan, small, large)
    is_ours = describe([step.layer for step in plan.steps]).exact
    trial = functools.partial(_trial, plan, sequences, context, dtype)
    every = range(1, LARGEST + 1)
    others = [] if is_ours else [*_OTHERS, *branches.turning_sizes(trial, large.length, every)]
    for length in dict.fromkeys(others):
        other = small
        with contextlib.suppress(Exception):  # A layer that cannot take it says so when it runs.
            other = trial(length)
        _require_causal(plan, *sorted([other, large], key=lambda trial: trial.length))
    pairs = zip(small.claims[-1][-1].values, large.claims[-1][-1].values, strict=True)
    return [bool(growth.grown_axes(*pair)) for pair in pairs]


def _require_causal(plan: Plan, small: _Trial, large: _Trial) -> None:
    steps = range(len(plan.steps))
    if _fault(plan, small, large, steps[-1]):
        # A fault of the first few layers is one of any more.
        first = bisect.bisect(steps, False, key=lambda end: bool(_fault(plan, small, large, end)))
        layer, path, *_ = plan.steps[first]
        raise UnsupportedError(
            f"Layer {path!r} ({type(layer).__name__}) cannot be run a step at a time: "
            f"{_fault(plan, small, large, first)}. {_REMEDY}"
        )


def _trial(
    plan: Plan,
    sequences: Mapping[str, Spec],
    context: Mapping[str, Spec],
    dtype: DType,
    length: int,
) -> _Trial:
    specs = {name: x.with_shape((_ROWS, *x.shape)) for name, x in context.items()}
    specs |= {name: x.with_shape((_ROWS, length, *x.shape)) for name, x in sequences.items()}
    found: list[tuple[int, _Role, int]] = []
    needs: dict[str, Shape] = {}

    def infer(*given: Tensor) -> list[Tensor]:
        history = _Rehearsal(given[-1])
        run = DecodingPass(plan, no_weights(dtype), sequences, history)
        values = run.whole(plan, dict(zip(specs, given, strict=False)))
        needs.update(run.shapes_asked())
        claims = [(_owner(plan, path), role, each) for path, role, each in history.claims]
        claims += [(index, _Role.ANY, value) for index, value in enumerate(values)]
        claims += [(len(values) - 1, _Role.OUTPUT, values[-1])]
        found.extend((index, role, len(tensors_in(each))) for index, role, each in claims)
        return [x for *_, each in claims for x in tensors_in(each)]

    with tracing.suspended():
        traced = tracing.trace(infer, [*specs.values(), Spec((_ROWS, length), dtypes.int64)])
    outputs = iter(traced.graph.outputs)
    by_step: list[list[_Claim]] = [[] for _ in plan.steps]
    for index, role, count in found:
        by_step[index].append(_Claim(role, [next(outputs) for _ in range(count)]))
    return _Trial(length, traced, traced.graph.inputs[-1 - len(sequences) :], by_step, needs)


def _fault(plan: Plan, small: _Trial, large: _Trial, end: int) -> str | None:
    """What keeps the steps of the plan up to `end` from being causal."""
    for path, shape in small.needs.items():
        if large.needs.get(path) != shape and _owner(plan, path) <= end:
            return f"the shape of {path!r} depends on the number of steps"
    claims = [
        [claim for step in each.claims[: end + 1] for claim in step] for each in (small, large)
    ]
    roles = [claim.role for claim in claims[0] for _ in claim.values]
    pair = [
        _leading_to(trial.traced, [x for claim in each for x in claim.values])
        for trial, each in zip((small, large), claims, strict=True)
    ]
    if small.length == 1:
        is_alike = _outline(pair[0], 1) == _outline(pair[1], large.length)
        return None if is_alike else "it treats a single step otherwise than several"
    try:
        (own, other), lasts = _without_last_steps(pair)
        growth.compare_rows(own, other)
        inputs = {x: mixing.leading_axes(x.spec.shape, 2) for x in small.sequences}
        found = mixing.follow(own.graph, inputs)
    except MixingError as error:
        return f"it reads other steps or rows, or counts the steps, in {error}"
    seen_last = passes.dependents(own.graph.equations, lasts)
    roles += [_Role.ANY] * len(lasts)
    for role, y, twin, axes in zip(
        roles, own.graph.outputs, other.graph.outputs, found, strict=True
    ):
        grown = growth.grown_axes(y, twin)
        has_steps = grown == [1] and axes in (None, mixing.leading_axes(y.spec.shape, 2))
        if role is _Role.FIXED and (grown or axes is not None or y in seen_last):
            return "each step reads what is made of all the steps"
        if grown and y in seen_last:
            return "earlier steps read the last one"
        if not has_steps and (role is _Role.STEPS or (role is _Role.OUTPUT and grown)):
            return (
                f"a value of shape {y.spec.shape} is not ({_ROWS} rows, {small.length} steps, ...)"
            )
    return None


def _outline(traced: Traced, length: int) -> object:
    """What a trace computes, less the reshapes and slices of steps that a single step may lack."""
    cuts = [
        (size, start, step, count)
        for primitive, inputs, _, params, _ in traced.graph.walk()
        if primitive is p.slice_
        for size, start, step, count in zip(
            inputs[0].spec.shape, params["start"], params["step"], params["shape"], strict=True
        )
        if size not in (1, length) and (count, step) != (size, 1)
    ]
    operations = [
        (each.primitive, growth.settings(each))
        for each in traced.graph.walk()
        if each.primitive not in growth.MOVES
    ]
    return operations, cuts, [np.asarray(x).tobytes() for x in traced.captured]


def _leading_to(traced: Traced, outputs: Sequence[Var]) -> Traced:
    """The part of a trace that computes `outputs`, without its checks and callbacks."""
    whole = traced.graph
    equations = passes.needed_equations(whole.equations, outputs, effects=False)
    graph = growth.without_checks(Graph(whole.inputs, equations, outputs))
    used = {x for equation in graph.equations for x in equation.inputs}.union(outputs)
    captured = {x: c for x, c in zip(whole.inputs, traced.captured, strict=False) if x in used}
    inputs = [*captured, *whole.inputs[len(traced.captured) :]]
    return Traced(Graph(inputs, graph.equations, outputs), list(captured.values()))


def _without_last_steps(pair: Sequence[Traced]) -> tuple[list[Traced], list[Var]]:
    """Both traces with each `x[:, -1]` as an input and its `x` as an output; the first's inputs."""
    equations = zip(*(traced.graph.equations for traced in pair), strict=False)
    places = {place for place, both in enumerate(equations) if _takes_last_step(*both)}
    cut, lasts = [], []
    for graph, captured in pair:
        slices = [graph.equations[place] for place in sorted(places)]
        lasts.append([each.outputs[0] for each in slices])
        rest = [each for place, each in enumerate(graph.equations) if place not in places]
        outputs = [*graph.outputs, *(each.inputs[0] for each in slices)]
        cut.append(Traced(Graph([*graph.inputs, *lasts[-1]], rest, outputs), captured))
    return cut, lasts[0]


def _takes_last_step(own: Equation, other: Equation) -> bool:
    if own.primitive is not p.slice_ or other.primitive is not p.slice_:
        return False
    before, after = own.inputs[0].spec.shape, other.inputs[0].spec.shape
    if len(before) != len(after) or own.outputs[0].spec != other.outputs[0].spec:
        return False
    axes = zip(before, after, own.params["start"], other.params["start"], strict=True)
    return before != after and all(
        start == twin if size == larger else (size - start, larger - twin) == (1, 1)
        for size, larger, start, twin in axes
    )


def _owner(plan: Plan, path: str) -> int:
    """The last step of the plan whose layer is at `path`, or holds what is."""
    return max(i for i, step in enumerate(plan.steps) if is_within(path, step.path))


def _spread(places: Tensor, shape: Shape, dtype: DType) -> Tensor:
    if shape[: places.ndim] != places.shape:  # What it rests on is refused in any case.
        return ops.zeros(shape, dtype=dtype)
    return ops.broadcast_to(ops.astype(with_rank(places, len(shape)), dtype), shape)
