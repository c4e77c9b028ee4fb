"""The measured cost of each kernel of a compiled function."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple


class KernelProfile(NamedTuple):
    """One kernel's share of one call. `seconds`, `flops` and `bytes` cover all its `runs`."""

    kernel: str
    layer: str
    runs: int
    seconds: float
    flops: int
    bytes: int

    @property
    def gflops(self) -> float:
        """Billions of arithmetic operations a second."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


class Profile:
    """The kernels of a compiled function in the order they run. It prints as a table."""

    def __init__(self, kernels: Iterable[KernelProfile]) -> None:
        self.kernels = tuple(kernels)

    @property
    def seconds(self) -> float:
        """The time of all kernels together."""
        return sum(kernel.seconds for kernel in self.kernels)

    def __iter__(self) -> Iterator[KernelProfile]:
        return iter(self.kernels)

    def __repr__(self) -> str:
        total = self.seconds or 1.0
        width = max(map(len, ["layer", *(kernel.layer for kernel in self)])) + 2
        lines = [f"      µs  share   runs  GFLOP/s      KiB  {'layer':<{width}}kernel"]
        lines += [
            f"{row.seconds * 1e6:8.1f} {row.seconds / total:6.1%} {row.runs:6} {row.gflops:8.1f} "
            f"{row.bytes / 1024:8.0f}  {row.layer:<{width}}{row.kernel}"
            for row in self
        ]
        return "\n".join([*lines, f"{self.seconds * 1e6:8.1f} in all"])
