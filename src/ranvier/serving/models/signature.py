"""What a saved model takes, so far as its inputs, columns, file and first weights show."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ranvier import nn
from ranvier.core import dtypes
from ranvier.core.errors import unknown_name
from ranvier.core.spec import Spec
from ranvier.nn.graph.feeding import wanted_columns
from ranvier.nn.graph.plan import Plan, PlanStep
from ranvier.nn.graph.structure import InputLayer
from ranvier.nn.paths import by_path
from ranvier.pretrained.onnx.layer import OnnxGraph
from ranvier.serving.models.ports import Port

#: By input, with None for any size.
Shapes: TypeAlias = Mapping[str, Sequence[int | None]]

_IDS = np.dtype(np.int64)
_MOST_GUESSES = 128


class Signature:
    """That of one model. `shapes` declares those of some inputs, as `nn.Input` does."""

    def __init__(self, model: nn.Model, weights: nn.Weights, shapes: Shapes) -> None:
        self._plan, self._weights = model.plan, weights
        self.inputs = dict(model.plan.inputs)
        for name, shape in shapes.items():
            if name not in self.inputs:
                raise unknown_name("input", name, self.inputs)
            self.inputs[name] = InputLayer(shape, self.inputs[name].optional, name=name)
        #: That which the model casts floats to.
        self.dtype = weights.dtype
        self.required = [name for name, layer in self.inputs.items() if not layer.optional]
        self.columns = wanted_columns(model.plan, weights.names)
        #: The dtypes that an ONNX file declares, and the name of the output if there is only one.
        self.declared: dict[str, np.dtype[np.generic]] = {}
        self.output = "output"
        #: By the input whose raw table they take. The shape of that is the encoded one.
        self.features: dict[str, nn.Features] = {}
        for step in model.plan.steps:
            sources = [model.plan.steps[index].path for index in step.inputs]
            if isinstance(step.layer, nn.Features) and (name := sources[0]) in self.inputs:
                raw = Spec((1, len(step.layer.kinds)), np.dtype(np.float64))
                encoded, self.features[name] = step.layer.encode_input(raw, name), step.layer
                self.inputs[name] = InputLayer((None, *encoded.shape[1:]), name=name)
                self.declared[name] = encoded.dtype
            if isinstance(step.layer, OnnxGraph):
                types = [dtypes.as_dtype(kind) for kind, _ in step.layer.input_types]
                self.declared.update(zip(sources, types, strict=True))
                if step is model.plan.steps[-1]:
                    self.output = step.layer.graph["outputs"][0]

    @property
    def fixed(self) -> set[str]:
        """The inputs whose second axis is known not to be one of steps."""
        stated = {name: self._stated(name) for name in self.inputs}
        return {name for name, own in stated.items() if own and own[0][1:2] != (-1,)}

    def guesses(self) -> Iterator[dict[str, Port]]:
        """Ports that the model may have, the likeliest first."""
        likely = [self._guesses(name) for name in self.inputs]
        every = [own + self._others(name) for name, own in zip(self.inputs, likely, strict=True)]
        for options in (likely, every):
            for ports in itertools.islice(itertools.product(*options), _MOST_GUESSES):
                yield dict(zip(self.inputs, ports, strict=True))

    def omissions(self) -> Iterator[set[str]]:
        """The optional inputs that a request may leave out together, from all of them down."""
        optional = [name for name in self.inputs if name not in self.required]
        for count in range(len(optional), 0, -1):
            yield from map(set, itertools.combinations(optional, count))

    def _stated(self, name: str) -> list[tuple[int, ...]]:
        """The readings of a declared shape, which may leave out the batch axis."""
        if (shape := self.inputs[name].shape) is None:
            return []
        sizes = tuple(-1 if size is None else size for size in shape)
        return [sizes] if sizes[:1] == (-1,) or name in self.declared else [(-1, *sizes), sizes]

    def _guesses(self, name: str) -> list[Port]:
        layer, tensors = self._first_with_weights(name)
        dtype = self.declared.get(name, _IDS if isinstance(layer, nn.Embedding) else self.dtype)
        own = [len(self.columns[name])] if name in self.columns else []
        widths = dict.fromkeys(own or [shape[-2:][0] for shape in tensors if shape])
        shapes = [(-1, *steps, width) for steps in ((), (-1,)) for width in widths]
        if dtype == _IDS and not own:
            shapes = [(-1,), (-1, -1)]
        return [Port(dtype, shape) for shape in self._stated(name) or shapes]

    def _others(self, name: str) -> list[Port]:
        """Those of a mask, or of ids that no embedding reads."""
        kinds = [] if name in self.declared else [_IDS, np.dtype(bool)]
        shapes = self._stated(name) or [(-1,), (-1, -1)]
        return [Port(dtype, shape) for dtype in kinds for shape in shapes]

    def _first_with_weights(self, name: str) -> tuple[nn.Layer | None, list[tuple[int, ...]]]:
        """The first such layer that an input reaches, and the shapes of its weights."""
        tensors = by_path(self._weights.params) | by_path(self._weights.buffers)
        for step in _after(self._plan, name):
            if own := [x.shape for path, x in tensors.items() if path.startswith(f"{step.path}/")]:
                return step.layer, sorted(own, key=len, reverse=True)
        return None, []


def _after(plan: Plan, name: str) -> Iterator[PlanStep]:
    reached = {index for index, step in enumerate(plan.steps) if step.path == name}
    for index, step in enumerate(plan.steps):
        if not reached.isdisjoint(step.inputs):
            reached.add(index)
            yield step
