"""Low-rank adapters, against the same mathematics in PyTorch."""

import pickle

import numpy as np
import pytest

import ranvier as rv
from ranvier import export, nn, optim, train
from ranvier.nn.paths import by_path
from tests.nn.layers.harness import assert_close, normal, random_weights

X = normal(4, 5, 8)
MODEL = (
    nn.Input("x")
    >> nn.MultiHeadAttention(2, causal=True, name="attend")
    >> nn.Dense(6, "tanh", name="wide")
    >> nn.Dense(3, name="head")
)


@pytest.fixture(autouse=True)
def _uncompiled():
    with rv.use_backend("numpy"):
        yield


def trained(model=MODEL, x=X, **options):
    """A model whose adapters are far from zero."""
    tuned, weights = nn.lora(model, random_weights(model, x), 2, **options)
    random = np.random.default_rng(1)
    drawn = {path: random.normal(size=a.shape) for path, a in by_path(weights.trainable).items()}
    return tuned, weights.merge(params=drawn)


def test_it_starts_as_the_base_and_only_the_adapters_are_trainable():
    base = random_weights(MODEL, X)
    tuned, weights = nn.lora(MODEL, base)
    assert np.array_equal(tuned.predict(weights, X), MODEL.predict(base, X))
    shapes = {path: value.shape for path, value in by_path(weights.trainable).items()}
    assert shapes == {f"attend/{p}/lora_{f}": (8, 8) for p in ("query", "value") for f in "ab"}
    assert weights.params["head"]["kernel"] is base.params["head"]["kernel"]
    fresh = by_path(tuned.init(X).params)
    assert all(np.array_equal(a, fresh[path]) for path, a in by_path(weights.trainable).items())
    assert len({MODEL, tuned, nn.lora(MODEL, base, alpha=16)[0], nn.lora(MODEL, base, 4)[0]}) == 4


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_training_with_a_head_follows_pytorch(backend):
    torch = pytest.importorskip("torch")
    tuned, weights = trained(layers=["attend", "wide"], alpha=3)
    weights = weights.unfreeze("head")
    y = normal(4, 5, 3)
    p = {
        path: torch.tensor(np.array(value), requires_grad=path not in weights.frozen)
        for path, value in by_path(weights.params).items()
    }

    def dense(name, x):
        plain = x @ p[f"{name}/kernel"] + p[f"{name}/bias"]
        return (
            plain if name == "head" else plain + x @ p[f"{name}/lora_a"] @ p[f"{name}/lora_b"] * 1.5
        )

    optimizer = torch.optim.SGD([each for each in p.values() if each.requires_grad], 0.01)
    for _ in range(3):
        heads = (
            dense(f"attend/{name}", torch.tensor(np.array(X))).view(4, 5, 2, 4).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = dense("attend/output", mixed.transpose(1, 2).reshape(4, 5, 8))
        output = dense("head", dense("wide", hidden).tanh())
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(output, torch.tensor(np.array(y))).backward()
        optimizer.step()

    with rv.use_backend(backend):
        loop = train.trainer(tuned, "mean_squared_error", optim.sgd(0.01))
        after = by_path(loop.run([(X, y)], weights, epochs=3, progress=False).weights.params)
    for path, before in by_path(weights.params).items():
        np.testing.assert_allclose(after[path], p[path].detach(), atol=1e-4, err_msg=path)
        assert np.array_equal(after[path], before) == (path in weights.frozen), path


def test_no_step_makes_a_tensor_of_a_kernels_shape():
    model = nn.Input("x") >> nn.Dense(11, name="a") >> nn.Dense(7, name="b")
    tuned, weights = trained(model, X, layers="*")
    apply = tuned.build()[1]
    gradient = rv.grad(lambda params: rv.sum(apply(weights.merge(params=params), X)))
    plan = rv.jit(gradient, backend="native").explain(weights.trainable)
    assert "float32[11, 2]" in plan
    assert "float32[11, 7]" not in plan and "float32[8, 11]" not in plan


def test_merging_gives_the_base_model_with_the_adapted_outputs():
    tuned, weights = trained(layers="*", alpha=1)
    model, merged = nn.merge_lora(tuned, weights)
    assert model == MODEL and merged.frozen == ()
    np.testing.assert_allclose(MODEL.predict(merged, X), tuned.predict(weights, X), atol=1e-4)


def test_merging_does_not_round_a_small_update_into_a_narrow_kernel():
    model = nn.Input("x") >> nn.Dense(1, use_bias=False, name="d")
    narrow = nn.Weights({"d": {"kernel": rv.ones((1, 1), dtype=rv.bfloat16)}}, {})
    tuned, weights = nn.lora(model, narrow, 1, "d")
    weights = weights.merge(params={"d/lora_a": [[1]], "d/lora_b": [[2**-12]]})
    assert nn.merge_lora(tuned, weights)[1].params["d"]["kernel"].item() == 1 + 2**-12


def test_it_saves_pickles_and_exports(tmp_path):
    tuned, weights = trained(alpha=5)
    expected = tuned.predict(weights, X)
    nn.save(tmp_path / "m.safetensors", tuned, weights)
    for model, kept in (
        nn.load(tmp_path / "m.safetensors"),
        pickle.loads(pickle.dumps((tuned, weights))),
    ):
        assert model == tuned and kept.frozen == weights.frozen
        assert np.array_equal(model.predict(kept, X), expected)
    export.to_onnx(tmp_path / "m.onnx", tuned, weights, X)
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "m.onnx")
    np.testing.assert_allclose(session.run(None, {"x": np.asarray(X)})[0], expected, atol=1e-4)


