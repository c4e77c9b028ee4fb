"""`Pretrained.quantize`, and the folder that it saves."""

import pickle

import numpy as np
import pytest
import transformers

import ranvier as rv
from ranvier import pretrained
from tests.pretrained import tiny

IDS = np.array([[2, 7, 9, 4]])


def test_a_folder_holds_the_very_weights_even_if_a_fused_one_is_quantized_in_part(tmp_path):
    tiny.saved(tmp_path / "wide", "GPT2LMHeadModel", vocab_size=40, n_embd=8, n_head=2, n_layer=1)
    narrow = pretrained.load(tmp_path / "wide").quantize("int8", keep="*/query")
    narrow.save(tmp_path / "narrow")
    expected = narrow.model.predict(narrow.weights, IDS)
    for other in (pretrained.load(tmp_path / "narrow"), pickle.loads(pickle.dumps(narrow))):
        np.testing.assert_array_equal(other.model.predict(other.weights, IDS), expected)
        assert other.weights.frozen == narrow.weights.frozen
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "narrow")


@pytest.mark.parametrize("name", ["BertModel", "BertForMaskedLM", "BertForSequenceClassification"])
def test_a_quantized_folder_takes_the_new_head_that_a_floating_one_does(name, tmp_path):
    tiny.saved(tmp_path, name, **tiny.BERT)
    wide = pretrained.load(tmp_path, labels=["a", "b", "c"])
    pretrained.load(tmp_path).quantize("int8").save(tmp_path)
    narrow = pretrained.load(tmp_path, labels=["a", "b", "c"])
    found, expected = (each.model.predict(each.weights, IDS) for each in (narrow, wide))
    np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max())
    assert narrow.weights.params["words"]["kernel"].dtype == rv.int8
    assert not any(path.startswith("head/") for path in narrow.weights.frozen)
