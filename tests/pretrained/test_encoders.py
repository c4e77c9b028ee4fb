"""The text encoders, against transformers."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers

import ranvier as rv
from ranvier import nn, pretrained
from ranvier.pretrained.configuration import Config
from tests.pretrained.tiny import BERT, DISTILBERT, assert_close, output_of, saved

IDS = [[2, 7, 9, 30, 3], [2, 3], [5, 1, 0, 8, 8, 39, 4], list(range(2, 20))]
CASES = [
    ("BertModel", BERT),
    ("BertForMaskedLM", BERT | {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
    ("BertForPreTraining", BERT | {"hidden_act": "relu", "tie_word_embeddings": False}),
    ("BertForSequenceClassification", BERT | {"num_labels": 3, "type_vocab_size": 1}),
    ("RobertaModel", BERT | {"hidden_act": "silu", "pad_token_id": 0}),
    ("RobertaForMaskedLM", BERT | {"dtype": torch.bfloat16, "shard": "2KB"}),
    ("RobertaForSequenceClassification", BERT | {"num_attention_heads": 1}),
    ("XLMRobertaForMaskedLM", BERT | {"hidden_act": "gelu_fast"}),
    ("XLMRobertaForSequenceClassification", BERT | {"num_labels": 1, "dtype": torch.float16}),
    ("DistilBertModel", DISTILBERT | {"sinusoidal_pos_embds": True}),
    ("DistilBertForMaskedLM", DISTILBERT | {"activation": "relu"}),
    ("DistilBertForSequenceClassification", DISTILBERT | {"num_labels": 4}),
]


@pytest.mark.parametrize(("name", "options"), CASES, ids=[name for name, _ in CASES])
def test_an_encoder_matches_transformers_and_saves_for_it(tmp_path, name, options):
    theirs = saved(tmp_path / "first", name, **options)
    ours = pretrained.load(tmp_path / "first")
    body = theirs if "Classification" in name else theirs.base_model
    for ids, output in zip(IDS, ours.model.predict(ours.weights, IDS), strict=True):
        assert_close(output, output_of(body, ids))
    kinds = {f"torch.{x.dtype}" for x in rv.tree.leaves(ours.weights)}
    assert kinds == {str(options.get("dtype", torch.float32))}

    ours.save(tmp_path / "second")
    again, report = type(theirs).from_pretrained(tmp_path / "second", output_loading_info=True)
    assert not any(report.values()) and {str(again.dtype)} == kinds
    torch.testing.assert_close(again.float().state_dict(), theirs.state_dict(), rtol=0, atol=0)
    rv.tree.map(
        np.testing.assert_array_equal, pretrained.load(tmp_path / "second").weights, ours.weights
    )


def test_bert_takes_segments(tmp_path):
    theirs, ours = saved(tmp_path, "BertModel", **BERT), pretrained.load(tmp_path)
    segments = [[int(step > 1) for step in range(len(ids))] for ids in IDS]
    outputs = ours.model.predict(ours.weights, {"ids": IDS, "segments": segments})
    for ids, types, output in zip(IDS, segments, outputs, strict=True):
        expected = theirs(torch.tensor([ids]), token_type_ids=torch.tensor([types]))[0][0]
        assert_close(output, expected.detach())


@pytest.mark.parametrize("stem", ["Bert", "Roberta", "DistilBert"])
def test_a_classifier_is_an_ordinary_model(tmp_path, stem):
    onnxruntime = pytest.importorskip("onnxruntime")
    sizes = DISTILBERT if stem == "DistilBert" else BERT
    theirs = saved(tmp_path, f"{stem}ForSequenceClassification", **sizes)
    ours = pretrained.load(tmp_path)
    nn.save(tmp_path / "own.safetensors", ours.model, ours.weights)
    model, weights = nn.load(tmp_path / "own.safetensors")
    assert model == ours.model
    rv.export.to_onnx(tmp_path / "own.onnx", model, weights, IDS)
    session = onnxruntime.InferenceSession(tmp_path / "own.onnx")
    ids = np.array(IDS[2:3])
    feed = {
        x.name: ids if x.name == "ids" else np.ones(ids.shape, bool) for x in session.get_inputs()
    }
    assert_close(session.run(None, feed)[0][0], output_of(theirs, IDS[2]))


@pytest.mark.parametrize("stem", ["Bert", "Roberta", "XLMRoberta", "DistilBert"])
def test_every_option_of_transformers_is_read_or_changes_nothing(tmp_path, stem, monkeypatch):
    sizes = DISTILBERT if stem == "DistilBert" else BERT
    saved(tmp_path, f"{stem}ForSequenceClassification", **sizes)
    read = set()

    def noting(method):
        return lambda self, name, *rest: read.add(name) or method(self, name, *rest)

    for name in "get", "flag", "_given":  # Every other reader goes through these.
        monkeypatch.setattr(Config, name, noting(getattr(Config, name)))
    pretrained.load(tmp_path)
    own, common = (
        {field.name for field in dataclasses.fields(getattr(transformers, f"{name}Config"))}
        for name in (stem, "PreTrained")
    )
    inert = {"bos_token_id", "eos_token_id", "pad_token_id", "use_cache"}
    assert own - common - read <= inert | {"qa_dropout", "sinusoidal_pos_embds"}
