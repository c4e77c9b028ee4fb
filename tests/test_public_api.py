"""What outside programs rely on: the public names, their arguments, defaults and meanings.

Each package's own tests go deeper. These use nothing but the public names.
"""

import dataclasses
import importlib
import inspect
import json
import os
import pickle
import re
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest

import ranvier as rv
from ranvier import bench, data, nn, optim, train
from scripts import build_reference

X = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int64)
BATCHES = data.batches((X, Y), 4, shuffle=True)
MODEL = nn.Input("x") >> nn.Dense(4, activation="sigmoid") >> nn.Dense(2, activation="softmax")
TRAINER = train.trainer(MODEL, "categorical_cross_entropy", optim.rmsprop(1e-3), seed=0)
KEY = rv.random.key(0)

# Each of these may gain optional parameters, after those shown.
SIGNATURES = """
rv.Spec(shape, dtype)
rv.random.key(seed)
rv.random.split(key, n=2)
rv.random.fold_in(key, i)
rv.random.bits(key, shape=())
rv.random.uniform(key, shape=())
rv.random.normal(key, shape=())
rv.jit(fn, static=(), backend=None)
rv.grad(fn, argnums=0, has_aux=False)
rv.value_and_grad(fn, argnums=0, has_aux=False)
rv.vmap(fn, in_axes=0)
rv.cond(pred, if_true, if_false, *operands)
rv.while_loop(test, body, carry)
rv.scan(body, carry, xs=None)
rv.make_graph(fn)
rv.set_backend(name)
rv.use_backend(name)
rv.save(path, tree)
rv.load(path)
nn.Input(name, shape=None)
nn.Residual(block)
nn.Dense(units, activation=None)
nn.Activation(activation)
nn.Lambda(fn)
nn.Conv(filters, kernel_size, *, strides=1, padding="valid", activation=None, use_bias=True)
nn.MaxPool(size)
nn.GlobalAvgPool()
nn.Flatten()
nn.Dropout(rate)
nn.Embedding(count, width)
nn.LayerNorm(epsilon=1e-5)
nn.BatchNorm(momentum=0.9, epsilon=1e-5)
nn.LSTM(units, return_sequences=False)
nn.MultiHeadAttention(heads, *, causal=False)
nn.Scope.param(self, name, shape, init)
nn.Scope.buffer(self, name, shape, init)
nn.Scope.update(self, name, value)
nn.Model.init(self, example, seed=0, dtype=rv.float32)
nn.Model.predict(self, weights, x, batch_size=None)
nn.Model.build(self, mode="inference", debug=False)
nn.Model.upto(self, name)
nn.Model.summary(self, example)
nn.Weights.merge(self, *, params=None, buffers=None)
nn.save(path, model, weights)
nn.load(path, custom=())
nn.losses.mean_squared_error(y_true, y_pred, reduction="mean", *, sample_weight=None)
nn.losses.binary_cross_entropy(y_true, y_pred, reduction="mean", *, from_logits=False)
nn.losses.categorical_cross_entropy(y_true, y_pred, reduction="mean", *, from_logits=False)
optim.Transform.init(self, params)
optim.Transform.update(self, grads, state, params=None)
optim.apply_updates(params, updates)
data.batches(source, size, shuffle=False, seed=0, drop_last=False)
data.Batches.map(self, fn)
data.image_folder(path, size)
train.trainer(model, loss, optimizer, seed=0, dtype=rv.float32)
train.evaluator(model, loss=None)
train.Loop(step, init, seed=0)
train.Loop.metric(self, metric, name=None)
train.Loop.on(self, event, handler, every=1)
train.Loop.validate(self, batches)
train.Loop.early_stop(self, monitor, patience=3, restore_best=False, *, mode=None)
train.Loop.reduce_lr_on_plateau(self, monitor, factor=0.1, patience=10, *, mode=None)
train.Loop.from_state(self, state)
train.Loop.checkpoint(self, folder, every=None, keep=3, best=None, *, mode=None)
train.Loop.run(self, batches, weights=None, *, epochs=1, iterations=None, resume=False)
train.Loop.run(self, batches, *, overwrite=False, progress=True)
train.Loop.stream(self, batches, weights=None, *, epochs=1, iterations=None, resume=False)
train.save_state(path, state)
train.load_state(path)
bench.compare(functions, warmup=2.0, time=5.0)
export.to_onnx(path, model, weights, example)
""".strip().splitlines()


