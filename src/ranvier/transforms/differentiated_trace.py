"""What Python may learn of a value while its derivative is being taken."""

from ranvier.core import dtypes, tracing
from ranvier.core.contents import concrete
from ranvier.core.errors import TraceError
from ranvier.core.graph import Graph, Var
from ranvier.core.tensor import Tensor
from ranvier.transforms import graphs

# These give numbers that can go on into the result. A truth value, an integer or a shape is
# piecewise constant, so reading one loses no derivative.
_READS = frozenset(["float()", "complex()", "item()", "tolist()", "a NumPy array"])


class DifferentiatedTrace(tracing.Trace):
    """A trace that refuses to cut a value off from its derivative, which would silently be zero."""

    def compute_now(self, var: Var, use: str) -> Tensor:
        if use not in _READS:
            return super().compute_now(var, use)
        if dtypes.is_inexact(var.spec.dtype):
            self._require_constant(var, use)
        # Enclosing traces have been asked about all that matters, and must not object to the rest.
        return super().compute_now(var, f"the sake of {use}")

    def _require_constant(self, var: Var, use: str) -> None:
        sources = graphs.upstream(Graph([], self.equations, []), [var], graphs.differentiably)
        sources.difference_update(*[equation.outputs for equation in self.equations])
        for tensor, captured in self.captured.values():
            if captured in sources:
                sources.remove(captured)
                concrete(tensor, use)
        if sources:
            raise TraceError(
                f"A {var.spec} tensor that is being differentiated was read for {use}, which "
                "would lose its derivative. Use rv's functions in place of NumPy's or math's. If "
                "only its value is wanted, read rv.stop_gradient(x)."
            )
