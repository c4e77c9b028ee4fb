"""Equal source gives equal models, whatever came before; and caches are never stale or leaky."""

import functools
import gc
import json
import os
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn

X = nn.Input("x")
ROWS = np.ones((2, 3), np.float32)

SCRIPT = """
import hashlib, json, sys
import numpy as np
import ranvier as rv
from ranvier import nn

class Gate(nn.Layer):
    tags: frozenset
    def apply(self, scope, x):
        return x * scope.param("gain", x.shape[-1:], "normal")

for width in range(1, int(sys.argv[1])):
    (nn.Input("x") >> nn.Dense(width) >> nn.Dropout(0.5)).init(np.zeros((1, 2)))
scale = 2.0
model = nn.Input("x") >> nn.Bidirectional(nn.GRU(3)) >> nn.Dropout(0.5)
model = model >> nn.Lambda(lambda x: x * scale * ("a" in {"a", "b", "c"}))
model = model >> Gate(frozenset("abcdef")) >> nn.Dense(2)
x = np.linspace(-1, 1, 24).reshape(2, 3, 4)
init, apply = model.build("train")
weights = init(x, seed=3)
output, _ = rv.jit(apply)(weights, x, rv.random.key(1))
bits = b"".join(np.asarray(leaf).tobytes() for leaf in rv.tree.leaves((weights, output)))
identity = [list(model.layers), model.fingerprint, hashlib.sha256(bits).hexdigest()]
print(json.dumps([identity, rv.compile_stats().compiles]))
"""


def test_fresh_processes_agree_and_the_second_compiles_nothing(tmp_path):
    def run(hash_seed, history):
        settings = {"PYTHONHASHSEED": hash_seed, "RANVIER_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", SCRIPT, history]
        settings["RANVIER_BACKEND"] = "native"
        return json.loads(subprocess.check_output(command, env=os.environ | settings))

    (first, compiles), (second, recompiles) = run("1", "6"), run("2", "0")
    assert first == second
    assert compiles > 0 and recompiles == 0


def kernel(model, name, seed=0):
    return np.asarray(model.init(ROWS, seed).params[name]["kernel"]).tobytes()


def test_initial_bits_depend_on_the_seed_and_the_path_alone(backend):
    model = X >> nn.Dense(3) >> nn.Dense(3, name="head")
    with rv.use_backend("numpy"):
        expected = kernel(X >> nn.Dense(3, "relu", name="head"), "head")
    assert kernel(model, "head") == kernel(model, "head", rv.random.key(0)) == expected
    assert len({kernel(model, name, seed) for name in model.layers for seed in (0, 1)}) == 4


@pytest.mark.parametrize("name", sorted(nn.initializers.BY_NAME.keys() - {"full"}))
def test_init_gives_the_bits_of_the_initializer_however_it_is_run(name):
    model = X >> nn.Dense(4, kernel_initializer=name)
    by_hand = X >> nn.Dense(4, kernel_initializer=lambda *args: nn.initializers.get(name)(*args))
    assert kernel(model, "dense_0") == kernel(by_hand, "dense_0")


def test_a_tensor_has_the_same_bits_in_a_model_large_enough_to_compile_for():
    small, large = (X >> nn.Block([nn.Dense(3) for _ in range(depth)]) for depth in (2, 200))
    assert kernel(small, "dense_1") == kernel(large, "dense_1")


def scaled(factor):
    return X >> nn.Lambda(lambda x: x * factor)


