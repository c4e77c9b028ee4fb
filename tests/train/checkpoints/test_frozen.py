"""Frozen weights are written once in a folder, and its checkpoints share them."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn, optim, storage, train
from ranvier.storage import atomic
from tests.systems import KILLED, needs_links
from tests.train.loops import digest

RANDOM = np.random.default_rng(0)
BATCHES = [tuple(RANDOM.normal(size=(2, 4, 160)).astype(np.float32)) for _ in range(2)]
BASE = nn.Input("x") >> nn.BatchNorm() >> nn.Dense(160, name="dense") >> nn.Dropout(0.1)
KERNEL_BYTES = 160 * 160 * 4


@pytest.fixture(autouse=True)
def _uncompiled():
    with rv.use_backend("numpy"):
        yield


def run(folder, seed=0, *, handle=lambda loop: loop, keep=2, rank=2, **options):
    model, weights = nn.lora(BASE, BASE.init(BATCHES[0][0], seed), rank, "dense")
    loop = handle(train.trainer(model, "mean_squared_error", optim.adam(1e-2)))
    loop = loop.checkpoint(folder, every=1, keep=keep)
    return loop.run(BATCHES, weights, progress=False, **{"epochs": 2} | options)


def shared(folder):
    return sorted(folder.glob("frozen-*"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


@needs_links
def test_they_are_written_once_and_loaded_whole(tmp_path):
    def remembering(loop):
        return loop.early_stop("loss", patience=9, restore_best=True)

    folder = tmp_path / "run"
    run(folder, handle=remembering, epochs=1)
    (file,) = shared(folder)
    before = file.stat()
    resumed = run(folder, handle=remembering, epochs=3, resume=True)
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert shared(folder) == [file]
    assert all(path.stat().st_size < KERNEL_BYTES / 3 for path in folder.glob("step-*"))
    assert digest(resumed) == digest(run(tmp_path / "unbroken", handle=remembering, epochs=3))

    train.save_state(tmp_path / "whole.safetensors", train.load_state(folder))
    (tmp_path / "link.safetensors").symlink_to(max(folder.glob("step-*")))
    linked = train.load_state(tmp_path / "link.safetensors")
    shutil.rmtree(folder)
    for state in train.load_state(tmp_path / "whole.safetensors"), linked:
        assert all(map(np.array_equal, *map(rv.tree.leaves, (state.carry, resumed.carry))))


def test_the_folder_resumes_as_it_stands_before_every_rename_and_deletion(tmp_path, monkeypatch):
    """What a kill would leave, while a run takes over the folder of one from other weights."""
    folder, numbers = tmp_path / "run", itertools.count()
    old = digest(run(folder, seed=1))

    def photographed(change):
        def changed(*paths, **options):
            shutil.copytree(folder, tmp_path / f"left-{next(numbers)}")
            change(*paths, **options)

        return changed

    with monkeypatch.context() as patch:
        patch.setattr(atomic.os, "replace", photographed(os.replace))
        patch.setattr(atomic.os, "unlink", photographed(os.unlink))
        new = digest(run(folder, overwrite=True))
    assert len(shared(folder)) == 1
    endings = []
    for left in tmp_path.glob("left-*"):
        for path in left.glob("step-*"):
            assert train.load_state(path).step
        for seed in (0, 1):
            with contextlib.suppress(rv.ArgumentError):  # The newest is the other run's.
                endings.append(digest(run(left, seed, resume=True)))
    assert len(endings) == next(numbers) > 8 and set(endings) == {old, new}


def test_a_file_stays_for_as_long_as_a_checkpoint_names_it(tmp_path):
    def change(state):
        changed = state.weights.merge(params={"dense/bias": np.ones(160)})
        return state.replace(weights=changed) if state.step == 2 else None

    def changing(loop):
        return loop.on("iteration_completed", change)

    run(tmp_path, handle=changing, keep=4, epochs=1)
    run(tmp_path, handle=changing, keep=4, resume=True)
    assert len(shared(tmp_path)) == 2
    states = map(train.load_state, sorted(tmp_path.glob("step-*")))
    assert [state.weights.params["dense"]["bias"][0].item() for state in states] == [0, 1, 1, 1]
    run(tmp_path, handle=changing, keep=4, epochs=3, resume=True)
    assert len(shared(tmp_path)) == 1


@pytest.mark.parametrize("fault", ["deleted", "flipped", "cut", "swapped"])
def test_a_missing_or_altered_file_is_an_error_that_costs_nothing(tmp_path, fault):
    folder = tmp_path / "run"
    run(folder)
    (file,) = shared(folder)
    good = contents(folder)
    if fault == "deleted":
        file.unlink()
    elif fault == "swapped":
        run(tmp_path / "other", seed=1)
        shared(tmp_path / "other")[0].replace(file)
    else:
        data = file.read_bytes()
        file.write_bytes(data[:-1] + (b"" if fault == "cut" else bytes([data[-1] ^ 1])))
    message = f"{file.name}', which {'is missing' if fault == 'deleted' else 'has been altered'}"
    with pytest.raises(rv.Error, match=message):
        train.load_state(folder)
    with pytest.raises(rv.Error, match=message):
        run(folder, epochs=3, resume=True)
    file.write_bytes(good[file.name])
    assert contents(folder) == good


@pytest.mark.parametrize("spoil", [os.unlink, lambda path: path.write_bytes(b"")])
def test_a_run_writes_again_a_file_that_is_spoilt_under_it(tmp_path, spoil):
    def spoil_all(state):
        for path in shared(tmp_path):
            spoil(path)

    state = run(tmp_path, handle=lambda loop: loop.on("epoch_started", spoil_all))
    assert digest(train.load_state(tmp_path)) == digest(state)


def test_a_checkpoint_names_no_file_outside_its_folder(tmp_path):
    run(tmp_path)
    path = max(tmp_path.glob("step-*"))
    storage.write(path, "state", rv.load(path) | {"shared": ["../frozen.safetensors"]})
    with pytest.raises(rv.Error, match="not the name of a file of frozen weights"):
        train.load_state(path)


def test_other_adapters_are_another_run(tmp_path):
    run(tmp_path)
    with pytest.raises(rv.Error, match=r"adapter of 'dense': it was rank 2, .* now rank 3"):
        run(tmp_path, rank=3, resume=True)


DYING = """
import sys
import ranvier as rv
from tests.train.checkpoints.test_frozen import run
from tests.train.killable import kill_inside_a_save

kill_inside_a_save(sys.argv[2])
with rv.use_backend("numpy"):
    run(sys.argv[1], resume=True)
"""


def test_a_run_killed_inside_its_saves_ends_as_an_unbroken_one(tmp_path):
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    for action in ("write:1", "rename:1", "rename:3"):  # The first two are in the shared file's.
        command = [sys.executable, "-c", DYING, killed, action]
        assert subprocess.run(command, cwd=Path(__file__).parents[3]).returncode == KILLED
    assert digest(run(killed, resume=True)) == digest(run(unbroken))
    assert contents(killed) == contents(unbroken)
    assert sorted(os.listdir(killed)) == sorted(os.listdir(unbroken))
