"""Models: immutable graphs of layers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from ranvier.core import dtypes, habits
from ranvier.core.dtypes import DType, DTypeLike
from ranvier.core.errors import ArgumentError, DTypeError, unknown_name
from ranvier.core.profile import Profile
from ranvier.core.tensor import Tensor
from ranvier.nn import checks
from ranvier.nn.casting import float_dtype
from ranvier.nn.graph import execution, hooks, views
from ranvier.nn.graph.description import Description, describe
from ranvier.nn.graph.feeding import by_name, checked_key, checked_weights, names_for, specs_of
from ranvier.nn.graph.initialization import initial_weights
from ranvier.nn.graph.plan import Plan, cut, make_graph, make_plan
from ranvier.nn.graph.structure import ConstantLayer, InputLayer, Pack, Select
from ranvier.nn.graph.traces import Traces, traces_for
from ranvier.nn.layer import Layer, not_a_model, require_layer
from ranvier.nn.losses import auxiliary
from ranvier.nn.nodes import Hook, ModelBase, Node
from ranvier.nn.paths import chosen_layers, is_within
from ranvier.nn.weights import Weights


@habits.with_attribute_advice
class Model(ModelBase):
    """An immutable graph of layers, which holds no weights. Start one with `nn.Input`.

    >>> model = nn.Input("x") >> nn.Dense(8, "relu") >> nn.Dense(2)
    >>> x = np.zeros((5, 3))
    >>> model.predict(model.init(x), x).shape
    (5, 2)
    """

    def __rshift__(self, layer: Layer) -> Model:
        require_layer(layer)
        return layer(self)

    def __getitem__(self, index: int | str) -> Model:
        """The model that gives one of this model's several outputs."""
        if not isinstance(index, str) and not checks.is_integer(index):
            raise DTypeError(
                f"model[index] picks one of several outputs by number or name, not by {index!r}. "
                "To index a tensor, use nn.Lambda(lambda x: x[...])."
            )
        return Select(index if isinstance(index, str) else int(index))(self)

    def __iter__(self) -> Iterator[Model]:
        count = self._node.layer.output_count
        if count is None:
            raise DTypeError(
                f"This model ends in {type(self._node.layer).__name__}, which does not give a "
                "tuple of known length, so it cannot be unpacked. Pick an output with model[index]."
            )
        return (self[index] for index in range(count))

    def init(
        self,
        example: Any,
        seed: int | Tensor = 0,
        dtype: DTypeLike = dtypes.float32,
        *,
        debug: bool = False,
    ) -> Weights:
        """Fresh weights for inputs like `example`: an array, a `Spec`, or a dict of them by name.

        The weights keep the names of a frame's columns, and later frames are matched to them.
        Each tensor depends only on its path and on `seed`, an integer or a random key. With
        `debug=True`, an error gives the line that made the layer.
        """
        resolved = float_dtype(dtype)
        if debug:
            found = execution.survey(self.plan, specs_of(self.plan, example), resolved, debug)
        else:
            found = self._traces.survey(example, resolved)
        weights = initial_weights(self.plan, found.needs, seed, resolved)
        return dataclasses.replace(weights, names=names_for(self.plan, example))

    def predict(self, weights: Weights, x: Any, batch_size: int | None = None) -> Any:
        """Compiled inference on `x`, at most `batch_size` rows at a time.

        Gives NumPy arrays, or tensors if `x` holds tensors. An input may be a list of sequences of
        unequal length. An output that keeps their steps is then such a list too, in their order.

        >>> model = nn.Input("ids") >> nn.Embedding(10, 4) >> nn.GRU(3, return_sequences=True)
        >>> texts = [[1, 2], [3, 4, 5]]
        >>> [output.shape for output in model.predict(model.init(texts), texts)]
        [(2, 3), (3, 3)]
        """
        return self._traces.predictor.predict(weights, x, batch_size)

    def profile(self, weights: Weights, x: Any) -> Profile:
        """Run inference on `x` as one batch, and measure each layer and kernel. It needs `native`.

        >>> model = nn.Input("x") >> nn.Dense(8, name="hidden") >> nn.Dense(2, name="head")
        >>> x = np.zeros((5, 3))
        >>> with rv.use_backend("native"):
        ...     profile = model.profile(model.init(x), x)
        >>> 0 < profile["hidden"].seconds < profile.seconds
        True
        """
        return self._traces.predictor.profile(weights, x)

    def build(
        self, mode: str = "inference", debug: bool = False, *, auxiliary_loss: bool = False
    ) -> tuple[Callable[..., Weights], Callable[..., Any]]:
        """The pure functions `(init, apply)`, to use under `rv.jit`, `rv.grad` and `rv.vmap`.

        `apply(weights, x)` gives the output. With `mode="train"`, `apply(weights, x, key)` gives
        `(output, new_weights)`. With `debug=True`, an error gives the line that made the layer.
        With `auxiliary_loss`, the sum of what layers gave to `scope.add_loss` comes after those.

        >>> init, apply = (nn.Input("x") >> nn.Dropout(0.5)).build("train")
        >>> x = rv.ones((1, 4))
        >>> output, weights = apply(init(x), x, rv.random.key(0))
        """
        plan = self.plan

        def infer(weights: Weights, x: Any) -> Any:
            result = execution.forward(plan, weights, x, debug=debug, is_callers=True)
            return (result.output, added(result)) if auxiliary_loss else result.output

        def train(weights: Weights, x: Any, key: Tensor | None = None) -> tuple[Any, ...]:
            key = checked_key(key)
            result = execution.forward(plan, weights, x, key, debug=debug, is_callers=True)
            if auxiliary_loss:
                return result.output, result.weights, added(result)
            output = auxiliary.without_derivative(result.output) if result.losses else result.output
            return output, result.weights

        def added(result: execution.ForwardResult) -> Tensor:
            return auxiliary.total(result.losses, result.weights.dtype)

        if mode not in ("inference", "train"):
            raise unknown_name("mode", mode, ("inference", "train"))
        return functools.partial(self.init, debug=debug), train if mode == "train" else infer

    def check(self, weights: Weights, example: Any) -> None:
        """Raise unless `weights` fit inputs like `example`, listing every path that does not."""
        inputs = by_name(self.plan, example, checked_weights(weights).names)
        execution.check_weights(self.plan, weights, specs_of(self.plan, inputs))

    @property
    def layers(self) -> dict[str, Layer]:
        """The layers by name, in running order, without the inputs."""
        return {s.path: s.layer for s in self.plan.steps if not isinstance(s.layer, InputLayer)}

    def upto(self, name: str) -> Model:
        """This model cut after a layer or named block; after its last use, if it has several.

        Layers keep their names, and the weights of the whole model still fit.

        >>> model = nn.Input("x") >> nn.Dense(8) >> nn.Dense(2)
        >>> x = np.zeros((1, 3))
        >>> model.upto("dense_0").predict(model.init(x), x).shape
        (1, 8)
        """
        plan, nodes = self._planned
        for step, node in zip(reversed(plan.steps), reversed(nodes), strict=True):
            if is_within(step.path, name):
                return Model(cut(plan, node))
        raise unknown_name("layer", name, self.layers)

    def map_layers(self, change: Callable[[str, Layer], Layer]) -> Model:
        """This model with `change(name, layer)`, a layer or a block, in place of each layer.

        An unnamed replacement inherits the name, so that the weights of the others still fit.
        """
        return Model(make_graph(self.plan, change))

    def replace(self, name: str, layer: Layer) -> Model:
        """This model with `layer` in place of the layer called `name`.

        >>> model = nn.Input("x") >> nn.Dense(8) >> nn.Dense(1000)
        >>> model.replace("dense_1", nn.Dense(2)).layers["dense_1"]
        Dense(units=2)
        """
        self._layer(name)
        return self.map_layers(lambda path, old: layer if path == name else old)

    def hook(self, name: str, function: Callable[[Any], object], on: str = "forward") -> Model:
        """This model, calling `function` with values of the layer `name`, also when compiled.

        `on="initial"` gives its new weights, `"forward"` its output, and `"backward"` the gradient
        of its output. Hooks are not part of the fingerprint, and are not saved.
        """
        if on not in hooks.OCCASIONS:
            raise unknown_name("hook occasion", on, hooks.OCCASIONS)
        if not callable(function):
            raise DTypeError(f"A hook is a function of one argument, not {function!r}.")
        added = (*self.plan.hooks, Hook(self._layer(name), on, function))
        return from_plan(self.plan._replace(hooks=added))

    def mixed_precision(
        self, dtype: DTypeLike | None, layers: str | Sequence[str] | None = None
    ) -> Model:
        """This model computing in bfloat16 or float16; None undoes it.

        Weights, norms, softmax and outputs keep the weights' dtype. With float16, a trainer scales
        the loss dynamically. `layers` are names or patterns, as for `Weights.freeze`, of the layers
        or blocks to change. The others then stay as they are.

        >>> model = nn.Input("x") >> nn.Dense(8) >> nn.Dense(2, name="head")
        >>> model = model.mixed_precision("bfloat16").mixed_precision(None, layers="head")
        """
        resolved = None if dtype is None else dtypes.as_dtype(dtype)
        if resolved is not None and not dtypes.is_half(resolved):
            raise ArgumentError(f"Mixed precision computes in bfloat16 or float16, not {resolved}.")
        if layers is None:
            return from_plan(self.plan._replace(compute_dtype=resolved, precisions=()))
        chosen = chosen_layers(list(self.layers), layers, "layer")
        precisions = dict(self.plan.precisions) | dict.fromkeys(chosen, resolved)
        return from_plan(self.plan._replace(precisions=tuple(precisions.items())))

    @property
    def compute_dtype(self) -> DType | None:
        """The dtype that `mixed_precision` set for the whole model, or None."""
        return self.plan.compute_dtype

    @property
    def fingerprint(self) -> str:
        """A hex digest of the layers, their names, options and links; equal in every process."""
        return self._description.digest

    @property
    def cache_key(self) -> Hashable | None:
        """A key under which equal models may share traces.

        None if the model holds a user's code, which could read anything, or arrays, which a cache
        must not keep alive.

        :meta private:
        """
        if not self.is_known or self._description.holds_data:
            return None
        return self.fingerprint, self.plan.spare

    @property
    def plan(self) -> Plan:
        """The graph as a flat list of named steps, for code that runs or converts models.

        :meta private:
        """
        return self._planned[0]

    def summary(self, example: Any, dtype: DTypeLike = dtypes.float32) -> views.Summary:
        """A table of each layer's output shape, parameters and memory. Nothing is computed."""
        resolved = float_dtype(dtype)
        return views.summarize(self.plan, self._traces.survey(example, resolved), resolved)

    def to_mermaid(self) -> str:
        """The graph as a Mermaid flowchart."""
        return views.mermaid(self.plan)

    def _repr_html_(self) -> str:
        return views.html(self.plan)

    def __repr__(self) -> str:
        return views.text(self.plan)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Model):
            return NotImplemented
        if self.fingerprint != other.fingerprint or self.plan.spare != other.plan.spare:
            return False
        return self._node is other._node or (self.is_known and other.is_known)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_plan, (self.plan,)  # Flat, where pickle would recurse down the nodes.

    def _grown(
        self, layer: Layer, inputs: Sequence[object], keywords: Mapping[str, object]
    ) -> Model:
        def node_of(value: object) -> Node:
            if isinstance(value, Model):
                return value._node
            if isinstance(value, tuple | list) and value:
                return Node(Pack(), tuple(map(node_of, value)), {})
            raise not_a_model(layer, value)

        named = {name: node_of(value) for name, value in keywords.items() if value is not None}
        return Model(layer._attach(tuple(map(node_of, inputs)), named, ()))

    def _layer(self, name: str) -> Layer:
        layers = self.layers
        if name not in layers:
            raise unknown_name("layer", name, layers)
        return layers[name]

    @property
    def is_known(self) -> bool:
        """Whether the fingerprint settles all that the model does.

        :meta private:
        """
        return self._description.exact and not self.plan.hooks

    @functools.cached_property
    def _planned(self) -> tuple[Plan, list[Node]]:
        return make_plan(self._node)

    @functools.cached_property
    def _description(self) -> Description:
        plan = self.plan
        return describe((plan.steps, plan.compute_dtype, *plan.adapters, *plan.precisions))

    @functools.cached_property
    def _traces(self) -> Traces:
        return traces_for(self.plan, self.is_known, self.cache_key)


