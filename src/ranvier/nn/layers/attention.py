"""Multi-head attention."""

import functools
from dataclasses import KW_ONLY

from ranvier import ops
from ranvier.core.errors import ShapeError, UnsupportedError
from ranvier.core.tensor import Tensor
from ranvier.nn import checks
from ranvier.nn.functional.attention import allowed_by, attention
from ranvier.nn.functional.mask_axes import by_example
from ranvier.nn.functional.masks import cleared, extent, step_mask
from ranvier.nn.functional.rotary import rotary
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

    With `kv_heads`, keys and values have that many heads, and each serves a run of query heads.
    `rotary` is the base of rotary positions, such as 10000, and `rotary_stretch` divides their
    angles: see `nn.functional.rotary`. A causal query with a `window` sees that many latest keys.
    `scale` multiplies the scores in place of `1 / sqrt(head_width)`. Given `output_bias`,
    `use_bias` holds for the other three layers alone.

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
    kv_heads: int | None = None
    rotary: float | None = None
    rotary_stretch: float | tuple[float, ...] | None = None
    window: int | None = None
    scale: float | None = None
    output_bias: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        optional = ("head_width", "kv_heads", "window")
        checks.counts(self, "heads", *[n for n in optional if getattr(self, n) is not None])
        if self.heads % (self.kv_heads or 1):
            raise checks.bad_option(self, "kv_heads", f"a divisor of its {self.heads} heads")
        for name in ("rotary", "scale"):
            if getattr(self, name) is not None:
                checks.number(self, name, 0, ends="()")
        if self.rotary is None and self.rotary_stretch is not None:
            raise checks.bad_option(self, "rotary_stretch", "None, unless rotary= gives a base")
        checks.flags(self, "causal", *([] if self.output_bias is None else ["output_bias"]))
        if self.window is not None and not self.causal:
            raise checks.bad_option(self, "window", "None, unless causal=True")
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
        mask = self._allowed(scope, x, keys, sources["value"], mask)
        if (places := self._places(scope, x, keys)) is not None:
            steps, own = ops.arange(keys.shape[1]), places[:, None, :, None]
            earlier = steps <= own
            if self.window is not None:
                earlier = earlier & (steps > own - self.window)
            mask = earlier if mask is None else mask & earlier
        # Or a NaN that no one reads would reach the kernels' gradients. A decoder has none.
        if mask is not None and scope.history is None:
            seeing, seen = ops.any(mask, axis=(1, 3)), ops.any(mask, axis=(1, 2))
            uses = zip(sources.items(), (seeing, seen, seen), strict=True)
            sources = {name: cleared(source, used) for (name, source), used in uses}
        counts = (self.heads, *[self.kv_heads or self.heads] * 2)
        queries, keys, values = (
            ops.reshape(
                self._project(scope, name, source, count * head_width),
                (*source.shape[:2], count, head_width),
            )
            for (name, source), count in zip(sources.items(), counts, strict=True)
        )
        turned = self._turned(scope, queries, keys, places)
        mixed = self._attend(scope, *turned, values, mask, self.causal and places is None)
        joined = ops.reshape(mixed, (*x.shape[:2], self.heads * head_width))
        return self._project(scope, "output", joined, x.shape[-1])

    def _places(self, scope: Scope, x: Tensor, keys: Tensor) -> Tensor | None:
        """The steps of the keys at which causal queries stand, if the two are padded apart."""
        masks = scope.mask_of(x), scope.mask_of(keys)
        if not self.causal or scope.examples is None or masks[0] is masks[1]:
            return None
        own, theirs = (
            source.shape[1] if mask is None else sum(extent(step_mask(mask, source, 2), 1))
            for source, mask in zip((x, keys), masks, strict=True)
        )
        return ops.arange(x.shape[1]) + ops.reshape(theirs - own, (-1, 1))

    def _turned(
        self, scope: Scope, queries: Tensor, keys: Tensor, places: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Both with their rotary positions. Causal queries are the last steps of the keys."""
        if self.rotary is None:
            return queries, keys
        own, steps = scope.positions(queries), keys.shape[1]
        theirs = own if self.causal and steps == own.shape[1] else ops.arange(steps)
        if places is not None:
            own = places
        elif self.causal and steps != own.shape[1]:
            own = own + (steps - own.shape[1])
        turn = functools.partial(rotary, base=self.rotary, stretch=self.rotary_stretch)
        return turn(queries, own), turn(keys, theirs)

    def _attend(
        self,
        scope: Scope,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        causal: bool,
    ) -> Tensor:
        history, window = scope.history, self.window if causal else None
        attend = functools.partial(attention, mask=mask, window=window, scale=self.scale)
        if history is None:
            rate = self.dropout if scope.training else 0.0
            key = scope.key() if rate else None
            return attend(queries, keys, values, causal=causal, dropout_rate=rate, key=key)
        if causal and mask is not None:
            if mask.shape[1:3] != (1, 1):
                raise UnsupportedError(
                    "A mask for each query or head cannot be run a step at a time. Give one of "
                    "shape (batch, keys): causal=True hides the later steps."
                )
            mask = ops.broadcast_to(mask[:, 0, 0], keys.shape[:2])
        return history.attend(
            scope.path, queries, keys, values, mask, causal=causal, window=window, scale=self.scale
        )

    def _allowed(
        self, scope: Scope, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
    ) -> Tensor | None:
        """Where a query may look, by the given mask and those that came with keys and values."""
        allowed, full = None, (x.shape[0], self.heads, x.shape[1], keys.shape[1])
        if mask is not None and mask is not scope.mask_of(keys):
            allowed = allowed_by(mask, full)
        for source in (keys,) if values is keys else (keys, values):
            if (kept := scope.mask_of(source)) is not None:
                kept = by_example(kept, full, "mask") if kept is mask else kept
                visible = step_mask(kept, source, 2)[:, None, None, :, 0]
                allowed = visible if allowed is None else allowed & visible
        return allowed

    def _project(self, scope: Scope, name: str, x: Tensor, width: int) -> Tensor:
        own_bias = self.output_bias if name == "output" else None
        dense = Dense(
            width,
            use_bias=self.use_bias if own_bias is None else own_bias,
            kernel_initializer=self.kernel_initializer,
            bias_initializer=self.bias_initializer,
        )
        return scope.apply(name, dense, x)  # type: ignore[no-any-return]