def test_every_difference_changes_the_fingerprint():
    dense, y = nn.Dense(3), nn.Input("y")
    models = [
        X >> nn.Dense(3),
        X >> nn.Dense(4),
        y >> nn.Dense(3),
        X >> nn.Dense(3, "relu"),
        X >> nn.Dense(3, name="a"),
        X >> nn.Dense(3, kernel_initializer=nn.initializers.normal(0.1)),
        X >> nn.Dense(3, kernel_initializer=nn.initializers.normal(0.2)),
        X >> dense >> dense,
        X >> dense >> dense.copy(),
        nn.Subtract()(X, y),
        nn.Subtract()(y, X),
        X >> nn.Normalize(0, [1, 2]),
        X >> nn.Normalize(0, [1, 3]),
        X >> nn.Lambda(lambda x: x + 1),
        X >> nn.Lambda(lambda x: x + 2),
        X >> nn.Lambda(lambda x: rv.sin(x)),
        X >> nn.Lambda(lambda x: rv.cos(x)),
        X >> nn.Lambda(rv.sin),
        X >> nn.Lambda(rv.cos),
        X >> nn.Lambda(rv.split),
        X >> nn.Lambda(rv.random.split),
        nn.Lambda(nn.losses.mean_absolute_error)(X, y),
        nn.Lambda(nn.metrics.mean_absolute_error)(X, y),
        X >> nn.Lambda(rv.vmap(rv.cos)),
        X >> nn.Lambda(functools.wraps(rv.cos)(lambda x: -rv.cos(x))),
        *map(scaled, (2, 3, np.ones(3), np.zeros(3))),
    ]
    assert len({model.fingerprint for model in models}) == len(models)
    assert scaled(2).fingerprint == scaled(2).fingerprint
    assert (X >> nn.Dense(np.int64(3))).fingerprint == models[0].fingerprint


def test_the_fingerprint_follows_the_globals_that_a_function_reads_and_no_others():
    def fingerprint(**variables):
        return (X >> nn.Lambda(eval("lambda x: x.T * scale", variables))).fingerprint

    assert fingerprint(scale=2, T=1) == fingerprint(scale=2, T=5) != fingerprint(scale=3, T=1)


def test_an_equal_model_built_anew_traces_nothing(backend):
    def use(seed):
        model = X >> nn.Dense(5, "relu") >> nn.Dropout(0.1) >> nn.Dense(2)
        model.predict(model.init(ROWS, seed), ROWS)
        return model

    first = use(0)
    before = rv.compile_stats()
    assert {use(seed) for seed in range(1, 40)} == {first}
    assert rv.compile_stats() == before


def test_models_that_differ_only_in_hidden_state_are_never_confused():
    class Settings:
        _factor = 2

    for Settings._factor in (2, 3):
        model = X >> nn.Lambda(lambda x: x * Settings._factor)
        assert model.predict(model.init(ROWS), ROWS)[0, 0] == Settings._factor


@pytest.mark.parametrize("make", [scaled, lambda data: nn.Add()(X, nn.Constant(data))])
def test_no_cache_keeps_a_models_data_alive(make):
    data = rv.ones(3)
    model = make(data)
    weights = model.init(ROWS)
    model.predict(weights, ROWS)
    held = [data, weights, *model.layers.values()]
    references = [weakref.ref(value) for value in held]
    del data, model, weights, held
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


def test_a_model_of_5000_layers_needs_no_recursion():
    block = nn.Bias() >> nn.Activation("relu")
    for _ in range(2499):
        block = block >> nn.Bias() >> nn.Activation("relu")
    model = X >> block
    weights = model.init(ROWS)
    assert len(weights.params) == 2500
    assert "activation_2499" in repr(model) and "activation_2499" in model.to_mermaid()
    assert model.summary(ROWS).params == 7500
    assert pickle.loads(pickle.dumps(model)) == model
    assert len(model.upto("bias_2000").layers) == 4001


def test_weights_drawn_again_are_equal_but_share_no_memory():
    model = X >> nn.Dense(3)
    expected = kernel(model, "dense_0")
    memory = model.init(ROWS).params["dense_0"]["kernel"]._host_array()
    assert not np.shares_memory(memory, model.init(ROWS).params["dense_0"]["kernel"]._host_array())
    assert kernel(model, "dense_0") == expected != kernel(model, "dense_0", seed=1)


def test_a_model_unpickled_in_a_fresh_process_keeps_its_fingerprint():
    model = X >> nn.Dense(3, "relu") >> nn.Dropout(0.5)
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).fingerprint)"
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(model))
    assert output.decode().strip() == model.fingerprint
