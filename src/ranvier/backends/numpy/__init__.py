"""The readable reference backend: each primitive is a few lines of NumPy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ranvier.backends.numpy import (
    control,
    elementwise,
    layout,
    linalg,
    products,
    reductions,
    sorting,
)
from ranvier.backends.numpy.kernel import Array, Kernel
from ranvier.core.backend import Backend
from ranvier.core.primitive import HEAVY, Primitive

KERNELS: dict[str, Kernel] = {
    **control.KERNELS,
    **elementwise.KERNELS,
    **layout.KERNELS,
    **linalg.KERNELS,
    **products.KERNELS,
    **reductions.KERNELS,
    **sorting.KERNELS,
}


class NumpyBackend(Backend):
    """Runs every primitive at once with NumPy, and a compiled graph one primitive at a time."""

    replaces = HEAVY

    # Overflow and NaN are results, as on the other backends, and not warnings.
    @np.errstate(all="ignore")
    def run(
        self, primitive: Primitive, buffers: Sequence[Array], params: Mapping[str, Any], device: str
    ) -> list[Array]:
        results = KERNELS[primitive.name](*buffers, **params)
        if isinstance(results, list | tuple):
            return [np.asarray(result) for result in results]
        return [np.asarray(results)]

    def describe(self) -> dict[str, str]:
        return {"NumPy": np.__version__}
