"""Layers that look vectors up in a table."""

from dataclasses import KW_ONLY

from ranvier import ops
from ranvier.core import dtypes, tracing
from ranvier.core.errors import ShapeError
from ranvier.core.tensor import Tensor
from ranvier.nn import checks, functional, initializers
from ranvier.nn.casting import one_tensor
from ranvier.nn.functional.masks import each_provided, step_mask, with_rank
from ranvier.nn.functional.quantized import Quantized
from ranvier.nn.functional.shapes import require_axes
from ranvier.nn.initializers import InitializerLike
from ranvier.nn.layer import Layer
from ranvier.nn.scope import Scope

_SMALL = initializers.normal(0.02)


class Embedding(Layer):
    """Turns integer ids into rows of a `(count, width)` kernel: `(...)` becomes `(..., width)`.

    An id outside `range(count)` is an `IndexError`. The kernel starts normal with deviation 0.02.

    >>> model = nn.Input("ids") >> nn.Embedding(10, 4)
    >>> ids = np.array([[1, 2, 9]])
    >>> model.predict(model.init(ids), ids).shape
    (1, 3, 4)
    """

    count: int
    width: int
    _: KW_ONLY
    kernel_initializer: InitializerLike = _SMALL

    # Only the rows that are used get cast, and their gradients add up in full precision.
    full_precision = True
    keeps_positions = True

    def __post_init__(self) -> None:
        checks.counts(self, "count", "width")
        checks.initializer(self, "kernel_initializer")

    def apply(self, scope: Scope, ids: Tensor) -> Tensor:
        table, ids = self._table(scope), one_tensor(ids)
        return table.rows(ids) if isinstance(table, Quantized) else functional.embedding(ids, table)

    def _table(self, scope: Scope) -> Tensor | Quantized:
        return scope.stored("kernel", (self.count, self.width), self.kernel_initializer)


class TiedEmbedding(Embedding):
    """An `Embedding` that also scores vectors against its rows, as a language model's head does.

    Integer ids become `(..., width)`, and floating `(..., width)` becomes logits `(..., count)`.
    Apply one layer object at both ends of a model, which then has one kernel for the two.

    >>> table = nn.TiedEmbedding(10, 4)
    >>> model = nn.Input("ids") >> table >> nn.RMSNorm() >> table
    >>> ids = np.array([[1, 2, 9]])
    >>> model.predict(model.init(ids), ids).shape
    (1, 3, 10)
    """

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        if not dtypes.is_floating(one_tensor(x).dtype):
            return super().apply(scope, x)
        if x.shape[-1:] != (self.width,):
            raise ShapeError(
                f"Expected integer ids, or vectors of width {self.width} to score, but got "
                f"{x.dtype} of shape {x.shape}. If these are ids, convert them with astype(int)."
            )
        table = self._table(scope)
        return table.scores(x) if isinstance(table, Quantized) else functional.dense(x, table.T)


class PositionEmbedding(Layer):
    """Adds a trained vector to each step of `(batch, steps, width)`, for up to `length` steps."""

    length: int
    _: KW_ONLY
    kernel_initializer: InitializerLike = _SMALL

    keeps_positions = True

    def __post_init__(self) -> None:
        checks.counts(self, "length")
        checks.initializer(self, "kernel_initializer")

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        mask, x = scope.mask_of(x), scope.floating(x)
        require_axes(x, "batch", "steps", "width")
        _, steps, width = x.shape
        table = scope.param("kernel", (self.length, width), self.kernel_initializer)
        message = f"Example {{}} has more steps than the {self.length} of layer {scope.path!r}."
        if scope.history is not None:
            places = scope.positions(x)
            fits = ops.all(places < self.length, axis=1)
            return x + table[each_provided(fits, None, places, message)]
        kept = None if mask is None or scope.examples is None else step_mask(mask, x, 2)[..., 0]
        if steps <= self.length and (kept is None or tracing.state.adapts_to_sizes):
            return x + table[:steps]
        if kept is None:
            raise ShapeError(f"There are {steps} steps, but positions for only {self.length}.")
        places = ops.arange(steps)
        fits = ~ops.any(kept & (places >= self.length), axis=1)
        y = x + table[ops.minimum(places, self.length - 1)]
        return each_provided(fits, scope.examples, y, message)


class ClassToken(Layer):
    """Puts a trained `token` before the steps of `(batch, steps, width)`. `FirstStep` reads it.

    >>> model = nn.Input("x") >> nn.ClassToken()
    >>> x = np.zeros((2, 5, 4))
    >>> model.predict(model.init(x), x).shape
    (2, 6, 4)
    """

    _: KW_ONLY
    token_initializer: InitializerLike = _SMALL

    def __post_init__(self) -> None:
        checks.initializer(self, "token_initializer")

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        mask, x = scope.mask_of(x), scope.floating(x)
        require_axes(x, "batch", "steps", "width")
        batch, _, width = x.shape
        token = scope.param("token", (width,), self.token_initializer)
        y = ops.concat([ops.broadcast_to(token, (batch, 1, width)), x], axis=1)
        if mask is None or mask.ndim == 1:
            return scope.masked(y, mask)
        first = ops.ones((batch, 1), dtype=dtypes.bool_)
        return scope.masked(y, ops.concat([first, step_mask(mask, x, 2)[..., 0]], axis=1))


class SegmentEmbedding(Layer):
    """Adds to each step of `(batch, steps, width)` the trained vector of its segment, as in BERT.

    `layer(x, segments)` takes ids `(batch, steps)` below `count`. Without them, all are 0.
    """

    count: int
    _: KW_ONLY
    kernel_initializer: InitializerLike = _SMALL

    keeps_positions = True
    takes_absent = True

    def __post_init__(self) -> None:
        checks.counts(self, "count")
        checks.initializer(self, "kernel_initializer")

    def apply(
        self, scope: Scope, x: Tensor | None, segments: Tensor | None = None
    ) -> Tensor | None:
        if x is None:
            return None
        require_axes(x := scope.floating(x), "batch", "steps", "width")
        table = scope.param("kernel", (self.count, x.shape[-1]), self.kernel_initializer)
        if segments is None:
            return x + table[0]
        if one_tensor(segments).shape != x.shape[:2]:
            raise ShapeError(f"Expected a segment for each of the {x.shape[:2]} steps.")
        return x + functional.embedding(segments, table)


class TokenPositions(Layer):
    """Numbers the ids of `(batch, steps)` from `padding + 1`, for an `Embedding`, as in RoBERTa.

    The id `padding` is not counted, and its position is `padding`.

    >>> model = nn.Input("ids") >> nn.TokenPositions(1)
    >>> ids = np.array([[7, 1, 7, 9]])
    >>> model.predict(model.init(ids), ids).tolist()
    [[2, 1, 3, 4]]
    """

    padding: int

    keeps_positions = True

    def __post_init__(self) -> None:
        if not checks.is_integer(self.padding) or self.padding < 0:
            raise checks.bad_option(self, "padding", "an id, which is an integer from 0")
        checks.store(self, "padding", int(self.padding))

    def apply(self, scope: Scope, ids: Tensor) -> Tensor:
        require_axes(one_tensor(ids), "batch", "steps")
        counted = ids != self.padding
        if (mask := scope.mask_of(ids)) is not None:
            counted = counted & with_rank(mask, 2)
        history = scope.history
        counts = (
            history.count(scope.path, counted) if history else ops.cumulative_sum(counted, axis=1)
        )
        return ops.where(counted, counts, 0) + self.padding
