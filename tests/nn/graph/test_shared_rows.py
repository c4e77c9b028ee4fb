"""Sequences that share rows get what they get alone, and cost almost no padding."""

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn
from ranvier.core.cache import BoundedCache
from ranvier.core.ragged import round_length
from ranvier.nn.graph import traces
from ranvier.nn.graph.prediction import seating
from ranvier.nn.graph.prediction.pieces import groups_by_length
from ranvier.nn.graph.prediction.shared_rows import SharedRows
from ranvier.serving.models.sequences import lengths_to_warm
from tests.nn.layers.harness import assert_close, random_weights

RANDOM = np.random.default_rng(0)
TEXTS = [RANDOM.integers(1, 50, length) for length in (150, 140, *RANDOM.integers(3, 40, 30))]
WORDS = nn.Input("ids") >> nn.Embedding(50, 8, name="words") >> nn.PositionEmbedding(160)


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The seatings that gave an output."""
    made, run = [], SharedRows.run

    def noted(self, weights, inputs, each):
        output = run(self, weights, inputs, each)
        made.extend([] if output is None else [each])
        return output

    monkeypatch.setattr(traces, "_shared", BoundedCache(8))
    monkeypatch.setattr(SharedRows, "run", noted)
    with rv.use_backend("numpy"):
        yield made


def apart(model, weights, texts):
    return model.predict(weights, texts, batch_size=32)


def test_a_sequence_keeps_its_bits_at_any_place_in_a_row(calls):
    model = WORDS >> nn.MultiHeadAttention(2) >> nn.GlobalAvgPool()
    weights = random_weights(model, TEXTS)
    with rv.use_backend("native"):
        together = model.predict(weights, TEXTS)
        assert np.array_equal(together, model.predict(weights, rv.data.Padded.of(TEXTS)))
    assert [each.steps for each in calls] == [192, 64]


@pytest.mark.parametrize(
    ("layers", "shares"),
    [
        (nn.MultiHeadAttention(2, kv_heads=1, causal=True, rotary=100, window=9), True),
        (nn.MultiHeadAttention(2) >> nn.LayerNorm(), True),
        (nn.MultiHeadAttention(2, rotary=100), False),
        (nn.Residual(nn.MultiHeadAttention(2)) >> nn.FirstStep() >> nn.Dense(3), True),
        (nn.MultiHeadAttention(2) >> nn.GRU(3), True),
        (nn.MultiHeadAttention(2) >> nn.GRU(3, return_sequences=True), False),
        (nn.Conv(8, 3, padding="same") >> nn.MultiHeadAttention(2), False),
        (nn.Conv(8, 3, padding="causal") >> nn.MultiHeadAttention(2), False),
        (nn.MultiHeadAttention(2) >> nn.GroupNorm(2), False),
        (nn.Dense(3), False),
    ],
)
def test_rows_are_shared_only_where_attention_alone_mixes_steps(layers, shares, calls):
    model = WORDS >> layers
    weights = random_weights(model, TEXTS)
    rv.tree.map(assert_close, model.predict(weights, TEXTS), apart(model, weights, TEXTS))
    assert bool(calls) == shares


def test_counted_positions_start_again_with_each_sequence(calls):
    ids = nn.Input("ids")
    places = ids >> nn.TokenPositions(7) >> nn.Embedding(160, 8)
    model = nn.Add()(ids >> nn.Embedding(50, 8), places) >> nn.MultiHeadAttention(2)
    weights = random_weights(model, TEXTS)
    rv.tree.map(assert_close, model.predict(weights, TEXTS), apart(model, weights, TEXTS))
    assert calls


def test_a_bad_sequence_is_named_or_spoils_no_other():
    model = WORDS >> nn.MultiHeadAttention(2) >> nn.GlobalAvgPool()
    weights = random_weights(model, TEXTS)
    with pytest.raises(rv.Error, match="Example 32 has more steps"):
        model.predict(weights, [*TEXTS, np.ones(161, int)])
    with pytest.raises(rv.Error, match="do not fit"):
        model.predict(random_weights(model >> nn.Dense(2), TEXTS), TEXTS)
    table = weights.params["words"]["kernel"].at[0].set(np.nan)
    broken = weights.merge(params={"words": {"kernel": table}})
    found = model.predict(broken, [*TEXTS, np.zeros(30, int)])
    assert np.isnan(found[-1]).all()
    assert_close(found[:-1], apart(model, weights, TEXTS))


@pytest.mark.parametrize("longest", [30, 300, 1000])
def test_seatings_are_full_and_cross_no_block(longest):
    lengths = np.random.default_rng(1).geometric(6 / longest, 500).clip(1, longest) + 6
    found = list(seating.seatings(lengths))
    seated = [example for each in found for row in each.rows for example in row]
    assert len(seated) == len(set(seated)) and lengths[seated].sum() > 0.6 * lengths.sum()
    assert lengths[seated].sum() > 0.9 * sum(each.steps * len(each.rows) for each in found)
    for each in found:
        for row in each.rows:
            ends = np.cumsum(lengths[row])
            assert ends[-1] <= each.steps and np.array_equal(
                ends[:-1] // 128, (ends[1:] - 1) // 128
            )


@pytest.mark.parametrize("longest", [5, 16, 17, 100, 200, 256, 700])
def test_a_server_warms_every_shape_of_call(longest):
    def shapes(lengths):
        found = list(seating.seatings(lengths := np.array(lengths)))
        rest = np.delete(lengths, [i for each in found for row in each.rows for i in row])
        apart = {(len(g), round_length(int(rest[g[0]]))) for g in groups_by_length(rest, 1, 999)}
        return apart | {each.steps for each in found}

    warmed, random = set().union(*map(shapes, lengths_to_warm(longest))), np.random.default_rng(2)
    for _ in range(60):
        least, most = np.sort(random.integers(1, longest + 1, 2))
        assert shapes(random.integers(least, most + 1, random.integers(1, 80))) <= warmed
