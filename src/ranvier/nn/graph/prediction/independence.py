"""What a model's graph shows of the ways in which `predict` may cut and pad its input."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from ranvier.core import tracing, tree
from ranvier.core.cache import BoundedCache
from ranvier.core.dtypes import DType
from ranvier.core.errors import UnsupportedError
from ranvier.core.ragged import is_padded
from ranvier.core.spec import Shape, Spec
from ranvier.core.tracing import Traced
from ranvier.nn.graph.analysis import growth, mixing
from ranvier.nn.graph.execution import ForwardPass, no_weights
from ranvier.nn.graph.feeding import bind_inputs
from ranvier.nn.graph.plan import Plan
from ranvier.transforms import staging
from ranvier.transforms.reads import Reads, watching


class _Trial(NamedTuple):
    """A pass over specs, with zeros for weights."""

    traced: Traced
    #: The output, as a tree of specs.
    output: Any
    needs: list[tuple[str, Shape]]


class Independence:
    """Verdicts on one plan. If it `is_known`, no code of a user's can treat some size specially."""

    def __init__(self, plan: Plan, is_known: bool) -> None:
        self._plan = plan
        self._is_known = is_known
        self._verdicts: BoundedCache[Hashable, tuple[bool, Reads]] = BoundedCache(1024)

    def keeps_rows_apart(self, batch: Mapping[str, Any], dtype: DType, rows: set[int]) -> bool:
        """Whether a row like those of `batch` gets one result among any of these many `rows`."""
        counts = [3, 5] if self._is_known else sorted(rows | {3}, reverse=True)
        return all(
            self._verdict(self._rows_agree, dtype, _with_rows(batch, count), counts[0])
            for count in counts[1:] or [2]
        )

    def require_no_padding_in_outputs(self, batch: Mapping[str, Any], dtype: DType) -> None:
        """Refuse an output that has as many steps as the padded `batch`, and no mask to cut it."""
        if not self._verdict(self._outputs_agree, dtype, _with_rows(batch, 2)):
            raise UnsupportedError(
                "The shape of an output depends on the length that the sequences are padded to, "
                "and it has no mask to cut it by. Give it the shape (batch, steps, features), or "
                "have the layer that makes it return scope.masked(output, mask)."
            )

    def _verdict(self, judge: Callable[..., bool], dtype: DType, specs: Any, *more: int) -> bool:
        leaves, structure = tree.flatten(specs)
        key = (judge.__name__, dtype, structure, *leaves, *more)
        found = self._verdicts.get(key)
        if found is None or found[1].changed():
            with watching(self._plan) as reads:
                found = judge(dtype, specs, *more), reads
            self._verdicts.put(key, found)
        return found[0]

    def _rows_agree(self, dtype: DType, specs: Any, rows: int) -> bool:
        try:
            small, large = self._trial(dtype, specs), self._trial(dtype, _with_rows(specs, rows))
            graph, found = growth.follow_rows(small.traced, large.traced, 1)
        except Exception:  # If it is the model that is wrong, running it says so.
            return False
        return (
            small.needs == large.needs
            and not graph.has_effects
            and all(
                y.spec.shape[:1] == (rows,) and axes in (None, mixing.leading_axes(y.spec.shape, 1))
                for y, axes in zip(graph.outputs, found, strict=True)
            )
            and all(
                growth.grown_axes(*pair) == [0]
                for pair in zip(small.traced.graph.outputs, graph.outputs, strict=True)
            )
        )

    def _outputs_agree(self, dtype: DType, specs: Any) -> bool:
        def longer(x: Any) -> Any:
            if not is_padded(x):
                return x
            return tree.map(lambda y: _resized(y, 1, 2 * x.shape[1]) if y.ndim > 1 else y, x)

        def fixed_sizes(specs: Any) -> list[Shape]:
            outputs = tree.leaves(self._trial(dtype, specs).output, is_padded)
            return [y.shape[2:] if is_padded(y) else y.shape for y in outputs]

        try:
            return fixed_sizes(specs) == fixed_sizes(tree.map(longer, specs, is_leaf=is_padded))
        except Exception:  # A table of positions has an end. Any other fault, running it reports.
            return True

    def _trial(self, dtype: DType, specs: Any) -> _Trial:
        run = ForwardPass(self._plan, no_weights(dtype))

        def infer(inputs: Mapping[str, Any]) -> Any:
            return run.outputs(run.whole(self._plan, bind_inputs(self._plan, inputs))[-1])

        leaves, structure = tree.flatten((specs,))
        with tracing.suspended():
            graph, captured, returned = staging.stage(infer, structure, leaves)
        needs = run.shapes_asked()
        return _Trial(Traced(graph, captured), returned.unflatten(graph.output_specs), needs)


def _with_rows(batch: Mapping[str, Any], rows: int) -> Any:
    return tree.map(lambda x: _resized(x, 0, rows), batch)


def _resized(x: Any, axis: int, size: int) -> Spec:
    return Spec((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype.newbyteorder("="))
