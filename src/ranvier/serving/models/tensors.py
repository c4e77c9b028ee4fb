"""Any model with its weights: a file of `nn.save`, or an ONNX file."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ranvier import nn
from ranvier.core.errors import ArgumentError, Error, ShapeError
from ranvier.core.spec import Spec
from ranvier.serving import limits
from ranvier.serving.models.forms import TRIAL_STEPS, Form, Forms
from ranvier.serving.models.intake import Intake, unpadded
from ranvier.serving.models.naming import Naming
from ranvier.serving.models.sequences import as_ragged, lengths_to_warm
from ranvier.serving.models.served import (
    TEXT,
    Arrays,
    Port,
    Served,
    in_calls,
    prepared,
    require_items,
    require_values,
)
from ranvier.serving.models.signature import Shapes, Signature
from ranvier.serving.models.turns import Piece

_SEQUENCES_IN_A_PIECE = 32
# Fewer numbers than this are read sooner than a thread could be woken.
_QUICK_VALUES = 4096


@dataclasses.dataclass(eq=False)
class _Alone:
    """The kind of a request whose rows mix. No other is equal to it, so none is joined with it."""

    form: Form
    inputs: Arrays


class Tensors(Served):
    """Takes the model's own inputs by name, or the columns of those that have columns."""

    def __init__(
        self, model: nn.Model, weights: nn.Weights, context: int | None, shapes: Shapes
    ) -> None:
        super().__init__()
        self._model, self._weights, self._longest = model, weights, context or limits.STEPS
        signature = Signature(model, weights, shapes)
        self._forms = Forms(model, weights, signature.fixed, self._longest)
        self._naming = Naming(model, weights, signature.output)
        self.outputs = {}
        found = next(filter(self._warmed, signature.guesses()), {})
        self._intake = Intake(signature, {n: signature.port(n) for n in signature.inputs} | found)
        self.inputs = self._intake.ports

    async def infer(self, inputs: Arrays) -> Arrays:
        with self._place():
            size = sum(_QUICK_VALUES if x.dtype == TEXT else x.size for x in inputs.values())
            arrays, lengths = await prepared(size < _QUICK_VALUES, self._intake.read, inputs)
            specs = _specs(arrays)
            form = self._forms.find(specs) or await prepared(False, self._forms.admit, specs)
            if unused := sorted(lengths.keys() - form.ragged):
                raise ArgumentError(f"{unused[0]!r} is no sequence here, so it takes no lengths.")
            rows = max((len(x) for x in arrays.values() if x.ndim), default=1)
            steps = max((arrays[name].shape[1] for name in form.ragged), default=0)
            if steps > self._longest:
                raise ShapeError(
                    f"A sequence has at most {self._longest} steps, not {steps}. The server's "
                    "--context sets that."
                )
            require_values(form.values(rows, steps))
            if not form.is_shared:
                whole = await self._answer(Piece(_Alone(form, arrays), {"whole": np.empty(1)}), 1)
                return self._naming.finished(whole["whole"][0])
            require_items(rows)
            own = {name: unpadded(name, arrays[name], lengths.get(name)) for name in form.ragged}
            most = max(form.rows, default=_SEQUENCES_IN_A_PIECE)
            return self._naming.finished(await self._answer(Piece(form, arrays | own), most))

    def _run(self, kind: Form | _Alone, rows: dict[str, Any]) -> dict[str, Any]:
        if isinstance(kind, _Alone):
            return {"whole": [self._predict(kind.form, kind.inputs)]}
        if kind.ragged:
            return self._predict(kind, rows)
        return in_calls(lambda some: self._predict(kind, some), rows, kind.rows)

    def _predict(self, form: Form, inputs: dict[str, Any]) -> dict[str, Any]:
        x = inputs | {name: as_ragged(inputs[name], name) for name in form.ragged}
        return dict(self._naming.leaves(form.output, self._model.predict(self._weights, x)))

    def _warmed(self, ports: Mapping[str, Port]) -> bool:
        """Compile every shape of inputs like these, and tell whether the model takes them."""
        shapes = {name: port.shape or () for name, port in ports.items()}
        if any(-1 in shape[2 if len(shape) <= 3 else 1 :] for shape in shapes.values()):
            return False

        def zeros(*free: int) -> Arrays:
            sizes = {
                name: [free[axis] if size < 0 else size for axis, size in enumerate(shape)]
                for name, shape in shapes.items()
            }
            return {name: np.zeros(sizes[name], port.dtype) for name, port in ports.items()}

        try:
            form = self._forms.admit(_specs(zeros(1, TRIAL_STEPS)))
        except Error:
            return False
        calls = [[TRIAL_STEPS] * rows for rows in form.rows or [1]]
        for lengths in lengths_to_warm(self._longest) if form.ragged else calls:
            x: dict[str, Any] = zeros(len(lengths), max(lengths))
            for name in form.ragged:
                x[name] = [row[:length] for row, length in zip(x[name], lengths, strict=True)]
            with contextlib.suppress(Error):  # Zeros may be no valid input, or a table may end.
                sample = self._naming.finished(self._predict(form, x))
                self.outputs = self.outputs or self._naming.ports(form, sample)
        return True


def _specs(arrays: Arrays) -> dict[str, Spec]:
    return {name: Spec(x.shape, x.dtype) for name, x in arrays.items()}