def run(loop, batches=BATCHES, *args, **options):
    return loop.run(batches, *args, progress=False, **options)


def same_bits(first, second):
    pairs = zip(rv.tree.leaves(first), rv.tree.leaves(second), strict=True)
    return all(np.array_equal(a, b) for a, b in pairs)


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_no_public_name_is_removed_and_each_new_one_is_recorded():
    recorded = set(build_reference.NAMES.read_text(encoding="utf-8").split())
    present = set(build_reference.public_names())
    assert recorded - present == set(), "Users' programs rely on these."
    assert present - recorded == set(), "Make these private, or run scripts/build_reference.py."


@pytest.mark.parametrize("line", SIGNATURES, ids=lambda line: line.partition("(")[0])
def test_a_signature_is_kept(line):
    name, parameters = re.fullmatch(r"([\w.]+)\((.*)\)", line).groups()
    wanted = inspect.signature(eval(f"lambda {parameters}: None")).parameters
    actual = inspect.signature(build_reference.public_names()[name]).parameters
    for place, parameter in enumerate(wanted.values()):
        found = actual[parameter.name]
        assert found.default == parameter.default
        if parameter.kind is not parameter.KEYWORD_ONLY:
            assert (found.kind, list(actual).index(found.name)) == (parameter.kind, place)
    further = [found for found in actual.values() if found.name not in wanted]
    assert [found.name for found in further if found.default is found.empty] == []


def test_every_layer_takes_a_name():
    classes = [x for x in build_reference.contents(nn).values() if inspect.isclass(x)]
    layers = [cls for cls in classes if issubclass(cls, nn.Layer)]
    assert len(layers) > 40
    assert [cls for cls in layers if "name" not in inspect.signature(cls).parameters] == []


def test_the_upper_layers_load_on_first_use_and_the_environment_sets_the_backend():
    program = """
import sys
import ranvier as rv
for name in ("nn", "optim", "data", "train"):
    assert f"ranvier.{name}" not in sys.modules
assert not {"jax", "llvmlite"} & set(sys.modules)
print(rv.train.__name__, rv.zeros(1).device)
rv.set_backend("native")
print(rv.zeros(1).device)
"""
    printed = python("-c", program, RANVIER_BACKEND="numpy")
    assert printed.split() == ["ranvier.train", "numpy", "native"]


@pytest.mark.parametrize("prefix", dict(build_reference.namespaces()))
def test_each_namespace_is_also_a_module_path(prefix):
    module = dict(build_reference.namespaces())[prefix]
    assert importlib.import_module(f"ranvier.{prefix}".replace("ranvier.rv", "ranvier")) is module


def test_dtypes():
    assert rv.asarray([1.0]).dtype == rv.float32
    assert rv.asarray([1]).dtype == rv.int64
    assert rv.asarray(np.zeros(1, np.float64)).dtype == rv.float64
    assert (rv.asarray([1]) * rv.ones(1, dtype=rv.bfloat16)).dtype == rv.bfloat16
    assert rv.jit(lambda x, scalar: x * scalar)(rv.ones((), dtype=rv.float64), 0.1).item() == 0.1
    assert rv.zeros(1).__array_namespace__(api_version="2024.12") is rv


