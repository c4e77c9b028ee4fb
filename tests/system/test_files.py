"""Files that another program has open, and what else differs on Windows and macOS."""

import errno
import os
import sys
import threading
import types

import pytest

import ranvier as rv
from ranvier.system import files
from tests.systems import needs_windows
from tests.train.loops import COUNTER, quietly


@pytest.fixture
def path(tmp_path):
    rv.save(tmp_path / "run.safetensors", "first")
    return tmp_path / "run.safetensors"


def test_a_save_outlasts_a_reader_of_the_old_file(path):
    with open(path, "rb") as reader:
        closing = threading.Timer(0.05, reader.close)
        closing.start()
        rv.save(path, "second")
        closing.join()
    assert rv.load(path) == "second"


def test_a_checkpoint_that_is_being_read_stops_no_run_and_goes_later(tmp_path):
    loop = COUNTER.checkpoint(tmp_path, keep=1)
    quietly(loop, [1])
    (first,) = tmp_path.glob("*.safetensors")
    with open(first, "rb"):
        quietly(loop, [1], epochs=3, resume=True)
    assert quietly(loop, [1], epochs=4, resume=True).step == 4
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


@needs_windows
def test_a_file_that_stays_open_is_kept_and_named(path, monkeypatch):
    monkeypatch.setattr(files, "PATIENCE_SECONDS", 0.05)
    with open(path, "rb"), pytest.raises(rv.Error, match=r"run\.safetensors.*has it open"):
        rv.save(path, "second")
    assert (rv.load(path), list(path.parent.iterdir())) == ("first", [path])


@pytest.mark.parametrize("name", ["nul", "AUX.safetensors", "com1 .x", "at 12:30", "best?"])
def test_names_that_windows_reserves_are_refused_there(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "sys", types.SimpleNamespace(platform="win32"))
    files.check_name(tmp_path / "console.aux")
    with pytest.raises(rv.Error, match="Windows allows no"):
        rv.save(tmp_path / name, 1)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("code", [None, errno.ENOTSUP, errno.EIO])
def test_macos_asks_the_drive_to_flush_and_hides_no_failure(path, monkeypatch, code):
    asked = []

    def fcntl(descriptor, command):
        asked.append(command)
        if code:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(files, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(files, "fcntl", types.SimpleNamespace(fcntl=fcntl, F_FULLFSYNC=51), False)
    if code == errno.EIO:
        with pytest.raises(rv.Error, match="Cannot write"):
            rv.save(path, "second")
        assert rv.load(path) == "first"
    else:
        rv.save(path, "second")
        assert rv.load(path) == "second"
        assert asked == [51] * (1 if sys.platform == "win32" else 2)  # The file and its folder.
