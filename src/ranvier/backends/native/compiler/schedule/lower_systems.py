"""Lowering factoring and substitution. Each works on a copy, which `inplace` drops if it can."""

from collections.abc import Callable

from ranvier.backends.native.compiler.schedule.builder import BlockBuilder, buffer_of
from ranvier.backends.native.compiler.schedule.formula import Formula
from ranvier.backends.native.compiler.schedule.program import Factoring, Place, Substitution
from ranvier.backends.native.compiler.schedule.slabs import Slabs
from ranvier.backends.native.compiler.schedule.systems import factor_results
from ranvier.backends.native.compiler.schedule.views import Buffer
from ranvier.core import dtypes
from ranvier.core.spec import Spec


def _factor(
    builder: BlockBuilder, out: Spec, slabs: Formula, *, layout: Slabs, is_cholesky: bool
) -> list[Formula]:
    specs = factor_results(out, layout, is_cholesky)
    results = [builder.result(spec, index) for index, spec in enumerate(specs)]
    outputs = [*map(buffer_of, results), Buffer(dtypes.int64.itemsize)]
    builder.copy(slabs, outputs[0])
    builder.block.append(
        Factoring([Place(outputs[0])], outputs, out.dtype, out.shape[0], layout, is_cholesky)
    )
    return results


def _substitute(
    builder: BlockBuilder,
    out: Spec,
    triangles: Formula,
    sides: Formula,
    *,
    layout: Slabs,
    **params: bool,
) -> Formula:
    place, result = builder.place(triangles), builder.result(out)
    x = buffer_of(builder.copy(sides, buffer_of(result)))
    builder.block.append(
        Substitution([place, Place(x)], [x], out.dtype, out.shape[0], layout, **params)
    )
    return result


RULES: dict[str, Callable[..., Formula | list[Formula]]] = {
    "factor_slabs": _factor,
    "substitute_slabs": _substitute,
}
