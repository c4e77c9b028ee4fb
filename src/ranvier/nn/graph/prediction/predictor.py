"""`predict`: any number of rows and any lengths, from a few compiled shapes.

The first shapes run as they are, since most programs have no others. Later ones are cut and padded,
where the graph shows that no result can change by it.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from ranvier import ops
from ranvier.core import tree
from ranvier.core.cache import BoundedCache
from ranvier.core.contents import host_values
from ranvier.core.dtypes import DType
from ranvier.core.errors import ArgumentError, Error, ShapeError
from ranvier.core.profile import Profile
from ranvier.core.ragged import Indices, Padded, Ragged, is_padded
from ranvier.core.spec import Shape, Spec
from ranvier.core.tensor import Tensor
from ranvier.nn import checks
from ranvier.nn.graph.batch_axes import needs_a_look
from ranvier.nn.graph.execution import forward
from ranvier.nn.graph.feeding import by_name, checked_weights, given_lists, sole_input
from ranvier.nn.graph.plan import Plan
from ranvier.nn.graph.prediction import company, cutting, pieces, seating
from ranvier.nn.graph.prediction.cutting import Inputs
from ranvier.nn.graph.prediction.independence import Independence
from ranvier.nn.graph.prediction.shared_rows import SharedRows
from ranvier.nn.weights import Weights
from ranvier.transforms.compiling.jitted import Jitted

# How many numbers of rows run as they are, and how many lengths do if there are several rows.
_OWN_ROWS = 2
_OWN_LENGTHS = 4
_SHAPES_KEPT = 256


class Predictor:
    """Compiled inference of one plan, which `is_known` if it runs no code of a user's."""

    def __init__(self, plan: Plan, is_known: bool) -> None:
        self._plan = plan
        self._is_known = is_known
        self._sole = sole_input(plan) or ""
        # A user's code may treat one row specially, as `squeeze` does.
        self._least_rows = 1 if is_known else 2
        self._handles_masks = any(
            step.layer.ends_masks or "mask" in dict(step.keywords) for step in plan.steps
        )
        self._independence = Independence(plan, is_known)
        # A hook sees whole batches, but changes no row.
        self._unhooked = Independence(plan._replace(hooks=()), is_known)
        self._sharing: dict[Hashable, SharedRows | None] = {}
        self._jitted: dict[DType, Jitted] = {}
        # For the rare batch with an input that may be one attention mask for all the examples.
        self._doubting: dict[DType, Jitted] = {}
        # The shapes of the inputs of calls that have run as they are, and so will again.
        self._direct: set[tuple[Shape, ...]] = set()
        self._own_sizes: BoundedCache[Hashable, list[Any]] = BoundedCache(_SHAPES_KEPT)

    def predict(self, weights: Weights, x: Any, batch_size: int | None) -> Any:
        """The output for any form of input: tensors if it holds a tensor, else NumPy arrays."""
        if (verdicts := company.VERDICTS.get()) is not None:
            verdicts.append(self._keeps_rows_apart(weights, x))
        # A small model's row takes microseconds, so this case makes no call that it can avoid.
        if type(x) is np.ndarray and batch_size is None and (x.shape,) in self._direct:
            jitted = self._jitted.get(weights.dtype) if type(weights) is Weights else None
            if jitted is not None and x.dtype.kind in "biuf":
                output = jitted(weights.params, weights.buffers, x)
                return host_values(output).copy() if type(output) is Tensor else _to_numpy(output)
        inputs = by_name(self._plan, x, checked_weights(weights).names)
        if batch_size is not None and (not checks.is_integer(batch_size) or batch_size < 1):
            raise ArgumentError(
                f"batch_size must be a positive integer or None, but is {batch_size!r}."
            )
        wants_tensors = any(isinstance(value, (Tensor, Padded)) for value in inputs.values())
        shapes, output = tuple([value.shape for value in inputs.values()]), None
        if Ragged in map(type, inputs.values()):
            wants_tensors |= any(isinstance(each[0], Tensor) for each in given_lists(self._plan, x))
            output = self._ragged(weights, cutting.on_host(inputs), batch_size)
        elif len(inputs) > 1 and needs_a_look(self._plan, inputs, batch_size):
            output = self._compiled(weights.dtype, True)(weights.params, weights.buffers, inputs)
            return output if wants_tensors else _to_numpy(output)
        elif shapes in self._direct and (batch_size is None or shapes[0][0] <= batch_size):
            batch_size = None
        elif cutting.can_be_cut(inputs):
            output = self._dense(weights, inputs, bool(given_lists(self._plan, x)), batch_size)
        if output is not None:
            return tree.map(ops.asarray, output) if wants_tensors else output
        output = self._as_given(weights, inputs, batch_size)
        return output if wants_tensors else _to_numpy(output)

    def profile(self, weights: Weights, x: Any) -> Profile:
        """The cost of `x` as one batch, in which sequences are padded to the longest."""
        inputs = by_name(self._plan, x, checked_weights(weights).names)
        if Ragged in map(type, inputs.values()):
            inputs = cutting.padded(
                cutting.on_host(inputs), np.arange(cutting.require_rows(inputs)), rounded=False
            )
        jitted, x = self._prepared(weights, inputs)
        return jitted.profile(weights.params, weights.buffers, x)

    def _keeps_rows_apart(self, weights: Weights, x: Any) -> bool:
        inputs = by_name(self._plan, x, checked_weights(weights).names)
        if Ragged in map(type, inputs.values()):
            inputs = cutting.padded(cutting.on_host(inputs), np.arange(1), rounded=self._is_known)
        return self._unhooked.keeps_rows_apart(inputs, weights.dtype, {2})

    def _as_given(self, weights: Weights, inputs: Inputs, batch_size: int | None) -> Any:
        if batch_size is None:
            return self._call(weights, inputs)
        batches = cutting.in_batches(inputs, batch_size)
        return cutting.joined(
            [self._call(weights, batch) for batch in batches], batches, ops.concat
        )

    def _call(self, weights: Weights, inputs: Inputs) -> Any:
        jitted, x = self._prepared(weights, inputs)
        return jitted(weights.params, weights.buffers, x)

    def _prepared(self, weights: Weights, inputs: Inputs) -> tuple[Jitted, Any]:
        """The compiled function for such weights, and the inputs as it takes them."""
        x = inputs[self._sole] if [*inputs] == [self._sole] else inputs
        return self._compiled(weights.dtype, False), x

    def _compiled(self, dtype: DType, is_callers: bool) -> Jitted:
        kept = self._doubting if is_callers else self._jitted
        return kept.get(dtype) or kept.setdefault(dtype, _inference(self._plan, dtype, is_callers))

    def _dense(self, weights: Weights, inputs: Inputs, has_list: bool, size: int | None) -> Any:
        """The output for arrays, or None if they are to run as they are.

        Those whose second axis keeps changing are taken for sequences.
        """
        hosted = cutting.on_host(inputs)
        if growing := self._growing(inputs, has_list):
            # Where the model cannot take padding, or the input is wrong, it goes on unpadded.
            with contextlib.suppress(Error):
                padded = hosted | {name: cutting.lengthened(hosted[name]) for name in growing}
                self._check_outputs(weights, padded)
                return tree.map(
                    cutting.shortened, self._rows(weights, padded, size), is_leaf=is_padded
                )
        rows = cutting.count_rows(inputs)
        if rows > (size or rows) or self._row_counts(weights, hosted, size) != [rows]:
            return self._rows(weights, hosted, size)
        if len(self._direct) >= _SHAPES_KEPT:
            self._direct.clear()
        self._direct.add(tuple([x.shape for x in inputs.values()]))
        return None

    def _growing(self, inputs: Inputs, has_list: bool) -> list[str]:
        # A list is how sequences are given. An array is padded unasked only for Ranvier's layers.
        is_plain = self._is_known and all(x.ndim <= 3 for x in inputs.values())
        if self._handles_masks or self._plan.hooks or not (has_list or is_plain):
            return []
        kind = tuple([(name, x.ndim, x.shape[2:], x.dtype) for name, x in inputs.items()])
        lengths = {name: x.shape[1:2] for name, x in inputs.items()}
        own = self._sizes_of(("lengths", kind))
        if _admits(own, lengths, 1 if cutting.count_rows(inputs) == 1 else _OWN_LENGTHS):
            return []
        return [name for name in inputs if any(each[name] != lengths[name] for each in own)]

    def _rows(self, weights: Weights, inputs: Inputs, size: int | None) -> Any:
        """The output, in NumPy's arrays, of the batches that the caller asked for."""
        batches = [inputs] if size is None else cutting.in_batches(inputs, size)
        outputs = [self._batch(weights, batch, size) for batch in batches]
        return cutting.joined(outputs, batches, np.concatenate)

    def _batch(self, weights: Weights, batch: Inputs, most: int | None) -> Any:
        rows = cutting.count_rows(batch)
        counts = self._row_counts(weights, batch, most)
        if counts == [rows]:
            return _to_numpy(self._call(weights, batch))
        outputs = []
        for start, stop in itertools.pairwise([0, *itertools.accumulate(counts)]):
            # Copies of a row are sure to be valid, as zeros are not.
            chosen = (
                slice(start, stop) if stop <= rows else np.arange(start, stop).clip(0, rows - 1)
            )
            outputs.append(self._call(weights, cutting.taken(batch, chosen)))
        return tree.map(lambda *parts: np.concatenate([*map(host_values, parts)])[:rows], *outputs)

    def _row_counts(self, weights: Weights, batch: Inputs, most: int | None) -> list[int]:
        rows = cutting.count_rows(batch)
        if rows in (1, most) or pieces.row_counts(rows, 1, rows) == [rows]:
            return [rows]
        kind = tuple([(x.shape[1:], x.dtype) for x in tree.leaves(batch)])
        if _admits(self._sizes_of(("rows", kind)), rows, _OWN_ROWS):
            return [rows]
        counts = pieces.row_counts(rows, self._least_rows, most or sys.maxsize)
        is_safe = self._independence.keeps_rows_apart(batch, weights.dtype, {rows, *counts})
        return counts if is_safe else [rows]

    def _ragged(self, weights: Weights, inputs: Inputs, size: int | None) -> Any:
        rows, most = cutting.require_rows(inputs), size or sys.maxsize
        lengths = np.max([x.lengths for x in inputs.values() if isinstance(x, Ragged)], axis=0)
        least = min(self._least_rows, most)
        groups = list(pieces.groups_by_length(lengths, least, most))
        # The longest example is one that every layer can take, if any is.
        sample = cutting.padded(inputs, groups[0][:1], rounded=self._is_known)
        self._check_outputs(weights, sample)
        counts, outputs = {rows, *map(len, groups)}, []
        if size != 1 and not self._independence.keeps_rows_apart(sample, weights.dtype, counts):
            groups = np.split(np.arange(rows), range(most, rows, most))
        elif shared := self._in_shared_rows(weights, inputs, lengths, most):
            seated, outputs = map(list, zip(*shared, strict=True))
            rest = np.setdiff1d(np.arange(rows), np.concatenate(seated))
            groups = seated + [rest[g] for g in pieces.groups_by_length(lengths[rest], least, most)]
        outputs += [_to_numpy(self._group(weights, inputs, g)) for g in groups[len(outputs) :]]
        if len(groups) == 1 and np.array_equal(groups[0], np.arange(rows)):
            return tree.map(
                lambda y: y.unpadded() if is_padded(y) else y, *outputs, is_leaf=is_padded
            )
        for output, group in zip(outputs, groups, strict=True):
            cutting.check_rows(output, len(group))
        places = np.unique(np.concatenate(groups), return_index=True)[1]

        def in_order(*parts: Any) -> Any:
            if not is_padded(parts[0]):
                return np.concatenate(parts)[places]
            sequences = [sequence for part in parts for sequence in part.unpadded()]
            return [sequences[place] for place in places]

        return tree.map(in_order, *outputs, is_leaf=is_padded)

    def _in_shared_rows(
        self, weights: Weights, inputs: Inputs, lengths: Indices, most: int
    ) -> list[tuple[Indices, Any]]:
        """The examples and the output of each call that short sequences can fill together."""
        are_alike = all(
            isinstance(x, Ragged) and np.array_equal(x.lengths, lengths) for x in inputs.values()
        )
        is_plain = self._is_known and not self._handles_masks and most >= seating.MOST_SEATED
        if not (are_alike and is_plain and lengths.sum() >= seating.LEAST_STEPS):
            return []
        steps = {name: Spec(x.shape[2:], x.values.dtype) for name, x in inputs.items()}
        if (key := (weights.dtype, *steps.items())) not in self._sharing:
            self._sharing[key] = SharedRows.of(self._plan, steps, weights.dtype)
        if (sharing := self._sharing[key]) is None:
            return []
        calls = [(each, sharing.run(weights, inputs, each)) for each in seating.seatings(lengths)]
        return [(np.concatenate(each.rows), output) for each, output in calls if output is not None]

    def _group(self, weights: Weights, inputs: Inputs, group: Indices) -> Any:
        if not self._is_known:
            # A user's table of positions may end between the longest and the rounded length.
            with contextlib.suppress(ShapeError):
                return self._call(weights, cutting.padded(inputs, group, rounded=True))
        return self._call(weights, cutting.padded(inputs, group, rounded=self._is_known))

    def _check_outputs(self, weights: Weights, padded: Inputs) -> None:
        if not self._is_known or self._handles_masks:
            self._independence.require_no_padding_in_outputs(padded, weights.dtype)

    def _sizes_of(self, kind: Hashable) -> list[Any]:
        return self._own_sizes.get(kind) or self._own_sizes.put(kind, [])


def _to_numpy(output: Any) -> Any:
    """A tree of tensors as arrays that the caller may change. Traced values stay as they are."""
    if type(output) is Tensor:
        return host_values(output).copy()
    return tree.map(lambda x: _to_numpy(x) if type(x) is Tensor else x, output)


def _inference(plan: Plan, dtype: DType, is_callers: bool) -> Jitted:
    def predict(params: Any, buffers: Any, x: Any) -> Any:
        return forward(plan, Weights(params, buffers, (), dtype), x, is_callers=is_callers).output

    return Jitted(predict, constants=2, is_quiet=True)


def _admits(own: list[Any], size: Any, most: int) -> bool:
    """Whether `size` is among the first `most` sizes, which `own` keeps."""
    if size not in own and len(own) < most:
        own.append(size)
    return size in own
