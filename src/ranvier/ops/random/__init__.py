"""Random numbers, as pure functions of a key.

A key gives the same bits on any CPU, jitted or not: these functions use only integer operations,
`+ - * /` and square roots.
"""

from ranvier.core import exports
from ranvier.ops.random.continuous import exponential as exponential
from ranvier.ops.random.continuous import gumbel as gumbel
from ranvier.ops.random.continuous import multivariate_normal as multivariate_normal
from ranvier.ops.random.continuous import normal as normal
from ranvier.ops.random.continuous import truncated_normal as truncated_normal
from ranvier.ops.random.continuous import uniform as uniform
from ranvier.ops.random.counts import poisson as poisson
from ranvier.ops.random.discrete import bernoulli as bernoulli
from ranvier.ops.random.discrete import categorical as categorical
from ranvier.ops.random.discrete import choice as choice
from ranvier.ops.random.discrete import permutation as permutation
from ranvier.ops.random.discrete import randint as randint
from ranvier.ops.random.gammas import beta as beta
from ranvier.ops.random.gammas import dirichlet as dirichlet
from ranvier.ops.random.gammas import gamma as gamma
from ranvier.ops.random.keys import bits as bits
from ranvier.ops.random.keys import fold_in as fold_in
from ranvier.ops.random.keys import key as key
from ranvier.ops.random.keys import split as split

exports.collect(globals())
