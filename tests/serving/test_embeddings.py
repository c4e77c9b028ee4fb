"""Encoders, through the official client and the Open Inference Protocol."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from PIL import Image

import ranvier as rv
from ranvier import pretrained
from ranvier.serving import limits
from tests.pretrained.tiny import BERT, edit_json, saved, write_vocabulary
from tests.serving.servers import running

TEXTS = [" ".join("abcdefghijklmnopqr"[:count]) for count in range(19)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    saved(folder, "BertModel", **BERT | {"num_hidden_layers": 1})
    write_vocabulary(folder)
    return folder


@pytest.fixture(scope="module")
def encoder(folder):
    return pretrained.load(folder)


@pytest.fixture(scope="module")
def client(encoder):
    with running(encoder, "some/encoder") as client:
        yield client


@pytest.fixture(scope="module")
def embed(client):
    with client.openai() as official:
        yield lambda x, **options: official.embeddings.create(input=x, model=client.name, **options)


def vectors(answer):
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return np.array([each.embedding for each in answer.data])


def test_crowds_get_a_direct_calls_bits_and_compile_nothing(client, embed, encoder):
    rng = np.random.default_rng(0)
    picks = [rng.integers(len(TEXTS), size=rng.choice([1, 1, 2, 5, 70])) for _ in range(40)]
    traces = rv.compile_stats().traces
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda pick: embed([TEXTS[i] for i in pick]), picks))
    assert rv.compile_stats().traces == traces
    expected = encoder.embed(TEXTS)
    for pick, answer in zip(picks, answers, strict=True):
        np.testing.assert_array_equal(vectors(answer), expected[pick])


def test_every_form_of_input_and_output(client, embed, encoder):
    expected, ids = encoder.embed(TEXTS[2:4]), encoder.tokenize(TEXTS[2:4])
    for given in (TEXTS[2:4], ids, TEXTS[2], ids[0]):
        for options in ({}, {"encoding_format": "float", "dimensions": 12, "user": "u"}):
            answer = embed(given, **options)
            np.testing.assert_array_equal(vectors(answer), expected[: len(answer.data)])
    answer = embed(TEXTS[2:4])
    assert (answer.model, answer.usage.prompt_tokens, answer.usage.total_tokens) == (
        client.name,
        9,
        9,
    )
    np.testing.assert_array_equal(client.infer({"text": TEXTS[2:4]})["embedding"], expected)
    assert client.ports("outputs") == {"embedding": ("FP32", [-1, 12])}


def test_a_long_text_is_cut_only_if_asked(client, embed, encoder):
    with pytest.raises(openai.BadRequestError, match="Text 1 has 21 tokens"):
        embed(["a", TEXTS[-1] + " a"])
    answer = embed("a " * 99, extra_body={"truncate": True})
    np.testing.assert_array_equal(vectors(answer)[0], encoder.embed("a " * 99))
    rows = client.infer({"text": ["a " * 99], "truncate": [True]})["embedding"]
    np.testing.assert_array_equal(rows, vectors(answer))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"dimensions": 4}, "12 dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"normalize": True}, "does not support 'normalize'"),
        ({"input": None}, "input: Field required"),
        ({"input": []}, "not empty"),
        ({"input": ["a", 1]}, "input must be"),
        ({"input": [[True]]}, "input must be"),
        ({"input": [5, 6]}, "not from this model's tokenizer"),
        ({"input": [2, 10**30, 3]}, "not from this model's tokenizer"),
        ({"input": [2] + [5] * 19 + [3]}, "at most 20"),
        ({"input": ["a"] * (limits.ITEMS + 1)}, "2048 items"),
        ({"input": "a" * (limits.CHARACTERS + 1)}, "characters"),
        ({"input": "\ud800"}, "not JSON"),
    ],
)
def test_what_is_refused(client, fields, words):
    answer = client.ask("/v1/embeddings", {"model": client.name, "input": "a"} | fields)
    assert (answer.status, answer.body["error"]["type"]) == (400, "invalid_request_error")
    assert words in answer.error


def test_only_its_own_model_is_there(client, folder):
    with client.openai() as official:
        assert [model.id for model in official.models.list()] == ["some/encoder"]
        assert official.models.retrieve("some/encoder").owned_by == "ranvier"
        with pytest.raises(openai.NotFoundError) as raised:
            official.embeddings.create(input="a", model=str(folder))
        assert raised.value.code == "model_not_found"
        with pytest.raises(openai.BadRequestError, match="no model that writes"):
            official.chat.completions.create(
                messages=[{"role": "user", "content": "a"}], model=client.name
            )


def test_a_classifier_of_texts_and_pairs(folder):
    with rv.use_backend("numpy"):
        classifier = pretrained.load(folder, labels=["no", "yes", "maybe"])
        with running(classifier, context=16) as client:
            for texts in (["a b", "c"], [("a", "b c"), ("d", "e")]):
                answer, expected = client.infer({"text": texts}), classifier.classify(texts)
                assert answer["label"].tolist() == [next(iter(each)) for each in expected]
                scores = [[each[name] for name in answer["classes"]] for each in expected]
                np.testing.assert_allclose(answer["scores"], scores, rtol=1e-5)
            assert "at most 16" in client.send({"text": [TEXTS[16]]}).error
            assert "is BYTES" in client.send({"text": [1]}).error
            assert client.ask("/v1/embeddings", {"model": "m", "input": "a"}).status == 400


def test_quantizing(encoder):
    with rv.use_backend("numpy"), running(encoder, quantize="int8", context=16) as client:
        answer = client.infer({"text": ["a b"]})["embedding"]
        np.testing.assert_allclose(answer, encoder.quantize("int8").embed(["a b"]), atol=1e-6)
        assert not np.allclose(answer, encoder.embed(["a b"]), atol=1e-5)


def test_images_come_as_contents_and_never_as_names(tmp_path, monkeypatch):
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8}
    saved(tmp_path, "ViTForImageClassification", **sizes, intermediate_size=4, patch_size=4)
    edit_json(tmp_path / "preprocessor_config.json", size=8)
    levels = np.random.default_rng(0).integers(0, 256, (6, 9, 11, 3), np.uint8)
    files = []
    for each in levels:
        Image.fromarray(each).save(file := io.BytesIO(), "PNG")
        files.append(base64.encodebytes(file.getvalue()).decode())
    Image.fromarray(levels[0]).save(tmp_path / "a.png")
    with rv.use_backend("numpy"), running(tmp_path) as client:
        expected = [each["LABEL_1"] for each in pretrained.load(tmp_path).classify(levels)]
        for given in (levels, files):
            np.testing.assert_allclose(
                client.infer({"image": given})["scores"][:, 1], expected, 1e-5
            )
        for bad in (str(tmp_path / "a.png"), None, files[0][:100]):
            assert "Image 1 must be the contents" in client.send({"image": [files[0], bad]}).error
        monkeypatch.setattr(limits, "PIXELS", 98)
        assert "more than 98 pixels" in client.send({"image": files}).error
