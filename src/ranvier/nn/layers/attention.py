"""Multi-head attention."""

from dataclasses import KW_ONLY

from ranvier import ops
from ranvier.core.errors import ShapeError
from ranvier.core.tensor import Tensor
from ranvier.nn import checks, functional
from ranvier.nn.functional.attention import by_head
from ranvier.nn.functional.masks import as_attention_mask, cleared, step_mask
from ranvier.nn.functional.shapes import require_axes
from ranvier.nn.layers.linear import Affine, Dense
from ranvier.nn.scope import Scope


class MultiHeadAttention(Affine):
    """Attention over `(batch, steps, width)`, with an output as wide as its first input.

    `layer(x)` is self-attention. `layer(x, context)` takes keys and values from `context`, and
    `layer(x, keys, values)` from two models. A `mask=` is true where a query may look:
    `(batch, keys)`, `(batch, queries, keys)` or `(batch, heads, queries, keys)`. In self-attention
    the first of these marks padding, and travels on; `(batch, 1, keys)` hides keys alone. A query
    that may look nowhere gathers zeros. Each head is `head_width` wide, by default `width / heads`.
    The weights are dense layers named `query`, `key`, `value` and `output`.

    >>> model = nn.Input("x") >> nn.MultiHeadAttention(2, causal=True)
    >>> x = np.zeros((1, 5, 8))
    >>> model.predict(model.init(x), x).shape
    (1, 5, 8)
    """

    heads: int
    _: KW_ONLY
    causal: bool = False
    head_width: int | None = None
    dropout: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.counts(self, "heads", *([] if self.head_width is None else ["head_width"]))
        checks.flags(self, "causal")
        checks.number(self, "dropout", 0, 1)

    def apply(
        self,
        scope: Scope,
        x: Tensor,
        keys: Tensor | None = None,
        values: Tensor | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        keys = x if keys is None else keys
        sources = {"query": x, "key": keys, "value": keys if values is None else values}
        for source in sources.values():
            require_axes(scope.floating(source), "batch", "steps", "width")
        if self.head_width is None and x.shape[-1] % self.heads:
            raise ShapeError(
                f"A width of {x.shape[-1]} makes no {self.heads} equal heads. "
                "Change the number of heads, or give head_width=."
            )
        head_width = self.head_width or x.shape[-1] // self.heads
        width = self.heads * head_width
        mask = self._allowed(scope, x, keys, sources["value"], mask)
        if mask is not None:  # Or a NaN that no one reads would reach the kernels' gradients.
            seeing, seen = ops.any(mask, axis=(1, 3)), ops.any(mask, axis=(1, 2))
            uses = zip(sources.items(), (seeing, seen, seen), strict=True)
            sources = {name: cleared(source, used) for (name, source), used in uses}
        split = [
            ops.reshape(
                self._project(scope, name, source, width),
                (*source.shape[:2], self.heads, head_width),
            )
            for name, source in sources.items()
        ]
        rate = self.dropout if scope.training else 0.0
        key = scope.key() if rate else None
        mixed = functional.attention(
            *split, mask=mask, causal=self.causal, dropout_rate=rate, key=key
        )
        joined = ops.reshape(mixed, (*x.shape[:2], width))
        return self._project(scope, "output", joined, x.shape[-1])

    def _allowed(
        self, scope: Scope, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
    ) -> Tensor | None:
        """Where a query may look, by the given mask and those that came with keys and values."""
        allowed = None
        if mask is not None and mask is not scope.mask_of(keys):
            full = (x.shape[0], self.heads, x.shape[1], keys.shape[1])
            allowed = by_head(as_attention_mask(mask), full, "mask")
        for source in (keys,) if values is keys else (keys, values):
            if (kept := scope.mask_of(source)) is not None:
                visible = step_mask(kept, source, 2)[:, None, None, :, 0]
                allowed = visible if allowed is None else allowed & visible
        return allowed

    def _project(self, scope: Scope, name: str, x: Tensor, width: int) -> Tensor:
        dense = Dense(
            width,
            use_bias=self.use_bias,
            kernel_initializer=self.kernel_initializer,
            bias_initializer=self.bias_initializer,
        )
        return scope.apply(name, dense, x)  # type: ignore[no-any-return]