def test_a_tensor_is_immutable_and_travels():
    first = second = rv.zeros(2)
    second += 1
    with pytest.raises(TypeError):
        first[0] = 1
    assert first.at[0].set(3).at[1].add(4).tolist() == [3, 4]
    assert first.tolist() == [0, 0]
    for copy in (np.asarray(second), np.from_dlpack(second), pickle.loads(pickle.dumps(second))):
        assert copy.tolist() == [1, 1]


def test_trees():
    @rv.tree.register_dataclass
    @dataclasses.dataclass
    class Pair:
        left: object
        right: object

    leaves, structure = rv.tree.flatten({"a": (1, [2]), "b": Pair(3, 4)})
    doubled = rv.tree.map(lambda x: 2 * x, rv.tree.unflatten(structure, leaves))
    assert doubled == {"a": (2, [4]), "b": Pair(6, 8)}


@pytest.mark.parametrize(("name", "dtype"), [("bits", np.uint32), ("uniform", np.float32)])
def test_random_numbers_equal_jaxs(name, dtype):
    theirs = getattr(jax.random, name)(jax.random.key(7), (2, 3), dtype)
    assert np.array_equal(getattr(rv.random, name)(rv.random.key(7), (2, 3)), theirs)


def cube(x):
    return x * x * x


TWO = np.float32(2)
TRANSFORMS = {
    "grad": lambda m: m.grad(lambda a, b: (a * cube(b), a), argnums=1, has_aux=True)(TWO, TWO),
    "value_and_grad": lambda m: m.value_and_grad(lambda x: (cube(x), x), has_aux=True)(TWO),
    "jvp": lambda m: m.jvp(cube, (TWO,), (TWO,)),
    "vjp": lambda m: m.vjp(cube, TWO)[1](TWO),
    "jacobian": lambda m: m.jacobian(cube)(X[0]),
    "hessian": lambda m: m.hessian(lambda x: cube(x).sum())(X[0]),
    "vmap": lambda m: m.vmap(lambda a, b: a * b, in_axes=(1, None))(X, X[:, 0]),
    "remat": lambda m: m.grad(m.remat(cube))(TWO),
    "stop_gradient": lambda m: m.grad(lambda x: x * lax(m).stop_gradient(x))(TWO),
    "cond": lambda m: lax(m).cond(np.False_, lambda a, b: a, lambda a, b: a * b, TWO, TWO),
    "while_loop": lambda m: lax(m).while_loop(lambda x: x < 100, cube, TWO),
    "scan": lambda m: lax(m).scan(lambda total, x: (total + x, total), X[0], X),
}


def lax(module):
    return getattr(module, "lax", module)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_has_jaxs_arguments_and_results(name):
    ours, theirs = TRANSFORMS[name](rv), TRANSFORMS[name](jax)
    rv.tree.map(partial(np.testing.assert_allclose, rtol=1e-6), ours, theirs)


def test_looking_at_a_compiled_function():
    spec = rv.Spec((3,), rv.float32)
    graph = rv.make_graph(cube)(spec)
    assert "mul" in str(graph)
    assert re.fullmatch("[0-9a-f]+", graph.fingerprint)
    before = rv.compile_stats()
    assert "mul" in rv.jit(cube).explain(spec)
    after = rv.compile_stats()
    assert after.traces == before.traces + 1
    assert after.compiles + after.disk_hits - before.compiles - before.disk_hits in (0, 1)


@pytest.mark.parametrize(
    ("mistake", "built_in"),
    [
        (lambda: rv.ones(2) + rv.ones(3), ValueError),
        (lambda: rv.asarray("text"), TypeError),
        (lambda: rv.ones(2)[2], IndexError),
        (lambda: rv.load("no-such-file.safetensors"), FileNotFoundError),
        (lambda: MODEL.init(X).freeze("dense"), ValueError),
        (lambda: MODEL.init(X).merge(params={"dense_0": {"bias": np.ones(9)}}), ValueError),
        (lambda: (MODEL >> nn.Dense(2, name="a") >> nn.Dense(2, name="a")).init(X), ValueError),
        (lambda: run(TRAINER.early_stop("no_such_figure")), ValueError),
        (lambda: run(TRAINER.metric(lambda t, p: p.mean(), "own").early_stop("own")), ValueError),
    ],
)
def test_an_error_is_ranviers_and_pythons(mistake, built_in):
    with pytest.raises(built_in) as caught:
        mistake()
    assert isinstance(caught.value, rv.Error)


