"""What every optimizer promises: plain values, plain states, one compile, no subnormals."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import ranvier as rv
from ranvier import optim
from ranvier.core.tree import flatten_with_paths
from tests.optim.test_against_optax import EVERY, OPTIMIZERS, VARIANTS, problem

WITH_LAMBDAS = {"own schedule", "summed, growing k"}


def params_of(dtype=np.float32):
    return rv.tree.map(lambda x: rv.asarray(x, dtype=dtype), problem(np.float32)[0])


def specs(tree):
    return rv.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tree)


@pytest.mark.parametrize("name", sorted(EVERY.keys() - WITH_LAMBDAS))
def test_an_optimizer_is_a_frozen_comparable_value(name):
    first, second = EVERY[name](optim), EVERY[name](optim)
    assert first == second == pickle.loads(pickle.dumps(first))
    assert hash(first) == hash(second)
    assert hash(first.structure()) == hash(second.structure())
    assert json.loads(json.dumps(first.describe())) == second.describe()
    assert "0x" not in repr(first)
    with pytest.raises(AttributeError):
        first.parts = ()


def as_checkpoints_hold_it(optimizer):
    state = optimizer.init({"kernel": rv.ones((2, 2)), "bias": rv.ones(2)})
    paths = ["/".join(map(str, path)) for path in flatten_with_paths(state)[0]]
    return [repr(optimizer), " ".join(paths), [number.item() for number in state["settings"]]]


def test_released_checkpoints_still_fit():
    """The file has each optimizer's text and the layout of its state. Entries may only be added."""
    released = json.loads(Path(__file__).with_name("version_1.json").read_text())
    assert {name: as_checkpoints_hold_it(EVERY[name](optim)) for name in released} == released


def test_descriptions_tell_all_optimizers_apart():
    texts = {json.dumps(make(optim).describe()) for make in EVERY.values()}
    assert len(texts) == len(EVERY)


@pytest.mark.parametrize("dtype", [rv.bfloat16, rv.float16, rv.float32])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_keeps_the_types_of_state_and_parameters(name, dtype):
    optimizer, params = EVERY[name](optim), params_of(dtype)
    state = optimizer.init(params)
    updates, new_state = optimizer.update(params, state, params)
    assert specs(new_state) == specs(state)
    assert specs(optim.apply_updates(params, updates)) == specs(params)
    assert all(np.isfinite(update).all() for update in rv.tree.leaves(updates))


@pytest.mark.parametrize("name", [*OPTIMIZERS, "masked"])
def test_a_saved_state_goes_on_with_the_same_bits(name, tmp_path):
    optimizer, params = EVERY[name](optim), params_of()
    _, state = optimizer.update(params, optimizer.init(params), params)
    rv.save(tmp_path / "state.safetensors", state)
    loaded = rv.load(tmp_path / "state.safetensors")
    results = [rv.tree.leaves(optimizer.update(params, s, params)) for s in (state, loaded)]
    for kept, restored in zip(*results, strict=True):
        np.testing.assert_array_equal(kept, restored, strict=True)


def test_moments_can_be_kept_in_a_half_type():
    params = rv.ones(3)
    for optimizer in (optim.adam(0.1, mu_dtype=rv.bfloat16), optim.sgd(0.1, 0.9, False, "float16")):
        state = optimizer.init(params)
        updates, new_state = optimizer.update(params, state)
        assert specs(new_state) == specs(state)
        assert any(leaf.dtype.itemsize == 2 for leaf in rv.tree.leaves(state))
        np.testing.assert_allclose(updates, -0.1, rtol=1e-6)


def swept(scale):
    rate = optim.warmup_cosine_decay_schedule(0.01 * scale, 0.1 * scale, 2 * scale, 10 * scale)
    return optim.MultiSteps(
        optim.chain(
            optim.add_noise(0.1 * scale, 0.55, key=scale),
            optim.clip_by_global_norm(1.0 * scale),
            optim.adamw(rate, weight_decay=0.01 * scale),
        ),
        scale,
    )


def test_rates_limits_and_seeds_are_no_part_of_the_graph():
    params = params_of()
    compiles = []
    for optimizer in map(swept, (1, 2, 3)):
        rv.jit(optimizer.update)(params, optimizer.init(params), params)
        compiles.append(rv.compile_stats().compiles)
    assert len(set(compiles)) == 1
    assert swept(1) != swept(2)
    assert swept(1).structure() == swept(2).structure()
    assert optim.adam(0.1).structure() != optim.adam(0.1, b1=0.8).structure()


