"""Tokenizing, embedding and classifying texts."""

import io
import itertools
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import ranvier as rv
from ranvier import pretrained
from ranvier.pretrained import progress
from tests.pretrained.tiny import BERT, assert_close, edit_json, output_of, saved, write_vocabulary

TEXTS = ["a b c", "", "Ab É 中b [MASK] ?!", "x y " * 30, "q"]
FLAGS = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}


def bert(folder, name="BertModel", **options):
    """A model of transformers and its tokenizer, which `folder` holds."""
    model = saved(folder, name, **BERT | options)
    write_vocabulary(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder, model_max_length=20)


def write_modules(folder, *kinds, **pooling):
    modules = [
        {"path": f"{index}_{kind}" * bool(index), "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(["Transformer", *kinds])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    edit_json(folder / "1_Pooling" / "config.json", **pooling)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_lower_case": False, "tokenize_chinese_chars": False},
        {"strip_accents": False, "model_max_length": 6, "truncation_side": "left"},
        {"added_tokens_decoder": {"40": {"content": "?!", "special": False}}},
    ],
)
@pytest.mark.parametrize("as_json", [False, True])
def test_word_pieces_are_those_of_transformers(tmp_path, options, as_json):
    edit_json(tmp_path / "tokenizer_config.json", **options)
    bert(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    if as_json:
        theirs.save_pretrained(tmp_path)
    ours, limit = pretrained.load(tmp_path), options.get("model_max_length", 20)
    expected = theirs(TEXTS, truncation=True, max_length=limit)
    assert ours.tokenize(TEXTS, truncate=True) == expected.input_ids
    pairs = list(itertools.product([*TEXTS, "d e f " * 3, "g h " * 5], repeat=2))
    expected = theirs(pairs, truncation=True, max_length=limit)
    found = ours.tokenize(pairs, truncate=True)
    assert found == {"ids": expected.input_ids, "segments": expected.token_type_ids}


@pytest.mark.parametrize(
    "options",
    [
        {"do_lower_case": False},
        {"strip_accents": False, "tokenize_chinese_chars": False},
        {"split_special_tokens": True},
        {"added_tokens_decoder": {"40": {"content": "?!", "special": False}}},
    ],
    ids=str,
)
def test_the_tokenizers_options_overrule_its_file(tmp_path, options):
    bert(tmp_path)[1].save_pretrained(tmp_path)
    before = pretrained.load(tmp_path).tokenize(TEXTS[:3])
    edit_json(tmp_path / "tokenizer_config.json", **options)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS[:3]).input_ids
    assert pretrained.load(tmp_path).tokenize(TEXTS[:3]) == expected != before


def test_version_1_of_the_tokenizers_library_is_refused(tmp_path, monkeypatch):
    bert(tmp_path)
    monkeypatch.setattr(tokenizers, "__version__", "1.0.1")
    with pytest.raises(rv.Error, match=r'tokenizers 1\.0\.1.*"tokenizers<1"'):
        pretrained.load(tmp_path).tokenize(TEXTS[:1])


def test_a_long_text_is_refused_unless_it_may_be_cut(tmp_path):
    bert(tmp_path, "BertForSequenceClassification")
    ours, fits = pretrained.load(tmp_path), "a " * 18
    for method in (ours.tokenize, ours.classify):
        with pytest.raises(rv.ShapeError, match=r"Text 512 has 21 tokens.* 20\..*truncate=True"):
            method(["a"] * 512 + [fits + "b"])
        with pytest.raises(rv.ShapeError, match="Text 0 has 22 tokens"):
            method([(fits, "b")])
        assert method([fits + "b"], truncate=True) == method([fits])
    assert ours.classify(fits + "b", truncate=True) == ours.classify(fits)


def test_byte_pairs_are_those_of_transformers(tmp_path):
    saved(tmp_path, "RobertaModel", **BERT)
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    trained.train_from_iterator(TEXTS * 2, 280, show_progress=False, special_tokens=special)
    trained.save_model(str(tmp_path))
    theirs, texts = transformers.AutoTokenizer.from_pretrained(tmp_path), [*TEXTS, "a<pad> b"]
    expected = theirs(texts, truncation=True, max_length=18).input_ids
    assert pretrained.load(tmp_path).tokenize(texts, truncate=True) == expected
    theirs.save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", add_prefix_space=True)
    spaced = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts[:1]).input_ids
    assert pretrained.load(tmp_path).tokenize(texts[:1]) == spaced != expected[:1]


@pytest.mark.parametrize(
    ("pooling", "summary"),
    [
        (None, lambda x: x.mean(0)),
        (FLAGS, lambda x: np.concatenate([x[0], x.mean(0)])),
        ({"pooling_mode": ["lasttoken", "max"]}, lambda x: np.concatenate([x[-1], x.max(0)])),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda x: x.sum(0) / len(x) ** 0.5),
        ({"pooling_mode": "weightedmean"}, lambda x: np.average(x, 0, range(1, len(x) + 1))),
    ],
)
def test_texts_are_pooled_as_the_repository_says(tmp_path, pooling, summary):
    theirs, tokenizer = bert(tmp_path)
    if pooling:
        write_modules(tmp_path, "Pooling", **pooling)
    ids = tokenizer(TEXTS, truncation=True).input_ids
    expected = [summary(output_of(theirs, each)) for each in ids]
    ours = pretrained.load(tmp_path)
    assert_close(ours.embed(TEXTS), expected)
    assert_close(ours.embed(TEXTS[0]), expected[0])
    assert ours.embed([]).shape == (0, len(expected[0]))


