"""A step of the user's on half-precision parameters keeps its small updates, as a trainer does."""

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train
from ranvier.optim.remainders import untracked

pytestmark = pytest.mark.usefixtures("on_numpy")

HALVES = [rv.bfloat16, rv.float16]
RATE = 2**-13


def climbed(optimizer, params, state, steps, pass_params=True):
    def step(carry, _):
        params, state = carry
        grads = rv.tree.map(lambda x: -rv.ones_like(x), params)
        updates, state = optimizer.update(grads, state, params if pass_params else None)
        return (optim.apply_updates(params, updates), state), None

    return rv.scan(step, (params, state), rv.arange(steps))[0]


@pytest.mark.parametrize("pass_params", [True, False])
@pytest.mark.parametrize("dtype", HALVES)
def test_small_updates_add_up(dtype, pass_params, backend):
    optimizer, params = optim.sgd(RATE), {"a": rv.ones(2), "b": rv.ones(2, dtype)}
    with rv.use_backend(backend):
        found, _ = climbed(optimizer, params, optimizer.init(params), 256, pass_params)
    assert found["b"].dtype == dtype
    assert found["a"].tolist() == found["b"].tolist() == [1 + 256 * RATE] * 2


@pytest.mark.parametrize(
    "optimizer",
    [optim.adam(1e-4), optim.MultiSteps(optim.sgd(3e-4), 3), optim.sgd(0.37, momentum=0.5)],
    ids=repr,
)
def test_parameters_are_a_float32_run_rounded(optimizer):
    half = rv.asarray([1.0, -3.0, 0.01, -0.4], dtype=rv.bfloat16)
    found, wanted = (
        climbed(optimizer, x, optimizer.init(x), 90)[0] for x in (half, rv.astype(half, rv.float32))
    )
    assert found.tolist() == rv.astype(wanted, rv.bfloat16).tolist()


def test_parameters_may_be_replaced_and_the_state_saved(tmp_path):
    optimizer, params = optim.sgd(RATE), rv.ones(1, rv.bfloat16)
    _, state = climbed(optimizer, params, optimizer.init(params), 16)
    rv.save(tmp_path / "state", state)
    found, _ = climbed(optimizer, params * 2, rv.load(tmp_path / "state"), 49)
    assert found.item() == 2 + 2**-6  # 65 steps are just over half of that.


def test_a_users_master_copy_gets_exact_updates():
    optimizer = optim.sgd(RATE)
    found, _ = climbed(optimizer, rv.ones(1), optimizer.init(rv.ones(1, rv.bfloat16)), 3)
    assert found.item() == 1 + 3 * RATE


def test_a_transform_of_gradients_does_not_round_them():
    clip, params = optim.clip(1.0), rv.ones(1, rv.bfloat16)
    assert clip.update(params * RATE, clip.init(params), params)[0].item() == RATE


@pytest.mark.parametrize(
    ("optimizer", "dtype"), [(optim.sgd(RATE), rv.float32), (optim.scale(-RATE), rv.bfloat16)]
)
def test_updates_that_nothing_keeps_are_told_of(optimizer, dtype):
    with pytest.warns(RuntimeWarning, match="round away.*init.*scale_by_learning_rate"):
        climbed(optimizer, rv.ones(1, rv.bfloat16), optimizer.init(rv.ones(1, dtype)), 1)


def test_lbfgs_refuses_them():
    with pytest.raises(rv.Error, match="half precision"):
        optim.lbfgs().minimize(rv.square, rv.ones((), rv.float16))


def test_a_trainer_keeps_the_updates_of_one_half_parameter_among_others():
    model, x = nn.Input("x") >> nn.Dense(1, name="d"), np.zeros((64, 1))
    weights = model.init(x)
    weights.params["d"]["bias"] = rv.ones(1, rv.bfloat16)
    loop = train.trainer(model, "mean_absolute_error", optim.sgd(RATE))
    state = loop.run(data.batches((x, x + 9), 1), weights, progress=False)
    assert state.weights.params["d"]["bias"].item() == 1 + 64 * RATE


def test_a_custom_loop_stored_without_remainders_goes_on(tmp_path):
    optimizer, batches = optim.sgd(0.5), data.batches(np.ones((2, 1)), 1)

    def init(batch, key):
        return rv.ones(1, rv.bfloat16), optimizer.init(rv.ones(1, rv.bfloat16))

    def step(carry, batch, key):
        return climbed(optimizer, *carry, 1), {}

    older, newer = train.Loop(step, lambda *args: untracked(init(*args))), train.Loop(step, init)
    with pytest.warns(RuntimeWarning, match="round away"):
        state = older.checkpoint(tmp_path).run(batches, progress=False)
        resumed = newer.checkpoint(tmp_path).run(batches, epochs=2, resume=True, progress=False)
        adopted = newer.from_state(state).run(batches, epochs=2, progress=False)
    assert resumed.carry[0].item() == adopted.carry[0].item() == 3
