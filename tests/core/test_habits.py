"""A name from another library leads to ours, and is no name itself."""

import importlib
import re

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train
from ranvier.core.habits import HABITS

X, MODEL = rv.ones((2, 2)), nn.Input("x") >> nn.Dense(1)
OBJECTS = {"Tensor": X, "Model": MODEL, "Transform": optim.sgd(1.0)}
ROOTS = {"rv": rv, "nn": nn, "optim": optim, "data": data, "train": train, "np": np}
ROOTS |= {"x": X, "model": MODEL, "optimizer": optim.sgd(1.0), "weights": nn.Weights}


@pytest.mark.parametrize("owner", [n for n in HABITS if n != "keywords" and "(" not in n])
def test_every_habit_is_absent_and_all_that_its_advice_names_exists(owner):
    holder = OBJECTS[owner] if owner in OBJECTS else importlib.import_module(owner)
    for name in " ".join(HABITS[owner]).split():
        assert not hasattr(holder, name) and not hasattr(type(holder), name)
        assert name not in dir(holder)
        with pytest.raises(AttributeError, match=f"'{name}'. Use ") as caught:
            getattr(holder, name)
        assert isinstance(caught.value, rv.Error)
        advice = str(caught.value).partition(". Use ")[2]
        for root, path in re.findall(rf"(?<![\w.])({'|'.join(ROOTS)})((?:\.\w+)+)", advice):
            eval(root + path, ROOTS)
        for activation in re.findall(r"Activation\('(\w+)'", advice):
            nn.Activation(activation)


@pytest.mark.parametrize(
    ("mistake", "kind", "advice"),
    [
        (lambda: rv.softmax, AttributeError, "nn.activations.softmax"),
        (lambda: rv.jacfwd, AttributeError, "mode='forward'"),
        (lambda: rv.linalg.norm, AttributeError, "vector_norm"),
        (lambda: X.transpose(), AttributeError, "permute_dims"),
        (lambda: rv.jit(lambda x: x.numpy())(X), AttributeError, "np.asarray"),
        (lambda: MODEL.fit(X, X), AttributeError, "train.trainer"),
        (lambda: rv.nothing, AttributeError, "'nothing'$"),
        (lambda: rv.jit(abs, static_argnums=0), TypeError, "Use static="),
        (lambda: rv.vmap(abs, in_dims=0), TypeError, "Use in_axes="),
        (lambda: optim.adam(lr=0.1), TypeError, "adam has no option lr=. Use learning_rate="),
        (lambda: optim.adam(0.1, epsilon=0), TypeError, "Use eps="),
        (lambda: optim.adam(0.1, nothing=0), TypeError, "unexpected keyword"),
        (lambda: nn.Conv(out_channels=1, kernel_size=1), TypeError, "Use filters="),
        (lambda: nn.LayerNorm(eps=0.1), TypeError, "Use epsilon="),
        (lambda: data.batches(X, batch_size=1), TypeError, "Use size="),
        (lambda: train.trainer(MODEL, "huber", lr=1), TypeError, "lr=. Use the optimizer's"),
        (lambda: train.evaluator(MODEL).run([], batch_size=1), TypeError, "Use data.batches"),
        (lambda: train.evaluator(MODEL).run([], verbose=0), TypeError, "Use progress="),
        (lambda: X.sum(dim=0), TypeError, "Use axis="),
    ],
)
def test_an_error_gives_our_spelling(mistake, kind, advice):
    with pytest.raises(kind, match=advice):
        mistake()


def test_numpy_still_finds_its_way_without_the_methods():
    assert np.transpose(X).shape == np.clip(X, 0, 1).shape == np.round(X).shape == (2, 2)


def test_no_hook_slows_the_reading_of_attributes():
    assert not any(hasattr(type(each), "__getattr__") for each in OBJECTS.values())