def test_one_trace_of_advance_serves_a_sweep(backend):
    grad = rv.ones(2)
    advance = rv.jit(optim.sgd(123.0).structure().advance)
    states = {rate: optim.sgd(rate).init(grad) for rate in (0.5, 0.25, 2.0)}
    advance(grad, states[0.5])
    before = rv.compile_stats()
    for rate, state in states.items():
        assert advance(grad, state)[0].tolist() == [-rate, -rate]
        assert advance(grad, optim.scale_learning_rate(state, 0.5))[0].tolist() == [-rate / 2] * 2
    after = rv.compile_stats()
    assert (after.traces, after.compiles) == (before.traces, before.compiles)


def test_update_uses_its_own_rate_with_the_moments_of_another():
    grad = rv.asarray(1.0)
    _, state = optim.sgd(1.0, 0.5).update(grad, optim.sgd(1.0, 0.5).init(grad))
    assert optim.sgd(0.5, 0.5).update(grad, state)[0].item() == -0.75
    decayed = optim.sgd(optim.linear_schedule(4.0, 0.0, 4), 0.5)
    assert optim.learning_rate(decayed.retune(state)).item() == 3.0


def test_a_traced_rate_can_be_swept_and_differentiated():
    def after_one_step(rate):
        optimizer, weight = optim.sgd(rate), rv.asarray(3.0)
        return optim.apply_updates(weight, optimizer.update(weight, optimizer.init(weight))[0])

    assert rv.vmap(after_one_step)(rv.asarray([0.5, 1.0])).tolist() == [1.5, 0.0]
    assert rv.grad(after_one_step)(rv.asarray(0.5)).item() == -3.0


def test_the_rate_can_be_read_scaled_and_set():
    schedule = optim.exponential_decay(1.0, 1, 0.5)
    optimizer = optim.chain(optim.scale_by_schedule(1.0), optim.masked(optim.sgd(schedule), True))
    grad = rv.asarray(1.0)
    changes = [lambda s: s, lambda s: optim.scale_learning_rate(s, 0.5), lambda s: s]
    changes += [lambda s: optim.set_learning_rate(s, 3.0), lambda s: s]
    state, read, used = optimizer.init(grad), [], []
    for change in changes:
        state = change(state)
        read.append(optim.learning_rate(state).item())
        update, state = optimizer.update(grad, state)
        used.append(-update.item())
    assert read == used == [1.0, 0.25, 0.125, 3.0, 1.5]
    assert optim.learning_rate(optim.scale(1.0).init(grad)) is None


def test_three_three_and_two_rows_are_one_batch_of_eight(backend):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(8, 3)).astype("f"), rng.normal(size=(8, 1)).astype("f")
    rate = optim.linear_schedule(0.1, 0.01, 4)
    inner = optim.chain(optim.clip_by_global_norm(0.5), optim.adamw(rate, weight_decay=0.1))

    def trained(optimizer, parts):
        update = rv.jit(lambda g, s, p, rows: optimizer.update(g, s, p, weight=rows))
        weights = np.ones((3, 1), "f")
        state = optimizer.init(weights)
        for rows in parts * 4:
            grad = 2 * x[rows].T @ (x[rows] @ weights - y[rows]) / len(x[rows])
            updates, state = update(grad, state, weights, len(x[rows]))
            weights = weights + np.asarray(updates)
        return weights, optim.learning_rate(state).item()

    whole, whole_rate = trained(inner, [slice(0, 8)])
    pieces, rate = trained(optim.MultiSteps(inner, 3), [slice(0, 3), slice(3, 6), slice(6, 8)])
    np.testing.assert_allclose(pieces, whole, rtol=1e-6)
    assert rate == whole_rate == 0.01


def test_accumulating_only_weightless_batches_gives_zero():
    optimizer = optim.MultiSteps(optim.sgd(1.0), 1)
    assert optimizer.update(rv.ones(1), optimizer.init(rv.ones(1)), weight=0)[0].tolist() == [0]


@pytest.mark.parametrize(
    ("grads", "wanted"),
    [([0.0, 0.0], [0.0, 0.0]), ([3e30, -4e30], [0.6, -0.8]), ([3e-30, 4e-30], [3e-30, 4e-30])],
)
def test_global_norm_clipping_at_the_edges(grads, wanted, backend):
    limit, grads = optim.clip_by_global_norm(1.0), rv.asarray(grads)
    for update in (limit.update, rv.jit(limit.update)):
        np.testing.assert_allclose(update(grads, limit.init(grads))[0], wanted, rtol=1e-6)


