"""What the inference benchmarks share. Nothing here is timed."""

import importlib
import inspect

import pytest

from benchmarks.inference import materials
from benchmarks.tasks import all_tasks


def test_each_task_fits_its_function():
    tasks = [task for task in all_tasks("cpu") if task.function.startswith("inference.")]
    assert {task.contender for task in tasks} == {"ranvier-native", "onnxruntime", "llama.cpp"}
    for task in tasks:
        module, name = task.function.split(":")
        function = getattr(importlib.import_module(f"benchmarks.{module}"), name)
        inspect.signature(function).bind(**task.arguments, budget=0)


def test_a_missing_peer_says_how_to_install_it():
    with pytest.raises(SystemExit, match=r"'absent_peer'.*\[bench\]"):
        materials.peer("absent_peer")


def test_a_file_is_made_once_and_only_kept_whole(tmp_path, monkeypatch):
    def failing(path):
        path.write_text("half")
        raise OSError

    monkeypatch.setattr(materials, "_FOLDER", tmp_path)
    with pytest.raises(OSError):
        materials.prepared("a.txt", failing)
    materials.prepared("a.txt", lambda path: path.write_text("whole"))
    assert materials.prepared("a.txt", failing).read_text() == "whole"
