"""The memory of a call's outputs, which goes from call to call as addresses if it is state."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ranvier.backends.native.abi import ALIGNMENT
from ranvier.backends.native.runtime.memory import address_of, allocate
from ranvier.core import contents, ownership
from ranvier.core.backend import Tensors
from ranvier.core.errors import DonatedError
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

# Outputs up to these sizes share one allocation, which any of them keeps alive. A program may keep
# the loss of every call, but it keeps the parts of a state together.
SHARED_RESULT_BYTES = 512
SHARED_STATE_BYTES = 32 << 10

_NONE_REUSED: Mapping[int, Tensor] = {}


class Arrangement:
    """Where some outputs lie: at an offset in a shared allocation, or each in one of its own."""

    def __init__(self, specs: tuple[Spec, ...], shared_bytes: int) -> None:
        self.specs = list(specs)
        self.large = [place for place, spec in enumerate(specs) if spec.nbytes > shared_bytes]
        self.offsets: list[int] = []
        self.shared_size = 0
        for spec in specs:
            self.offsets.append(self.shared_size)
            if spec.nbytes <= shared_bytes:
                self.shared_size += spec.nbytes + -spec.nbytes % ALIGNMENT
        self.places = list(zip(specs, self.offsets, strict=True))
        #: The addresses for an allocation. A loop is given the same few again and again.
        self.addresses_at = functools.lru_cache(8)(functools.partial(_shifted, self.offsets))


def _shifted(offsets: list[int], start: int) -> list[int]:
    return [start + offset for offset in offsets]


#: Programs with equal state, such as the steps for two sizes of batch, share its arrangement.
arrangement_of = functools.lru_cache(128)(Arrangement)


def new_results(arrangement: Arrangement, placement: str | None) -> tuple[list[Tensor], list[int]]:
    """Tensors for a call to fill before anyone sees them, and their addresses."""
    if arrangement.large:
        outputs = Outputs(arrangement, placement)
        return outputs.tensors(), outputs.addresses
    # Most calls' results are a few small ones, for which `Outputs` would double the time.
    block, padding, start = allocate(arrangement.shared_size)
    tensors, addresses = [], []
    for spec, offset in arrangement.places:
        array = np.ndarray(spec.shape, spec.dtype, block, padding + offset)
        tensors.append(Tensor(spec, array, placement, start + offset))
        addresses.append(start + offset)
    return tensors, addresses


class Outputs:
    """Memory for outputs. They become tensors only when somebody iterates over them."""

    __slots__ = ("_large", "_placement", "_shared", "addresses", "arrangement", "is_lost", "seen")

    def __init__(
        self,
        arrangement: Arrangement,
        placement: str | None,
        reused: Mapping[int, Tensor] = _NONE_REUSED,
    ) -> None:
        """The memory is new, except for large outputs that take over that of a `reused` tensor."""
        self.arrangement = arrangement
        self._placement = placement
        #: The tensors, once they have been handed out.
        self.seen: list[Tensor] | None = None
        #: Whether the memory has passed to a successor.
        self.is_lost = False
        self._shared = _, _, start = allocate(arrangement.shared_size)
        self.addresses = arrangement.addresses_at(start).copy()
        self._large: dict[int, Any] = {}
        for place in arrangement.large:
            if place in reused:
                self._large[place] = contents.buffer_of(reused[place])
                (self.addresses[place],) = contents.addresses([reused[place]], [], address_of)
            else:
                spec = arrangement.specs[place]
                block, padding, self.addresses[place] = allocate(spec.nbytes)
                self._large[place] = np.ndarray(spec.shape, spec.dtype, block, padding)

    @classmethod
    def holding(
        cls, arrangement: Arrangement, tensors: list[Tensor], placement: str | None, spent: bool
    ) -> Outputs:
        """The values of `tensors`, in memory that nobody else can see.

        If they are `spent`, the large ones that share their memory with nothing give it up.
        """
        candidates = arrangement.large if spent else ()
        reused = {i: tensors[i] for i in candidates if ownership.is_unshared(tensors[i])}
        made = cls(arrangement, placement, reused)
        for place, tensor in enumerate(tensors):
            if place not in reused:
                keep: list[Any] = []
                (source,) = contents.addresses([tensor], keep, address_of)
                ctypes.memmove(made.addresses[place], source, tensor.spec.nbytes)
        for tensor in reused.values():
            ownership.give_up(tensor)
        return made

    def successor(self, placement: str | None, takes_over: bool) -> Outputs:
        """The same values, for a call to write over: in this memory, or else in a copy of it."""
        self._require_whole()
        if takes_over:
            heir = object.__new__(Outputs)
            heir.arrangement, heir.addresses = self.arrangement, self.addresses
            heir._shared, heir._large, heir._placement = self._shared, self._large, placement
            heir.seen, heir.is_lost, self.is_lost = None, False, True
            return heir
        arrangement = self.arrangement
        made = Outputs(arrangement, placement)
        ctypes.memmove(made._shared[2], self._shared[2], arrangement.shared_size)
        for i in arrangement.large:
            ctypes.memmove(made.addresses[i], self.addresses[i], arrangement.specs[i].nbytes)
        return made

    def give_back(self, state: Tensors) -> None:
        """Return what was taken from `state`, to which no call has written."""
        if type(state) is Outputs:
            state.is_lost = False
        else:
            for tensor, own in zip(state, self.tensors(), strict=True):
                ownership.take_back(tensor, own)

    def tensors(self) -> list[Tensor]:
        """The outputs as tensors, whose memory nobody may write from now on."""
        if self.seen is None:
            self._require_whole()
            block, padding, _ = self._shared
            offsets, large, tensors = self.arrangement.offsets, self._large, []
            for place, spec in enumerate(self.arrangement.specs):
                if place in large:
                    array = large[place]
                else:
                    array = np.ndarray(spec.shape, spec.dtype, block, padding + offsets[place])
                tensors.append(Tensor(spec, array, self._placement, self.addresses[place]))
            self.seen = tensors
        return self.seen

    def _require_whole(self) -> None:
        if self.is_lost:
            raise DonatedError("A compiled call has written the next state over this one.")

    def __len__(self) -> int:
        return len(self.addresses)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.tensors())