def test_models_have_no_arithmetic():
    with pytest.raises(TypeError):
        MODEL + MODEL


def test_the_paths_and_layouts_of_weights():
    stack = nn.Conv(5, 3, padding="same") >> nn.BatchNorm() >> nn.MaxPool(2) >> nn.GlobalAvgPool()
    model = nn.Input("x") >> stack >> nn.LayerNorm() >> nn.Dense(2)
    weights = model.init(rv.Spec((1, 4, 4, 7), rv.float32))
    assert rv.tree.map(lambda tensor: tensor.shape, weights.params) == {
        "conv_0": {"kernel": (3, 3, 7, 5), "bias": (5,)},
        "batch_norm_0": {"scale": (5,), "bias": (5,)},
        "layer_norm_0": {"scale": (5,), "bias": (5,)},
        "dense_0": {"kernel": (5, 2), "bias": (2,)},
    }
    assert set(weights.buffers["batch_norm_0"]) == {"mean", "variance"}
    assert list(weights.freeze("*_0").unfreeze("dense_0").trainable) == ["dense_0"]


def test_a_layer_applied_twice_shares_its_parameters_and_a_copy_does_not():
    layer, x = nn.Dense(3), nn.Input("x")
    assert len((x >> layer >> layer).init(X).params) == 1
    assert len((x >> layer >> layer.copy()).init(X).params) == 2


def test_several_inputs_and_outputs():
    a, b = nn.Input("a"), nn.Input("b")
    model = nn.outputs({"sum": nn.Add()(a, b), "twice": a >> nn.Residual(nn.Activation("linear"))})
    inputs = {"a": X, "b": 2 * X}
    outputs = model.predict(model.init(inputs), inputs, batch_size=4)
    assert same_bits(outputs, {"sum": X + 2 * X, "twice": X + X})


class Counter(nn.Layer):
    def apply(self, scope, x):
        calls = scope.buffer("calls", (), "zeros")
        if scope.training:
            scope.update("calls", calls + 1)
            x = x + rv.random.uniform(scope.key(), x.shape)
        return x * scope.param("gain", (), "ones")


def test_a_users_layer_is_built_in_both_modes_and_saved(tmp_path):
    model = nn.Input("x") >> Counter(name="counter")
    init, apply = model.build(mode="train")
    noisy, weights = apply(init(X), X, KEY)
    assert not np.array_equal(noisy, X)
    assert np.array_equal(model.build()[1](weights, X), X)

    nn.save(tmp_path / "model.safetensors", model, weights)
    loaded, loaded_weights = nn.load(tmp_path / "model.safetensors", custom=[Counter])
    assert loaded.fingerprint == model.fingerprint
    assert loaded_weights.buffers["counter"]["calls"].item() == 1
    with_lambda = model >> nn.Lambda(lambda x: x)
    with pytest.raises(rv.Error, match="lambda"):
        nn.save(tmp_path / "lambda.safetensors", with_lambda, weights)


def test_a_loss_reduces_the_last_axis_first():
    loss = partial(nn.losses.mean_squared_error, np.zeros((2, 2)), np.array([[1.0, 3], [2, 2]]))
    assert loss(reduction="none").tolist() == [5, 4]
    assert (loss(reduction="sum").item(), loss().item()) == (9, 4.5)
    assert loss(sample_weight=np.array([3.0, 1.0])).item() == (3 * 5 + 4) / 4