def test_it_decodes_and_takes_unequal_lengths():
    model = nn.Input("ids") >> nn.Embedding(9, 8) >> nn.MultiHeadAttention(2, causal=True)
    ids = np.array([[1, 5, 2, 7], [3, 3, 8, 4]])
    tuned, weights = trained(model, ids)
    whole = tuned.predict(weights, ids)
    decoder = nn.Decoder(tuned, weights)
    assert_close(decoder.step(ids[:, 3], decoder.prefill(ids[:, :3])[1])[0], whole[:, 3])
    assert_close(tuned.predict(weights, [ids[0, :2], ids[1]])[0], whole[0, :2])


def test_adapters_stay_with_their_layers_when_the_model_changes():
    tuned, weights = trained(layers=["query", "head"])
    merged = nn.merge_lora(tuned, weights)[1]
    grown = tuned.upto("wide") >> nn.Activation("relu")
    expected = np.maximum(MODEL.upto("wide").predict(merged, X), 0)
    np.testing.assert_allclose(grown.predict(weights, X), expected, atol=1e-4)
    assert "lora_a" not in (grown >> nn.Dense(2, name="head")).init(X).params["head"]
    with pytest.raises(rv.Error, match="Two layers are named"):
        nn.outputs({"base": MODEL, "tuned": tuned}).init(X)


class Gate(nn.Layer):
    def apply(self, scope, x):
        return x * scope.apply("inner", nn.Dense(x.shape[-1], "sigmoid"), x)


def test_dense_layers_are_found_inside_others_and_nothing_else_is():
    model = nn.Input("ids") >> nn.Embedding(9, 4) >> Gate() >> nn.Bidirectional(nn.GRU(3))
    ids = np.array([[1, 2, 3]])
    tuned, weights = trained(model, ids, layers="*")
    assert list(by_path(weights.trainable)) == ["gate_0/inner/lora_a", "gate_0/inner/lora_b"]
    assert_close(model.predict(nn.merge_lora(tuned, weights)[1], ids), tuned.predict(weights, ids))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": ["*/query", "*/velue"]}, "'\\*/velue' matches no dense layer.*attend/value"),
        ({"layers": ()}, "empty"),
        ({"layers": [3]}, "strings"),
        ({"rank": 0}, "rank"),
        ({"rank": 1.5}, "rank"),
        ({"alpha": 0}, "alpha"),
        ({"alpha": float("nan")}, "alpha"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(rv.Error, match=message):
        nn.lora(MODEL, MODEL.init(X), **options)


def test_mismatched_models_and_weights():
    tuned, weights = trained()
    with pytest.raises(rv.Error, match="adapters already: attend/query"):
        nn.lora(tuned, weights)
    with pytest.raises(rv.Error, match="no adapters"):
        nn.merge_lora(MODEL, weights)
    with pytest.raises(rv.Error, match="missing: params/attend/query/lora_a"):
        nn.merge_lora(tuned, MODEL.init(X))
    with pytest.raises(rv.Error, match="extra: params/attend/query/lora_a"):
        MODEL.predict(weights, X)
    with pytest.raises(rv.Error, match="takes \\(model, weights\\)"):
        nn.lora(weights, MODEL)


@pytest.mark.parametrize(
    "names", [("query", "key", "value", "output"), ("q_proj", "k_proj", "v_proj", "o_proj")]
)
def test_from_pytorch_takes_separate_projections(names):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    modules = torch.nn.ModuleDict({name: torch.nn.Linear(8, 8) for name in names})
    *inputs, output = modules.values()
    x = torch.tensor(np.array(X))
    heads = (linear(x).view(4, 5, 2, 4).transpose(1, 2) for linear in inputs)
    mixed = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
    model, state = MODEL.upto("attend"), {"attend": modules.state_dict()}
    found = model.predict(nn.from_pytorch(model, state, X), X)
    assert_close(found, output(mixed.transpose(1, 2).reshape(4, 5, 8)).detach().numpy())
    state["attend"]["wq.weight"] = torch.zeros(8, 8)
    with pytest.raises(rv.Error, match=r"extra: attend/wq\.weight"):
        nn.from_pytorch(model, state, X)
