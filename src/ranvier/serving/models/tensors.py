"""Any model with its weights: a file of `nn.save`, or an ONNX file."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ranvier import nn
from ranvier.core.errors import ArgumentError, Error, ShapeError
from ranvier.core.spec import Spec
from ranvier.serving import limits
from ranvier.serving.models.checks import require_items, require_values
from ranvier.serving.models.forms import TRIAL_STEPS, Form, Forms
from ranvier.serving.models.intake import Intake, unpadded
from ranvier.serving.models.naming import Naming
from ranvier.serving.models.ports import TEXT, Arrays, Port
from ranvier.serving.models.sequences import as_ragged, lengths_to_warm
from ranvier.serving.models.served import Served, in_calls
from ranvier.serving.models.signature import Shapes, Signature
from ranvier.serving.models.turns import Piece
from ranvier.serving.offloading import to_thread_unless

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
        #: The sizes that have been compiled, for free axes that cannot be padded.
        self._sizes = {"rows": set[int](), "steps": set[int]()}
        self._ports = self._first_that_warms(signature)
        for absent in itertools.islice(signature.omissions(), limits.SHAPES):
            with contextlib.suppress(Error):
                self._warm({name: x for name, x in self._ports.items() if name not in absent})
        self._intake = Intake(signature, self._ports)
        self.inputs = self._intake.ports

    async def infer(self, inputs: Arrays) -> Arrays:
        with self._place():
            size = sum(_QUICK_VALUES if x.dtype == TEXT else x.size for x in inputs.values())
            arrays, lengths = await to_thread_unless(
                size < _QUICK_VALUES, self._intake.read, inputs
            )
            if (form := self._forms.find(_specs(arrays))) is None:
                raise self._not_compiled(arrays)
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

    def _not_compiled(self, given: Arrays) -> ShapeError:
        sizes = [f", with {axis} among {sorted(own)}" for axis, own in self._sizes.items() if own]
        return ShapeError(
            f"This server takes the shapes {_shapes(self._ports)}{''.join(sizes)}, and not "
            f"{_shapes(given)}. Pad or reshape the input, or start the server with --shape."
        )

    def _first_that_warms(self, signature: Signature) -> dict[str, Port]:
        faults = []
        for ports in signature.guesses():
            try:
                self._warm(ports)
            except Error as error:
                faults.append(f" It first tried {_shapes(ports)}: {error}")
            else:
                return ports
        raise ArgumentError(
            "A server compiles its shapes before it starts, and found none that this model takes. "
            f"Declare each input's, as in --shape {next(iter(signature.inputs), 'x')}=-1,28,28,1, "
            f"or with shapes= or nn.Input's shape.{''.join(faults[:1])}"
        )

    def _warm(self, ports: Mapping[str, Port]) -> None:
        """Compile every shape of inputs like these. It is an error if the model takes none."""
        shapes = [port.shape for port in ports.values()]
        if any(-1 in shape[2 if len(shape) <= 3 else 1 :] for shape in shapes):
            raise ShapeError("Only the rows, and the steps of a sequence, can be of any size.")
        has_rows, has_steps = (any(shape[i : i + 1] == (-1,) for shape in shapes) for i in (0, 1))
        all_rows = range(1, 1 + (limits.MIXING_ROWS if has_rows else 1))
        all_steps = _doubling(self._longest) if has_steps else [TRIAL_STEPS]
        forms, faults = set[Form](), []
        for rows, steps in itertools.product(all_rows, all_steps):
            try:
                form = self._forms.admit(_specs(_zeros(ports, rows, steps)))
            except Error as error:
                faults.append(error)
                if not forms and rows > 1:  # A user's code may fail at one row, but not at two.
                    break
                continue
            if form not in forms:
                forms.add(form)
                self._compile(form, ports, rows, steps)
            self._sizes["rows"] |= {rows} if has_rows and not form.is_shared else set()
            self._sizes["steps"] |= {steps} if has_steps and not form.ragged else set()
        if not forms:
            raise faults[0]

    def _compile(self, form: Form, ports: Mapping[str, Port], rows: int, steps: int) -> None:
        calls = [[steps] * count for count in form.rows or [rows]]
        for lengths in lengths_to_warm(self._longest) if form.ragged else calls:
            x: dict[str, Any] = _zeros(ports, len(lengths), max(lengths))
            for name in form.ragged:
                x[name] = [row[:length] for row, length in zip(x[name], lengths, strict=True)]
            with contextlib.suppress(Error):  # Zeros may be no valid input, or a table may end.
                sample = self._naming.finished(self._predict(form, x))
                for name, port in self._naming.ports(form, sample).items():
                    self.outputs[name] = _either(self.outputs.get(name, port), port)


def _either(a: Port, b: Port) -> Port:
    """The port of an output that has had both of these."""
    if len(a.shape) != len(b.shape):
        return a
    return Port(a.dtype, tuple(m if m == n else -1 for m, n in zip(a.shape, b.shape, strict=True)))


def _doubling(longest: int) -> list[int]:
    """The lengths that are served where the server cannot pad sequences itself."""
    return sorted({min(TRIAL_STEPS << bits, longest) for bits in range(longest.bit_length())})


def _zeros(ports: Mapping[str, Port], *free: int) -> Arrays:
    return {
        name: np.zeros([free[axis] if n < 0 else n for axis, n in enumerate(shape)], dtype)
        for name, (dtype, shape) in ports.items()
    }


def _shapes(inputs: Arrays | Mapping[str, Port]) -> dict[str, list[int]]:
    return {name: list(x.shape) for name, x in inputs.items()}


def _specs(arrays: Arrays) -> dict[str, Spec]:
    return {name: Spec(x.shape, x.dtype) for name, x in arrays.items()}
