import io
import json
import os
import pickle
import random
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import ranvier as rv
from ranvier import storage
from ranvier.storage import container, encoding
from tests.storage.samples import everything, npy_bytes, safetensors_bytes, split_safetensors
from tests.systems import needs_posix


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def written(save, *args, **kwargs):
    buffer = io.BytesIO()
    save(buffer, *args, **kwargs)
    return buffer.getvalue()


def archive(members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        for name, content in members.items():
            file.writestr(zipfile.ZipInfo(name), content, method)
    return buffer.getvalue()


def declaring(size, content):
    """An archive of one member whose directory lies about its size."""
    at = content.rindex(b"PK\1\2") + 24
    return content[:at] + size.to_bytes(4, "little") + content[at + 4 :]


def one_tensor(dtype, shape, size, payload):
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}
    return safetensors_bytes({"w": entry}, payload)


def with_document(text):
    return safetensors_bytes({"__metadata__": {"ranvier": text}})


def signed(node, arrays):
    """A file with a right checksum around any JSON, as a forger would make it."""
    return b"".join(container.serialize("forged", container.Document(1, "tree", node), arrays))


GOOD = signed(*encoding.encode(everything())[:2])
BAD = {
    "empty": (b"", "is empty"),
    "text": (b"a,b\n1,2\n3,4\n", r"no \.safetensors, \.npy or \.npz"),
    "lfs pointer": (b"version https://git-lfs.example/spec/v1\n", "Git LFS"),
    "web page": (b"<!DOCTYPE html>", "web page"),
    "hdf5": (b"\x89HDF\r\n\x1a\n", "HDF5"),
    "pickle": (pickle.dumps(Trap()), "is a pickle"),
    "torch": (archive({"model/data.pkl": pickle.dumps(Trap())}), "holds a pickle"),
    "object npy": (written(np.save, np.array([Trap()])), "pickle"),
    "object npz": (written(np.savez, a=np.array([Trap()])), "'a' is a pickle"),
    "text npz": (written(np.savez, names=["x"]), "'names' has the dtype <U1"),
    "other zip": (archive({"notes.txt": b""}), r"no \.npz.*notes\.txt"),
    "bzip2": (archive({"a.npy": npy_bytes((0,))}, zipfile.ZIP_BZIP2), "never uses"),
    "npy claims more": (npy_bytes((10**12,)), "claims 4,000,000,000,000 bytes but 0"),
    "npy claims less": (npy_bytes((1,), payload=bytes(9)), "claims 4 bytes but 9"),
    "npy negative": (npy_bytes((-1, -1), payload=bytes(4)), "damaged"),
    "npy long header": (b"\x93NUMPY\2\0\xff\xff\xff\xff{", "damaged"),
    "npz claims more": (archive({"a.npy": npy_bytes((10**12,))}), "'a' claims"),
    "npz expands": (declaring(2**31, archive({"a.npy": b""})), "limit of 268,435,456"),
    "npz hides its size": (
        declaring(100, archive({"a.npy": npy_bytes((2**23,), payload=bytes(2**25))})),
        "damaged",
    ),
    "header claims more": ((2**60).to_bytes(8, "little") + b"{}", "header claims"),
    "tensor claims more": (one_tensor("F32", [2**38], 2**40, b"1234"), "damaged"),
    "shape overflows": (one_tensor("F32", [0, 2**62, 2**62], 0, b""), "damaged"),
    "too many axes": (one_tensor("F32", [1] * 99, 4, b"1234"), "damaged"),
    "float8": (one_tensor("F8_E4M3", [4], 4, b"1234"), "'w'.*F8_E4M3"),
    "deep header": (safetensors_bytes(b'{"a":' + b"[" * 10**5), "limit of 200"),
    "deep document": (with_document("[" * 10**5 + "]" * 10**5), "limit of 200"),
    "deep after escapes": (with_document('["\\\\","\\"",' + "[" * 300), "limit of 200"),
    "newer": (with_document('{"version":3}'), "version 3.*Upgrade"),
    "no version": (with_document("{}"), "'version' is missing"),
    "truncated": (GOOD[:-1], "damaged"),
    "extended": (GOOD + b"\0", "damaged"),
    "altered": (GOOD[:-2] + b"\xff" + GOOD[-1:], "checksum"),
    "tensor used twice": (signed([{"tensor": "a"}] * 2, {"a": np.ones(1)}), "'a' is missing"),
    "unknown entry": (signed({"eval": "1"}, {}), "'eval'"),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "given.bin"


@pytest.mark.parametrize("name", BAD)
def test_refusal_names_the_file_and_the_cause_in_little_memory(path, name):
    content, message = BAD[name]
    path.write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(rv.Error, match=message) as caught:
            rv.load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert isinstance(caught.value, ValueError)
    assert "given.bin" in str(caught.value)
    assert peak < 8 << 20


def test_limits_on_the_header(path):
    path.write_bytes(with_document("[" + "0," * 4_000_000 + "0]"))
    with pytest.raises(rv.Error, match="limit of 4,000,000"):
        rv.load(path)
    path.write_bytes((40 << 20).to_bytes(8, "little") + b'{"')
    os.truncate(path, 41 << 20)
    with pytest.raises(rv.Error, match="limit of 33,554,432"):
        rv.load(path)


def test_the_limit_on_an_npz_can_be_set(path):
    path.write_bytes(written(np.savez_compressed, a=np.zeros(1000), b=np.zeros(1000)))
    with pytest.raises(rv.Error, match="max_bytes=16256"):
        rv.load(path, max_bytes=10_000)
    assert rv.load(path, max_bytes=16256)["b"].shape == (1000,)


def test_a_misspelt_path_suggests_the_right_one(tmp_path):
    rv.save(tmp_path / "model.safetensors", 1)
    with pytest.raises(FileNotFoundError, match=r"modle.*Did you mean 'model\.safetensors'") as e:
        rv.load(tmp_path / "modle.safetensors")
    assert isinstance(e.value, rv.Error)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "folder"),
        pytest.param("pipe", "regular", marks=needs_posix("pipes in folders")),
        ("a/b", "not exist"),
        ("\0", "null"),
    ],
)
def test_paths_that_are_no_files(tmp_path, name, message):
    if name == "pipe":
        os.mkfifo(tmp_path / name)
    for action in (rv.load, lambda path: rv.save(path, 1)):
        with pytest.raises(rv.Error, match=message):
            action(tmp_path / name)


