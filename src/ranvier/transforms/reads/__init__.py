"""What traced code reads besides its arguments, for `jit`, models and training loops.

`bytecode` lists the expressions in a function, and `scopes` says what their names stand for.
`search` follows them through `objects`, `containers` and `caches` to `places` and bulk `data`,
which are its `findings`. `watch` searches around a trace, whose `coverage` tells which data it
cannot have read.
"""

from ranvier.transforms.reads.bytecode import global_names, names_of
from ranvier.transforms.reads.places import Reads
from ranvier.transforms.reads.watch import reachable, watching

__all__ = ["Reads", "global_names", "names_of", "reachable", "watching"]