def test_prompts_case_limit_and_normalization(tmp_path):
    edit_json(tmp_path / "tokenizer_config.json", do_lower_case=False)
    theirs, tokenizer = bert(tmp_path)
    write_modules(tmp_path, "Pooling", "Normalize", include_prompt=False)
    edit_json(tmp_path / "sentence_bert_config.json", max_seq_length=8, do_lower_case=True)
    settings = {"prompts": {"query": "q : ", "passage": "p "}, "default_prompt_name": "passage"}
    edit_json(tmp_path / "config_sentence_transformers.json", **settings)
    ours = pretrained.load(tmp_path)
    for name, prompt, steps in [(None, "p ", 2), ("query", "q : ", 3)]:
        ids = tokenizer([prompt + x.lower() for x in TEXTS], truncation=True, max_length=8)
        means = [output_of(theirs, each)[steps:].mean(0) for each in ids.input_ids]
        assert_close(ours.embed(TEXTS, prompt=name), [x / np.linalg.norm(x) for x in means])
    with pytest.raises(rv.Error, match="Did you mean 'query'"):
        ours.embed(TEXTS, prompt="querry")


def test_a_dense_module_is_applied_and_saved(tmp_path):
    theirs, tokenizer = bert(tmp_path)
    write_modules(tmp_path, "Pooling", "Dense", pooling_mode="cls")
    edit_json(tmp_path / "2_Dense" / "config.json", in_features=12, out_features=5)
    with pytest.raises(rv.Error, match=r"2_Dense/model\.safetensors' must be there"):
        pretrained.load(tmp_path).embed(TEXTS)
    dense = torch.nn.ModuleDict({"linear": torch.nn.Linear(12, 5)}).requires_grad_(False)
    safetensors.torch.save_file(dense.state_dict(), tmp_path / "2_Dense" / "model.safetensors")
    pretrained.load(tmp_path).save(tmp_path / "again")
    firsts = [output_of(theirs, ids)[0] for ids in tokenizer(TEXTS, truncation=True).input_ids]
    expected = dense["linear"](torch.tensor(np.stack(firsts))).tanh()
    assert_close(pretrained.load(tmp_path / "again").embed(TEXTS), expected)


@pytest.mark.parametrize(
    ("kinds", "pooling", "named"),
    [(["Pooling", "LSTM"], {}, "LSTM"), (["Pooling"], {"pooling_mode": "median"}, "median")],
)
def test_a_module_that_is_not_supported_is_named(tmp_path, kinds, pooling, named):
    bert(tmp_path)
    write_modules(tmp_path, *kinds, **pooling)
    with pytest.raises(rv.Error, match=named):
        pretrained.load(tmp_path).embed(TEXTS)


@pytest.mark.parametrize(
    ("options", "function"),
    [
        ({"id2label": {0: "x", 1: "y", 2: "z"}}, lambda x: x.softmax(-1)),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, torch.sigmoid),
        ({"num_labels": 1}, torch.sigmoid),
        ({"num_labels": 1, "problem_type": "regression"}, lambda x: x),
    ],
)
def test_scores_are_those_of_transformers(tmp_path, options, function):
    theirs, tokenizer = bert(tmp_path, "BertForSequenceClassification", **options)
    ours, texts = pretrained.load(tmp_path), [*TEXTS, ("a b", "c d e")]
    for text, scores in zip(texts, ours.classify(texts, truncate=True), strict=True):
        inputs = tokenizer([text], truncation=True, return_tensors="pt")
        expected = function(theirs(**inputs).logits[0]).tolist()
        assert_close([scores[label] for label in theirs.config.id2label.values()], expected)
        assert list(scores.values()) == sorted(scores.values(), reverse=True)
    assert ours.classify("q").keys() == scores.keys() and ours.classify([]) == []
    assert_close(ours.embed("q"), output_of(theirs.bert, tokenizer("q").input_ids).mean(0))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    bert(folder := tmp_path_factory.mktemp("bert"))
    return pretrained.load(folder)


@pytest.mark.parametrize("form", [tuple, iter, np.array, pd.Series])
def test_any_ordered_collection_is_taken(encoder, form):
    assert encoder.tokenize(form(TEXTS[:3])) == encoder.tokenize(TEXTS[:3])


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a"] * 300 + [None], "Text 300 .* NoneType"),
        ([b"a"], "Text 0 .* bytes"),
        (["a", "\ud800"], "Text 1 has a lone surrogate"),
        ({"a", "b"}, "got a set"),
        (pd.DataFrame({"text": ["a"]}), "one of its columns"),
        (3, "got a int"),
    ],
)
def test_what_is_no_text_is_named(encoder, texts, message):
    with pytest.raises(rv.Error, match=message):
        encoder.embed(texts)


def test_an_encoder_with_no_head_says_how_to_get_one(encoder):
    with pytest.raises(rv.Error, match="labels="):
        encoder.classify(TEXTS)


def test_it_pickles_after_use(encoder):
    expected = encoder.embed(TEXTS)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(encoder)).embed(TEXTS), expected)


@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_long_call_shows_progress_on_a_terminal_alone(encoder, monkeypatch, on_terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return on_terminal

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", stream := Stream())
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    assert len(encoder.embed(["a"] * 600)) == 600
    assert ("512/600" in stream.getvalue()) == bool(stream.getvalue()) == on_terminal
