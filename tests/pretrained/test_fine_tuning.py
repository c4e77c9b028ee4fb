"""New heads, training, and saving what was trained."""

import functools

import numpy as np
import pytest
import torch
import transformers

import ranvier as rv
from ranvier import data, nn, optim, pretrained, train
from tests.pretrained.tiny import BERT, DISTILBERT, assert_close, output_of, saved, write_vocabulary

TEXTS, TARGETS = ["a b c", "x", "a a", "y x y z"], np.array([0, 1, 0, 1])
LOSS = functools.partial(nn.losses.categorical_cross_entropy, from_logits=True)
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def with_head(folder, name, **options):
    theirs = saved(folder, name, **(DISTILBERT if "Distil" in name else BERT) | options)
    write_vocabulary(folder)
    return theirs, pretrained.load(folder, labels=["early", "late"])


def trained(ours, optimizer, epochs):
    batches = data.batches((ours.tokenize(TEXTS), TARGETS), 4)
    loop = train.trainer(ours.model, LOSS, optimizer)
    return ours.replace(
        weights=loop.run(batches, ours.weights, epochs=epochs, progress=False).weights
    )


@pytest.mark.parametrize(
    ("name", "options", "adapted"),
    [
        ("BertForMaskedLM", {}, False),
        ("BertForTokenClassification", {"num_labels": 5}, False),
        ("DistilBertModel", {"dtype": torch.bfloat16}, False),
        ("BertModel", {"dtype": torch.bfloat16}, True),
    ],
)
def test_a_new_head_trains_and_transformers_reads_the_result(tmp_path, name, options, adapted):
    _, ours = with_head(tmp_path / "base", name, **options)
    before = ours.classify(TEXTS)
    if adapted:
        model, weights = nn.lora(ours.model, ours.weights, rank=2)
        ours = ours.replace(model=model, weights=weights.unfreeze("head"))
    tuned = trained(ours, optim.adam(0.02), 2)
    assert tuned.classify(TEXTS) != before == ours.classify(TEXTS)
    tuned.save(folder := tmp_path / "new" / "tuned")

    theirs, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()) and theirs.config.id2label == {0: "early", 1: "late"}
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    again = pretrained.load(folder)
    for each in (tuned, again):
        logits = each.model.predict(each.weights, each.tokenize(TEXTS))
        assert_close(logits, [output_of(theirs, row) for row in ids])


def test_a_step_is_that_of_pytorch(tmp_path):
    theirs = saved(tmp_path, "RobertaForSequenceClassification", **BERT | NO_DROPOUT)
    ids = [[0, 7, 9, 2], [0, 2], [0, 5, 2], [0, 8, 8, 8, 30, 2]]
    ours = pretrained.load(tmp_path)
    loop = train.trainer(ours.model, LOSS, optim.sgd(0.5))
    state = loop.run(data.batches((ids, TARGETS), 4), ours.weights, progress=False)
    ours.replace(weights=state.weights).save(tmp_path)
    logits = torch.cat([theirs(torch.tensor([row])).logits for row in ids])
    torch.nn.functional.cross_entropy(logits, torch.tensor(TARGETS)).backward()
    torch.optim.SGD(theirs.parameters(), 0.5).step()
    stepped = type(theirs).from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(stepped, theirs.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Bert", {"hidden_dropout_prob": 0.11, "attention_probs_dropout_prob": 0.12}),
        ("Roberta", {"attention_probs_dropout_prob": 0.12, "classifier_dropout": 0.13}),
        ("DistilBert", {"dropout": 0.11, "attention_dropout": 0.12, "seq_classif_dropout": 0.13}),
    ],
)
def test_dropout_is_where_transformers_has_it(tmp_path, monkeypatch, name, options):
    theirs, ours = with_head(tmp_path, f"{name}ForSequenceClassification", **options)
    expected = []
    monkeypatch.setattr(
        torch.nn.functional, "dropout", lambda x, p, *_, **__: expected.append(p) or x
    )
    theirs.set_attn_implementation("eager")
    theirs.train()(torch.tensor([[2, 3]]))
    rates = [getattr(x, "rate", getattr(x, "dropout", 0)) for x in ours.model.layers.values()]
    assert list(filter(None, rates)) == expected


def test_what_cannot_be_replaced_or_saved(tmp_path):
    _, ours = with_head(tmp_path / "base", "BertModel")
    with pytest.raises(rv.Error, match=r"state\.weights"):
        ours.replace(weights=ours.weights.params)
    with pytest.raises(rv.Error, match="missing: params/dense_0"):
        ours.replace(model=ours.model >> nn.Dense(2))
    with pytest.raises(rv.Error, match=r"nn\.save"):
        ours.replace(model=ours.model >> nn.Activation("relu")).save(tmp_path / "changed")
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(rv.Error, match=r"tokenizer\.json' of another model"):
        ours.save(tmp_path)
    with pytest.raises(rv.Error, match="Cannot make the folder"):
        ours.save(tmp_path / "tokenizer.json")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "tokenizer.json"]
