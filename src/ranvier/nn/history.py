"""What a decoder's pass knows of the steps before those that it is given.

Sequences are `(batch, steps, ...)`. Each row has its own position, and may end in padding.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ranvier import ops, transforms
from ranvier.core import dtypes, tree
from ranvier.core.errors import ShapeError
from ranvier.core.spec import Shape
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.nn.functional.attention import attention, attention_to_finite, heads_first
from ranvier.nn.functional.masks import both, cleared, step_mask, with_rank
from ranvier.ops.padding import Padding, window_padding

_T = TypeVar("_T")

#: From a state and one step's inputs, the next state and that step's outputs.
Update: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]


class Memory(NamedTuple):
    """What each step changes. A dict has a tree for each use of a layer, with a row each."""

    #: How many steps each row has had.
    positions: Tensor
    #: Values of a fixed size, such as a recurrent layer's state.
    carried: dict[str, Tree]
    #: Values of `(batch, heads, capacity, width)`, so that each head's steps lie together.
    cached: dict[str, Tree]

    @property
    def capacity(self) -> int:
        """The steps that the cache has room for, or 0 if there is none."""
        return next((keys.shape[2] for keys, *_ in self.cached.values()), 0)

    def with_capacity(self, capacity: int) -> Memory:
        """This, with room in its cache for `capacity` steps, which no row may have passed."""
        if not (more := capacity - self.capacity):
            return self
        if more < 0:
            return self._replace(cached=tree.map(lambda x: x[:, :, :capacity], self.cached))
        widths = (0, 0), (0, 0), (0, more), (0, 0)
        return self._replace(cached=tree.map(lambda x: ops.pad(x, widths), self.cached))


class History:
    """Serves one pass over `positions`, and gathers the memory after it.

    Only the first `counts` steps of each row are real. With no `memory`, the pass finds out what
    the memory and the `constants` are before the first step, and its outputs mean nothing.
    """

    def __init__(
        self,
        positions: Tensor,
        counts: Tensor | None = None,
        memory: Memory | None = None,
        constants: Mapping[str, Tree] | None = None,
    ) -> None:
        self._counts, self._memory = counts, memory
        self._slots = positions
        self._uses: collections.Counter[str] = collections.Counter()
        steps = ops.arange(positions.shape[1], dtype=dtypes.int64)
        self._is_real = None if counts is None else steps < counts[:, None]
        #: Padding is at position 0, which every table has.
        self.positions = positions if self._is_real is None else cleared(positions, self._is_real)
        self.constants = dict(constants or {})
        self.carried: dict[str, Tree] = {}
        self.cached: dict[str, Tree] = {}

    def vouched(self, path: str, y: _T, reads: Tree, fixed: Tree = (), last: bool = False) -> _T:
        """`y`, which the layer `path` made in a causal way that its graph does not show.

        That holds if what it `reads` has steps, and what is `fixed` depends on none. `y` has steps
        too, or is the result after the `last`. `decoder.causality` checks all this.
        """
        return y

    def constant(self, path: str, values: Tree) -> Any:
        """`values`, which depend on no step, and so are computed before the first."""
        return self.constants.setdefault(self._place(path), values)

    def carry(
        self, path: str, first: Callable[[], Tree], advance: Callable[[Any], tuple[Any, Any]]
    ) -> tuple[Any, Any]:
        """The `(state, output)` that `advance` makes of the last state, or of `first()`."""
        place = self._place(path)
        before = first() if self._memory is None else self._memory.carried[place]
        after, output = advance(before)
        self.carried[place] = before if self._memory is None else after
        return after, output

    def kept(self, mask: Tensor | None) -> Tensor | None:
        """The steps that are real, and that a `(batch, steps)` mask keeps."""
        return both(mask, self._is_real)

    def scan(
        self, path: str, update: Update, initial: Tree, xs: Tree, mask: Tensor | None
    ) -> tuple[Any, Any]:
        """`scan_steps`, from where the last pass left off."""
        return self.carry(
            path, lambda: initial, lambda state: scan_steps(update, state, xs, self.kept(mask))
        )

    def count(self, path: str, flags: Tensor) -> Tensor:
        """How many of a sequence's `flags` are true, up to and with each step."""
        start = ops.zeros(flags.shape[:1], dtype=dtypes.int64)
        counts: Tensor = self.scan(path, lambda n, flag: (n + flag,) * 2, start, flags, None)[1]
        return counts

    def with_earlier(self, path: str, x: Tensor, count: int) -> Tensor:
        """`x` after the `count` steps that came before it, which are zeros at the start."""

        def advance(earlier: Tensor) -> tuple[Tensor, Tensor]:
            joined = ops.concat([earlier, x], axis=1)
            if self._counts is None:
                return joined[:, x.shape[1] :], joined
            return joined[self._rows(), self._counts[:, None] + ops.arange(count)], joined

        shape = (x.shape[0], count, *x.shape[2:])
        joined: Tensor = self.carry(path, lambda: ops.zeros(shape, dtype=x.dtype), advance)[1]
        return joined

    def attend(
        self,
        path: str,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        *,
        causal: bool = True,
        window: int | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """Causal attention to these keys and values and to all before, but for masked ones.

        Unless it is `causal`, they are a context, which no step changes.
        """
        if not causal:
            keys, values = self.constant(path, (keys, values))
            mixed = attention(queries, keys, values, mask=mask, scale=scale)
            return self.vouched(path, mixed, queries, fixed=(keys, values, mask))
        place, flags = self._place(path), None if mask is None else mask[:, :, None, None]
        if self._memory is None:
            mixed = attention(queries, keys, values, mask=mask, causal=True, scale=scale)
            new = keys, values, flags
            self.cached[place] = tree.map(lambda x: ops.zeros_like(heads_first(x[:, :0])), new)
            return self.vouched(path, mixed, (queries, keys, values, mask))
        if (kept := self.kept(mask)) is not None:  # A weight of zero would not hide a NaN.
            keys, values = cleared(keys, kept), cleared(values, kept)
        cached = tree.map(self._written, self._memory.cached[place], (keys, values, flags))
        keys, values, flags = self.cached[place] = cached
        mask, offset = None if flags is None else flags[:, 0, :, 0], self._memory.positions
        return attention_to_finite(queries, keys, values, mask, offset, window, scale)

    def _written(self, cache: Tensor, x: Tensor) -> Tensor:
        """Padding is written too, and later steps overwrite it."""
        return cache.at[self._rows(), :, self._slots].set(x)

    def _rows(self) -> Tensor:
        return ops.arange(self._slots.shape[0], dtype=dtypes.int64)[:, None]

    def _place(self, path: str) -> str:
        """A shared layer has a state for each of its uses."""
        self._uses[path] += 1
        return f"{path}#{self._uses[path]}"


def scan_steps(update: Update, initial: Tree, xs: Tree, mask: Tensor | None) -> tuple[Any, Any]:
    """`rv.scan` along the steps of `xs`. The state stays where the mask is false."""

    def body(state: Tree, inputs: tuple[Tree, Tensor | None]) -> tuple[Tree, Tree]:
        (new, y), kept = update(state, inputs[0]), inputs[1]
        if kept is not None:
            new = tree.map(lambda a, b: ops.where(with_rank(kept, a.ndim), a, b), new, state)
        return new, y

    if mask is not None:  # Or a NaN under the mask would reach the gradient.
        xs = tree.map(lambda x: cleared(x, mask), xs)
    final, ys = transforms.scan(body, initial, tree.map(_swapped, (xs, mask)))
    return final, tree.map(_swapped, ys)


def steps_kept(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """Any mask that the sequences `x` take, as booleans of `(batch, steps)`."""
    return None if mask is None else ops.reshape(step_mask(mask, x, 2), x.shape[:2])


def causal_padding(padding: Padding, x: Tensor, reach: Shape, strides: Shape) -> Padding | None:
    """If a window ends at each step of `x`, the padding that `with_earlier` leaves to be done."""
    along_steps, *others = window_padding(padding, x.shape[1:-1], reach, strides)
    return ((0, 0), *others) if (*along_steps, strides[0]) == (reach[0] - 1, 0, 1) else None


def _swapped(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise ShapeError("What a step takes and gives must have a row for each example.")
    return ops.moveaxis(x, 0, 1)
