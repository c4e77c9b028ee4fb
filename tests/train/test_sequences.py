"""Loops on sequences of unequal length."""

import numpy as np
import pytest
import torch

import ranvier as rv
from ranvier import data, nn, optim, train

pytestmark = pytest.mark.usefixtures("on_numpy")

RANDOM = np.random.default_rng(0)
LENGTHS = [3, 9, 4, 10, 2, 9, 3]
SEQUENCES = [RANDOM.normal(size=(length, 2)).astype(np.float32) for length in LENGTHS]
LABELS = RANDOM.integers(0, 3, len(LENGTHS))
TAGS = [RANDOM.integers(0, 3, (length + 1) // 2) for length in LENGTHS]
X = nn.Input("x")
STRIDED = X >> nn.Conv(4, 3, strides=2, padding="same")
TAGGER = STRIDED >> nn.Dense(3, "softmax")
LOSS = "categorical_cross_entropy"


def one_by_one(model, weights):
    return [model.build()[1](weights, sequence[None])[0] for sequence in SEQUENCES]


class Dataset:
    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, number):
        return SEQUENCES[number], TAGS[number]


def correct(y_true, y_pred):
    return rv.mean(rv.astype(rv.argmax(y_pred, axis=-1) == y_true, rv.float32))


BY_STEP = [RANDOM.uniform(size=len(tags)) for tags in TAGS]
BY_ROW = np.array([1.0, 0, 2, 1, 3, 1, 1])
SOURCES = {
    "lists": (data.batches((SEQUENCES, TAGS), 3), 1),
    "dataset": (data.batches(Dataset(), 4), 1),
    "ready": ([(SEQUENCES[:4], TAGS[:4]), (SEQUENCES[4:], [t.tolist() for t in TAGS[4:]])], 1),
    "dataset, one by one": (data.batches(Dataset(), 1), 1),
    "ready, with a list of one": ([(SEQUENCES[:6], TAGS[:6]), (SEQUENCES[6:], TAGS[6:])], 1),
    "weighted, one by one": (
        [([x], [y], BY_ROW[n : n + 1]) for n, (x, y) in enumerate(Dataset())],
        np.repeat(BY_ROW, list(map(len, TAGS))),
    ),
    "weights by step": (data.batches((SEQUENCES, TAGS, BY_STEP), 3), np.concatenate(BY_STEP)),
    "weights by row": (
        data.batches((SEQUENCES, TAGS, BY_ROW), 3),
        np.repeat(BY_ROW, list(map(len, TAGS))),
    ),
}


@pytest.mark.parametrize("head", ["softmax", "log_softmax"])
@pytest.mark.parametrize("name", SOURCES)
def test_figures_are_those_of_the_real_steps(name, head):
    (source, weighting), weights = SOURCES[name], TAGGER.init(SEQUENCES)
    loop = train.evaluator(STRIDED >> nn.Dense(3, head), LOSS).metric("accuracy").metric(correct)
    figures = loop.run(source, weights, progress=False).metrics
    scores, tags = np.concatenate(one_by_one(TAGGER, weights)), np.concatenate(TAGS)
    weighting = np.broadcast_to(weighting, tags.shape)
    loss = np.average(-np.log(scores[np.arange(len(tags)), tags]), weights=weighting)
    accuracy = np.average(scores.argmax(axis=1) == tags, weights=weighting)
    assert figures == pytest.approx({"loss": loss, "accuracy": accuracy, "correct": accuracy})


def test_an_output_of_one_number_a_step_has_steps_and_not_columns():
    model = X >> nn.Dense(1) >> nn.Lambda(lambda x: x[..., 0])
    weights, targets = model.init(SEQUENCES), [x.sum(axis=1) for x in SEQUENCES]
    loop = train.evaluator(model, "mean_squared_error").metric("r2").metric("huber")
    figures = loop.run(data.batches((SEQUENCES, targets), 2), weights, progress=False).metrics
    true, pred = np.concatenate(targets), np.concatenate(one_by_one(model, weights))
    loss = np.mean((true - pred) ** 2)
    huber = torch.nn.functional.huber_loss(torch.tensor(pred), torch.tensor(true)).item()
    assert figures == pytest.approx({"loss": loss, "r2": 1 - loss / true.var(), "huber": huber})
    with pytest.raises(rv.Error, match="'r2' has gathered sums"):  # Arrays have no steps to tell.
        loop.run([(x[None], y[None]) for x, y in zip(SEQUENCES, targets, strict=True)], weights)


@pytest.mark.parametrize("most", [3, 12, 16, 20, 40])
def test_sequences_may_be_cut_short_at_any_length(most):
    model = X >> nn.Lambda(lambda x: x[:, :most])
    outputs = model.predict(model.init(SEQUENCES), SEQUENCES)
    assert [y.tolist() for y in outputs] == [x[:most].tolist() for x in SEQUENCES]


THRESHOLDS = {
    "a constant": lambda x: x / min(x.shape[1], 5),
    "a branch": lambda x: x * 2 if x.shape[1] < 4 else x,
}


@pytest.mark.parametrize("name", THRESHOLDS)
def test_code_that_treats_short_sequences_otherwise_is_never_given_padding(name):
    model = X >> nn.Lambda(THRESHOLDS[name])
    weights = model.init(SEQUENCES[0][None])
    for x, expected in zip(SEQUENCES, one_by_one(model, weights), strict=True):
        np.testing.assert_array_equal(model.predict(weights, [x])[0], expected)
    with pytest.raises(rv.Error, match="depends on the length"):
        model.predict(weights, SEQUENCES)


def test_a_step_has_the_gradient_of_the_bare_sequences():
    whole = STRIDED >> nn.Bidirectional(nn.GRU(2)) >> nn.Dense(3, "softmax")
    model = nn.outputs({"tags": TAGGER, "label": whole})
    weights = model.init(SEQUENCES)

    def loss(params):
        outputs = [model.build()[1](weights.merge(params=params), x[None]) for x in SEQUENCES]
        tags = rv.concat([output["tags"][0] for output in outputs])
        labels = rv.concat([output["label"] for output in outputs])
        entropy = nn.losses.categorical_cross_entropy
        return entropy(np.concatenate(TAGS), tags) + entropy(LABELS, labels)

    batches = data.batches((SEQUENCES, {"tags": TAGS, "label": LABELS}), 8)
    state = train.trainer(model, LOSS, optim.sgd(1.0)).run(batches, weights, progress=False)
    expected = rv.tree.map(rv.subtract, weights.params, rv.grad(loss)(weights.params))
    for pair in zip(rv.tree.leaves(state.weights.params), rv.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)


def test_ctc_gets_both_lengths():
    model, name = X >> nn.Dense(4), "connectionist_temporal_classification"
    weights, texts = model.init(SEQUENCES), [tags[:-1].tolist() or [1] for tags in TAGS]
    texts = [[label + 1 for label in text] for text in texts]
    loop = train.evaluator(model, name).metric(name)
    figures = loop.run(data.batches((SEQUENCES, texts), 3), weights, progress=False).metrics
    losses = [
        torch.nn.functional.ctc_loss(
            torch.tensor(logits.tolist()).log_softmax(-1),
            torch.tensor(text),
            [len(logits)],
            [len(text)],
            reduction="sum",
        ).item()
        for logits, text in zip(one_by_one(model, weights), texts, strict=True)
    ]
    assert list(figures.values()) == pytest.approx([np.mean(losses)] * 2, rel=1e-5)


def test_a_custom_step_gets_padded_batches_and_gives_them_to_metrics():
    init, apply = TAGGER.build()

    def step(weights, batch, key):
        x, y = batch
        return weights, {"y_true": y, "y_pred": apply(weights, x)}

    loop = train.Loop(step, lambda batch, key: init(batch[0], key)).metric("accuracy")
    state = loop.run(data.batches((SEQUENCES, TAGS), 3), progress=False)
    chosen = np.concatenate(one_by_one(TAGGER, state.weights)).argmax(axis=1)
    assert state.metrics["accuracy"] == pytest.approx(np.mean(chosen == np.concatenate(TAGS)))


def test_a_resume_is_exact(tmp_path):
    model = (
        STRIDED >> nn.BatchNorm() >> nn.Dropout(0.2) >> nn.GlobalAvgPool() >> nn.Dense(3, "softmax")
    )
    loop = train.trainer(model, LOSS, optim.adam(0.1))
    loop = loop.validate(data.batches((SEQUENCES, LABELS), 4))

    def run(loop, **options):
        batches = data.batches((SEQUENCES, LABELS), 2, shuffle=True)
        return loop.run(batches, epochs=3, progress=False, **options)

    def stop(state):
        if state.step == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(loop.checkpoint(tmp_path).on("iteration_completed", stop))
    resumed, unbroken = run(loop.checkpoint(tmp_path), resume=True), run(loop)
    assert resumed.metrics == unbroken.metrics
    assert all(map(np.array_equal, *map(rv.tree.leaves, (resumed.weights, unbroken.weights))))


def test_several_devices_agree_with_one():
    loop = train.trainer(TAGGER, LOSS, optim.sgd(0.1))
    batches = data.batches((SEQUENCES, TAGS), 8)
    states = [each.run(batches, progress=False) for each in (loop, loop.data_parallel(2))]
    for pair in zip(*[rv.tree.leaves(state.weights) for state in states], strict=True):
        np.testing.assert_allclose(*pair, atol=1e-6)


def test_normalize_learns_from_the_steps():
    layer = nn.Normalize.from_data(SEQUENCES)
    np.testing.assert_allclose(layer.mean, np.concatenate(SEQUENCES).mean(axis=0), atol=1e-6)


def longer(sequences, number):
    return [np.append(each, 0) if n == number else each for n, each in enumerate(sequences)]


BAD = {
    "targets of example 3 do not have the length": (TAGGER, longer(TAGS, 3)),
    "targets of example 0 do not have the length": (TAGGER, longer(TAGS, 0)),
    "weights of example 5 do not have the length": (TAGGER, TAGS, longer(BY_STEP, 5)),
    "finite and not negative": (TAGGER, TAGS, [-each for each in BY_STEP]),
    "Give a sequence for each example": (TAGGER, LABELS),
    "has no steps": (X >> nn.GRU(7) >> nn.Dense(7, "softmax"), TAGS),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    model, *rest = BAD[message]
    loop = train.trainer(model, LOSS, optim.sgd(0.1))
    with pytest.raises(rv.Error, match=message):
        loop.run(data.batches((SEQUENCES, *rest), 3, shuffle=True), progress=False)
