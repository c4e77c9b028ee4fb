"""Products of matrices."""

from ranvier import ops
from ranvier.core.tensor import Tensor
from ranvier.pretrained.onnx.rules import operator

operator("MatMul")(ops.matmul)
operator("Det")(ops.linalg.det)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = (a.mT if transA else a) @ (b.mT if transB else b)
    y = y if alpha == 1 else alpha * y
    if c is not None and beta:
        y = y + (c if beta == 1 else beta * c)
    return ops.astype(y, a.dtype)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return ops.astype(ops.einsum(equation, *operands), operands[0].dtype)
