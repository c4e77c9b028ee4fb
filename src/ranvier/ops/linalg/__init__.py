"""Linear algebra: the array API standard's extension, LU, triangular solves and least squares.

Every function works on the last two axes, and treats those before them as a stack of matrices.
Factorizations and solvers compute integers and half types in float32. A matrix that is singular,
not positive definite or not finite gives NaN or infinities where NumPy raises.
"""

from ranvier.core.operators import matmul
from ranvier.ops.linalg.factorizations import (
    cholesky,
    det,
    eigh,
    eigvalsh,
    lu,
    qr,
    slogdet,
    svd,
    svdvals,
)
from ranvier.ops.linalg.norms import matrix_norm, vector_norm
from ranvier.ops.linalg.products import cross, diagonal, matrix_power, outer, trace
from ranvier.ops.linalg.solvers import inv, lstsq, matrix_rank, pinv, solve, solve_triangular
from ranvier.ops.products import matrix_transpose, tensordot, vecdot

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "lstsq",
    "lu",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