def test_every_truncation_and_every_changed_byte_is_noticed(path):
    rv.save(path, {"w": np.arange(3.0), "best": 0.5})
    good = path.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    for content in flipped + [good[:at] for at in range(len(good))]:
        path.write_bytes(content)
        with pytest.raises(storage.DamagedFileError):
            rv.load(path)


def load_or_refuse(path, content):
    path.write_bytes(content)
    try:
        rv.load(path)
    except rv.Error:
        return False
    return True


def mutate_bytes(content, rng):
    at = rng.randrange(len(content))
    words = [b"\xff" * 4, bytes(4), b"-1", b"9" * 20, b"[", b'"', b"(", b"\\", rng.randbytes(1)]
    word = rng.choice(words)
    return content[:at] + word + content[at + rng.choice([len(word), len(word), 0, 9]) :]


SEEDS = {
    "ranvier": GOOD,
    "safetensors": safetensors.numpy.save({"a": np.ones((2, 3)), "b": np.array([True])}),
    "npy": written(np.save, np.ones((2, 3))),
    "npz": written(np.savez, a=np.ones(3), b=np.arange(2)),
    "compressed npz": written(np.savez_compressed, a=np.ones(300), b=np.arange(2)),
}
ROUNDS = int(os.environ.get("RANVIER_FUZZ_ROUNDS", "400"))


@pytest.mark.parametrize("name", SEEDS)
def test_fuzzed_bytes_load_or_raise_our_error(path, name):
    rng = random.Random(name)
    loads = 0
    for _ in range(ROUNDS):
        content = SEEDS[name]
        for _ in range(rng.randint(1, 3)):
            content = mutate_bytes(content, rng)
        loads += load_or_refuse(path, content)
    assert loads < ROUNDS


def places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


def test_fuzzed_json_with_a_right_checksum_loads_or_raises_our_error(path):
    rng = random.Random(0)
    node, arrays, _ = encoding.encode(everything())
    parts = [parent[key] for parent, key in places(node)] + [-1, 2**80, "", [], {}]
    loads = 0
    for _ in range(ROUNDS):
        forged = json.loads(json.dumps(node))
        parent, key = rng.choice(list(places(forged)))
        parent[key] = rng.choice(parts)
        loads += load_or_refuse(path, signed(forged, arrays))
    assert 0 < loads < ROUNDS


def test_fuzzed_headers_load_or_raise_our_error(path):
    rng = random.Random(1)
    values = [None, -1, 0, 1, 8, 2**31, 2**63, 2**64, 1.5, "I8", "C64", "F4", [], [0], {}]
    loads = 0
    for _ in range(ROUNDS):
        header, payload = split_safetensors(SEEDS["safetensors"])
        parent, key = rng.choice(list(places(header)))
        parent[key] = rng.choice(values)
        loads += load_or_refuse(path, safetensors_bytes(header, payload))
    assert 0 < loads < ROUNDS


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc and RLIMIT_AS")
def test_running_out_of_memory_is_an_error_and_no_crash(tmp_path):
    (tmp_path / "header").write_bytes(safetensors_bytes(b'{"a":[' + b"[0]," * 1_900_000 + b"0]}"))
    (tmp_path / "tensor").write_bytes(one_tensor("U8", [2**30], 2**30, b""))
    os.truncate(tmp_path / "tensor", (tmp_path / "tensor").stat().st_size + 2**30)
    script = """
import resource, ranvier as rv
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (64 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for name in ("header", "tensor"):
    try:
        rv.load(name)
    except rv.Error as error:
        print(isinstance(error, MemoryError))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert output.split() == [b"True", b"True"]
