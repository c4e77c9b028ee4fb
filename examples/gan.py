"""Train a generative adversarial network on a custom loop with two optimizers.

The data ships with scikit-learn: 1,797 images of 8 by 8 pixels, from the set "Optical Recognition
of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, 1998).
"""

from pathlib import Path

import cyclopts
import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import ranvier as rv
from ranvier import data, nn, optim, train

NOISE = 16

generator = (
    nn.Input("noise")
    >> nn.Dense(128, activation="relu")
    >> nn.Dense(128, activation="relu")
    >> nn.Dense(64, activation="sigmoid")
)
discriminator = (
    nn.Input("pixels")
    >> nn.Dense(128, activation="leaky_relu")
    >> nn.Dense(128, activation="leaky_relu")
    >> nn.Dense(1)
)
_, generate = generator.build()
_, discriminate = discriminator.build()
optimizers = {"generator": optim.adam(5e-4, b1=0.5), "discriminator": optim.adam(1e-3, b1=0.5)}


def init(real, key):
    """The first carry: each player's weights and the state of its optimizer."""
    first, second = rv.random.split(key)
    players = {
        "generator": generator.init(rv.Spec((1, NOISE), rv.float32), first),
        "discriminator": discriminator.init(real, second),
    }
    return {name: (weights, optimizers[name].init(weights)) for name, weights in players.items()}


def improve(carry, name, loss_of):
    """One step of one player's optimizer. Gives the new carry and the loss."""
    weights, state = carry[name]
    loss, gradients = rv.value_and_grad(loss_of)(weights)
    updates, state = optimizers[name].update(gradients, state, weights)
    return carry | {name: (optim.apply_updates(weights, updates), state)}, loss


def surprise(weights, images, label):
    """The discriminator's loss if all `images` are real (label 1) or all are fake (label 0)."""
    logits = discriminate(weights, images)
    return nn.losses.binary_cross_entropy(rv.full_like(logits, label), logits, from_logits=True)


def step(carry, real, key):
    noise = rv.random.normal(key, (len(real), NOISE))
    fake = generate(carry["generator"][0], noise)
    carry, discriminator_loss = improve(
        carry,
        "discriminator",
        lambda weights: surprise(weights, real, 1) + surprise(weights, fake, 0),
    )
    judge = carry["discriminator"][0]
    carry, generator_loss = improve(
        carry, "generator", lambda weights: surprise(judge, generate(weights, noise), 1)
    )
    return carry, {"discriminator_loss": discriminator_loss, "generator_loss": generator_loss}


def main(epochs: int = 300, picture: Path = Path("runs/gan.png")) -> None:
    """Train, and draw 16 by 16 invented digits to `picture`."""
    pixels = (load_digits().data / 16).astype(np.float32)
    batches = data.batches(pixels, 64, shuffle=True, drop_last=True)
    state = train.Loop(step, init).run(batches, epochs=epochs)

    weights, _ = state.carry["generator"]
    digits = generator.predict(weights, rv.random.normal(rv.random.key(1), (256, NOISE)))
    sheet = np.asarray(digits).reshape(16, 16, 8, 8).swapaxes(1, 2).reshape(128, 128)
    picture.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((255 * sheet).round().astype(np.uint8)).save(picture)
    print(f"Wrote {picture}")


if __name__ == "__main__":
    cyclopts.run(main)
