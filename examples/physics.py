"""Solve a differential equation with a physics-informed network, in float64.

A mass on a damped spring obeys u'' + 2 d u' + w^2 u = 0, and starts at rest from u = 1. The network
never sees the solution: its loss is the equation's residual, with derivatives from `rv.grad`. The
method is that of M. Raissi, P. Perdikaris and G. E. Karniadakis (2019).
"""

import cyclopts
import numpy as np

import ranvier as rv
from ranvier import nn, optim, train

DAMPING, FREQUENCY, DURATION = 0.5, 3.0, 4.0
STEPS = 1000  # In an epoch.

model = nn.Input("t") >> nn.Dense(32, "tanh") >> nn.Dense(32, "tanh") >> nn.Dense(1)
_, apply = model.build()


def position(weights, t):
    """u at one time. Its form gives u(0) = 1 and u'(0) = 0, whatever the weights."""
    return 1 + rv.tanh(t) ** 2 * apply(weights, rv.reshape(t - DURATION / 2, (1, 1)))[0, 0]


velocity = rv.grad(position, argnums=1)
acceleration = rv.grad(velocity, argnums=1)


def residual(weights, t):
    friction, spring = 2 * DAMPING * velocity(weights, t), FREQUENCY**2 * position(weights, t)
    return acceleration(weights, t) + friction + spring


def loss_of(weights, times):
    return rv.mean(rv.vmap(residual, in_axes=(None, 0))(weights, times) ** 2)


def solve(epochs: int) -> nn.Weights:
    """Weights for which `position` obeys the equation."""
    optimizer = optim.adam(optim.cosine_decay_schedule(1e-2, epochs * STEPS))

    def init(times, key):
        weights = model.init(times[:, None], key, rv.float64)
        return {"weights": weights, "optimizer": optimizer.init(weights)}

    def step(carry, times, key):
        weights = carry["weights"]
        loss, gradients = rv.value_and_grad(loss_of)(weights, times)
        updates, state = optimizer.update(gradients, carry["optimizer"], weights)
        weights = optim.apply_updates(weights, updates)
        return {"weights": weights, "optimizer": state}, {"loss": loss}

    times = np.linspace(0, DURATION, 64)
    return train.Loop(step, init).run([times] * STEPS, epochs=epochs).weights


def main(epochs: int = 20) -> None:
    """Train, and compare with the exact solution at times that training did not use."""
    weights = solve(epochs)
    t = np.linspace(0, DURATION, 1000)
    found = rv.vmap(position, in_axes=(None, 0))(weights, t)
    damped = np.sqrt(FREQUENCY**2 - DAMPING**2)
    exact = np.exp(-DAMPING * t) * (np.cos(damped * t) + DAMPING / damped * np.sin(damped * t))
    print(f"Largest error in {found.dtype}: {rv.max(abs(found - exact)).item():.1e}")


if __name__ == "__main__":
    cyclopts.run(main)
