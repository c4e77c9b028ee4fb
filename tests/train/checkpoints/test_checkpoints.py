"""The folder of checkpoints, and states in files."""

import collections
import errno
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import ranvier as rv
from ranvier import storage, train
from tests.train.loops import COUNTER, digest, full_batches, full_trainer, quietly, scripted

VERSION_1 = Path(__file__).with_name("version_1")


def steps_in(folder):
    return [train.load_state(path).step for path in sorted(folder.glob("*.safetensors"))]


def damage(path):
    path.write_bytes(path.read_bytes()[:-3])


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [6, 9, 12]),
        ({"every": 5}, [9, 10, 12]),
        ({"every": 1}, [10, 11, 12]),
        ({"keep": None}, [3, 6, 9, 12]),
    ],
)
def test_the_newest_are_kept_and_other_files_left_alone(tmp_path, options, steps):
    (tmp_path / "notes.txt").write_text("mine")
    quietly(COUNTER.checkpoint(tmp_path, **options), [1, 2, 3], epochs=4)
    assert steps_in(tmp_path) == steps
    assert (tmp_path / "notes.txt").exists()


def test_the_best_is_never_deleted_even_after_a_resume(tmp_path):
    loop = scripted([3, 1, 2, 2, 2]).checkpoint(tmp_path, keep=1, best="validation_loss")
    for epochs in (3, 5):
        quietly(loop.validate([0]), [0], epochs=epochs, resume=True)
    assert steps_in(tmp_path) == [2, 5]
    assert train.load_state(tmp_path, best=True).history[-1]["validation_loss"] == 1


def test_a_new_folder_gets_a_best_of_its_own(tmp_path):
    def saving(name):
        return (
            scripted([1, 3, 2, 4]).validate([0]).checkpoint(tmp_path / name, best="validation_loss")
        )

    quietly(saving("second").from_state(quietly(saving("first"), [0])), [0], epochs=4)
    assert train.load_state(tmp_path / "second", best=True).epoch == 3


def test_a_checkpoint_is_written_after_every_other_handler(tmp_path):
    loop = COUNTER.checkpoint(tmp_path).on("epoch_completed", lambda s: s.replace(carry=50))
    quietly(loop.validate([2]), [1])
    saved = train.load_state(tmp_path)
    assert (saved.carry.item(), saved.history) == (50, [{"loss": 1, "validation_loss": 2}])


def test_a_halted_run_stays_halted(tmp_path):
    loop = COUNTER.checkpoint(tmp_path)
    quietly(loop.on("iteration_completed", train.State.halt, once=2), [1, 2, 3])
    assert quietly(loop, [1, 2, 3], resume=True).step == 2
    assert quietly(loop.from_state(train.load_state(tmp_path)), [1, 2, 3]).step == 3


def test_a_used_folder_needs_resume_or_overwrite(tmp_path):
    loop = COUNTER.checkpoint(tmp_path)
    early, _ = loop.stream([1], epochs=2, progress=False)
    for other in (loop, loop.from_state(early)):
        with pytest.raises(rv.Error, match=r"resume=True.*overwrite=True"):
            quietly(other, [1], epochs=3)
    with pytest.raises(rv.Error, match="nothing"):
        quietly(loop.early_stop("nothing"), [1], overwrite=True)
    assert steps_in(tmp_path) == [1, 2]
    quietly(loop, [5], overwrite=True)
    assert steps_in(tmp_path) == [1]


def test_a_damaged_checkpoint_falls_back_with_a_warning(tmp_path):
    quietly(COUNTER.checkpoint(tmp_path), [1, 2], epochs=3)
    for path in sorted(tmp_path.glob("*.safetensors"))[1:]:
        damage(path)
    with pytest.warns(RuntimeWarning, match=r"step-000000002.*step-000000006.* is damaged"):
        state = quietly(COUNTER.checkpoint(tmp_path, keep=1), [1, 2], epochs=2, resume=True)
    assert digest(state) == digest(quietly(COUNTER, [1, 2], epochs=2))
    assert steps_in(tmp_path) == [4]
    assert len(list(tmp_path.glob("*.damaged"))) == 2


def test_only_damaged_checkpoints_is_an_error(tmp_path):
    quietly(COUNTER.checkpoint(tmp_path), [1], epochs=2)
    for path in tmp_path.glob("*.safetensors"):
        damage(path)
    with pytest.raises(rv.Error, match=r"Every checkpoint .* is damaged"):
        quietly(COUNTER.checkpoint(tmp_path), [1], epochs=3, resume=True)


