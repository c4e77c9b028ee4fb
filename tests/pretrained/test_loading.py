"""What `load` makes of odd and bad repositories."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import huggingface_hub.constants
import numpy as np
import pytest
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from safetensors.numpy import load_file, save_file

import ranvier as rv
from ranvier import pretrained
from tests.pretrained.tiny import BERT, edit_json, saved


@pytest.fixture
def folder(tmp_path):
    saved(tmp_path, "BertModel", **BERT)
    return tmp_path


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "mpnet"},
        {"model_type": None},
        {"architectures": ["BertForQuestionAnswering"]},
        {"architectures": 3},
        {"position_embedding_type": "relative_key"},
        {"is_decoder": True},
        {"is_causal": True},
        {"add_cross_attention": True},
        {"hidden_act": "laplace"},
        {"hidden_act": ["gelu"]},
        {"pruned_heads": {"0": [1]}},
        {"quantization_config": {"bits": 4}},
        {"auto_map": {"AutoModel": "code.Model"}},
        {"hidden_size": "12"},
        {"layer_norm_eps": -1},
        {"layer_norm_eps": None},
        {"hidden_act": None},
        {"num_attention_heads": None},
        {"transformers_weights": "other.safetensors"},
        {"configuration_files": ["config.4.0.0.json"]},
        {"per_layer_config": {"1": {"hidden_act": "relu"}}},
    ],
    ids=str,
)
def test_an_option_that_is_not_honoured_is_named(folder, options):
    edit_json(folder / "config.json", **options)
    with pytest.raises(rv.Error, match=next(iter(options))):
        pretrained.load(folder)


def test_what_changes_nothing_is_taken(folder):
    expected = pretrained.load(folder).weights
    edit_json(folder / "config.json", directionality="bidi", architectures=None, pruned_heads={})

    def as_from_tensorflow(tensors):
        old = {k.replace("Norm.weight", "Norm.gamma"): x for k, x in tensors.items()}
        old = {"bert." + k.replace("Norm.bias", "Norm.beta"): x for k, x in old.items()}
        return old | {"bert.embeddings.position_ids": np.arange(20)[None]}

    edit_tensors(folder, as_from_tensorflow)
    rv.tree.map(np.testing.assert_array_equal, pretrained.load(str(folder)).weights, expected)


def test_every_tensor_that_does_not_fit_is_listed(folder):
    def damaged(tensors):
        del tensors["embeddings.LayerNorm.bias"]
        wrong = {"encoder.layer.1.output.dense.weight": np.ones((10, 12), np.float32)}
        return tensors | wrong | {"encoder.gate": np.ones(3, np.float32)}

    edit_tensors(folder, damaged)
    with pytest.raises(rv.Error) as caught:
        pretrained.load(folder)
    assert str(caught.value).splitlines()[1:] == [
        "  missing: bert.embeddings.LayerNorm.bias of shape (12,)",
        "  extra: bert.encoder.gate of shape (3,)",
        "  misshapen: bert.encoder.layer.1.output.dense.weight has shape (10, 12), but needs "
        "(12, 10)",
    ]


def test_integer_weights_are_refused(folder):
    edit_tensors(folder, lambda tensors: {k: x.astype(np.int8) for k, x in tensors.items()})
    with pytest.raises(rv.Error, match="int8"):
        pretrained.load(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", b"{", "config.json' is damaged"),
        ("config.json", b"[]", "JSON object"),
        ("model.safetensors", None, "pickled checkpoint"),
        ("model.safetensors", b"\x80\x04K\x01.", "is a pickle"),
        ("model.safetensors", b"version https://git-lfs", "git lfs pull"),
        ("tokenizer.json", b"{}", "tokenizer.json' is damaged"),
        ("tokenizer_config.json", b"{}", "has no tokenizer.json"),
    ],
)
def test_a_bad_file_is_named(folder, name, content, message):
    (folder / "pytorch_model.bin").write_bytes(b"\x80\x04K\x01.")
    (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    with pytest.raises(rv.Error, match=message):
        pretrained.load(folder).tokenize(["a"])


def test_an_index_cannot_name_a_file_outside_its_folder(folder):
    (inner := folder / "inner").mkdir()
    (folder / "config.json").rename(inner / "config.json")
    homes = dict.fromkeys(load_file(folder / "model.safetensors"), "../model.safetensors")
    (inner / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    with pytest.raises(rv.Error, match="outside its folder"):
        pretrained.load(inner)


@pytest.mark.parametrize("labels", ["ab", [], ["a", "a"], [0, 1], {"a", "b"}, 2])
def test_bad_labels(folder, labels):
    with pytest.raises(rv.Error, match="list of different names"):
        pretrained.load(folder, labels=labels)


def test_bad_places(folder):
    for arguments, message in [
        ([folder / "absent"], "is no folder"),
        ([folder / "model.safetensors"], "is no folder"),
        ([folder, "main"], "no revisions"),
        ([None], "NoneType"),
    ]:
        with pytest.raises(rv.Error, match=message):
            pretrained.load(*arguments)


def test_offline_with_nothing_cached_and_without_pytorch(folder):
    program = f"""
import sys, ranvier as rv
rv.pretrained.load({str(folder)!r})
try:
    rv.pretrained.load("someone/something")
except rv.Error as error:
    print(error)
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "cache")}
    output = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    assert "'someone/something' is not in the cache, and could not be downloaded" in output


@pytest.mark.parametrize(
    ("held", "is_listed", "message"),
    [
        (["config.json", "modules.json"], True, "partly in the cache: model.safetensors could not"),
        (["config.json", "model.safetensors"], True, "partly in the cache: modules.json could not"),
        (["config.json"], False, "may hold only part.*loading the folder"),
        (["config.json", "model.safetensors"], False, "may hold only part"),
        (["config.json", "model.safetensors", "modules.json"], True, None),
    ],
)
def test_offline_with_a_part_cached(folder, monkeypatch, held, is_listed, message):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(folder / "cache"))
    home, commit = folder / "cache" / "models--some--model", "a" * 40
    (snapshot := home / "snapshots" / commit).mkdir(parents=True)
    (home / "refs").mkdir()
    (home / "refs" / "main").write_text(commit)
    (folder / "modules.json").write_text("[]")
    for name in held:
        shutil.copy(folder / name, snapshot)
    if is_listed:
        names = ("config.json", "model.safetensors", "modules.json", "README.md")
        write_tree_cache(str(home), commit, dict.fromkeys(names, TreeCacheEntry(1, commit)))
    if message is None:
        assert pretrained.load("some/model").model == pretrained.load(folder).model
    else:
        with pytest.raises(rv.Error, match=message):
            pretrained.load("some/model")


def test_loading_holds_no_second_copy(tmp_path):
    sizes = {"hidden_size": 192, "intermediate_size": 768, "num_hidden_layers": 4}
    saved(tmp_path, "BertModel", **BERT | sizes)
    tracemalloc.start()
    pretrained.load(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 < peak / (tmp_path / "model.safetensors").stat().st_size < 1.4
