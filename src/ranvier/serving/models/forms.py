"""The shapes of input that a model is run on, which are all settled before any request comes.

Each is tried on specs. That computes and compiles nothing, and shows whether the model takes it,
and whether strangers' rows may share a call.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Hashable, Mapping, Set
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ranvier.core import passes, tree
from ranvier.core.errors import Error, ShapeError
from ranvier.core.ragged import Padded, is_padded
from ranvier.core.spec import Spec
from ranvier.nn import Model, Weights
from ranvier.nn.graph.execution import forward
from ranvier.nn.graph.prediction.independence import Independence
from ranvier.serving import limits
from ranvier.serving.models.sequences import lengths_to_warm
from ranvier.transforms import staging

_Specs: TypeAlias = Mapping[str, Spec]

_ROWS = (1, 4, 16, 64)
# A call of more rows gains no speed once its values are this large.
_ROOMY_BYTES = 64 << 20
#: The length at which sequences are tried.
TRIAL_STEPS = 16
_TRIAL_ROWS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """How requests of one form are run."""

    #: A tree of specs, with a `Padded` for each output that has steps.
    output: Any
    #: Whether no row's result depends on the others, so that requests may be cut and joined.
    is_shared: bool = False
    #: The numbers of rows that calls are padded to, if the inputs have no steps.
    rows: tuple[int, ...] = ()
    #: The inputs that are sequences.
    ragged: Set[str] = frozenset()

    def values(self, rows: int, steps: int) -> int:
        """How many values the answer to such a request has."""
        total = 0
        for y in tree.leaves(self.output, is_padded):
            size = math.prod(y.shape[1:]) * rows if self.is_shared else math.prod(y.shape)
            total += size * steps // TRIAL_STEPS if is_padded(y) else size
        return total


class _Trial(NamedTuple):
    output: Any
    #: The size of the largest value that depends on the input.
    working_bytes: int


class Forms:
    """Those of one model. The second axis of the inputs that are `fixed` is never one of steps."""

    def __init__(self, model: Model, weights: Weights, fixed: Set[str], longest: int) -> None:
        self._plan, self._weights = model.plan, weights
        self._independence = Independence(model.plan, model.is_known)
        # A user's code may treat one row specially, as `squeeze` does.
        self._rows = _ROWS if model.is_known else (2, *_ROWS[1:])
        self._fixed, self._longest = fixed, longest
        self._known: dict[Hashable, Form] = {}
        self._shapes_left = limits.SHAPES

    def find(self, specs: _Specs) -> Form | None:
        """The form of these inputs, if it has been admitted."""
        keys = [_key(specs, 0)]
        if _have_rows(specs):
            keys += [_key(specs, 1), _key(specs, 1, self._sequences(specs))]
        return next(filter(None, map(self._known.get, keys)), None)

    def admit(self, specs: _Specs) -> Form:
        """The form of these inputs, or an error if the model or the limits refuse it."""
        if found := self.find(specs):
            return found
        form = self._with_steps(specs) or self._without_steps(specs)
        shapes = len([*lengths_to_warm(self._longest)]) if form.ragged else len(form.rows) or 1
        if self._known and shapes > self._shapes_left:
            raise ShapeError(f"A server compiles at most {limits.SHAPES} shapes.")
        self._shapes_left -= shapes
        self._known[_key(specs, int(form.is_shared), form.ragged)] = form
        return form

    def _sequences(self, specs: _Specs) -> frozenset[str]:
        """The inputs that could be ids or vectors, a step at a time."""
        return frozenset(
            name
            for name, x in specs.items()
            if name not in self._fixed and (x.ndim == 3 or (x.ndim == 2 and x.dtype.kind in "iu"))
        )

    def _with_steps(self, specs: _Specs) -> Form | None:
        if not _have_rows(specs) or not (ragged := self._sequences(specs)):
            return None

        def padded(steps: int) -> dict[str, Any]:
            rows = _TRIAL_ROWS
            marks: Any = Spec((rows, steps), np.dtype(bool)), Spec((rows,), np.dtype(np.int64))
            return {
                name: Padded(x.with_shape((rows, steps, *x.shape[2:])), *marks)  # type: ignore[arg-type]
                if name in ragged
                else x.with_shape((rows, *x.shape[1:]))
                for name, x in specs.items()
            }

        sample, dtype = padded(TRIAL_STEPS), self._weights.dtype
        try:
            trial, _ = self._tried(sample), self._tried(padded(2 * TRIAL_STEPS))
            self._independence.require_no_padding_in_outputs(sample, dtype)
        except Error:
            return None
        fits = trial.working_bytes * self._longest // TRIAL_STEPS <= limits.WORKING_BYTES
        if fits and self._independence.keeps_rows_apart(sample, dtype, set(self._rows)):
            return Form(trial.output, is_shared=True, ragged=ragged)
        return None

    def _without_steps(self, specs: _Specs) -> Form:
        dtype, least = self._weights.dtype, self._rows[0]
        if _have_rows(specs) and self._independence.keeps_rows_apart(specs, dtype, {*self._rows}):
            few = {name: x.with_shape((least, *x.shape[1:])) for name, x in specs.items()}
            with contextlib.suppress(ShapeError):  # Its error would name a shape that nobody sent.
                trial = self._within_limits(few)
                most = max(least, least * _ROOMY_BYTES // max(trial.working_bytes, 1))
                return Form(trial.output, True, tuple(n for n in self._rows if n <= most))
        return Form(self._within_limits(specs).output)

    def _within_limits(self, specs: _Specs) -> _Trial:
        trial = self._tried(specs)
        if trial.working_bytes > limits.WORKING_BYTES:
            raise ShapeError(
                f"The model would make a value of {trial.working_bytes:,} bytes of this input, and "
                f"the limit is {limits.WORKING_BYTES:,}. Serve a smaller one."
            )
        return trial

    def _tried(self, specs: Mapping[str, Any]) -> _Trial:
        leaves, structure = tree.flatten((dict(specs),))
        try:
            graph, captured, returned = staging.stage(
                lambda x: forward(self._plan, self._weights, x).output, structure, leaves
            )
        except Error:
            raise
        except Exception as error:  # A user's layer may raise anything at a shape that it lacks.
            shapes = {name: x.shape for name, x in specs.items()}
            raise ShapeError(f"The model cannot take the shapes {shapes}: {error}") from error
        reached = passes.dependents(graph.equations, graph.inputs[len(captured) :])
        sizes = [math.prod(x.spec.shape) * x.spec.dtype.itemsize for x in reached]
        return _Trial(returned.unflatten(graph.output_specs), max(sizes, default=0))


def _have_rows(specs: _Specs) -> bool:
    return len(firsts := {x.shape[:1] for x in specs.values()}) == 1 and firsts != {()}


def _key(specs: _Specs, free: int, ragged: Set[str] = frozenset()) -> Hashable:
    """What inputs have in common with others that differ in `free` axes, or in their steps."""
    skipped = {name: free + (name in ragged) for name in specs}
    return frozenset(
        (name, n, specs[name].shape[n:], specs[name].dtype) for name, n in skipped.items()
    )
