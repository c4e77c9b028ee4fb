"""Running a plan: the forward pass, and the pass that finds which weights it needs."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ranvier import ops, transforms
from ranvier.core import tree
from ranvier.core.dtypes import DType, float32, is_half
from ranvier.core.errors import DTypeError, ShapeError
from ranvier.core.promotion import to_full_precision
from ranvier.core.ragged import is_padded
from ranvier.core.spec import Shape, Spec
from ranvier.core.tensor import Tensor
from ranvier.core.tracing import Tracer, named_scope
from ranvier.nn.casting import cast_floats
from ranvier.nn.functional import mask_axes
from ranvier.nn.graph import batch_axes, narrowing
from ranvier.nn.graph.feeding import bind_inputs, checked_weights
from ranvier.nn.graph.hooks import watch
from ranvier.nn.graph.locating import describe_inputs, locate
from ranvier.nn.graph.masking.tracking import Masks
from ranvier.nn.graph.plan import Plan, make_plan
from ranvier.nn.graph.structure import InputLayer
from ranvier.nn.history import History
from ranvier.nn.layer import Composite, Layer, require_layer
from ranvier.nn.nodes import Node
from ranvier.nn.paths import ancestors, by_path, nest
from ranvier.nn.scope import AddedLoss, Logits, Scope
from ranvier.nn.weights import SCALE, Faults, Weights, is_quantized, scale_shape
from ranvier.ops.random.keys import KEY

_GROUPS = ("params", "buffers")


class ForwardResult(NamedTuple):
    """The result of a forward pass."""

    #: What keeps the steps of a `Padded` input is one too.
    output: Any
    #: Shaped like `output`: `Logits` where a softmax or sigmoid gave it, else None.
    logits: Any
    #: The weights, with the buffers that training updated.
    weights: Weights
    losses: tuple[AddedLoss, ...]
    #: Shaped like `output`: the mask that travelled to it, or None.
    masks: Any


class Need(NamedTuple):
    """A parameter or buffer that a layer asked for."""

    shape: tuple[int, ...]
    init: Callable[..., Tensor]


class Survey(NamedTuple):
    """What a model needs and gives for inputs of some shapes."""

    #: By group (`"params"`, `"buffers"`), then by path.
    needs: dict[str, dict[str, Need]]
    #: For each step, a tree of specs.
    outputs: list[Any]


def forward(
    plan: Plan,
    weights: Weights,
    x: Any,
    key: Tensor | None = None,
    *,
    debug: bool = False,
    present: Tensor | None = None,
    is_callers: bool = False,
) -> ForwardResult:
    """Run a model: in training mode if there is a `key`, else in inference mode.

    Only the rows where `present` is true count in statistics of the batch. If the batch
    `is_callers`, and not put together by Ranvier, an input's first axis need not be its examples.
    """
    run = ForwardPass(plan, checked_weights(weights), key, debug)
    run.present = present
    inputs = bind_inputs(plan, x, weights.names)
    run.in_doubt = batch_axes.in_doubt(plan, inputs) if is_callers else []
    try:
        output = run.whole(plan, inputs)[-1]
    finally:
        # Also after an error: a stand-in for a missing weight may be what led to it.
        _check_fit(run, plan, inputs)
    if key is not None:
        weights = dataclasses.replace(weights, buffers=nest(run.tensors["buffers"]))
    logits = tree.map(run.logits_of, output)
    masks = tree.map(lambda y: run.masks and run.masks.of(y), output)
    return ForwardResult(run.outputs(output), logits, weights, tuple(run.losses), masks)


def survey(plan: Plan, inputs: Mapping[str, Any], dtype: DType, debug: bool) -> Survey:
    """Trace a training pass on bound inputs or their specs. Nothing is computed."""
    needs = {}

    def trace(inputs: dict[str, Any], key: Tensor) -> list[Any]:
        run = ForwardPass(plan, no_weights(dtype), key, debug)
        needs.update(run.asked)
        return run.whole(plan, bind_inputs(plan, inputs))

    outputs = transforms.eval_shape(trace, dict(inputs), KEY)
    return Survey(needs, outputs)


def check_weights(plan: Plan, weights: Weights, specs: Mapping[str, Spec]) -> None:
    """Raise unless `weights` fit inputs of these types. Nothing is computed."""
    transforms.eval_shape(lambda x, key: forward(plan, weights, x, key).output, dict(specs), KEY)


def no_weights(dtype: DType) -> Weights:
    """For a pass that is only traced, in which zeros stand in for whatever a layer asks for."""
    return Weights({}, {}, (), dtype)


class ForwardPass:
    """The state of one pass, which scopes read and change."""

    def __init__(
        self, plan: Plan, weights: Weights, key: Tensor | None = None, debug: bool = False
    ) -> None:
        self._plan = plan
        self.key = key
        self.debug = debug
        self.dtype = weights.dtype
        self._precisions = dict(plan.precisions)
        self.frozen = frozenset(weights.frozen)
        self.adapters = {adapter.path: adapter for adapter in plan.adapters}
        self.tensors = {group: by_path(getattr(weights, group)) for group in _GROUPS}
        self.asked: dict[str, dict[str, Need]] = {group: {} for group in _GROUPS}
        self.faults = Faults()
        self.draws: collections.Counter[str] = collections.Counter()
        self.skipped: set[str] = set()
        self.finished = False
        self.losses: list[AddedLoss] = []
        #: Whether each row of the batch has any sample weight. None if all have.
        self.present: Tensor | None = None
        #: The inputs whose first axis may not be the batch.
        self.in_doubt: list[str] = []
        #: None until there is a mask.
        self.masks: Masks | None = None
        #: That of the layer which a decoder is applying.
        self.history: History | None = None
        self._logits: dict[int, tuple[Tensor, Logits]] = {}

    def whole(self, plan: Plan, inputs: Mapping[str, Any]) -> list[Any]:
        """The result of every step of a model, whose floating inputs are cast to the weights'."""
        given = [x.values if is_padded(x) else x for x in inputs.values()]
        half = self._plan.half_dtype
        with narrowing.watching(given, self.dtype if half is None else half):
            cast = cast_floats(dict(inputs), self.dtype)
            padded = {
                name: self.start_masks().opened(x) for name, x in cast.items() if is_padded(x)
            }
            with mask_axes.knowing(batch_axes.origins(cast, self.in_doubt, self.tensors, self.key)):
                return self.steps(plan, cast | padded)

    def outputs(self, last: Any) -> Any:
        """What the model gives, from the result of its `last` step."""
        cast = last if self._plan.steps[-1].layer.is_imported else cast_floats(last, self.dtype)
        return tree.map(self.masks.closed, last, cast) if self.masks else cast

    def steps(self, plan: Plan, inputs: Mapping[str, Any], prefix: str = "") -> list[Any]:
        """The result of every step."""
        values: list[Any] = []
        is_masked = any(name == "mask" for step in plan.steps for name, _ in step.keywords)
        early = self.start_masks().early(plan) if is_masked else {}
        for layer, path, positions, keywords in plan.steps:
            if isinstance(layer, InputLayer):
                values.append(inputs.get(path))
            else:
                arguments = tuple(values[position] for position in positions)
                named = {name: values[position] for name, position in keywords}
                if len(values) in early:
                    named["mask"] = inputs.get(early[len(values)])
                values.append(self._apply(prefix + path, layer, arguments, named))
            for hook in plan.hooks:
                if hook.layer is layer and values[-1] is not None:
                    seen = watch(hook, values[-1])
                    values[-1] = self.masks.carry(values[-1], seen) if self.masks else seen
        if self.masks and not prefix:
            self.masks.check_used()
        self.finished = not prefix
        return values

    def apply_within(
        self, path: str, layer: Layer, inputs: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        """Apply a layer or block that another layer holds."""
        require_layer(layer)
        if not isinstance(layer, Composite):
            return self._apply(path, layer, inputs, keywords)
        given = [*inputs, *keywords.values()]
        nodes = [Node(InputLayer(name=f"#{index}"), (), {}) for index in range(len(given))]
        named = dict(zip(keywords, nodes[len(inputs) :], strict=True))
        plan, _ = make_plan(layer._attach(tuple(nodes[: len(inputs)]), named, ()))
        bound = {f"#{index}": value for index, value in enumerate(given)}
        return self.steps(plan, bound, f"{path}/")[-1]

    def weight(
        self, group: str, path: str, shape: tuple[int, ...], init: Callable[..., Tensor], x: Any
    ) -> Tensor:
        """A parameter or buffer, for a layer whose inputs are `x`.

        Zeros stand in for one that is missing or misshapen, so that the pass goes on to find the
        other faults too.
        """
        first = self.asked[group].setdefault(path, Need(shape, init))
        if first.shape != shape:
            raise ShapeError(
                f"{path} is shared, and needs shape {first.shape} in one place but {shape} here. "
                "Use layer.copy() for a layer with parameters of its own."
            )
        value = self.tensors[group].get(path)
        if value is not None and not isinstance(value, Tensor):
            value = ops.asarray(value)
        if value is None or value.shape != shape:
            if value is None:
                self.faults.missing[f"{group}/{path}"] = shape
            else:
                why = f" for {describe_inputs(x)}"
                self.faults.misshapen[f"{group}/{path}"] = (value.shape, shape, why)
            value = ops.zeros(shape, dtype=self.dtype)
        if group == "buffers" and is_half(value.dtype):
            value = to_full_precision(value)
        # A parameter's stand-in may belong to the trace of a loop's body, and must not outlive it.
        if group == "buffers" or not isinstance(value, Tracer):
            self.tensors[group][path] = value
        return value

    def shapes_asked(self) -> list[tuple[str, Shape]]:
        """The path and shape of each parameter and buffer that a layer has asked for."""
        return [(path, need.shape) for group in self.asked.values() for path, need in group.items()]

    def scale_of(self, path: str) -> Tensor | None:
        """The scale of a parameter that has been asked for, if that is quantized."""
        params = self.tensors["params"]
        if not is_quantized(params, path):
            return None
        shape, init = self.asked["params"][path]
        fitting = scale_shape(shape, np.shape(params[path + SCALE]))
        scale: Tensor = transforms.stop_gradient(
            self.weight("params", path + SCALE, fitting, init, ())
        )
        return ops.astype(scale, float32)

    def start_masks(self) -> Masks:
        """`masks`, made if this is the first."""

        def rehearsal(scope: Scope, training: bool) -> Scope:
            weights = Weights({}, {}, tuple(self.frozen), self.dtype)
            run = ForwardPass(self._plan, weights, self.key if training else None)
            run.history = scope.history and History(scope.history.positions)
            return Scope(run, scope.path, scope.dtype, ())

        self.masks = self.masks or Masks(rehearsal)
        return self.masks

    def remember(self, output: Tensor, logits: Logits) -> None:
        """Note where some probabilities came from. Holding `output` keeps its id its own."""
        self._logits[id(output)] = output, logits

    def logits_of(self, output: Any) -> Logits | None:
        """What `remember` noted for this very tensor."""
        return self._logits.get(id(output), (None, None))[1]

    def _apply(
        self, path: str, layer: Layer, inputs: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        if not layer.takes_absent and any(value is None for value in inputs):
            self.skipped.add(path)
            return None
        dtype = self.dtype if layer.full_precision else self._compute_dtype(path)
        scope = Scope(self, path, dtype, inputs)
        try:
            with named_scope(path):
                cast = cast_floats(inputs, dtype)
                named = cast_floats(keywords, dtype)
                if self.masks or "mask" in keywords:
                    masks = self.start_masks()
                    output = masks.apply(layer, scope, inputs, cast, named, keywords.get("mask"))
                else:
                    output = layer.apply(scope, *cast, **named)
                if output is None and not layer.takes_absent:
                    raise DTypeError("apply gave None. It must return the layer's output.")
                if len(inputs) == 1 and (logits := self.logits_of(inputs[0])) is not None:
                    output = self._follow(logits, layer, scope, inputs[0], cast[0], output)
                return output
        except Exception as error:
            locate(error, path, layer, (inputs, keywords), self.debug)
            raise

    def _compute_dtype(self, path: str) -> DType:
        """A layer that another applies has that one's."""
        own = (
            self._precisions[each] for each in (path, *ancestors(path)) if each in self._precisions
        )
        dtype = next(own, self._plan.compute_dtype)
        return self.dtype if dtype is None else dtype

    def _follow(
        self, logits: Logits, layer: Layer, scope: Scope, x: Tensor, cast: Tensor, output: Any
    ) -> Any:
        """Keep track of logits through a layer that leaves their probabilities as they were."""
        if output is cast:
            return x
        if layer.rearranges and logits.activation == "sigmoid":
            self.remember(output, Logits("sigmoid", layer.apply(scope, logits.values)))
        return output


def _check_fit(run: ForwardPass, plan: Plan, inputs: Mapping[str, Any]) -> None:
    if run.finished:
        ignored = plan.spare | run.skipped
        unused = [
            (group, path)
            for group in _GROUPS
            for path in run.tensors[group]
            if path not in run.asked[group] and ignored.isdisjoint(ancestors(path))
        ]
        # Inference may leave out what only training uses.
        needs = survey(plan, inputs, run.dtype, run.debug).needs if unused else {}
        for group, path in unused:
            if path not in needs[group]:
                run.faults.extra[f"{group}/{path}"] = np.shape(run.tensors[group][path])
    if run.faults:
        raise run.faults.error("The weights do not fit this model and input.") from None
