"""For each primitive, the ONNX nodes that compute it.

A rule takes the builder, the result's shape (the first result's, if there are several), the
operands and the primitive's parameters. It gives names that hold the results at their full shapes,
or `Value`s. Primitives with nested graphs are in `control`.
"""

from collections.abc import Callable
from typing import Any

from ranvier.export.writing.rules import (
    convolutions,
    elementwise,
    layout,
    reductions,
    sliding,
    sorting,
    transcendental,
)

RULES: dict[str, Callable[..., Any]] = {
    **convolutions.RULES,
    **elementwise.RULES,
    **layout.RULES,
    **reductions.RULES,
    **sliding.RULES,
    **sorting.RULES,
    **transcendental.RULES,
}
