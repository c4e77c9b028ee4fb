"""ResNet-18 on images of 224 by 224: inference and training, beside PyTorch.

The weights are random, so nothing is downloaded. PyTorch is channels-last, with fused Adam.
"""

import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.jobs import LEARNING_RATE
from benchmarks.worker import Figures, best_seconds, seconds

BATCH = 16
STEPS = 3  # In one run of training.

Predict = Callable[[np.ndarray], np.ndarray]
Train = Callable[[], float]


def measure(contender: str, budget: float, side: int = 224) -> Figures:
    """Inference on one image and on a batch, and a step of training on a batch.

    A compile time is what the first call took beyond the best later one.
    """
    generator = np.random.default_rng(0)
    images = generator.random((STEPS * BATCH, side, side, 3), np.float32)
    labels = generator.integers(1000, size=len(images))
    library, variant = contender.split("-")
    predict, train = {"ranvier": _ranvier, "torch": _torch}[library](variant, images, labels)

    figures = {}
    for name, rows in (("infer_1", 1), (f"infer_{BATCH}", BATCH)):
        call = partial(predict, images[:rows])
        first, best = seconds(call), best_seconds(call, budget)
        figures |= {f"{name}_s": best, f"{name}_compile_s": max(first - best, 0.0)}
    start = time.perf_counter()
    if not math.isfinite(loss := train()):
        raise ArithmeticError(f"Training ended with a loss of {loss}.")
    first, best = time.perf_counter() - start, best_seconds(train, budget)
    return figures | {"train_step_s": best / STEPS, "train_compile_s": max(first - best, 0.0)}


def _ranvier(backend: str, images: np.ndarray, labels: np.ndarray) -> tuple[Predict, Train]:
    import ranvier as rv
    from examples.resnet import resnet18

    rv.set_backend(backend)
    model = resnet18()
    weights = model.init(images[:1])
    loss = partial(rv.nn.losses.categorical_cross_entropy, from_logits=True)
    loop = rv.train.trainer(model, loss, rv.optim.adam(LEARNING_RATE))
    batches = rv.data.batches((images, labels), BATCH)

    def train() -> float:
        return loop.run(batches, weights, progress=False).metrics["loss"]

    return partial(model.predict, weights), train


def _torch(variant: str, images: np.ndarray, labels: np.ndarray) -> tuple[Predict, Train]:
    import torch

    from benchmarks.contenders.torch_resnet18 import ResNet18

    torch.manual_seed(0)
    frozen, learner = ResNet18().eval(), ResNet18()
    optimizer = torch.optim.Adam(learner.parameters(), LEARNING_RATE, fused=True)
    if variant == "compile":
        frozen = torch.compile(frozen, dynamic=False, options={"freezing": True})
        learner = torch.compile(learner, dynamic=False)
    batches = [*zip(*(torch.from_numpy(a).split(BATCH) for a in (images, labels)), strict=True)]

    @torch.inference_mode()
    def predict(x: np.ndarray) -> np.ndarray:
        return frozen(torch.from_numpy(x)).numpy()

    def train() -> float:
        total = 0.0
        for x, y in batches:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(learner(x), y)
            loss.backward()
            optimizer.step()
            total += loss.item()
        return total / STEPS

    return predict, train
