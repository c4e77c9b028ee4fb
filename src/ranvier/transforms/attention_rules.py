"""The derivative and batching rules of attention and of its gradient.

Reverse mode and `vmap` give these primitives again, so a backend's own version still serves.
Whatever else is asked for comes from the portable body, which holds every score at once.
"""

from collections.abc import Sequence

from ranvier.core.primitive import Tangents, batch_size
from ranvier.core.primitives import or_zeros
from ranvier.core.primitives.attention import Attention, Operands, attention, attention_grad
from ranvier.core.tensor import Tensor
from ranvier.transforms import batching, forward, reverse
from ranvier.transforms.graphs import Mask
from ranvier.transforms.rules import RULES, Params, Pullback, Rules, present


class _AttentionRules(Rules):
    def __init__(self, primitive: Attention) -> None:
        self._primitive = primitive

    def jvp(
        self, primals: Sequence[Tensor], tangents: Tangents, params: Params
    ) -> tuple[Sequence[Tensor], Tangents]:
        _, moved = forward.push(params["body"], primals, tangents)
        return self._primitive.bind(primals, params), moved

    def vjp(
        self, operands: Sequence[Tensor], active: Mask, seeded: Mask, params: Params
    ) -> tuple[Sequence[Tensor], Pullback]:
        results = self._primitive.bind(operands, params)

        def pullback(cotangents: Tangents) -> Tangents:
            if self._primitive is attention_grad or any(active[3:]):  # Such as a learned bias.
                _, pull = reverse.sweep(params["body"], operands, active, present(cotangents))
                return pull(cotangents)
            mixed, total, top = results
            given = Operands.of(operands, params)._replace(
                top=top,
                of_total=or_zeros(cotangents[1], total.spec),
                of_mixed=or_zeros(cotangents[0], mixed.spec),
            )
            return [*attention_grad.of(given, params["rate"]), *[None] * (len(operands) - 3)]

        return results, pullback

    def batch(
        self, operands: Sequence[Tensor], batched: Mask, params: Params
    ) -> tuple[Sequence[Tensor], Mask]:
        size = batch_size(operands, batched)
        stacked = batching.widen(operands, batched, [True] * len(operands), size)
        results = self._primitive.of(Operands.of(stacked, params), params["rate"])
        return results, [True] * len(results)


RULES.update({each: _AttentionRules(each) for each in (attention, attention_grad)})
