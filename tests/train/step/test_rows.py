"""Row-wise updates of tables: the dense step's bits, without its passes over the table."""

import re

import numpy as np
import pytest
import torch

import ranvier as rv
from ranvier import data, nn, optim, train
from ranvier.train.step import rows

COUNT, BATCH = 211, 4
LOSS = "mean_squared_error"
_rng = np.random.default_rng(0)
IDS = _rng.choice([0, 1, 2, 50, 51, 90, 150, COUNT - 1], (3 * BATCH, 3))  # They repeat.
Y = _rng.normal(size=(3 * BATCH, 1)).astype(np.float32)


class Lookups(nn.Layer):
    """A user's layer, which computes `use(table, offsets, ids)`."""

    use: object

    def apply(self, scope, ids):
        table = scope.param("kernel", (COUNT, 2), nn.initializers.normal(0.5))
        return self.use(table, scope.param("offsets", (COUNT,), "ones"), ids)


def model_of(use=None):
    layer = nn.Embedding(COUNT, 2, name="table") if use is None else Lookups(use, name="table")
    return nn.Input("ids") >> layer >> nn.Flatten() >> nn.Dense(1, name="head")


def large(params):
    return rv.tree.map(lambda leaf: leaf.shape[0] > 100, params)


OPTIMIZERS = {
    "sgd": optim.sgd(optim.linear_schedule(0.3, 0.1, 4)),
    "adagrad": optim.adagrad(0.3),
    "clipped": optim.chain(optim.clip(0.3), optim.clip_by_global_norm(0.1), optim.adagrad(0.3)),
    "masked by shape": optim.chain(
        optim.masked(optim.adagrad(0.3), large),
        optim.masked(optim.adamw(0.1), {"table": False, "head": True}),
    ),
    "lazy adamw": optim.lazy(optim.adamw(0.1, weight_decay=0.1)),
    "lazy, then clipped": optim.lazy(
        optim.chain(optim.rmsprop(0.1), optim.clip_by_global_norm(0.1))
    ),
    "clipped, then lazy": optim.chain(optim.clip(0.3), optim.lazy(optim.sgd(0.1, 0.9))),
}
USES = {
    "twice": lambda table, _, ids: table[ids] * table[-1 - ids[:, ::-1]] + table[ids[:, :1]],
    "offsets": lambda table, offsets, ids: rv.take(table, ids, axis=0) * offsets[ids, None],
    "elements": lambda table, _, ids: table[ids, ids % 2],
    "in a scan": lambda table, _, ids: rv.scan(
        lambda c, i: (rv.tanh(c + table[i]), None), rv.zeros((len(ids), 2)), ids.T
    )[0],
    "in a jit": rv.jit(lambda table, _, ids: rv.tanh(table[ids])),
    "recomputed": rv.remat(lambda table, _, ids: rv.tanh(table[ids])),
}


def bits(state):
    return [np.asarray(leaf).tobytes() for leaf in rv.tree.leaves(state.carry)]


def trained(model, optimizer, batches=None, weights=None, **options):
    loop = train.trainer(model, LOSS, optimizer, **options)
    return loop.run(batches or data.batches((IDS, Y), BATCH), weights, epochs=2, progress=False)


def longest_axis(explained):
    # The last branch checks a carry that is to be shown. For arrays it is in the loop over epochs.
    step = explained[: list(re.finditer(r"\n( {2})?if\n", explained))[-1].start()]
    return max(map(int, re.findall(r"\d+", " ".join(re.findall(r"\[.*?\]", step)))))


@pytest.fixture
def compare(monkeypatch):
    """Train by rows and densely. Gives how many tables went by rows, if the bits are the same."""

    def both_ways(*args, **options):
        picked, in_slots = [], rows._in_slots
        monkeypatch.setattr(rows, "_in_slots", lambda steps: picked.append(1) or in_slots(steps))
        monkeypatch.setattr("ranvier.train.step.supervised.Training.cache_key", None)
        ours = trained(*args, **options)
        monkeypatch.setattr(rows, "_ROWS_PER_ID", COUNT)
        assert bits(ours) == bits(trained(*args, **options))
        return len(picked)

    return both_ways


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_give_the_dense_bits(name, compare, on_numpy):
    assert compare(model_of(), OPTIMIZERS[name]) == 1


@pytest.mark.parametrize("name", USES)
def test_users_layers_give_the_dense_bits(name, compare, on_numpy):
    assert compare(model_of(USES[name]), optim.adagrad(0.3)) == 1 + (name == "offsets")


@pytest.mark.parametrize("dtype", [rv.bfloat16, rv.float16, rv.float64], ids=str)
def test_other_precisions_give_the_dense_bits(dtype, compare, on_numpy):
    assert compare(model_of(), optim.adagrad(0.3), dtype=dtype) == 1


def test_native_gives_the_dense_bits(compare):
    with rv.use_backend("native"):
        assert compare(model_of(USES["twice"]), OPTIMIZERS["clipped"]) == 1


def test_xla_agrees_with_numpy():
    tables = []
    for name in ("xla", "numpy"):
        with rv.use_backend(name):
            tables.append(trained(model_of(), OPTIMIZERS["lazy adamw"]).weights.params["table"])
    np.testing.assert_allclose(*[np.asarray(table["kernel"]) for table in tables], atol=1e-5)


