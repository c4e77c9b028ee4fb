"""Print the table of convolutions' errors in docs/accuracy.md.

Each is the root mean square of the differences from float64, over that of the results.
"""

import numpy as np

import ranvier as rv
from ranvier.core.tensor import Tensor


def three_results(image: Tensor, kernel: Tensor, cotangent: Tensor) -> list[Tensor]:
    """The output and both gradients."""
    output, pull = rv.vjp(lambda x, w: rv.conv(x, w, padding="same"), image, kernel)
    return [output, *pull(cotangent)]


def errors(channels: int, direct: bool) -> list[float]:
    """For activations after a ReLU, and a normal kernel and cotangent."""
    generator = np.random.default_rng(0)
    # With a third axis of size 1, the same convolution does not go by tiles.
    unit = (1,) * direct
    image, cotangent = generator.standard_normal((2, 8, *unit, 16, 16, channels), np.float32)
    kernel = generator.standard_normal((*unit, 3, 3, channels, channels), np.float32)
    operands = np.maximum(image, 0), kernel, cotangent
    found = rv.jit(three_results, backend="native")(*operands)
    exact = rv.jit(three_results, backend="numpy")(*[x.astype(np.float64) for x in operands])
    return [
        float(np.linalg.norm(np.subtract(x, y)) / np.linalg.norm(np.asarray(y)))
        for x, y in zip(map(np.asarray, found), map(np.asarray, exact), strict=True)
    ]


if __name__ == "__main__":
    print("| Channels | Output | Image's gradient | Kernel's gradient |\n|---|---|---|---|")
    for channels in (16, 64, 256):
        pairs = zip(errors(channels, False), errors(channels, True), strict=True)
        cells = [f"{tiled * 1e7:.1f} ({direct * 1e7:.1f})" for tiled, direct in pairs]
        print(f"| {channels} | {' | '.join(cells)} |")
