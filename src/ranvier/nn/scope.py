"""What a layer sees while it is applied: its weights, its randomness and the mode."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranvier import ops, transforms
from ranvier.core import dtypes, passes, tree
from ranvier.core.dtypes import DType, at_least_float32
from ranvier.core.errors import ArgumentError, ShapeError, UnsupportedError
from ranvier.core.tensor import Tensor
from ranvier.core.tracing import Tracer
from ranvier.nn import activations, checks, initializers
from ranvier.nn.activations import ActivationLike
from ranvier.nn.casting import cast_floats, one_tensor, tensors_in, to_floating
from ranvier.nn.functional.attention import attention
from ranvier.nn.functional.masks import with_rank
from ranvier.nn.functional.quantized import Quantized
from ranvier.nn.history import Update, scan_steps, steps_kept
from ranvier.nn.initializers import InitializerLike
from ranvier.nn.nodes import Adapter

if TYPE_CHECKING:
    from ranvier.nn.graph.execution import ForwardPass
    from ranvier.nn.layer import Layer


class Logits(NamedTuple):
    """The values that a `"softmax"`, `"log_softmax"` or `"sigmoid"` turned into an output."""

    activation: str
    values: Tensor


class AddedLoss(NamedTuple):
    """What a layer gave to `add_loss`, and the mask over its leading axes, if any."""

    values: Tensor
    mask: Tensor | None
    #: The layer's.
    path: str
    #: Of a scalar that depends on the batch: which rows and steps of the layer's input count.
    counted: Tensor | None = None

    @property
    def is_of_batch(self) -> bool:
        """Whether it depends on the batch, which a penalty on weights does not."""
        return bool(self.values.ndim) or self.counted is not None


class Scope:
    """The first argument of `Layer.apply`. Names are local to the layer.

    `training` is the mode, `path` the layer's `/`-joined name, and `dtype` the floating type that
    the layer computes in; its floating inputs and weights arrive in that type.
    """

    def __init__(self, run: ForwardPass, path: str, dtype: DType, inputs: Any) -> None:
        self._run = run
        self._inputs = inputs
        self.path = path
        self.dtype = dtype
        self.training = run.key is not None
        #: Whether the layer has called `mask_of` or `masked`, and so answers for masks itself.
        self.knows_masks = False
        self._has_counted = False
        #: In a decoder, what is known of the steps before this layer's inputs.
        self.history = run.history
        #: All that the layers of this pass have given to `add_loss`.
        self.losses = run.losses

    def param(self, name: str, shape: Sequence[int], init: InitializerLike) -> Tensor:
        """The trained tensor `name`, which starts as `init(key, shape, dtype)`.

        One that `nn.quantize` stored as int8 comes in floating point all the same.
        """
        value = self.stored(name, shape, init)
        return value.restored() if isinstance(value, Quantized) else value

    def stored(self, name: str, shape: Sequence[int], init: InitializerLike) -> Tensor | Quantized:
        """`param`, but still as int8 if it is quantized.

        :meta private:
        """
        value: Tensor = cast_floats(self._weight("params", name, shape, init), self.dtype)
        if (scale := self._run.scale_of(self._path_of(name))) is not None:
            return Quantized(value, scale, self.dtype)
        return transforms.stop_gradient(value) if self.is_frozen(name) else value

    def buffer(self, name: str, shape: Sequence[int], init: InitializerLike) -> Tensor:
        """The untrained tensor `name`, which `update` changes. It is never of a half type."""
        value: Tensor = cast_floats(
            self._weight("buffers", name, shape, init), at_least_float32(self.dtype)
        )
        return value

    def update(self, name: str, value: Tensor) -> None:
        """Give a buffer a new value. Does nothing in inference, or if the buffer is frozen."""
        path = self._path_of(name)
        if path not in self._run.asked["buffers"]:
            raise ArgumentError(
                f"There is no buffer {name!r} to update. Call scope.buffer({name!r}, ...) first."
            )
        current, value = self._run.tensors["buffers"][path], ops.asarray(value)
        if value.shape != current.shape:
            raise ShapeError(
                f"Buffer {name!r} has shape {current.shape}, but its update has {value.shape}."
            )
        if self.training and not self.is_frozen(name):
            new = ops.astype(transforms.stop_gradient(value), current.dtype)
            self._run.tensors["buffers"][path] = new

    def add_loss(self, values: Any) -> None:
        """Add to the loss that a trainer lowers and an evaluator reports.

        A scalar, such as a penalty on weights, is added as it is. Values of shape `(batch, ...)`
        add their mean, which leaves out masked positions and follows the sample weights.

        >>> class Sparse(nn.Layer):
        ...     def apply(self, scope, x):
        ...         scope.add_loss(0.5 * abs(x))
        ...         return x
        >>> init, apply = (nn.Input("x") >> Sparse()).build(auxiliary_loss=True)
        >>> x = rv.asarray([[1.0, -3.0]])
        >>> apply(init(x), x)[1].item()
        1.0
        """
        values = to_floating(ops.asarray(values), at_least_float32(self._run.dtype))
        inputs = tensors_in(self._inputs)
        if values.ndim and inputs and all(x.shape[:1] != values.shape[:1] for x in inputs):
            raise ShapeError(
                f"add_loss takes a scalar, or values for each example, not shape {values.shape}. "
                "Sum a penalty on weights first."
            )
        is_statistic = not values.ndim and _depends_on(values, inputs)
        if is_statistic and self._run.present is not None and not self._has_counted:
            raise ShapeError(
                "This loss is one number for the whole batch, so sample weights cannot apply to "
                "it. Give add_loss values for each example, of shape (batch, ...), or take a "
                "statistic of the batch over the rows that scope.counted(x) keeps."
            )
        counted = self._counted_positions(inputs[0]) if is_statistic else None
        self.losses.append(AddedLoss(values, None, self.path, counted))

    def is_frozen(self, name: str) -> bool:
        """Whether the parameter or buffer `name` is frozen."""
        return f"{self.path}/{name}" in self._run.frozen

    @property
    def adapter(self) -> Adapter | None:
        """The adapter that `nn.lora` gave this layer, if any.

        :meta private:
        """
        return self._run.adapters.get(self.path)

    def key(self) -> Tensor:
        """A fresh random key: a function of the step's key and of this place in the graph."""
        if self._run.key is None:
            raise ArgumentError(
                "Inference has no randomness. Call scope.key() only if scope.training."
            )
        self._run.draws[self.path] += 1
        return self._run.key ^ digest_of(f"{self.path}#{self._run.draws[self.path]}")

    def apply(self, name: str, layer: Layer, /, *inputs: Any, **keywords: Any) -> Any:
        """Apply another layer or block, which keeps its weights under `name` in this layer's."""
        return self._run.apply_within(self._path_of(name), layer, inputs, keywords)

    def activate(self, activation: ActivationLike, x: Tensor) -> Tensor:
        """Apply an activation. If a softmax or sigmoid ends the model, losses get its input."""
        if activation is None:
            return x
        function = activations.get(activation)
        kind = head_kind(function)
        if kind is None:
            return function(x)
        logits = to_floating(x, self._run.dtype)  # Half types are too coarse for probabilities.
        return self.made_from(function(logits), kind, logits)

    def made_from(self, output: Tensor, activation: str, logits: Tensor) -> Tensor:
        """`output`, noted as a `head_kind` of `logits`, which losses get if it ends the model.

        :meta private:
        """
        self._run.remember(output, Logits(activation, logits))
        return output

    def mask_of(self, x: Tensor) -> Tensor | None:
        """The mask that travels with the input `x`: booleans over its leading axes, or None.

        `x` is zero where it is false. A layer that asks must leave those positions out itself.
        """
        self.knows_masks = True
        return self._run.masks.of(x) if self._run.masks else None

    @property
    def examples(self) -> Tensor | None:
        """The numbers of the batch's examples, if it is Ranvier that padded them, and else None.

        :meta private:
        """
        return self._run.masks.examples if self._run.masks else None

    def counted(self, x: Tensor) -> Tensor | None:
        """The mask for statistics of the batch `x`: `mask_of(x)`, less the rows of weight 0."""
        self.knows_masks = self._has_counted = True
        return self._kept(x)

    def _counted_positions(self, x: Tensor) -> Tensor:
        """`counted(x)` for every position of `x`, whose last axis has the features."""
        kept, shape = self._kept(x), x.shape[:-1] or x.shape
        if kept is None:
            return ops.ones(shape, dtypes.bool_)
        return (
            kept
            if kept.ndim >= len(shape)
            else ops.broadcast_to(with_rank(kept, len(shape)), shape)
        )

    def _kept(self, x: Tensor) -> Tensor | None:
        mask, present = self._run.masks.of(x) if self._run.masks else None, self._run.present
        if present is None or x.shape[:1] != present.shape:
            return mask
        return present if mask is None else mask & with_rank(present, mask.ndim)

    def masked(self, output: Tensor, mask: Tensor | None) -> Tensor:
        """`output` with `mask` travelling with it to later layers, or with none."""
        self.knows_masks = True
        if mask is None and not self._run.masks:
            return output
        return self._run.start_masks().attach(one_tensor(output), mask, self._inputs)

    def positions(self, x: Tensor) -> Tensor:
        """The position of each step of `x`, as int64 `(batch, steps)`.

        They count from 0, or in a `Decoder` from where each row has got to.
        """
        leading = _leading(x)
        if self.history is None:
            return ops.broadcast_to(ops.arange(leading[1], dtype=dtypes.int64), leading)
        if leading != self.history.positions.shape:
            raise UnsupportedError(
                f"A decoder has positions for its {self.history.positions.shape} rows and steps, "
                f"but not for a value of shape {x.shape}."
            )
        return self.history.positions

    def scan(
        self, update: Update, initial: Any, x: Any, *, mask: Tensor | None = None
    ) -> tuple[Any, Any]:
        """`rv.scan` along the steps of `x`, with a state that a `Decoder` keeps between calls.

        `update(state, step)` gives the next state and an output, each a tree with a row for each
        example. Gives the last state and the outputs. Where `mask` is false, the state stays.
        """
        x, initial = tree.map(ops.asarray, (x, initial))
        shapes = {_leading(each) for each in tree.leaves(x)}
        rows = {each.shape[:1] for each in tree.leaves((x, initial))}
        if len(shapes) != 1 or len(rows) != 1:
            raise ShapeError(
                "scope.scan takes sequences of one (batch, steps), and a state with a row for each "
                f"example, but got {_shapes(x)} and {_shapes(initial)}."
            )
        kept = steps_kept(mask, tree.leaves(x)[0])
        if self.history is None:
            return scan_steps(update, initial, x, kept)
        return self.history.scan(self.path, update, initial, x, kept)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, *, mask: Tensor | None = None
    ) -> Tensor:
        """Causal `nn.functional.attention`, with keys and values that a `Decoder` caches.

        A `mask` is `(batch, steps)`, and is false for the keys to hide.
        """
        kept = steps_kept(mask, keys)
        if self.history is None:
            return attention(queries, keys, values, mask=kept, causal=True)
        return self.history.attend(self.path, queries, keys, values, kept)

    def floating(self, x: Any) -> Tensor:
        """`x` in the layer's dtype, even if it holds integers or booleans."""
        return to_floating(x, self.dtype)

    def _path_of(self, name: str) -> str:
        if not isinstance(name, str) or not name or "/" in name:
            raise ArgumentError(f"A name must be a non-empty string without '/', not {name!r}.")
        return f"{self.path}/{name}"

    def _weight(self, group: str, name: str, shape: Sequence[int], init: InitializerLike) -> Tensor:
        sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        if not all(checks.is_integer(size) and size >= 0 for size in sizes):
            raise ShapeError(f"The shape of {name!r} must be a tuple of sizes, but is {shape!r}.")
        path, plain = self._path_of(name), tuple(map(int, sizes))
        return self._run.weight(group, path, plain, initializers.get(init), self._inputs)


