"""`ranvier info` and `ranvier cache clear`."""

import os
import sys

import jax
import numpy as np
import pytest

import ranvier as rv
from ranvier.cli import main
from ranvier.core import devices


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RANVIER_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_info(cache, capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    for fact in (
        f"ranvier {rv.__version__}",
        f"numpy {np.__version__}",
        f"jax {jax.__version__}",
        f"Cache: {cache} (0 files, 0 B)",
        "Backend native",
        "xla:cpu:0, xla:cpu:1",
    ):
        assert fact in text
    assert "threads" in text.lower()


def test_info_reports_a_broken_backend_and_goes_on(monkeypatch, capsys):
    monkeypatch.setattr(devices, "_entry_points", lambda: {"broken": "no_such_module:Backend"})
    assert main(["info"]) == 0
    assert "Backend broken\n  unavailable: Cannot load a backend" in capsys.readouterr().out


def test_a_wrong_default_backend_names_the_variable(monkeypatch):
    monkeypatch.setenv("RANVIER_BACKEND", "xls")
    with pytest.raises(rv.Error, match=r"RANVIER_BACKEND .* Did you mean 'xla'"):
        devices._device_from_environment.__wrapped__()


def test_clearing_removes_compiled_code_and_nothing_else(cache, capsys):
    mine = {cache / "notes.txt", cache / "xla" / "README.md"}
    (cache / "xla").mkdir()
    for path in mine:
        path.write_text("mine")
    for backend in ("native", "xla"):
        rv.jit(lambda x: x * 0.8125 - 77, backend=backend)(np.ones(13, np.float32))
    assert {path.name for path in cache.iterdir()} == {"native", "xla", "notes.txt"}
    assert main(["cache", "clear"]) == 0
    assert set(cache.rglob("*")) == {*mine, cache / "xla"}
    assert main(["cache", "clear"]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert first != second == f"Removed 0 files, 0 B from {cache}"


def test_an_error_is_a_message_and_a_status(tmp_path, capsys):
    assert main(["inspect", str(tmp_path / "missing.safetensors")]) == 1
    assert "missing.safetensors" in capsys.readouterr().err


def test_a_reader_that_stops_early_causes_no_traceback(cache, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert main(["cache", "clear"]) == 1