def test_two_runs_cannot_share_a_folder(tmp_path):
    loop = COUNTER.checkpoint(tmp_path)
    first = loop.stream([1], epochs=5, progress=False)
    next(first)
    with pytest.raises(rv.Error, match="Another run"):
        quietly(loop, [1], epochs=5, resume=True)
    first.close()
    assert quietly(loop, [1], epochs=5, resume=True).step == 5


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_save_reaches_the_caller_and_leaves_the_last_one(tmp_path, monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    loop = COUNTER.checkpoint(tmp_path, keep=1)
    failing = loop.on("epoch_started", lambda _: monkeypatch.setattr(os, "fsync", fail), once=2)
    with pytest.raises(rv.Error, match=os.strerror(code)) as caught:
        quietly(failing, [1], epochs=3)
    monkeypatch.undo()
    assert (caught.value.errno, steps_in(tmp_path)) == (code, [1])
    assert quietly(loop, [1], epochs=3, resume=True).step == 3


def test_a_folder_that_cannot_be_made_fails_before_any_step(tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(rv.Error, match="Cannot keep checkpoints in"):
        quietly(COUNTER.checkpoint(tmp_path / "file" / "run").on("started", pytest.fail), [1])


def test_a_function_in_the_memory_is_refused_by_its_path(tmp_path):
    state = quietly(COUNTER, [1]).replace(memory={"callback": print})
    with pytest.raises(rv.Error, match="memory/callback"):
        train.save_state(tmp_path / "state.safetensors", state)


Pair = collections.namedtuple("Pair", ["left", "right"])


def test_a_state_file_keeps_the_carry_and_is_repeatable(tmp_path):
    loop = train.Loop(lambda c, x, key: (c, {"loss": np.nan}), lambda x, key: [Pair(x, None), ()])
    state = quietly(loop.keep_going(), [1]).replace(memory={"note": ("é", 1, [0.5])})
    first, second = tmp_path / "first.safetensors", tmp_path / "second.safetensors"
    train.save_state(first, state)
    loaded = train.load_state(first)
    train.save_state(second, loaded)
    assert (digest(loaded), loaded.memory) == (digest(state), state.memory)
    assert loaded.carry[0].left.item() == 1
    assert first.read_bytes() == second.read_bytes()


def test_a_history_whose_figures_come_and_go_is_kept(tmp_path):
    loop = COUNTER.on("epoch_started", train.State.halt_epoch, once=2)
    loop = loop.on("epoch_completed", lambda s: s.replace(metrics={"b": 0.1, "a": -0.0}), every=3)
    state = quietly(loop.checkpoint(tmp_path), [1], epochs=6)
    assert len({tuple(row) for row in state.history}) == 3
    assert repr(train.load_state(tmp_path).history) == repr(state.history)


def test_the_wrong_path_or_file_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        train.load_state(tmp_path)
    with pytest.raises(FileNotFoundError, match="missing"):
        train.load_state(tmp_path / "missing")
    rv.save(tmp_path / "tree.safetensors", {"a": rv.ones(1)})
    with pytest.raises(rv.Error, match=r"tree\.safetensors"):
        train.load_state(tmp_path / "tree.safetensors")
    quietly(COUNTER.checkpoint(tmp_path), [1])
    with pytest.raises(rv.Error, match="marked as the best"):
        train.load_state(tmp_path, best=True)


def test_a_file_with_a_good_checksum_and_bad_contents_raises_only_our_errors(tmp_path):
    (original,) = VERSION_1.glob("*.safetensors")
    good, chance = storage.read(original, "state"), random.Random(0)
    junk = [None, -1, 1.5, "text", [], [1], [{"a": "b"}], {"a": 1}, {"a": [1]}, {1: 2}, rv.ones(2)]
    path, refused = tmp_path / "crafted.safetensors", 0
    for _ in range(60):
        storage.write(path, "state", {**good, chance.choice(list(good)): chance.choice(junk)})
        try:
            repr(train.load_state(path))
        except rv.Error:
            refused += 1
    assert refused > 30


def test_a_checkpoint_of_format_version_1_still_resumes(tmp_path):
    """The file is from step 4 of `full_trainer()`. It must never be written again."""
    (path,) = VERSION_1.glob("*.safetensors")
    assert safetensors.numpy.load_file(path)["carry/weights/params/dense_0/kernel"].shape == (4, 6)
    state = train.load_state(path)
    assert (state.step, state.epoch, state.iteration) == (4, 1, 1)
    assert list(state.history[0]) == ["loss", "accuracy", "validation_loss", "validation_accuracy"]

    shutil.copy(path, tmp_path)
    resumed = quietly(full_trainer().checkpoint(tmp_path), full_batches(), epochs=3, resume=True)
    unbroken = quietly(full_trainer(), full_batches(), epochs=3)
    for ours, theirs in zip(resumed.history, unbroken.history, strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-4)

    # A setting that was renamed would go unchecked, and no resume would fail to show it.
    newest = max(tmp_path.glob("*.safetensors"))
    assert rv.load(path)["settings"].items() <= rv.load(newest)["settings"].items()


def test_the_best_by_one_figure_is_not_the_one_to_beat_by_another(tmp_path):
    loop = scripted([5, 3, 4, 4]).validate([0])
    quietly(loop.checkpoint(tmp_path, best="validation_loss", mode="max"), [0], epochs=2)
    loop = loop.from_state(train.load_state(tmp_path))
    quietly(loop.checkpoint(tmp_path, best="loss", mode="max"), [0], epochs=4)
    assert train.load_state(tmp_path, best=True).epoch == 4


@pytest.mark.parametrize(
    "spoil",
    [
        lambda content: content.replace(b'"F64"', b'"F44"', 1),
        lambda content: content[:10] + b'":' + b"[" * 300 + content[312:],
    ],
)
def test_damage_that_looks_like_another_fault_still_falls_back(tmp_path, spoil):
    quietly(COUNTER.checkpoint(tmp_path), [1], epochs=2)
    newest = max(tmp_path.glob("*.safetensors"))
    newest.write_bytes(spoil(newest.read_bytes()))
    with pytest.warns(RuntimeWarning, match="Falling back"):
        assert train.load_state(tmp_path).epoch == 1
