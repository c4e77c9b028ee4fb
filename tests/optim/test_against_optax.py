"""Every optimizer, transform and schedule beside Optax's, for 50 steps."""

import functools

import jax
import numpy as np
import optax
import pytest

import ranvier as rv
from ranvier import optim
from ranvier.core import exports

STEPS = 50
KERNELS = {"dense": {"kernel": True, "bias": False}, "scale": False}


def only_matrices(params):
    return rv.tree.map(lambda leaf: leaf.ndim > 1, params)


# Each takes the library, so both sides are built by the same line.
OPTIMIZERS = {
    "sgd": lambda o: o.sgd(0.1, momentum=0.9),
    "adam": lambda o: o.adam(0.01),
    "adamw": lambda o: o.adamw(o.cosine_decay_schedule(0.01, 40), weight_decay=0.1, mask=KERNELS),
    "adabelief": lambda o: o.adabelief(0.01),
    "adagrad": lambda o: o.adagrad(0.1),
    "lamb": lambda o: o.lamb(0.01, weight_decay=0.01),
    "noisy_sgd": lambda o: o.noisy_sgd(0.1, key=7),
    "radam": lambda o: o.radam(0.01),
    "rmsprop": lambda o: o.rmsprop(0.01),
    "yogi": lambda o: o.yogi(0.01),
    "accumulated": lambda o: o.MultiSteps(o.chain(o.clip_by_global_norm(2.0), o.adam(0.01)), 3),
}
VARIANTS = {
    "plain sgd": lambda o: o.sgd(0.1),
    "nesterov": lambda o: o.sgd(0.1, 0.8, nesterov=True),
    "nadam": lambda o: o.adam(0.01, 0.8, 0.95, 1e-3, 1e-4, nesterov=True),
    "adamw defaults": lambda o: o.adamw(0.01),
    "adamw by shape": lambda o: o.adamw(0.01, weight_decay=0.3, mask=only_matrices),
    "adabelief options": lambda o: o.adabelief(
        0.01, eps_root=1e-3, weight_decay=0.1, nesterov=True
    ),
    "adagrad from zero": lambda o: o.adagrad(0.1, 0.0, 0.0),
    "radam options": lambda o: o.radam(0.01, b2=0.9, threshold=6.0, nesterov=True),
    "rmsprop centered": lambda o: o.rmsprop(0.01, centered=True, momentum=0.9, nesterov=True),
    "rmsprop as torch": lambda o: o.rmsprop(0.01, 0.99, 1e-3, eps_in_sqrt=False),
    "rmsprop corrected": lambda o: o.rmsprop(
        0.01, eps=1e-3, initial_scale=1.0, centered=True, bias_correction=True
    ),
    "identity": lambda o: o.chain(o.identity(), o.scale(-0.1)),
    "ema": lambda o: o.chain(o.ema(0.9), o.sgd(0.1)),
    "biased ema": lambda o: o.chain(o.ema(0.9, debias=False), o.sgd(0.1)),
    "clip": lambda o: o.chain(o.clip(0.7), o.sgd(0.1)),
    "trust ratio": lambda o: o.chain(o.scale_by_trust_ratio(1.5, 0.5, 0.1), o.sgd(0.1)),
    "yogi options": lambda o: o.chain(o.scale_by_yogi(0.8, 0.9, 1e-2, 1e-3, 0.5), o.scale(-0.01)),
    "scheduled decay": lambda o: o.chain(
        o.add_decayed_weights(o.linear_schedule(0.0, 0.5, 32)), o.sgd(0.1)
    ),
    "own schedule": lambda o: o.chain(
        o.scale_by_schedule(lambda count: 0.5 ** (count // 16)),
        o.scale_by_learning_rate(0.1, flip_sign=False),
        o.scale(-1.0),
    ),
    "masked": lambda o: o.chain(
        o.masked(o.adam(0.01), {"dense": True, "scale": False}),
        o.masked(o.sgd(0.1), {"dense": False, "scale": True}),
    ),
    "summed, growing k": lambda o: o.MultiSteps(
        o.sgd(0.01), lambda count: 1 + count // 4, use_grad_mean=False
    ),
}
EVERY = OPTIMIZERS | VARIANTS

SCHEDULES = [
    ("constant_schedule", 0.3),
    ("linear_schedule", 1.0, 0.1, 30),
    ("linear_schedule", 0.0, 2.0, 10, 15),
    ("linear_schedule", 1.0, 0.1, 0),
    ("polynomial_schedule", 1.0, 0.1, 2.5, 30, 5),
    ("exponential_decay", 1.0, 7, 0.5),
    ("exponential_decay", 1.0, 7, 0.5, 4, True, 0.05),
    ("exponential_decay", 0.1, 7, 2.0, 0, False, 3.0),
    ("cosine_decay_schedule", 1.0, 40),
    ("cosine_decay_schedule", 0.5, 40, 0.1, 2.0),
    ("piecewise_constant_schedule", 1.0, {30: 0.5, 10: 0.1}),
    ("piecewise_constant_schedule", 1.0),
    ("piecewise_interpolate_schedule", "linear", 1.0, {10: 3.0, 30: 0.1}),
    ("piecewise_interpolate_schedule", "cosine", 1.0, {10: 3.0, 30: 0.1}),
    ("warmup_constant_schedule", 0.1, 1.0, 10),
    ("warmup_cosine_decay_schedule", 0.0, 1.0, 10, 40),
    ("warmup_cosine_decay_schedule", 0.1, 1.0, 0, 40, 0.2, 2.0),
    ("warmup_exponential_decay_schedule", 0.0, 1.0, 10, 5, 0.7, 3, True, 0.2),
    ("cosine_onecycle_schedule", 45, 1.0),
    ("cosine_onecycle_schedule", 40, 0.5, 0.5, 10.0, 100.0),
    ("linear_onecycle_schedule", 45, 1.0),
    ("linear_onecycle_schedule", 40, 0.5, 0.25, 0.5, 10.0, 100.0),
]


def problem(dtype):
    """Parameters, and a signed disturbance of their gradients for each step."""
    rng = np.random.default_rng(0)

    def draw(*lead):
        kernel, bias, scale = (rng.normal(size=lead + shape) for shape in [(3, 5), (5,), ()])
        values = {"dense": {"kernel": kernel, "bias": bias}, "scale": scale}
        return rv.tree.map(lambda x: np.asarray(x, dtype), values)

    return draw(), draw(STEPS)


def trajectory(library, scan, optimizer, dtype):
    """The parameters after each step. Gradients depend on them, so errors feed back."""
    start, disturbances = problem(dtype)

    def step(carry, disturbance):
        params, state = carry
        grads = rv.tree.map(lambda p, d: p * 0.5 + d, params, disturbance)
        updates, state = optimizer.update(grads, state, params)
        params = library.apply_updates(params, updates)
        return (params, state), params

    path = scan(step, (start, optimizer.init(start)), disturbances)[1]
    return np.concatenate([np.asarray(x).reshape(STEPS, -1) for x in rv.tree.leaves(path)], axis=1)


@functools.cache
def expected(name, dtype):
    with jax.enable_x64(True):
        return trajectory(optax, jax.lax.scan, EVERY[name](optax), dtype)


@pytest.mark.parametrize("name", EVERY)
def test_float64_steps_match_optax(name):
    with rv.use_backend("numpy"):
        ours = trajectory(optim, rv.scan, EVERY[name](optim), np.float64)
    # Optax counts in int32, and so computes schedules and the noise's size in float32.
    np.testing.assert_allclose(ours, expected(name, np.float64), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_compiled_float32_steps_match_optax(name, backend):
    def scan(step, carry, xs):
        return rv.jit(lambda carry, xs: rv.scan(step, carry, xs))(carry, xs)

    ours = trajectory(optim, scan, EVERY[name](optim), np.float32)
    assert ours.dtype == np.float32
    # Noise is drawn in the parameters' dtype. The rest is held to the float64 path.
    reference = expected(name, np.float32 if name == "noisy_sgd" else np.float64)
    np.testing.assert_allclose(ours, reference, rtol=1e-5, atol=5e-6)


def build(library, case):
    return getattr(library, case[0])(*case[1:])


def joined(o):
    parts = [o.constant_schedule(1.0), o.linear_schedule(0.8, 0.2, 9), lambda count: 0.01 * count]
    return o.join_schedules(parts, [5, 20])


def test_compiled_schedules_match_optax(backend):
    def all_values(library, counts):
        schedules = [*(build(library, case) for case in SCHEDULES), joined(library)]
        return [schedule(counts) for schedule in schedules]

    ours = rv.jit(lambda counts: all_values(optim, counts))(rv.arange(STEPS))
    with jax.enable_x64(True):
        theirs = jax.jit(jax.vmap(lambda count: all_values(optax, count)))(np.arange(STEPS))
    for case, got, wanted in zip([*SCHEDULES, "joined"], ours, theirs, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-7, atol=1e-12, err_msg=str(case))


@pytest.mark.parametrize("case", SCHEDULES, ids=lambda case: case[0])
def test_a_schedule_takes_a_python_integer(case):
    schedule = build(optim, case)
    assert schedule(12).item() == schedule(rv.arange(STEPS)).tolist()[12]


def test_centralize_is_optax_with_the_output_axis_last():
    grads = {"conv": np.random.default_rng(0).normal(size=(3, 2, 4)), "bias": np.ones(4)}
    grads = rv.tree.map(np.float32, grads)
    ours, _ = optim.centralize().update(grads, optim.centralize().init(grads))
    theirs, _ = optax.centralize().update({"conv": grads["conv"].T}, optax.EmptyState())
    np.testing.assert_allclose(ours["conv"], theirs["conv"].T, atol=1e-6)
    np.testing.assert_array_equal(ours["bias"], grads["bias"])


def test_every_public_optimizer_and_schedule_is_covered():
    schedules = {name for name in optim.__all__ if name.endswith(("_schedule", "_decay"))}
    assert schedules - {case[0] for case in SCHEDULES} == {"scale_by_schedule"}
    optimizers = {
        n
        for n, x in exports.contents(optim).items()
        if exports.defined_in(x).endswith(".optimizers")
    }
    assert optimizers <= OPTIMIZERS.keys()
