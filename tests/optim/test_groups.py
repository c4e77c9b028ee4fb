"""`multi_transform`, against Optax's."""

import pickle

import numpy as np
import optax
import pytest

import ranvier as rv
from ranvier import nn, optim, train

PARAMS = {
    "body": {"kernel": np.float32([[1, -2]]), "bias": np.float32([3])},
    "head": np.float32([4]),
}


def by_rank(params):
    return rv.tree.map(lambda leaf: "a" if leaf.ndim > 1 else "b", params)


def grouped(library, labels):
    clipped = library.chain(library.clip_by_global_norm(1.0), library.sgd(0.5, momentum=0.9))
    return library.multi_transform({"b": clipped, "a": library.adamw(0.1)}, labels)


@pytest.mark.parametrize(
    ("labels", "runner"), [({"body": "b", "head": "a"}, "native"), (by_rank, "xla"), ("a", "numpy")]
)
def test_each_group_moves_as_in_optax(labels, runner):
    ends = []
    for library in (optim, optax):
        optimizer, params = grouped(library, labels), PARAMS
        state = optimizer.init(params)
        update = rv.jit(optimizer.update, backend=runner) if library is optim else optimizer.update
        for _ in range(3):
            updates, state = update(params, state, params)
            params = library.apply_updates(params, updates)
        ends.append(params)
    rv.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), *ends)
    assert pickle.loads(pickle.dumps(grouped(optim, labels))) == grouped(optim, labels)


def test_a_trainer_gives_each_layer_its_rate():
    model, x = (
        nn.Input("x") >> nn.Dense(2, name="body") >> nn.Dense(1, name="head"),
        np.ones((1, 2)),
    )
    rates = {"fast": optim.sgd(0.1), "still": optim.sgd(0.0)}
    optimizer = optim.multi_transform(rates, {"body": "still", "head": "fast"})
    state = train.trainer(model, "mean_squared_error", optimizer).run([(x, [9.0])], progress=False)
    assert state.learning_rate == 0.1
    assert [bool(state.weights.params[name]["bias"].any()) for name in model.layers] == [
        False,
        True,
    ]


def test_every_parameter_needs_a_known_label():
    with pytest.raises(rv.Error, match=r"Unknown label 'c'.*a, b"):
        grouped(optim, {"body": "a", "head": "c"})
    with pytest.raises(rv.Error, match="nothing of the parameter head"):
        grouped(optim, {"body": "a"}).init(PARAMS)