def _depends_on(result: Tensor, inputs: Sequence[Tensor]) -> bool:
    if not isinstance(result, Tracer):
        return False
    trace = result.trace
    return result.variable in passes.dependents(trace.equations, map(trace.var_of, inputs))


def _leading(x: Tensor) -> tuple[int, ...]:
    if one_tensor(x).ndim < 2:
        raise ShapeError(f"Expected shape (batch, steps, ...), but got {x.shape}.")
    return x.shape[:2]


def _shapes(values: Any) -> list[tuple[int, ...]]:
    return [each.shape for each in tree.leaves(values)]


def head_kind(function: object) -> str | None:
    """`"sigmoid"`, `"softmax"` or `"log_softmax"` if `function` is that, along the last axis."""
    if isinstance(function, functools.partial):
        is_plain = not function.args and function.keywords in ({}, {"axis": -1})
        return head_kind(function.func) if is_plain else None
    if function is activations.softmax:
        return "softmax"
    if function is activations.log_softmax:
        return "log_softmax"
    return "sigmoid" if function is activations.sigmoid or function is ops.sigmoid else None


def digest_of(place: str) -> NDArray[np.uint32]:
    """64 bits that turn a key, by exclusive or, into the key of one place in a model.

    Threefry gives unrelated streams for any two keys, so this does the job of `fold_in` without
    running the cipher.
    """
    digest = hashlib.sha256(place.encode("utf-8", "surrogatepass")).digest()
    return np.frombuffer(digest, "<u4", count=2).astype(np.uint32)
