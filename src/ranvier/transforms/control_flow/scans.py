"""`scan`, and its derivative and batching rules."""

import functools
from collections.abc import Sequence

from ranvier.core import primitives as p
from ranvier.core.errors import ShapeError
from ranvier.core.primitive import Tangents, batch_size
from ranvier.core.primitives import control
from ranvier.core.structure import Structure
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree, flatten
from ranvier.transforms import batching, flat, forward, graphs, staging
from ranvier.transforms.control_flow import carries
from ranvier.transforms.control_flow.scan_reverse import ReversedScan
from ranvier.transforms.flat import Tensors
from ranvier.transforms.graphs import Mask
from ranvier.transforms.rules import RULES, Params, Pullback, Rules, dense, present
from ranvier.transforms.staging import Function


def scan(
    body: Function, carry: Tree, xs: Tree = None, length: int | None = None, reverse: bool = False
) -> tuple[Tree, Tree]:
    """Run `carry, y = body(carry, x)` for each row `x` of `xs`. Gives the last carry and the `ys`.

    Rows lie along the first axis of every leaf of `xs`, and the `ys` are stacked likewise. With no
    `xs`, give a `length`. With `reverse` the loop starts at the last row, and `ys[i]` still belongs
    to `xs[i]`. The carry keeps its structure, shapes and dtypes.

    >>> total, before = rv.scan(lambda sum, x: (sum + x, sum), 0, rv.asarray([1, 2, 3]))
    >>> total.item(), before.tolist()
    (6, [0, 1, 3])
    """
    staging.require_callable("scan", body)
    stacked, row = staging.flatten(xs, "xs")
    steps = _common_length(stacked, row, length)

    def step(carry: Tree, x: Tree) -> tuple[Tree, Tree]:
        result = body(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ShapeError(
                "The body of scan must return a pair (carry, y), not "
                f"{flatten(result)[1]}. Return None for y if there is none."
            )
        return result[0], result[1]

    staged, first = carries.stage_body(step, carry, row, list(map(p.row_of, stacked)))
    last, ys = staged.structure.unflatten(
        flat.bind_scan(staged.traced, first, stacked, steps, bool(reverse))
    )
    return last, ys


def _common_length(xs: Sequence[Tensor], structure: Structure, length: int | None) -> int:
    for index, x in enumerate(xs):
        if not x.ndim:
            raise ShapeError(
                f"{staging.leaf_name('xs', structure, index)} is a scalar, so scan has no rows to "
                "loop over. Make a list of numbers one tensor with rv.asarray."
            )
    name = functools.partial(staging.leaf_name, "xs", structure)
    return staging.common_size("scan", dict(enumerate(xs)), name, "length", length)


class _ScanRules(Rules):
    def jvp(
        self, primals: Sequence[Tensor], tangents: Tangents, params: Params
    ) -> tuple[Sequence[Tensor], Tangents]:
        body, sizes = params["body"], (params["consts"], params["carries"])
        consts, first, xs = graphs.cut(primals, *sizes)
        of_consts, of_first, of_xs = graphs.cut(tangents, *sizes)
        count = len(first)
        _, moving = graphs.settle(body, present(tangents), *sizes, graphs.differentiably)
        in_carry, in_ys = graphs.cut(moving, count)

        def step(carry: Tensors, x: Tensors) -> list[Tensor]:
            slopes = of_consts + graphs.expand(carry[count:], in_carry)
            slopes += graphs.expand(x[len(xs) :], present(of_xs))
            results, moved = forward.push(body, [*consts, *carry[:count], *x[: len(xs)]], slopes)
            of_carry, of_y = graphs.cut(dense(moved, results, moving), sum(in_carry))
            return results[:count] + of_carry + results[count:] + of_y

        found = flat.scan(
            step,
            first + dense(of_first, first, in_carry),
            xs + dense(of_xs, xs, present(of_xs)),
            params["length"],
            params["reverse"],
        )
        last, of_last, ys, of_ys = graphs.cut(found, count, sum(in_carry), len(in_ys))
        return last + ys, graphs.expand(of_last + of_ys, moving)

    def vjp(
        self, operands: Sequence[Tensor], active: Mask, seeded: Mask, params: Params
    ) -> tuple[Sequence[Tensor], Pullback]:
        loop = ReversedScan(operands, active, seeded, params)
        return loop.results, loop.pullback

    def batch(
        self, operands: Sequence[Tensor], batched: Mask, params: Params
    ) -> tuple[Sequence[Tensor], Mask]:
        body, sizes = params["body"], (params["consts"], params["carries"])
        consts, first, xs = graphs.cut(operands, *sizes)
        _, in_first, in_xs = graphs.cut(batched, *sizes)
        size, count = batch_size(operands, batched), len(first)
        mask, wanted = graphs.settle(body, batched, *sizes, graphs.always)
        found = flat.scan(
            lambda carry, x: batching.run_to(body, [*consts, *carry, *x], mask, size, wanted),
            batching.widen(first, in_first, wanted[:count], size),
            _swap_leading_axes(xs, in_xs),
            params["length"],
            params["reverse"],
        )
        return found[:count] + _swap_leading_axes(found[count:], wanted[count:]), wanted


def _swap_leading_axes(values: Tensors, mask: Mask) -> list[Tensor]:
    return [p.move_axis(x, 0, 1) if marked else x for x, marked in zip(values, mask, strict=True)]


RULES[control.scan] = _ScanRules()