@pytest.mark.parametrize(
    ("use", "optimizer"),
    [
        (lambda table, _, ids: table[ids] @ table.T, optim.sgd(0.01)),
        (lambda table, _, ids: table[ids] + rv.mean(table**2), optim.lazy(optim.adam(0.1))),
        (None, optim.sgd(0.1, momentum=0.9)),
        (None, optim.adam(0.1)),
        (None, optim.chain(optim.add_decayed_weights(0.1), optim.sgd(0.1))),
        (None, optim.chain(optim.centralize(), optim.sgd(0.1))),
        (None, optim.noisy_sgd(0.1)),
        (None, optim.lazy(optim.lamb(0.1))),
        (None, optim.MultiSteps(optim.sgd(0.1), 2)),
    ],
)
def test_what_needs_the_whole_table_gets_it(use, optimizer, compare, on_numpy):
    assert compare(model_of(use), optimizer) == 0


def test_a_frozen_table_stays(compare, on_numpy):
    weights = model_of().init(IDS).freeze("table")
    assert compare(model_of(), optim.sgd(0.1), weights=weights) == 0


@pytest.mark.parametrize("count", [COUNT, 20])
def test_lazy_adam_is_pytorchs_sparse_adam_and_plain_adam(count, on_numpy):
    ids = IDS % count
    model = nn.Input("ids") >> nn.Embedding(count, 2) >> nn.Flatten() >> nn.Dense(1, use_bias=False)
    weights = model.init(ids)
    kernel, table = (torch.tensor(w.tolist(), requires_grad=True) for w in rv.tree.leaves(weights))
    peers = (
        torch.optim.SparseAdam([table], 0.1, eps=1e-12),
        torch.optim.Adam([kernel], 0.1, eps=1e-12),
    )
    batches = list(data.batches((ids, Y), BATCH))
    with torch.sparse.check_sparse_tensor_invariants():
        for x, y in batches * 2:
            found = torch.nn.functional.embedding(torch.tensor(x.tolist()), table, sparse=True)
            ((found.flatten(1) @ kernel - torch.tensor(y.tolist())) ** 2).mean().backward()
            for peer in peers:
                peer.step()
                peer.zero_grad()
    state = trained(model, optim.lazy(optim.adam(0.1, eps=1e-12)), batches, weights)
    for ours, theirs in zip(rv.tree.leaves(state.weights), (kernel, table), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)


@pytest.mark.parametrize("inside", [True, False])
def test_lazy_accumulation_is_one_large_batch(inside, on_numpy):
    adam = optim.adam(0.1)
    gathering = (
        optim.MultiSteps(optim.lazy(adam), 3)
        if inside
        else optim.lazy(optim.chain(optim.identity(), optim.MultiSteps(adam, 3)))
    )
    small = trained(model_of(), gathering, data.batches((IDS, Y), 2))
    big = trained(model_of(), optim.lazy(adam), data.batches((IDS, Y), 6))
    for a, b in zip(rv.tree.leaves(small.weights), rv.tree.leaves(big.weights), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


def test_an_example_of_weight_zero_uses_no_row(on_numpy):
    def after(absent):
        batches = [(IDS[:2], Y[:2], np.ones(2)), (np.stack([IDS[2], absent]), Y[:2], np.eye(2)[0])]
        return bits(trained(model_of(), OPTIMIZERS["lazy adamw"], batches))

    assert after(IDS[0]) == after(np.array([7, 8, 9]))


def test_a_resume_is_exact(tmp_path, on_numpy):
    loop = train.trainer(model_of(), LOSS, OPTIMIZERS["lazy adamw"]).checkpoint(tmp_path)
    batches = data.batches((IDS, Y), BATCH)
    loop.run(batches, epochs=1, progress=False)
    resumed = loop.run(batches, epochs=2, resume=True, progress=False)
    assert bits(resumed) == bits(trained(model_of(), OPTIMIZERS["lazy adamw"]))


def test_a_failed_step_leaves_the_rows_as_they_were():
    batches = [(IDS[i : i + 2], Y[i : i + 2]) for i in (0, 2, 4)]
    loop = train.trainer(model_of(), LOSS, optim.adagrad(0.3))
    with rv.use_backend("native"):
        with pytest.raises(train.NonFiniteError) as caught:
            loop.run(iter([*batches, (IDS[:2], Y[:2] * np.nan)]), progress=False)
        assert bits(caught.value.state) == bits(loop.run(batches, progress=False))


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("dtype", [rv.float32, rv.float16], ids=str)
def test_no_kernel_of_a_step_passes_over_the_table(dtype, listed):
    batches = data.batches((IDS, Y), BATCH)
    loop = train.trainer(model_of(), LOSS, OPTIMIZERS["lazy adamw"], dtype=dtype)
    with rv.use_backend("native"):
        text = loop.explain(list(batches) if listed else batches)
    assert "scatter" in text
    assert longest_axis(text) < COUNT


def test_lazy_knows_the_tables_of_each_output_that_is_gathered_apart(on_numpy):
    features = nn.Input("ids") >> nn.Embedding(COUNT, 2) >> nn.Flatten()
    model = nn.outputs({name: features >> nn.Dense(1) for name in "ab"})
    arrays, lazy = (IDS, {"a": Y, "b": -Y}), optim.lazy(optim.adam(0.1))
    small = trained(model, optim.MultiSteps(lazy, 2), data.batches(arrays, 1))
    big = trained(model, lazy, data.batches(arrays, 2))
    for a, b in zip(rv.tree.leaves(small.weights), rv.tree.leaves(big.weights), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


def test_mixed_precision_converts_only_the_rows_that_a_users_layer_looks_up():
    model = model_of(USES["offsets"]).mixed_precision(rv.bfloat16)
    with rv.use_backend("native"):
        text = train.trainer(model, LOSS, optim.sgd(0.1)).explain(data.batches((IDS, Y), BATCH))
    assert longest_axis(text) < COUNT
