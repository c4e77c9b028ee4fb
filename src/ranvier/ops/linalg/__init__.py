"""Linear algebra: the array API standard's extension, LU, triangular solves and least squares.

Every function works on the last two axes, and treats those before them as a stack of matrices.
Factorizations and solvers compute integers and half types in float32. A matrix that is singular,
not positive definite or not finite gives NaN or infinities where NumPy raises.
"""

from ranvier.core import exports
from ranvier.core.operators import matmul as matmul
from ranvier.ops.linalg.exponential import expm as expm
from ranvier.ops.linalg.factorizations import cholesky as cholesky
from ranvier.ops.linalg.factorizations import det as det
from ranvier.ops.linalg.factorizations import eigh as eigh
from ranvier.ops.linalg.factorizations import eigvalsh as eigvalsh
from ranvier.ops.linalg.factorizations import lu as lu
from ranvier.ops.linalg.factorizations import qr as qr
from ranvier.ops.linalg.factorizations import slogdet as slogdet
from ranvier.ops.linalg.factorizations import svd as svd
from ranvier.ops.linalg.factorizations import svdvals as svdvals
from ranvier.ops.linalg.norms import matrix_norm as matrix_norm
from ranvier.ops.linalg.norms import vector_norm as vector_norm
from ranvier.ops.linalg.products import cross as cross
from ranvier.ops.linalg.products import diagonal as diagonal
from ranvier.ops.linalg.products import matrix_power as matrix_power
from ranvier.ops.linalg.products import outer as outer
from ranvier.ops.linalg.products import trace as trace
from ranvier.ops.linalg.solvers import inv as inv
from ranvier.ops.linalg.solvers import lstsq as lstsq
from ranvier.ops.linalg.solvers import matrix_rank as matrix_rank
from ranvier.ops.linalg.solvers import pinv as pinv
from ranvier.ops.linalg.solvers import solve as solve
from ranvier.ops.linalg.solvers import solve_triangular as solve_triangular
from ranvier.ops.products import matrix_transpose as matrix_transpose
from ranvier.ops.products import tensordot as tensordot
from ranvier.ops.products import vecdot as vecdot

exports.collect(globals())
