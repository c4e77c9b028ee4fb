"""Finding the softmax or sigmoid that made some predictions, in the graph being traced.

Values cannot tell: logits too may lie between 0 and 1.
"""

from ranvier.core import primitives as p
from ranvier.core.errors import ArgumentError
from ranvier.core.graph import Equation, Var
from ranvier.core.tensor import Tensor
from ranvier.core.tracing import Tracer

_MOVES = (p.convert, p.reshape, p.permute, p.broadcast, p.slice_, p.gather)


def applied_twice(head: str, loss: str) -> ArgumentError:
    """The error for probabilities that a cross-entropy is to take as logits."""
    return ArgumentError(
        f"{loss} was given the output of a {head} as logits, so the {head} would be applied twice. "
        f"Remove from_logits=True, or a {head} from the end of the model."
    )


def require_logits(pred: Tensor, head: str, loss: str) -> None:
    """Raise if `pred` is the output of `head`, "softmax" or "sigmoid", perhaps moved about."""
    if not isinstance(pred, Tracer):
        return
    makers = {var: step for step in pred.trace.equations for var in step.outputs}
    step = _source(makers, pred.variable)
    if step and (step.primitive is p.sigmoid if head == "sigmoid" else _is_softmax(makers, step)):
        raise applied_twice(head, loss)


def _source(makers: dict[Var, Equation], var: Var) -> Equation | None:
    """The operation that worked out the values of `var`."""
    while step := makers.get(var):
        if step.primitive is p.select:  # Absent examples are replaced, and the others pass.
            var = step.inputs[2]
        elif step.primitive in _MOVES:
            var = step.inputs[0]
        else:
            break
    return step


def _is_softmax(makers: dict[Var, Equation], step: Equation) -> bool:
    """Whether it gives `powers * (1 / sum(powers))` or `powers / sum(powers)`, of an `exp`."""
    if step.primitive not in (p.mul, p.div):
        return False
    powers, total = (_source(makers, var) for var in step.inputs)
    if step.primitive is p.mul:
        total = _source(makers, total.inputs[1]) if total and total.primitive is p.div else None
    return (
        powers is not None
        and total is not None
        and (powers.primitive, total.primitive) == (p.exp, p.reduce)
        and _source(makers, total.inputs[0]) is powers
    )
