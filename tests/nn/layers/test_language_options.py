"""What language models ask of attention and embeddings."""

import numpy as np
import pytest
import torch

import ranvier as rv
from ranvier import nn
from tests.nn.causal_models import decoded, language_model
from tests.nn.layers.harness import assert_close, random_weights

TEXT = np.random.default_rng(0).integers(1, 30, (3, 30))
OPTIONS = {"window": 3, "scale": 0.9, "rotary": 50, "rotary_stretch": (1, 2, 8), "causal": True}


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_window_and_a_scale_match_pytorch_with_their_gradients(backend):
    arrays = np.random.default_rng(0).normal(size=(3, 2, 150, 2, 4)).astype(np.float32)
    given = [torch.tensor(x, requires_grad=True) for x in arrays]
    band = torch.ones(150, 150, dtype=torch.bool).tril().triu(-4)
    wanted = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in given), attn_mask=band, scale=0.3
    ).square()
    wanted.mean().backward()

    def loss(x):
        return rv.mean(nn.functional.attention(*x, causal=True, window=5, scale=0.3) ** 2)

    value, gradients = rv.jit(rv.value_and_grad(loss), backend=backend)(tuple(arrays))
    assert value.item() == pytest.approx(wanted.mean().item(), rel=1e-5)
    for found, x in zip(gradients, given, strict=True):
        np.testing.assert_allclose(found, x.grad, atol=1e-7)


def test_a_decoder_gives_the_bits_of_predict():
    model = language_model([nn.MultiHeadAttention(2, kv_heads=1, output_bias=False, **OPTIONS)])
    weights, lengths = random_weights(model, TEXT), np.array([1, 7, 20])
    assert "bias" not in weights.params["multi_head_attention_0"]["output"]
    with rv.use_backend("native"):
        found = decoded(nn.Decoder(model, weights), TEXT, lengths, 3)
        wanted = model.predict(weights, TEXT)
    places = np.arange(3)[:, None], lengths[:, None] + np.arange(-1, 3)
    assert np.array_equal(found, wanted[places])


def test_a_tied_table_scores_sequences_of_unequal_length_and_is_saved(tmp_path):
    table = nn.TiedEmbedding(30, 12, name="table")
    body = nn.Input("ids") >> table >> nn.MultiHeadAttention(2, **OPTIONS)
    weights = random_weights(body >> table, TEXT)
    nn.save(tmp_path / "tied.safetensors", body >> table, weights)
    model, weights = nn.load(tmp_path / "tied.safetensors")
    rows = [TEXT[0, :4], TEXT[1, :11]]
    with rv.use_backend("numpy"):
        for row, found in zip(rows, model.predict(weights, rows), strict=True):
            hidden = body.predict(weights, row[None])[0]
            assert_close(found, hidden @ np.asarray(weights.params["table"]["kernel"]).T)
    with pytest.raises(rv.ShapeError, match="astype"):
        model.init(TEXT.astype(np.float32))


@pytest.mark.parametrize(
    "options",
    [
        {"window": 2},
        {"causal": True, "window": 0},
        {"scale": 0},
        {"rotary_stretch": 2.0},
        {"rotary": 10, "rotary_stretch": (1, 2, 3)},
        {"rotary": 10, "rotary_stretch": 0},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(rv.Error, match=list(options)[-1].removeprefix("rotary_")):
        (nn.Input("x") >> nn.MultiHeadAttention(2, **options)).init(np.zeros((1, 3, 8)))
