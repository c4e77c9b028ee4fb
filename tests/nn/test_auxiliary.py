"""Losses that layers add, against the same sums worked out in NumPy."""

import functools

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(5, 4, 2)).astype(np.float32), np.zeros((5, 1), np.float32)
LENGTHS = [4, 1, 2, 3, 2]
MASK = np.arange(4) < np.array(LENGTHS)[:, None]
RAGGED = [row[:length] for row, length in zip(X, LENGTHS, strict=True)]
BY_ROW, BY_STEP = np.float32([1, 0, 2, 0.5, 3]), RNG.uniform(size=(5, 4)).astype(np.float32)


class Adding(nn.Layer):
    loss: object = rv.square

    def apply(self, scope, x):
        scope.add_loss(self.loss(x * scope.param("gain", (), "ones")))
        return x


class Holding(nn.Layer):
    def apply(self, scope, x):
        return scope.apply("inner", Adding(lambda x: (x * x).mean(-1)), x)


class Aware(nn.Layer):
    def apply(self, scope, x):
        scope.mask_of(x)
        scope.add_loss(x * x)
        return x


def pooled(layer):
    return nn.Input("x") >> layer >> nn.GlobalAvgPool() >> nn.Dense(1)


def measured(model, *source):
    with rv.use_backend("numpy"):
        weights = model.init(source[0])
        loop = train.evaluator(model, "mean_squared_error")
        return loop.run(data.batches(source, 3), weights, progress=False).metrics


def mean_square(weights):
    return np.average((X**2).mean(-1), weights=np.broadcast_to(weights, (5, 4)))


@pytest.mark.parametrize("layer", [Adding(), Holding(), Aware()], ids=repr)
def test_padding_and_weights_count_over_uneven_batches(layer):
    figures = measured(pooled(layer), RAGGED, Y, BY_ROW)
    assert figures["auxiliary_loss"] == pytest.approx(mean_square(MASK * BY_ROW[:, None]))
    plain = measured(pooled(nn.Activation("linear")), RAGGED, Y, BY_ROW)
    assert figures["loss"] == pytest.approx(plain["loss"] + figures["auxiliary_loss"])


def test_a_given_mask_hides_even_nan():
    model = nn.Block([Adding(), nn.GlobalAvgPool(), nn.Dense(1)])(nn.Input("x"), mask=nn.Input("m"))
    figures = measured(model, {"x": np.where(MASK[..., None], X, np.nan), "m": MASK}, Y)
    assert figures["auxiliary_loss"] == pytest.approx(mean_square(MASK))


def test_weights_by_step_and_by_output():
    steps = nn.Input("x") >> Adding()
    assert measured(steps, X, X, BY_STEP)["auxiliary_loss"] == pytest.approx(mean_square(BY_STEP))
    ragged = [row[:length] for row, length in zip(BY_STEP, LENGTHS, strict=True)]
    found = measured(steps, RAGGED, RAGGED, ragged)["auxiliary_loss"]
    assert found == pytest.approx(mean_square(BY_STEP * MASK))
    rows = nn.Input("x") >> Adding(lambda x: (x * x).mean((1, 2)))
    found = measured(rows, X, X, BY_STEP)["auxiliary_loss"]
    assert found == pytest.approx(mean_square(BY_STEP.mean(1, keepdims=True)))
    both = nn.outputs({"a": steps, "b": steps})
    found = measured(both, X, {"a": X, "b": X}, {"a": BY_ROW})["auxiliary_loss"]
    assert found == pytest.approx(mean_square(BY_ROW[:, None] + 1))


def test_a_trainer_steps_down_their_gradient(backend):
    x = np.where(BY_ROW[:, None, None] > 0, X, np.nan)
    loop = train.trainer(pooled(Adding(name="a")), "mean_squared_error", optim.sgd(0.1))
    state = loop.run([(x, Y, BY_ROW)], progress=False)
    wanted = 1 - 0.1 * 2 * mean_square(BY_ROW[:, None])
    assert state.weights.params["a"]["gain"].item() == pytest.approx(wanted)


class Penalised(nn.Layer):
    def apply(self, scope, x):
        gain = scope.param("gain", (2,), "ones")
        scope.add_loss(gain.sum())
        return x * gain


def test_a_penalty_on_weights_is_added_whole():
    model = pooled(Penalised() >> Penalised())
    assert measured(model, RAGGED, Y, BY_ROW)["auxiliary_loss"] == 4
    init, apply = model.build("train", auxiliary_loss=True)
    assert apply(init(X), X, rv.random.key(0))[2].item() == 4


def test_a_step_of_ones_own_cannot_lose_a_penalty():
    init, apply = pooled(Penalised()).build("train")
    weights, key = init(X), rv.random.key(0)

    def loss(params):
        return apply(weights.merge(params=params), X, key)[0].sum()

    assert rv.isfinite(loss(weights.params))
    whole = pooled(Penalised()).build("train", auxiliary_loss=True)[1]
    assert rv.jit(loss)(weights.params) == rv.jit(lambda w: whole(w, X, key)[0].sum())(weights)
    for grad in (rv.jit(rv.grad(loss)), rv.grad(rv.jit(loss)), rv.grad(rv.remat(loss))):
        with pytest.raises(rv.Error, match="auxiliary_loss=True"):
            grad(weights.params)
    # A teacher's pass has no gradient to lose anything from.
    slope = rv.grad(lambda scale: scale * rv.stop_gradient(loss(weights.params)))(1.0)
    assert slope == loss(weights.params)


class Counting(nn.Layer):
    def apply(self, scope, x):
        kept = scope.counted(x)
        scope.add_loss(rv.max(x if kept is None else rv.where(kept[..., None], x, -rv.inf)))
        return x


