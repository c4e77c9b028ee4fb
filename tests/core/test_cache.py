"""The folder of compiled code."""

import os
from pathlib import Path

import pytest

from ranvier.core import cache


@pytest.mark.parametrize(
    ("backend", "name"), [("native", "{:040x}.bin"), ("xla", "f-{:064x}-cache")]
)
def test_trimming_drops_what_was_used_longest_ago(tmp_path, monkeypatch, backend, name):
    monkeypatch.setenv("RANVIER_CACHE_DIR", str(tmp_path))
    folder = tmp_path / backend
    folder.mkdir()
    read_and_written = {name.format(0): (9, 1), name.format(1): (2, 2), name.format(2): (0, 3)}
    for file, times in {**read_and_written, "firmware.bin": (0, 0), "my-cache": (0, 0)}.items():
        (folder / file).write_bytes(bytes(10))
        os.utime(folder / file, times)
    cache.trim(backend, 25)
    assert set(os.listdir(folder)) == {name.format(0), name.format(2), "firmware.bin", "my-cache"}


def test_the_folder_may_be_named_from_home(monkeypatch):
    monkeypatch.setenv("RANVIER_CACHE_DIR", "~/code")
    assert cache.cache_folder() == Path.home() / "code"
