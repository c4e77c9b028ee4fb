"""Ranvier: tensors, automatic differentiation and neural networks."""

import sys
import typing

from ranvier import core, ops, transforms
from ranvier import debug as debug
from ranvier import fft as fft
from ranvier import linalg as linalg
from ranvier import random as random
from ranvier import tree as tree
from ranvier.core import exports
from ranvier.core.backend import Backend as Backend
from ranvier.core.backend import Executable as Executable
from ranvier.core.compilation import compile_stats as compile_stats
from ranvier.core.devices import set_backend as set_backend
from ranvier.core.devices import use_backend as use_backend
from ranvier.core.errors import Error as Error
from ranvier.core.graph import Graph as Graph
from ranvier.core.spec import Spec as Spec
from ranvier.core.tensor import Tensor as Tensor
from ranvier.ops import *  # type: ignore[no-redef]
from ranvier.storage import load as load
from ranvier.storage import save as save
from ranvier.transforms import *

if typing.TYPE_CHECKING:  # These are imported on first use.
    from ranvier import bench as bench
    from ranvier import data as data
    from ranvier import estimators as estimators
    from ranvier import export as export
    from ranvier import nn as nn
    from ranvier import optim as optim
    from ranvier import pretrained as pretrained
    from ranvier import serving as serving
    from ranvier import train as train

__version__ = "0.2.0"
__array_api_version__ = "2024.12"

core.tensor.behind.namespace = sys.modules[__name__]

exports.publish(
    globals(),
    modules=[
        *("debug", "fft", "linalg", "random", "tree"),
        *("bench", "data", "estimators", "export", "nn", "optim", "pretrained", "serving", "train"),
    ],
    pickled=[
        Error,
        core.compilation.CompileStats,
        core.conversion.to_tensor,
        *(core.graph.Equation, core.graph.Origin, core.graph.Roles, core.graph.Var),
        core.primitive.primitive_named,
        core.structure.Structure,
        *(ops.data_types.FloatInfo, ops.data_types.IntegerInfo, ops.sorting.TopK),
        *(ops.heatmaps.Heatmap, ops.ranks.Mode),
        *(ops.sets.UniqueAll, ops.sets.UniqueCounts, ops.sets.UniqueInverse),
        transforms.compiling.jitted.Jitted,
    ],
)
