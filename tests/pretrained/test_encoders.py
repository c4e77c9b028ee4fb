"""The text encoders, against transformers."""

import pytest

from ranvier import pretrained
from tests.pretrained.tiny import assert_close, output_of, saved

SIZES = {"vocab_size": 40, "max_position_embeddings": 20, "hidden_size": 12}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 10}
IDS = [[2, 7, 9, 30, 3], [2, 3], [5, 1, 0, 8, 8, 39, 4]]


@pytest.mark.parametrize("name", ["BertModel", "BertForSequenceClassification"])
def test_an_encoder_matches_transformers(tmp_path, name):
    theirs = saved(tmp_path, name, **SIZES)
    ours = pretrained.load(tmp_path)
    for ids, output in zip(IDS, ours.model.predict(ours.weights, IDS), strict=True):
        assert_close(output, output_of(theirs, ids))