class Input(Model):
    """The start of a model. Several inputs are fed as a dict by name.

    A `shape` is checked against the data; None is any size. It includes the batch axis, as in
    `(None, 28, 28, 1)`; one that leaves it out, as in Keras, is understood too. An `optional` input
    may be absent: layers that depend on it alone are skipped, and merging layers ignore it.
    """

    def __init__(
        self, name: str, shape: Sequence[int | None] | None = None, *, optional: bool = False
    ) -> None:
        super().__init__(Node(InputLayer(shape, optional, name=name), (), {}))


class Constant(Model):
    """A model with no input, which gives a fixed array. It is saved with the model."""

    def __init__(self, value: Any, *, name: str | None = None) -> None:
        super().__init__(Node(ConstantLayer(value, name=name), (), {}))


def outputs(models: Mapping[str, Model]) -> Model:
    """One model with several outputs, which it gives as a dict with these keys.

    >>> trunk = nn.Input("x") >> nn.Dense(8)
    >>> model = nn.outputs({"a": trunk >> nn.Dense(1), "b": trunk >> nn.Dense(2)})
    >>> x = np.zeros((1, 3))
    >>> model.predict(model.init(x), x)["b"].shape
    (1, 2)
    """
    if not isinstance(models, Mapping) or not models or not all(isinstance(k, str) for k in models):
        raise ArgumentError(
            'nn.outputs takes a dict of models by name, such as {"a": m1, "b": m2}.'
        )
    return Pack(tuple(models))(*models.values())


def require_model_and_weights(function: str, model: object, weights: object) -> None:
    """Raise unless these are the first two arguments that `function` takes."""
    if not isinstance(model, Model) or not isinstance(weights, Weights):
        raise DTypeError(
            f"{function} takes (model, weights), but got a {type(model).__name__} and a "
            f"{type(weights).__name__}."
        )


def from_plan(plan: Plan) -> Model:
    """The model that has this plan."""
    return Model(make_graph(plan))
