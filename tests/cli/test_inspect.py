import io
import re
import sys

import numpy as np
import pytest

import ranvier as rv
from ranvier.cli.inspect import inspect
from tests.storage.samples import everything


def rows(text):
    return [re.split(r"  +", line) for line in text.splitlines()]


def test_a_saved_tree(tmp_path, capsys):
    rv.save(tmp_path / "a", {**everything(), "history": [0.5] * 1000, "huge": 10**5000})
    inspect(tmp_path / "a")
    shown = rows(capsys.readouterr().out)
    assert ["Format", "safetensors, Ranvier format version 1"] in shown
    assert ["Tensors", "5, with 11 elements"] in shown
    assert ["tensors/kernel", "float32", "(2, 3)"] in shown
    assert ["records/weights/count", "3"] in shown
    assert ["history", "[0.5, 0.5, 0.5, 0.5, 0.5, 0.5, ...] (1,000 items)"] in shown


def test_a_foreign_file(tmp_path, capsys):
    np.save(tmp_path / "a.npy", np.zeros((4, 0), np.int8))
    inspect(tmp_path / "a.npy")
    shown = rows(capsys.readouterr().out)
    assert ["Format", "npy, not saved by Ranvier"] in shown
    assert ["-", "int8", "(4, 0)"] in shown


def test_names_stay_text_on_any_terminal(tmp_path, monkeypatch):
    rv.save(tmp_path / "a", {"[bold]\x1b[2J\né": np.ones(1)})
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    inspect(tmp_path / "a")
    assert rb"[bold]\x1b[2J\n\xe9" in sys.stdout.buffer.getvalue()


def test_a_damaged_file_is_refused(tmp_path):
    rv.save(tmp_path / "a", np.ones(4))
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes()[:-1] + b"\0")
    with pytest.raises(rv.Error, match="checksum"):
        inspect(tmp_path / "a")
