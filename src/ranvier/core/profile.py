"""The measured cost of a compiled function, by layer and by kernel."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ranvier.core.errors import unknown_name

_MOST_LAYERS = 20
_MOST_KERNELS = 12
_WIDEST_NAME = 80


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
        return _gflops(self.flops, self.seconds)


class Profile:
    """The kernels of a compiled function, in the order they run.

    It prints as two short tables, slowest first: the layers, and the kernels. `profile[name]` is
    the profile of one layer or block, or of the layers that a printed name with `*` stands for.
    """

    def __init__(self, kernels: Iterable[KernelProfile]) -> None:
        self.kernels = tuple(kernels)

    @property
    def seconds(self) -> float:
        """The time of all kernels together."""
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def layers(self) -> dict[str, "Profile"]:
        """Each layer's own profile, slowest first. Work outside any layer has the name ""."""
        return self._grouped(lambda kernel: kernel.layer)

    def __getitem__(self, name: str) -> "Profile":
        pattern = re.compile(re.escape(str(name)).replace(r"\*", r"(\d+|\*)") + "(/|$)")
        if kernels := [kernel for kernel in self if pattern.match(kernel.layer)]:
            return Profile(kernels)
        raise unknown_name("profiled layer", name, self.layers)

    def __iter__(self) -> Iterator[KernelProfile]:
        return iter(self.kernels)

    def __repr__(self) -> str:
        layers = self.layers
        if len(layers) > _MOST_LAYERS:
            layers = self._grouped(lambda kernel: _unnumbered(kernel.layer))
        kernels = self._grouped(lambda kernel: kernel.kernel)
        tables = [self._table("layer", layers, _MOST_LAYERS)] if any(layers) else []
        tables.append(self._table("kernel", kernels, _MOST_KERNELS))
        return "\n\n".join(tables) + f"\n{self._row(self)}in all"

    def _grouped(self, name_of: Callable[[KernelProfile], str]) -> dict[str, "Profile"]:
        groups: dict[str, list[KernelProfile]] = {}
        for kernel in self:
            groups.setdefault(name_of(kernel), []).append(kernel)
        parts = [(name, Profile(kernels)) for name, kernels in groups.items()]
        return dict(sorted(parts, key=lambda part: -part[1].seconds))

    def _table(self, title: str, parts: dict[str, "Profile"], most: int) -> str:
        rows = [(name or "(outside layers)", part) for name, part in parts.items()]
        if len(rows) > most:
            rest = [kernel for _, part in rows[most - 1 :] for kernel in part]
            rows[most - 1 :] = [(f"({len(rows) - most + 1} more)", Profile(rest))]
        lines = [f"          µs   share  kernels  GFLOP/s        KiB  {title}"]
        return "\n".join(lines + [self._row(part) + _shortened(name) for name, part in rows])

    def _row(self, part: "Profile") -> str:
        share = part.seconds / (self.seconds or 1.0)
        gflops = _gflops(sum(kernel.flops for kernel in part), part.seconds)
        size = sum(kernel.bytes for kernel in part) / 1024
        return (
            f"{part.seconds * 1e6:12,.1f} {share:7.1%} {len(part.kernels):8,} {gflops:8.1f} "
            f"{size:10,.0f}  "
        )


def _gflops(flops: int, seconds: float) -> float:
    return flops / seconds / 1e9 if seconds else 0.0


def _unnumbered(layer: str) -> str:
    """One name for a layer in all repeats of a block. The layer's own number tells its role."""
    blocks, slash, own = layer.rpartition("/")
    return re.sub(r"\d+", "*", blocks) + slash + own if slash else re.sub(r"\d+", "*", own)


def _shortened(name: str) -> str:
    return name if len(name) <= _WIDEST_NAME else name[: _WIDEST_NAME - 1] + "…"