def test_an_optimizer_by_hand():
    optimizer, params = optim.chain(optim.clip(1.0), optim.sgd(0.5)), {"w": rv.zeros(2)}
    updates, _ = optimizer.update({"w": rv.asarray([0.5, 4.0])}, optimizer.init(params), params)
    assert optim.apply_updates(params, updates)["w"].tolist() == [-0.25, -0.5]


def test_events_come_in_order_and_iterations_cap_an_epoch():
    events = ["started", "epoch_started", "iteration_started", "iteration_completed"]
    events += ["epoch_completed", "completed"]
    seen, loop = [], TRAINER
    for event in [*events, "epoch_halted", "halted"]:
        loop = loop.on(event, lambda state, event=event: seen.append(event))
    assert run(loop, iterations=1).step == 1
    assert seen == events
    run(loop.on("iteration_completed", lambda state: state.halt_epoch()))
    assert seen[-2:] == ["epoch_halted", "completed"]
    run(loop.on("iteration_completed", lambda state: state.halt()))
    assert seen[-1] == "halted"


def test_the_state_of_a_run():
    states = list(TRAINER.metric("accuracy").validate(BATCHES).stream(BATCHES, epochs=2))
    assert [(s.step, s.epoch, s.iteration) for s in states] == [(3, 1, 0), (6, 2, 0)]
    state = states[-1]
    assert {"loss", "accuracy", "validation_loss"} <= set(state.history[1])
    assert state.metrics["loss"] == state.history[1]["loss"]
    assert (state.learning_rate, state.memory) == (1e-3, {})
    measured = run(train.evaluator(MODEL, "categorical_cross_entropy"), BATCHES, state.weights)
    assert measured.metrics["loss"] == pytest.approx(state.metrics["validation_loss"])


def test_a_trainer_starts_from_init_with_its_seed():
    assert same_bits(run(TRAINER).weights, run(TRAINER, BATCHES, MODEL.init(X, seed=0)).weights)


@pytest.mark.parametrize("source", [[1.0, 3.0], lambda epoch: iter([1.0, 3.0])])
def test_a_custom_loop_averages_its_scalars(source):
    loop = train.Loop(lambda total, x, key: (total + x, {"x": x}), lambda x, key: 0.0)
    state = run(loop, source, epochs=2)
    assert (state.carry.item(), state.history) == (8, [{"x": 2}, {"x": 2}])


def test_checkpoints_and_resuming(tmp_path):
    loop = TRAINER.checkpoint(tmp_path / "run", every=2, keep=2)
    run(loop, epochs=2, resume=True)
    with pytest.raises(rv.Error, match="overwrite"):
        run(loop, epochs=3)
    resumed = run(loop, epochs=3, resume=True)
    assert same_bits(resumed.weights, run(TRAINER, epochs=3).weights)
    assert len(list((tmp_path / "run").glob("*.safetensors"))) == 2

    train.save_state(tmp_path / "state.safetensors", train.load_state(tmp_path / "run"))
    faster = train.trainer(MODEL, "categorical_cross_entropy", optim.rmsprop(1e-2))
    with pytest.raises(rv.Error, match="optimizer"):
        run(faster.checkpoint(tmp_path / "run"), epochs=4, resume=True)
    assert (
        run(faster.from_state(train.load_state(tmp_path / "state.safetensors")), epochs=4).step
        == 12
    )
    assert run(loop, overwrite=True).epoch == 1


def test_comparing_functions():
    report = bench.compare({"nothing": lambda: None}, warmup=0, time=0.001)
    assert "nothing" in str(report)
    assert all(getattr(report["nothing"], n) >= 0 for n in ("ips", "mean", "std", "median", "p99"))


def test_the_bench_command_prints_json():
    arguments = ["bench", "--backend", "numpy", "--ops", "add", "--json"]
    row = json.loads(python("-m", "ranvier", *arguments))[0]
    assert {"op", "dtype", "succeeded", "mean", "std", "min", "max", "note"} <= set(row)
    assert (row["op"], row["succeeded"]) == ("add", 5)