def test_a_statistic_of_the_batch_is_the_layers_to_get_right():
    found = measured(pooled(Counting()), RAGGED[:3], Y[:3], BY_ROW[:3])["auxiliary_loss"]
    assert found == pytest.approx(max(RAGGED[0].max(), RAGGED[2].max()))


@pytest.mark.parametrize(
    ("loss", "source", "message"),
    [
        (rv.mean, (X, Y, BY_ROW), "values for each example"),
        (rv.mean, (RAGGED, Y), "mixes masked positions"),
        (lambda x: x.sum(1), (RAGGED, Y), "mixes masked positions"),
        (lambda x: x[0], (X, Y), "not shape"),
    ],
)
def test_a_loss_that_cannot_honour_them_is_refused(loss, source, message):
    with pytest.raises(rv.Error, match=message):
        measured(pooled(Adding(loss)), *source)


class Averaging(nn.Layer):
    def apply(self, scope, x):
        kept, squares = scope.counted(x), (x * scope.param("gain", (), "ones")) ** 2
        kept = (
            rv.ones(x.shape[:2])
            if kept is None
            else kept.reshape((len(x), -1)) * rv.ones(x.shape[:2])
        )
        scope.add_loss((squares.sum(-1) * kept).sum() / rv.maximum(kept.sum(), 1))
        return x


FIRST, LABELS = nn.Input("x") >> Adding(), np.array([0, 0, 0, 1, 1])
TWO = nn.outputs({name: FIRST >> nn.GlobalAvgPool() >> nn.Dense(1) for name in "ab"})
PENALISED = nn.outputs(dict.fromkeys("ab", pooled(Penalised())))
SQUARED = "mean_squared_error"
BY_CLASS = functools.partial(nn.losses.categorical_cross_entropy, class_weight={0: 9.0})
ACCUMULATED = {
    "lengths": (pooled(Adding()), SQUARED, (RAGGED, Y)),
    "lengths and weights": (pooled(Holding() >> Aware()), SQUARED, (RAGGED, Y, BY_ROW)),
    "steps, then rows": (pooled(Adding()) >> Adding(), SQUARED, (RAGGED, Y)),
    "class weights": (pooled(Adding()) >> nn.Dense(2, "softmax"), BY_CLASS, (X, LABELS)),
    "a scalar mean": (
        pooled(Adding(lambda x: (x * x).mean())) >> nn.Dense(2, "softmax"),
        BY_CLASS,
        (X, LABELS),
    ),
    "a mean of what counts": (pooled(Averaging()), SQUARED, (RAGGED, Y, BY_ROW)),
    "weights by output": (TWO, SQUARED, (X, {"a": Y, "b": Y + 1}, {"a": BY_ROW})),
    "a penalty and no example": (PENALISED, SQUARED, (X, {"a": Y, "b": Y}, {"a": BY_ROW * 0})),
}


@pytest.mark.parametrize("case", ACCUMULATED)
def test_accumulated_batches_equal_a_large_one(case, tmp_path):
    model, loss, source = ACCUMULATED[case]
    loop, batches = (
        train.trainer(model, loss, optim.MultiSteps(optim.sgd(0.1), 3)),
        data.batches(source, 2),
    )
    with rv.use_backend("numpy"):
        whole = train.trainer(model, loss, optim.sgd(0.1)).run(
            data.batches(source, 5), progress=False
        )
        halted = loop.on("iteration_completed", train.State.halt, once=1).run(
            batches, progress=False
        )
        train.save_state(tmp_path / "state", halted)
        parts = loop.from_state(train.load_state(tmp_path / "state")).run(batches, progress=False)
    for a, b in zip(*(rv.tree.leaves(s.weights) for s in (whole, parts)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)


def test_like_layers_share_one_copy_of_the_gradients():
    model = pooled(Adding() >> Penalised() >> Adding() >> Adding())
    loop = train.trainer(model, SQUARED, optim.MultiSteps(optim.sgd(0.1), 3))
    state = loop.run(data.batches((RAGGED, Y), 2), progress=False)
    assert len(state.carry["optimizer"]["memory"]["sum"]) == 2
    wanted = train.trainer(model, SQUARED, optim.sgd(0.1))
    with rv.use_backend("numpy"):
        whole = wanted.run(data.batches((RAGGED, Y), 5), progress=False)
    for a, b in zip(*(rv.tree.leaves(s.weights) for s in (whole, state)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)


def test_sequences_of_one_length_by_chance_are_gathered_apart():
    sides = [nn.Input(name) >> Adding(name=f"of_{name}") >> nn.GlobalAvgPool() for name in "ab"]
    batches = [({"a": X[:1], "b": X[:1]}, Y[:1]), ({"a": X[1:2], "b": X[1:2, :1]}, Y[:1])]
    model = nn.Add()(*sides) >> nn.Dense(1, kernel_initializer="zeros")
    loop = train.trainer(model, SQUARED, optim.MultiSteps(optim.sgd(0.1), 2))
    with rv.use_backend("numpy"):
        gain = loop.run(batches, progress=False).weights.params["of_b"]["gain"]
    assert gain.item() == pytest.approx(1 - 0.2 * np.mean(np.r_[X[0], X[1, :1]] ** 2))


def test_they_need_multi_steps_on_the_outside():
    optimizer = optim.chain(optim.clip(1.0), optim.MultiSteps(optim.sgd(0.1), 2))
    with pytest.raises(rv.Error, match="Put the rest inside it"):
        train.trainer(pooled(Adding()), SQUARED, optimizer).run([(X, Y)] * 2, progress=False)
