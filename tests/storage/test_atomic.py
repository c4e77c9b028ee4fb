import errno
import os
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import ranvier as rv
from ranvier import storage
from tests.systems import needs_posix

NOT_UTF_8 = pytest.mark.skipif(sys.platform != "linux", reason="Other systems store names as text.")


@pytest.fixture
def path(tmp_path):
    rv.save(tmp_path / "run.safetensors", "first")
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize(
    ("code", "builtin"),
    [(errno.ENOSPC, OSError), (errno.EROFS, OSError), (errno.EACCES, PermissionError)],
)
def test_a_failed_save_keeps_the_last_one(path, monkeypatch, step, code, builtin):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, step, fail)
    with pytest.raises(builtin, match=rf"run\.safetensors.*{os.strerror(code)}") as caught:
        rv.save(path, "second")
    assert isinstance(caught.value, rv.Error)
    assert caught.value.errno == code
    assert rv.load(path) == "first"
    assert list(path.parent.iterdir()) == [path]


@needs_posix("limit on the size of a file")
def test_a_real_write_error_and_a_kill_keep_the_last_save(path):
    script = """
import os, resource, signal, sys, numpy as np, ranvier as rv
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
try:
    rv.save(sys.argv[1], np.ones(10_000))
except rv.Error as error:
    print(error.errno, flush=True)
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
rv.save(sys.argv[1], "second")
"""
    run = subprocess.run([sys.executable, "-B", "-c", script, path], capture_output=True)
    assert (run.returncode, int(run.stdout)) == (-signal.SIGKILL, errno.EFBIG)
    assert rv.load(path) == "first"
    assert len(list(path.parent.iterdir())) == 2
    storage.remove_leftovers(path.parent)
    assert list(path.parent.iterdir()) == [path]


@needs_posix("modes of files")
def test_links_and_permissions_survive(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o640)
    rv.save(link, "second")
    assert link.is_symlink()
    assert (rv.load(path), path.stat().st_mode & 0o777) == ("second", 0o640)


@pytest.mark.parametrize(
    "name", ["x" * 255, "données 模型.safetensors", pytest.param("caf\udce9", marks=NOT_UTF_8)]
)
def test_awkward_names(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    rv.save(name, [1])
    assert rv.load(name) == [1]


def test_a_save_takes_no_copy_of_the_tensors(tmp_path):
    tensors = {"mask": rv.zeros(1 << 23, dtype=rv.bool), "kernel": np.ones((1 << 10, 1 << 10))}
    rv.save(tmp_path / "warm", 0)
    tracemalloc.start()
    try:
        rv.save(tmp_path / "large", tensors)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
