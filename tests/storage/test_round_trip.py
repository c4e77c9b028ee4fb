import collections
import dataclasses
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import ranvier as rv
from ranvier import storage
from ranvier.core import dtypes
from tests.storage.samples import Carry, everything, exactly, split_safetensors

FIXTURE = Path(__file__).parent / "fixtures" / "version_1.safetensors"
ONE = rv.asarray(np.ones(1))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


def nested(depth, wrap):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


VALUES = {
    "none": None,
    "floats": [0.0, -0.0, 1.0, 5e-324, 0.1, float("inf"), -float("inf"), -float("nan")],
    "integers": [True, 0, -(2**53), 2**53 + 1, -(2**64), 10**5000],
    "text": ["", '"\\', "[" * 500, "日本語", "\ud800", "\0\n", '{"checksum":"'],
    "empty": [[], (), {}, set(), frozenset(), b""],
    "keys": {1: 0, "1": 1, None: 2, (1, (2.5,)): 3, frozenset([1]): 4, 10**5000: ONE, b"": ONE},
    "keys that look like tags": {"tensor": "x", "dict": [], "float": 1},
    "names that collide": {"a/b": ONE, "a": {"b": ONE + 1}, "a/b#1": ONE + 2, 1: ONE, "1": -ONE},
    "awkward names": {"__metadata__": ONE, "": ONE + 1, "\ud800\n": ONE + 2},
    "bare tensor": ONE,
    "scalars": [np.float64(0.1), np.int8(-3), np.bool_(True), np.complex64(1j)],
    "deep": nested(64, lambda inner: {"a": inner}),
    "everything": everything(),
}


@pytest.mark.parametrize("name", VALUES)
def test_values_come_back_exactly(path, name):
    rv.save(path, VALUES[name])
    assert exactly(rv.load(path)) == exactly(VALUES[name])


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_dtype_and_layout(path, dtype):
    base = (np.arange(24) % 7).astype(dtype).reshape(2, 3, 4)
    layouts = [base, base.T, base[:, ::-1, ::2], base[0, 0, 1, ...], base[:0]]
    layouts.append(np.broadcast_to(base[0, 0], (3, 4)))
    if dtype != rv.bfloat16:
        layouts.append(base.astype(dtype.newbyteorder()))
    rv.save(path, layouts)
    for loaded, saved in zip(rv.load(path), layouts, strict=True):
        assert (type(loaded), loaded.dtype, loaded.shape) == (rv.Tensor, dtype, saved.shape)
        assert loaded.tolist() == saved.tolist()


def test_files_do_not_depend_on_the_backend(path, backend):
    rv.save(path, {"x": rv.asarray([1.5, 2.5]) * 2})
    assert (rv.load(path)["x"] + 1).tolist() == [4, 6]
    content = path.read_bytes()
    rv.save(path, {"x": np.array([3, 5], np.float32)})
    assert path.read_bytes() == content


def test_version_1_still_loads_and_is_still_written(path):
    assert exactly(rv.load(FIXTURE)) == exactly(everything())
    rv.save(path, everything())
    assert path.read_bytes() == FIXTURE.read_bytes()


def test_the_checksum_is_as_documented():
    text = split_safetensors(FIXTURE.read_bytes())[0]["__metadata__"]["ranvier"]
    document = json.loads(text)
    unsigned = json.dumps({**document, "checksum": ""}, sort_keys=True, separators=(",", ":"))
    digest = hashlib.sha256(unsigned.encode())
    for name, array in sorted(safetensors.numpy.load_file(FIXTURE).items()):
        label = json.dumps([name, array.dtype.name, array.shape], separators=(",", ":"))
        digest.update(label.encode() + array.tobytes())
    assert document["checksum"] == "sha256:" + digest.hexdigest()


def test_another_process_writes_the_same_bytes_and_finds_weights_unimported(path, tmp_path):
    weights = (rv.nn.Input("x") >> rv.nn.Dense(2)).init(np.ones((1, 3), np.float32))
    rv.save(path, [set("abcdefgh"), weights.freeze("dense_0")])
    copy = tmp_path / "copy.safetensors"
    script = "import sys, ranvier as rv; rv.save(sys.argv[2], rv.load(sys.argv[1]))"
    environment = {**os.environ, "PYTHONHASHSEED": "123"}
    subprocess.run([sys.executable, "-c", script, path, copy], check=True, env=environment)
    assert copy.read_bytes() == path.read_bytes()


