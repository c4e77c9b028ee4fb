"""From a model's tree of outputs to the named arrays of an answer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier import nn
from ranvier.core.ragged import is_padded
from ranvier.core.spec import Spec
from ranvier.serving.models.forms import Form
from ranvier.serving.models.intake import LENGTHS
from ranvier.serving.models.ports import TEXT, Arrays, Port, labelled
from ranvier.serving.models.sequences import as_ragged


class Naming:
    """That of one model, whose output is called `sole` if it has only one."""

    def __init__(self, model: nn.Model, weights: nn.Weights, sole: str) -> None:
        self._steps, self._classes, self._sole = model.plan.steps, weights.names.classes, sole

    def leaves(self, spec: Any, output: Any, name: str = "") -> Iterator[tuple[str, Any]]:
        """Those of an output, where `spec` has them. In `output` a list may be one ragged leaf."""
        if isinstance(spec, Mapping):
            for key in spec:
                yield from self.leaves(spec[key], output[key], f"{name}.{key}" if name else key)
        elif isinstance(spec, tuple | list) and not isinstance(spec, Spec):
            for index, (part, own) in enumerate(zip(spec, output, strict=True)):
                yield from self.leaves(part, own, f"{name or 'output'}_{index}")
        elif spec is not None:
            yield name or self._sole, output

    def finished(self, leaves: Mapping[str, Any]) -> Arrays:
        """The leaves with sequences padded, and with the names of a classifier's choices."""
        arrays = {}
        for name, y in leaves.items():
            if isinstance(y, list):
                ragged = as_ragged(y, name)
                arrays[name] = np.asarray(ragged.padded().values)
                arrays[name + LENGTHS] = ragged.lengths
            else:
                arrays[name] = y
        for name, classes in self._classes:
            scores = arrays.get(name or self._sole)
            if scores is not None and (choices := self._choices(name, scores, classes)) is not None:
                start = f"{name}." if name else ""
                arrays |= {start + key: x for key, x in labelled(choices, classes).items()}
        return arrays

    def ports(self, form: Form, sample: Arrays) -> dict[str, Port]:
        """Those of a model that gave the finished `sample` for inputs of this form."""
        stepped = [name for name, y in self.leaves(form.output, form.output) if is_padded(y)]
        ports = {}
        for name, y in sample.items():
            has_rows = form.is_shared and not (y.dtype == TEXT and name.endswith("classes"))
            free = has_rows + (name in stepped)
            ports[name] = Port(y.dtype, (*[-1] * free, *y.shape[free:]))
        return ports

    def _choices(self, name: str, scores: Any, classes: Sequence[str]) -> NDArray[Any] | None:
        if scores.ndim > 1 and scores.shape[-1] == len(classes):
            return np.asarray(scores.argmax(axis=-1))
        if len(classes) != 2 or scores.shape[1:] != (1,):
            return None
        # One score for two classes is a probability or a logit, which only its layer can tell.
        last = self._steps[-1]
        keys = getattr(last.layer, "keys", None) or ()
        layer = (self._steps[last.inputs[keys.index(name)]] if name in keys else last).layer
        middle = {"sigmoid": 0.5, None: 0.0}.get(getattr(layer, "activation", ""))
        return None if middle is None else np.asarray(scores[:, 0] > middle, np.int64)
