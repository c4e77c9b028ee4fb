import numpy as np
import pytest
import safetensors.numpy

import ranvier as rv
from tests.storage.samples import npy_bytes

BASE = np.arange(12).reshape(3, 4)
ARRAYS = {
    "plain": BASE.astype(np.float32),
    "fortran": np.asfortranarray(BASE),
    "big-endian": BASE.astype(">f8"),
    "scalar": np.array(2.5, np.float16),
    "empty": np.zeros((0, 3), np.uint8),
    "bool": BASE % 2 == 0,
    "größe/complex": BASE * 1j,
}


def check(loaded, array):
    assert (type(loaded), loaded.shape) == (rv.Tensor, array.shape)
    assert (loaded.dtype.name, loaded.tolist()) == (array.dtype.name, array.tolist())


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy(tmp_path, name, version):
    with open(tmp_path / "no suffix", "wb") as file:
        np.lib.format.write_array(file, ARRAYS[name], version)
    check(rv.load(tmp_path / "no suffix"), ARRAYS[name])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("arrays", [ARRAYS, {}], ids=["full", "empty"])
def test_npz(tmp_path, save, arrays):
    save(tmp_path / "a.npz", **arrays)
    loaded = rv.load(tmp_path / "a.npz")
    assert list(loaded) == list(arrays)
    for name, array in arrays.items():
        check(loaded[name], array)


def test_safetensors_with_other_metadata(tmp_path):
    arrays = {"fc.weight": ARRAYS["plain"], "half": BASE.astype(rv.bfloat16), "n": np.array(3)}
    safetensors.numpy.save_file(arrays, tmp_path / "a.safetensors", {"format": "pt"})
    loaded = rv.load(str(tmp_path / "a.safetensors"))
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        check(loaded[name], array)


def test_loaded_tensors_outlive_their_file(tmp_path):
    safetensors.numpy.save_file({"a": BASE}, tmp_path / "a.safetensors")
    loaded = rv.load(tmp_path / "a.safetensors")
    (tmp_path / "a.safetensors").write_bytes(b"")
    check(loaded["a"], BASE)


def test_booleans_become_zero_or_one(tmp_path):
    (tmp_path / "a.npy").write_bytes(npy_bytes((3,), "|b1", b"\0\2\xff"))
    assert np.asarray(rv.load(tmp_path / "a.npy")).tobytes() == b"\0\1\1"


@pytest.mark.parametrize("first", ["plain", "empty", "scalar"])
def test_an_npy_of_two_arrays_says_so(tmp_path, first):
    with open(tmp_path / "a.npy", "wb") as file:
        np.save(file, ARRAYS[first])
        np.save(file, BASE)
    with pytest.raises(rv.Error, match="holds several arrays"):
        rv.load(tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("contents", "kind"),
    [
        (b'{"text":{"hidden_size": 8}}', "is JSON, but no index"),
        (b"GGUF\3\0\0\0", "is a GGUF file"),
        (b"PAR1\x15\4", "is a Parquet file"),
    ],
)
def test_a_file_that_lies_beside_weights_says_what_it_is(tmp_path, contents, kind):
    (tmp_path / "a").write_bytes(contents)
    with pytest.raises(rv.Error, match=kind):
        rv.load(tmp_path / "a")