def test_the_gradient_of_a_norm_at_zero_is_zero(backend):
    assert rv.jit(rv.grad(optim.global_norm))(rv.zeros(2)).tolist() == [0, 0]


@pytest.mark.parametrize(
    "optimizer",
    [
        *(make(optim) for name, make in OPTIMIZERS.items() if name != "noisy_sgd"),
        optim.adam(0.1, eps=0.0),
        optim.rmsprop(0.1, eps=0.0),
        optim.adagrad(0.1, 0.0, 0.0),
    ],
    ids=lambda optimizer: "",
)
def test_zero_gradients_at_zero_give_zero_updates(optimizer):
    zeros = rv.tree.map(rv.zeros_like, params_of())
    state = optimizer.init(zeros)
    for _ in range(7):
        updates, state = optimizer.update(zeros, state, zeros)
        assert not any(np.any(update) for update in rv.tree.leaves(updates))


def test_a_steady_gradient_has_no_negative_variance():
    optimizer = optim.rmsprop(0.1, decay=0.3, centered=True)
    grads = rv.linspace(1.0, 100.0, 200)
    state = optimizer.init(grads)
    for _ in range(30):
        updates, state = optimizer.update(grads, state)
        assert np.isfinite(updates).all()


def test_a_nan_gradient_is_not_hidden():
    for make in OPTIMIZERS.values():
        optimizer, params = make(optim), params_of()
        grads, state = params | {"scale": rv.asarray(np.float32("nan"))}, optimizer.init(params)
        for _ in range(3):
            updates, state = optimizer.update(grads, state, params)
        assert np.isnan(updates["scale"])


# Fast decays, so that moments pass through the whole range of float32 in 150 steps.
FADING = {
    "sgd": optim.sgd(1e-6, 0.4, nesterov=True),
    "ema": optim.chain(optim.ema(0.4), optim.sgd(1e-6)),
    "adam": optim.adam(1e-6, 0.4, 0.4, nesterov=True),
    "adam defaults": optim.adam(1e-6),
    "adabelief": optim.adabelief(1e-6, 0.4, 0.4, eps_root=0.0),
    "yogi": optim.yogi(1e-6, 0.4, 0.4),
    "radam": optim.radam(1e-6, 0.4, 0.8),
    "lamb": optim.lamb(1e-6, 0.4, 0.4),
    "adagrad": optim.adagrad(1e-6, 0.0),
    "rmsprop": optim.rmsprop(1e-6, 0.4, centered=True, momentum=0.4),
    "weight decay": optim.adamw(0.5, 0.1, 0.1, eps=1e3, weight_decay=1.5),
}


@pytest.mark.parametrize("name", FADING)
def test_no_operation_gives_a_subnormal_as_gradients_vanish(name, monkeypatch):
    optimizer, subnormal = FADING[name], []
    construct = rv.Tensor.__init__

    def watch(self, spec, buffer, *rest):
        # Un-jitted, every intermediate value is a tensor.
        if spec.dtype == np.float32:
            size = np.abs(buffer)
            subnormal.extend(size[(size > 0) & (size < np.finfo("f").tiny)].ravel())
        watch.calls += 1
        construct(self, spec, buffer, *rest)

    watch.calls = 0
    with rv.use_backend("numpy"):
        first = rv.asarray(np.logspace(-37, 3, 41, dtype="f"))
        params, state = rv.ones(41), optimizer.init(first)
        monkeypatch.setattr(rv.Tensor, "__init__", watch)
        for step in range(150):
            updates, state = optimizer.update(first * (step == 0), state, params)
            params = optim.apply_updates(params, updates)
    assert watch.calls > 1000
    assert subnormal == []


@pytest.mark.parametrize("make", [optim.adam, optim.adamw, optim.rmsprop, optim.yogi, optim.radam])
def test_each_element_costs_one_root_and_one_division(make):
    optimizer = make(optim.cosine_decay_schedule(0.1, 10))

    def costly(leaves):
        params = [rv.ones(7)] * leaves
        graph = rv.make_graph(optimizer.advance)(params, optimizer.init(params), params)
        names = [equation.primitive.name for equation in graph.equations]
        return np.array([names.count(name) for name in ("sqrt", "div", "cos", "pow", "convert")])

    assert (costly(3) - costly(2)).tolist() == [1, 1, 0, 0, 0]


