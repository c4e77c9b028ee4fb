"""The folder of compiled code."""

import os
import types
from pathlib import Path

import pytest

from ranvier.core import cache
from ranvier.system import files


@pytest.mark.parametrize(
    ("backend", "name"), [("native", "{:040x}.bin"), ("xla", "f-{:064x}-cache")]
)
def test_trimming_drops_what_was_used_longest_ago(tmp_path, monkeypatch, backend, name):
    monkeypatch.setenv("RANVIER_CACHE_DIR", str(tmp_path / "[no pattern]"))
    folder = tmp_path / "[no pattern]" / backend
    folder.mkdir(parents=True)
    read_and_written = {name.format(0): (9, 1), name.format(1): (2, 2), name.format(2): (0, 3)}
    for file, times in {**read_and_written, "firmware.bin": (0, 0), "my-cache": (0, 0)}.items():
        (folder / file).write_bytes(bytes(10))
        os.utime(folder / file, times)
    cache.trim(backend, 25)
    assert set(os.listdir(folder)) == {name.format(0), name.format(2), "firmware.bin", "my-cache"}


def test_the_folder_may_be_named_from_home(monkeypatch):
    monkeypatch.setenv("RANVIER_CACHE_DIR", "~/code")
    assert Path(cache.cache_folder()) == Path.home() / "code"


@pytest.mark.parametrize(
    ("system", "settings", "expected"),
    [
        ("linux", {}, "/home/a/.cache"),
        ("linux", {"XDG_CACHE_HOME": os.path.abspath("/fast")}, os.path.abspath("/fast")),
        ("linux", {"XDG_CACHE_HOME": "relative"}, "/home/a/.cache"),
        ("darwin", {}, "/home/a/Library/Caches"),
        ("win32", {"LOCALAPPDATA": os.path.abspath("/local")}, os.path.abspath("/local")),
    ],
)
def test_by_default_the_folder_is_among_the_users_caches(monkeypatch, system, settings, expected):
    monkeypatch.setattr(os, "environ", {"HOME": "/home/a", "USERPROFILE": "/home/a", **settings})
    monkeypatch.setattr(files, "sys", types.SimpleNamespace(platform=system))
    assert Path(cache.cache_folder("xla")) == Path(expected, "ranvier/xla")
