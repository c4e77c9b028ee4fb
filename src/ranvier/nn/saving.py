"""Models and their weights in one file, which loads with no model code."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ranvier import ops, storage
from ranvier.core import exports, lazy
from ranvier.core.errors import ArgumentError, DTypeError, Error, FormatError
from ranvier.core.tensor import Tensor
from ranvier.nn import activations, functional, initializers, layers
from ranvier.nn.graph import structure
from ranvier.nn.graph.description import is_built_in
from ranvier.nn.graph.plan import Plan, PlanStep
from ranvier.nn.layer import Block, Composite, Layer, options_of, with_options
from ranvier.nn.model import Model, from_plan
from ranvier.nn.nodes import Adapter
from ranvier.nn.weights import Weights
from ranvier.ops import fft, linalg
from ranvier.transforms import stop_gradient

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.dtype, np.generic, Tensor)
# The layers of packages above this one, whose modules are imported when a file names them.
_LAYERS_ABOVE = {"OnnxGraph": "ranvier.pretrained.onnx.layer"}


def save(path: str | os.PathLike[str], model: Model, weights: Weights) -> None:
    """Write a model's graph and weights to one safetensors file, atomically.

    A user's layer classes and functions are stored by name, for `load` to be given; a lambda has
    none, and is an error. Hooks are left out.

    >>> import pathlib, tempfile
    >>> model = nn.Input("x") >> nn.Dense(2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model.safetensors")
    ...     nn.save(path, model, model.init(np.zeros((1, 3))))
    ...     loaded, weights = nn.load(path)
    >>> loaded == model
    True
    """
    if not isinstance(model, Model) or not isinstance(weights, Weights):
        raise DTypeError(
            f"nn.save takes (path, model, weights), but got a {type(model).__name__} and a "
            f"{type(weights).__name__}. For other trees of tensors, use rv.save."
        )
    plan, encoder = model.plan, _Encoder()
    by_name = {step.path: step.layer for step in plan.steps}
    graph = {
        "layers": {name: encoder.layer_at(name, layer) for name, layer in by_name.items()},
        "steps": [[step.path, list(step.inputs), dict(step.keywords)] for step in plan.steps],
        "spare": sorted(plan.spare),
        "compute_dtype": None if plan.compute_dtype is None else plan.compute_dtype.name,
        "adapters": [list(adapter) for adapter in plan.adapters],
        "precisions": {path: None if t is None else t.name for path, t in plan.precisions},
    }
    storage.write(path, "model", {"graph": graph, **weights.to_tree()})


def load(
    path: str | os.PathLike[str], custom: Iterable[Callable[..., Any]] = ()
) -> tuple[Model, Weights]:
    """The `(model, weights)` that `save` wrote.

    `custom` lists the user's own layer classes and functions that the model uses. Nothing that the
    file names is imported, and nothing else is called.
    """
    decoder = _Decoder(path, custom)
    contents = storage.read(path, "model")
    with storage.interpreting(path):
        graph = contents["graph"]
        made = {name: decoder.decode(layer) for name, layer in graph["layers"].items()}
        steps: list[PlanStep] = []
        for name, inputs, keywords in graph["steps"]:
            sources = [*inputs, *keywords.values()]
            if (
                not isinstance(made[name], Layer)
                or isinstance(made[name], Composite)
                or not all(name.split("/"))
                or not all(type(i) is int and 0 <= i < len(steps) for i in sources)
            ):
                raise ValueError(f"step {len(steps)} is malformed")
            steps.append(PlanStep(made[name], name, tuple(inputs), tuple(keywords.items())))
        adapters = tuple(
            Adapter(str(name), int(rank), float(scale))
            for name, rank, scale in graph.get("adapters", ())
        )
        model = from_plan(Plan(tuple(steps), frozenset(graph["spare"]), adapters=adapters))
        model = model.mixed_precision(graph["compute_dtype"])
        precisions = graph.get("precisions", {})
        for dtype in dict.fromkeys(precisions.values()):
            names = [name for name, own in precisions.items() if own == dtype]
            model = model.mixed_precision(dtype, names)
        return model, Weights.from_tree(contents)


@functools.cache
def _built_in() -> dict[str, dict[str, Any]]:
    """All that a file may name without `custom`, by kind."""
    classes = list(exports.contents(layers).values())
    classes += [Block, structure.InputLayer, structure.ConstantLayer]
    classes += [structure.Pack, structure.Select]
    spaces = {"rv": ops, "activations": activations, "functional": functional}
    spaces |= {"initializers": initializers, "rv.linalg": linalg, "rv.fft": fft}
    functions: dict[str, Any] = {
        f"{prefix}.{name}": function
        for prefix, space in spaces.items()
        for name, function in exports.contents(space).items()
        if inspect.isfunction(function)
    }
    functions["rv.stop_gradient"] = stop_gradient
    return {"layer": {cls.__name__: cls for cls in classes}, "function": functions}


class _Encoder:
    """Turns options into plain data. Whatever is not plain becomes a dict with a `kind`."""

    def __init__(self) -> None:
        self._custom: dict[str, object] = {}
        self._layers: dict[int, int] = {}
        self._where = ""

    def layer_at(self, path: str, layer: Layer) -> Any:
        self._where = path
        return self._encode(layer)

    def _encode(self, value: Any) -> Any:
        if isinstance(value, (*_PLAIN, np.ndarray)):
            return value
        if type(value) in (tuple, list):
            return type(value)(map(self._encode, value))
        if type(value) is dict:
            return {"kind": "dict", "items": self._each(value)}
        if id(value) in self._layers:
            return {"kind": "again", "index": self._layers[id(value)]}
        if isinstance(value, Layer):
            named = {} if value.name is None else {"name": value.name}
            options = self._each(options_of(value) | named)
            self._layers[id(value)] = len(self._layers)
            return {"kind": "layer", **self._reference("layer", type(value)), "options": options}
        if isinstance(value, initializers.Initializer) and is_built_in(type(value)):
            options = dataclasses.asdict(value)  # type: ignore[call-overload]
            return {"kind": "initializer", "name": value.name, "options": options}
        if isinstance(value, functools.partial):
            parts = [value.func, value.args, value.keywords]
            return {"kind": "partial", "parts": self._encode(parts)}
        if callable(value) and hasattr(value, "__name__"):
            return {"kind": "function", **self._reference("function", value)}
        raise self._refusal(
            f"a {type(value).__name__}",
            "Options may be numbers, strings, arrays, layers, named functions, and tuples, lists "
            "and dicts of them.",
        )

    def _each(self, values: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: self._encode(value) for key, value in values.items()}

    def _reference(self, kind: str, value: Any) -> dict[str, str]:
        for name, known in _built_in()[kind].items():
            if known is value:
                return {"name": name}
        name = value.__name__
        if name in _LAYERS_ABOVE and is_built_in(value):
            return {"name": name}
        if name == "<lambda>":
            raise self._refusal(
                "a lambda",
                "Define the function with def, and give it to nn.load(path, custom=[fn]).",
            )
        if self._custom.setdefault(name, value) is not value:
            raise self._refusal(
                f"a second, different {kind} called {name!r}",
                "Give each its own name, or bind arguments with functools.partial.",
            )
        return {"custom": name}

    def _refusal(self, what: str, fix: str) -> ArgumentError:
        return ArgumentError(f"Cannot save layer {self._where!r}, which holds {what}. {fix}")


class _Decoder:
    def __init__(self, path: str | os.PathLike[str], custom: Iterable[Callable[..., Any]]) -> None:
        self._path = os.fspath(path)
        self._custom: dict[str, Any] = {}
        self._layers: list[Layer] = []
        for item in custom if isinstance(custom, Iterable) else [None]:
            if not callable(item) or not hasattr(item, "__name__"):
                raise DTypeError(
                    f"custom is a list of layer classes and named functions, but is {custom!r}."
                )
            if self._custom.setdefault(item.__name__, item) is not item:
                raise ArgumentError(f"custom has two things called {item.__name__!r}.")

    def decode(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.decode, value))
        if not isinstance(value, dict):
            return value
        match value["kind"]:
            case "dict":
                return self._each(value["items"])
            case "function":
                return self._find("function", value)
            case "partial":
                function, arguments, keywords = self.decode(value["parts"])
                return functools.partial(function, *arguments, **keywords)
            case "initializer":
                return self._make(initializers.BY_NAME[value["name"]], value["options"])
            case "layer":
                cls = self._find("layer", value)
                if not (isinstance(cls, type) and issubclass(cls, Layer)):
                    raise ArgumentError(f"{cls.__name__} in custom must be a subclass of nn.Layer.")
                self._layers.append(self._make(cls, self._each(value["options"])))
                return self._layers[-1]
            case "again":
                return self._layers[value["index"]]
        raise ValueError(f"there is no kind {value['kind']!r}")

    def _each(self, values: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: self.decode(value) for key, value in values.items()}

    def _make(self, factory: Any, options: Mapping[str, Any]) -> Any:
        try:
            is_layer = isinstance(factory, type) and issubclass(factory, Layer)
            return with_options(factory, options) if is_layer else factory(**options)
        except (Error, TypeError) as error:
            raise FormatError(
                f"The options that {self._path} has for {factory.__name__} do not fit it: {error}"
            ) from error

    def _find(self, kind: str, reference: Mapping[str, Any]) -> Any:
        if "custom" in reference:
            name = reference["custom"]
            if name not in self._custom:
                raise ArgumentError(
                    f"The model in {self._path} uses your own {kind} {name!r}. "
                    "List it when loading: nn.load(path, custom=[...])."
                )
            return self._custom[name]
        if kind == "layer" and reference["name"] in _LAYERS_ABOVE:
            return getattr(lazy.load(_LAYERS_ABOVE[reference["name"]]), reference["name"])
        if reference["name"] not in _built_in()[kind]:
            raise FormatError(
                f"The model in {self._path} uses the {kind} {reference['name']!r}, which this "
                "release does not have. Upgrade Ranvier."
            )
        return _built_in()[kind][reference["name"]]