def test_any_object_with_init_and_update_can_be_chained():
    class Negate:
        def init(self, params):
            return {"calls": rv.asarray(0)}

        def update(self, grads, state, params):
            return -grads, {"calls": state["calls"] + 1}

    optimizer = optim.chain(Negate(), optim.sgd(1.0))
    assert rv.jit(optimizer.update)(rv.ones(1), optimizer.init(rv.ones(1)))[0].tolist() == [1.0]


def test_a_mask_may_name_frozen_parameters():
    optimizer, params = VARIANTS["masked"](optim), {"scale": rv.asarray(1.0)}
    assert optimizer.update(params, optimizer.init(params))[0]["scale"].item() == np.float32(-0.1)


def update_with(optimizer, grads, start=None, state=None):
    state = state or optimizer.init({"w": rv.ones(2)} if start is None else start)
    return optimizer.update(grads, state)


W = {"w": np.ones(2, "f")}
BAD = [
    (lambda: optim.adam("fast"), TypeError, "learning_rate must be a number"),
    (lambda: optim.adam(-0.1), ValueError, "learning_rate must be finite and at least 0"),
    (lambda: optim.adam(float("nan")), ValueError, "finite"),
    (lambda: optim.adam(0.1, b2=1.0), ValueError, "b2 .* below 1"),
    (lambda: optim.adam(0.1, mu_dtype=rv.int32), TypeError, "mu_dtype"),
    (lambda: optim.sgd(0.1, nesterov=True), ValueError, "needs momentum"),
    (lambda: optim.noisy_sgd(0.1, key=0.5), TypeError, "key must be"),
    (lambda: optim.chain(optim.adam), TypeError, "Call it"),
    (lambda: optim.MultiSteps(optim.sgd(0.1), 0), ValueError, "at least 1"),
    (lambda: optim.MultiSteps(optim.sgd(0.1), 2.5), TypeError, "an integer"),
    (lambda: optim.masked(optim.sgd(0.1), {"w": 1.0}), TypeError, "True or False"),
    (lambda: optim.masked(optim.sgd(0.1), {"v": True}).init(W), ValueError, "parameter w"),
    (lambda: optim.sgd(0.1).init({"w": np.ones(2, int)}), TypeError, "w is int64"),
    (lambda: update_with(optim.adamw(0.1), W), ValueError, "needs the parameters"),
    (lambda: update_with(optim.adam(0.1), {"v": W["w"]}), ValueError, "have: v, w"),
    (lambda: update_with(optim.adam(0.1), {"w": rv.ones((2, 1))}), ValueError, r"w .*\(2, 1\)"),
    (lambda: update_with(optim.adam(0.1), W, state=W), TypeError, "not an optimizer's state"),
    (lambda: optim.adam(0.1).update(W, optim.sgd(0.1).init(W)), ValueError, "another optimizer"),
    (lambda: optim.adam(0.1).update(W, optim.rmsprop(0.1).init(W)), ValueError, "another optim"),
    (lambda: optim.apply_updates(W, {"w": rv.ones(1)}), ValueError, r"\(2,\) and \(1,\)"),
    (lambda: optim.scale_learning_rate(optim.clip(1).init(W), 2), ValueError, "no learning rate"),
    (lambda: optim.set_learning_rate(optim.sgd(0.0).init(W), 2), ValueError, "rate is 0"),
    (lambda: optim.sgd(lambda count: rv.ones(2)).init(W), ValueError, "one number"),
    (lambda: optim.cosine_decay_schedule(0.1, 0), ValueError, "decay_steps must be above 0"),
    (lambda: optim.warmup_cosine_decay_schedule(0, 1, 10, 5), ValueError, "includes the warm-up"),
    (lambda: optim.join_schedules([1.0, 2.0], []), ValueError, "boundary between"),
    (lambda: optim.join_schedules([1.0, 2.0, 3.0], [5, 2]), ValueError, "not go down"),
    (lambda: optim.cosine_onecycle_schedule(10, 1.0, 30), ValueError, "from 0 to 1"),
    (lambda: optim.piecewise_interpolate_schedule("liner", 1.0), ValueError, "mean 'linear'"),
]


@pytest.mark.parametrize(("call", "kind", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_input_is_named(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, rv.Error)
