"""Moving the state that a run falls back on out of memory, where it doubles what is held.

That state is written once and hardly ever read. It goes to a temporary file, which the system
removes however the process ends, and is mapped from there, so it needs no memory until then.
"""

import mmap

import numpy as np

from ranvier.core import lazy, ownership
from ranvier.core.backend import Tensors
from ranvier.core.contents import host_values, placement_of
from ranvier.core.tensor import Tensor
from ranvier.storage.arrays import memory_of
from ranvier.train.carry import SplitCarry, bytes_of
from ranvier.train.record import StateRecord

# A smaller state stays in memory, and its run never touches the disk.
_LEAST_BYTES = 64 << 20
# The disk must have room for this many copies, so that the file never crowds out a checkpoint.
_COPIES_OF_ROOM = 4
_ALIGNMENT = 64


def is_large(leaves: Tensors) -> bool:
    """Whether these are worth moving to the disk."""
    return bytes_of(leaves) >= _LEAST_BYTES


def spilled(state: StateRecord) -> tuple[StateRecord, StateRecord] | None:
    """A large state twice: on the disk, and in its own memory for a call to write over.

    The second has tensors of its own, so a call takes over only what no holder of `state` can see.
    """
    carry = state.leaves
    if type(carry) is not SplitCarry:
        return None
    moved = list(carry.moved)
    if not is_large(moved):  # Most of it is frozen.
        return None
    try:
        stored = _on_disk(moved)
    except OSError:
        stored = None
    if stored is None:  # With no room there, memory holds it.
        return None
    kept, working = (
        state._replace(leaves=SplitCarry(carry.moves, carry.fixed, tensors))
        for tensors in (stored, list(map(ownership.twin, moved)))
    )
    return kept, working


def _on_disk(tensors: list[Tensor]) -> list[Tensor] | None:
    with lazy.importing():  # They are slow to import, and a small model never comes here.
        import shutil
        import tempfile

    if shutil.disk_usage(tempfile.gettempdir()).free < _COPIES_OF_ROOM * bytes_of(tensors):
        return None
    offsets = []
    with tempfile.TemporaryFile() as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets.append(file.tell())
            file.write(memory_of(np.ravel(host_values(tensor))))
        file.flush()
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return [
        Tensor(x.spec, np.ndarray(x.shape, x.dtype, pages, offset), placement_of(x))
        for x, offset in zip(tensors, offsets, strict=True)
    ]