def test_the_plain_library_reads_tensors_by_path(path):
    kernel = np.arange(6.0).reshape(2, 3).T
    rv.save(path, {"dense": {"kernel": kernel}, "moments": [ONE]})
    plain = safetensors.numpy.load_file(path)
    assert {name: array.tolist() for name, array in plain.items()} == {
        "dense/kernel": kernel.tolist(),
        "moments/0": [1],
    }


def define_point():
    @rv.tree.register_dataclass
    @dataclasses.dataclass
    class Point:
        x: int

        def __post_init__(self):
            self.x += 1

    return Point


def test_the_latest_class_wins_unless_one_is_named_and_no_constructor_runs(path):
    first, second = define_point(), define_point()
    rv.save(path, first(1))
    assert (type(rv.load(path)), rv.load(path).x) == (second, 2)
    assert type(rv.load(path, custom=[first])) is first
    with pytest.raises(rv.Error, match="list of classes"):
        rv.load(path, custom=first)


def test_an_unknown_class_imports_nothing(path, tmp_path, monkeypatch):
    (tmp_path / "never_imported.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    pair = collections.namedtuple("Vanishing", "a b", module="never_imported")
    rv.save(path, {pair(0, 0): pair(1, 2)})
    pair.__name__ = "Renamed"
    with pytest.raises(storage.UnknownClassError, match=r"'Vanishing'.*never_imported.*plain=True"):
        rv.load(path)
    assert rv.load(path, plain=True) == {(("a", 0), ("b", 0)): {"a": 1, "b": 2}}


def cyclic():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [0, len]}, "'a/1'.*never code"),
        ({"a": Carry(Path(), frozenset())}, "'a/weights'.*Path"),
        (dataclasses.make_dataclass("Bare", ["x"])(1), "register_dataclass"),
        ({"a": np.array(["text"])}, "'a'.*dtype"),
        (np.array([None]), "object"),
        (np.ma.masked_less([1, 2], 2), "mask"),
        (collections.defaultdict(list), "defaultdict"),
        (cyclic(), "contains itself"),
        (nested(65, lambda inner: [inner]), "limit of 64"),
        ("x" * (33 << 20), "limit of 33,554,432"),
    ],
    ids=range(10),
)
def test_what_cannot_be_saved_is_named_and_leaves_no_file(path, value, message):
    with pytest.raises(rv.Error, match=message):
        rv.save(path, value)
    assert not list(path.parent.iterdir())


def test_misused_arguments(path):
    with pytest.raises(rv.Error, match="path, not a dict"):
        rv.save({"a": 1}, path)
    with pytest.raises(rv.Error, match=r"np\.savez"):
        rv.save(path.with_suffix(".npz"), {})


def test_a_file_of_another_kind_says_what_opens_it(path):
    storage.write(path, "state", [1])
    assert storage.read(path, "state") == rv.load(path) == [1]
    with pytest.raises(rv.Error, match=r"saved model.*train\.load_state") as caught:
        storage.read(path, "model")
    assert not isinstance(caught.value, storage.DamagedFileError)
    safetensors.numpy.save_file({"a": np.ones(1)}, path)
    with pytest.raises(rv.Error, match=r"not saved by Ranvier.*rv\.load"):
        storage.read(path, "model")


def test_the_bytes_are_those_that_the_safetensors_library_writes(tmp_path):
    real = [dtype for dtype in dtypes.ALL if dtype.kind != "c"]
    arrays = {f"é {n}": np.arange(n).astype(dtype) for n, dtype in enumerate(real * 2)}
    rv.save(tmp_path / "ours", arrays)
    with safetensors.safe_open(tmp_path / "ours", "numpy") as file:
        theirs = safetensors.numpy.save(arrays, file.metadata())
    assert (tmp_path / "ours").read_bytes() == theirs
