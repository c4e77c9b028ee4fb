"""Results that go from one call to the next as addresses, and become tensors only if read."""

from collections.abc import Iterator

import numpy as np

from ranvier.backends.native.abi import ALIGNMENT
from ranvier.backends.native.runtime.memory import allocate
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

# Results this small share one allocation, which any of them keeps alive.
_SHARED_BYTES = 32 << 10


class BundleLayout:
    """Where each result lies: in the shared allocation, or in one of its own."""

    def __init__(self, specs: list[Spec], carried: int) -> None:
        self.specs = specs
        self.carried = specs[:carried]
        self.rest = range(carried, len(specs))
        self.large = [place for place, spec in enumerate(specs) if spec.nbytes > _SHARED_BYTES]
        self.offsets: list[int] = []
        self.shared_size = 0
        for spec in specs:
            self.offsets.append(self.shared_size)
            if spec.nbytes <= _SHARED_BYTES:
                self.shared_size += spec.nbytes + -spec.nbytes % ALIGNMENT


class Bundle:
    """New memory for all the results of a call. As a collection, it holds the carried ones."""

    __slots__ = ("_carried", "_own", "_placement", "_shared", "addresses", "layout")

    def __init__(self, layout: BundleLayout, placement: str | None) -> None:
        self.layout = layout
        self._placement = placement
        self._carried: list[Tensor] | None = None
        self._shared = _, _, start = allocate(layout.shared_size)
        self.addresses = [start + offset for offset in layout.offsets]
        self._own = {}
        for place in layout.large:
            self._own[place] = _, _, self.addresses[place] = allocate(layout.specs[place].nbytes)

    def __len__(self) -> int:
        return len(self.layout.carried)

    def __iter__(self) -> Iterator[Tensor]:
        if self._carried is None:
            self._carried = self.tensors(range(len(self)))
        return iter(self._carried)

    def tensors(self, places: range) -> list[Tensor]:
        """New tensors for the results at `places`."""
        tensors = []
        for place in places:
            spec, address = self.layout.specs[place], self.addresses[place]
            block, padding, start = self._own.get(place, self._shared)
            array = np.ndarray(spec.shape, spec.dtype, block, padding + address - start)
            tensors.append(Tensor(spec, array, self._placement, address))
        return tensors
