import json
import os

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import save_file

import ranvier as rv
from tests.systems import needs_links, needs_posix

INDEX = "model.safetensors.index.json"
A, B = np.arange(3.0), np.ones((2, 2), np.int8)


@pytest.fixture
def tied_module():
    torch.manual_seed(0)
    module = torch.nn.Sequential(
        torch.nn.Embedding(5, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 5)
    )
    module[2].weight = module[0].weight
    return module


def as_lists(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder / INDEX


def test_tied_tensors_have_all_their_names(tmp_path, tied_module):
    safetensors.torch.save_model(tied_module, tmp_path / "model.safetensors")
    loaded = rv.load(tmp_path / "model.safetensors")
    assert as_lists(loaded) == as_lists(tied_module.state_dict())
    assert np.shares_memory(np.asarray(loaded["0.weight"]), np.asarray(loaded["2.weight"]))


def test_other_metadata_adds_and_replaces_nothing(tmp_path):
    save_file({"pt": A, "b": B}, tmp_path / "a", {"format": "pt", "b": "pt", "note": "hello"})
    assert as_lists(rv.load(tmp_path / "a")) == as_lists({"pt": A, "b": B})


def test_shards_with_tied_tensors(tmp_path, tied_module):
    huggingface_hub.save_torch_model(tied_module, tmp_path, max_shard_size=90)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert as_lists(rv.load(tmp_path / INDEX)) == as_lists(tied_module.state_dict())


@needs_links
def test_shards_in_the_hugging_face_cache(tmp_path, tied_module, monkeypatch):
    snapshot, blobs = tmp_path / "snapshots" / "1a2b", tmp_path / "blobs"
    snapshot.mkdir(parents=True), blobs.mkdir()
    huggingface_hub.save_torch_model(tied_module, snapshot, max_shard_size=90)
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    monkeypatch.chdir(snapshot)
    for path in (snapshot / INDEX, INDEX):
        assert as_lists(rv.load(path)) == as_lists(tied_module.state_dict())


def test_the_index_decides_between_copies_and_nothing_unlisted_is_lost(tmp_path):
    (tmp_path / "below").mkdir()
    save_file({"a": A, "b": -B, "unlisted": A}, tmp_path / "1")
    save_file({"a": -A, "b": B}, tmp_path / "below" / "2")
    loaded = rv.load(write_index(tmp_path, {"a": "1", "b": "below/2"}))
    assert as_lists(loaded) == as_lists({"a": A, "b": B, "unlisted": A})


@pytest.mark.parametrize("name", ["../secret", "in/../../secret", "{}/secret", "..\\secret", "C:a"])
def test_an_index_names_no_file_outside_its_folder(tmp_path, name):
    (tmp_path / "model" / "in").mkdir(parents=True)
    save_file({"a": A}, tmp_path / "secret")
    with pytest.raises(rv.Error, match="outside its folder"):
        rv.load(write_index(tmp_path / "model", {"a": name.format(tmp_path)}))


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"a": "1", "b": "absent"}, "shard '.*absent': there is no such file"),
        ({"a": "1", "b": "1"}, "puts 'b' in '.*1', which lacks it"),
        ({"a": "1", "b": "2"}, "which shard's 'both'"),
        ({"a": "cut"}, "cut' is damaged"),
        ({"a": "pointer"}, "pointer' is a Git LFS pointer"),
        ({"a": "pytorch.bin"}, "pytorch.bin' is no safetensors file"),
        ({"a": INDEX}, "json' is no safetensors file"),
        pytest.param({"a": "pipe"}, "not a regular file", marks=needs_posix("pipes in folders")),
        ({"a": 1}, "json' is damaged"),
        (["1"], "json' is damaged"),
    ],
)
def test_a_bad_shard_or_index_is_named(tmp_path, weight_map, message):
    save_file({"a": A, "both": A}, tmp_path / "1")
    save_file({"b": B, "both": B}, tmp_path / "2")
    (tmp_path / "cut").write_bytes((tmp_path / "1").read_bytes()[:-1])
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1")
    torch.save({}, tmp_path / "pytorch.bin")
    if "pipe" in str(weight_map):
        os.mkfifo(tmp_path / "pipe")
    with pytest.raises(rv.Error, match=message):
        rv.load(write_index(tmp_path, weight_map))


def test_a_header_whose_length_reads_as_a_brace_is_no_index(tmp_path):
    header = json.dumps({"a": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}}).encode()
    (tmp_path / "a").write_bytes(b"{" + bytes(7) + header.ljust(ord("{")) + b"\7")
    assert rv.load(tmp_path / "a")["a"].item() == 7
