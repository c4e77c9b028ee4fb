"""Where the first release's pickles look for things that have moved since.

Those pickles name the file that defined each class and function. Later ones hold public names, and
need an entry only if something that `publish` lists as `pickled` is renamed.
"""

import sys
import types
from typing import Any

#: The name in a pickle, and the public name that it has today. Both are relative to `ranvier`.
MOVED = {
    "core.primitive._named": "primitive_named",
    "nn.graph.Hook": "nn.Hook",
    "nn.layers.normalization.Normalize": "nn.Normalize",
    "nn.plan.Plan": "nn.Plan",
    "nn.plan.Step": "nn.PlanStep",
    "nn.porting.from_pytorch": "nn.from_pytorch",
    "nn.porting.rename_paths": "nn.rename_paths",
    "nn.structure.ConstantLayer": "nn.ConstantLayer",
    "nn.structure.InputLayer": "nn.InputLayer",
    "nn.structure.Pack": "nn.Pack",
    "nn.structure.Select": "nn.Select",
    "ops.creation.eye": "eye",
    "ops.creation.tril": "tril",
    "ops.creation.triu": "triu",
    "ops.statistics.median": "median",
    "train.files.load_state": "train.load_state",
    "train.files.save_state": "train.save_state",
    "train.guard.NonFiniteError": "train.NonFiniteError",
    "train.plotting.plot": "train.plot",
    "transforms.branches.cond": "cond",
    "transforms.compiled.Jitted": "Jitted",
    "transforms.compiled.eval_shape": "eval_shape",
    "transforms.compiled.jit": "jit",
    "transforms.compiled.make_graph": "make_graph",
    "transforms.scans.scan": "scan",
    "transforms.while_loops.while_loop": "while_loop",
}


def restore(namespace: dict[str, Any]) -> None:
    """Bind the old names of what the public module with this `namespace` holds.

    Unpickling imports a name's packages from the top down, so this runs before it looks for a
    module that is gone, and it takes whatever is in `sys.modules` by then.
    """
    for old, new in MOVED.items():
        module, _, name = f"ranvier.{new}".rpartition(".")
        if module == namespace["__name__"]:
            old_module, _, old_name = f"ranvier.{old}".rpartition(".")
            vars(_module(old_module)).setdefault(old_name, namespace[name])


def _module(name: str) -> types.ModuleType:
    if name not in sys.modules:
        _module(name.rpartition(".")[0])
        sys.modules[name] = types.ModuleType(name)
    return sys.modules[name]
