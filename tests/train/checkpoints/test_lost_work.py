"""No error, log, lock or new start costs work that has been done."""

import errno
import pickle
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, train
from tests.systems import needs_posix
from tests.train.loops import (
    COUNTER,
    Crash,
    digest,
    examples,
    quietly,
    raising,
    scripted,
    small_trainer,
)

pytestmark = pytest.mark.usefixtures("on_numpy")


@pytest.fixture(params=["log_csv", "log_tensorboard"])
def logging(request, tmp_path):
    return getattr(COUNTER, request.param)(tmp_path / "log")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def failing_after(*batches):
    yield from batches
    raise Crash


@pytest.mark.parametrize(
    "content", [b"name,score\nAda,3\n", b"notes", b"\n\nnotes", b"\xff\x00", b"epoch,lr\n1,0.5"]
)
@pytest.mark.parametrize("resume", [False, True])
def test_a_file_that_is_something_else_is_not_replaced(tmp_path, content, resume):
    path = tmp_path / "results.csv"
    path.write_bytes(content)
    loop = COUNTER.log_csv(path).checkpoint(tmp_path / "run")
    with pytest.raises(rv.Error, match=r"results\.csv.*overwrite=True"):
        quietly(loop, [1], resume=resume)
    assert path.read_bytes() == content
    quietly(loop, [1], overwrite=True)
    assert path.read_text() == "epoch,loss\n1,1.0\n"


def test_another_runs_log_is_not_replaced(tmp_path, logging):
    early, _ = logging.stream([1], epochs=2, progress=False)
    other = quietly(COUNTER.checkpoint(tmp_path / "other"), [5], epochs=2)
    before = contents(tmp_path)
    for loop in (logging, logging.from_state(other), logging.from_state(early)):
        with pytest.raises(rv.Error, match="would be lost"):
            quietly(loop, [5], epochs=3)
    with pytest.raises(rv.Error, match="would be lost"):
        quietly(logging.checkpoint(tmp_path / "other"), [5], epochs=3, resume=True)
    assert contents(tmp_path) == before


def test_a_run_goes_on_with_its_own_log(tmp_path, logging):
    state = quietly(logging.early_stop("loss", 9, restore_best=True), lambda e: [e, 0, 0], epochs=2)
    state = quietly(logging.from_state(state), [1, 1, 0], epochs=3)
    assert quietly(logging.from_state(state), [1], epochs=4).epoch == 4


def test_a_run_killed_in_its_first_save_goes_on_with_its_log(tmp_path, logging, monkeypatch):
    loop = logging.checkpoint(tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr("ranvier.train.checkpoints.files.write", lambda *_: raising(Crash)(None))
        quietly(loop, [1])
    assert quietly(loop, [1], resume=True).epoch == 1


@pytest.mark.parametrize("batches", [failing_after, lambda: ["text"], lambda: [np.nan]])
def test_overwriting_keeps_the_old_run_until_something_is_saved(tmp_path, logging, batches):
    loop = logging.checkpoint(tmp_path / "run")
    quietly(loop, [1], epochs=2)
    before = contents(tmp_path)
    for each in (loop, loop.on("epoch_started", raising(Crash))):
        with pytest.raises((Crash, rv.Error)):
            quietly(each, batches(), overwrite=True)
    with pytest.raises(Crash):
        quietly(loop.on("iteration_started", raising(Crash)), [2], overwrite=True)
    assert contents(tmp_path) == before


def test_overwriting_replaces_the_log_with_the_first_checkpoint(tmp_path, logging):
    loop = logging.checkpoint(tmp_path / "run", every=1)
    quietly(loop, [1], epochs=5)
    with pytest.raises(Crash):
        quietly(loop.on("iteration_started", raising(Crash), once=2), [2, 3], overwrite=True)
    assert len(list(tmp_path.glob("run/*.safetensors"))) == 1
    assert quietly(loop, [2, 3], resume=True).history == [{"loss": 2.5}]


@pytest.mark.parametrize(
    "source", [lambda b: [b], lambda b: data.batches(b, 2), lambda b: iter([b])]
)
def test_validation_data_of_the_wrong_width_fails_before_any_step(source):
    x, y = examples(4)
    loop = small_trainer().validate(source((x[:, :3], y))).on("iteration_started", pytest.fail)
    with pytest.raises(rv.Error, match="validation data") as caught:
        quietly(loop, [(x, y)])
    assert caught.value.state.step == 0


@pytest.mark.parametrize(
    ("spoil", "batches", "step"),
    [
        (lambda loop: loop, lambda epoch: failing_after(1, 2), 2),
        (lambda loop: loop.on("iteration_completed", raising(Crash), once=3), None, 2),
        (lambda loop: loop.on("epoch_completed", raising(Crash)), None, 3),
        (lambda loop: loop.validate(lambda epoch: failing_after(1)), None, 3),
    ],
    ids=["loader", "handler", "handler at the end", "validation"],
)
def test_any_error_saves_the_last_whole_state_and_carries_it(tmp_path, spoil, batches, step):
    with pytest.raises(Crash) as caught:
        quietly(spoil(COUNTER).checkpoint(tmp_path), batches or [1, 2, 3])
    state = train.load_state(tmp_path)
    assert (state.step, digest(state)) == (step, digest(caught.value.state))
    assert digest(quietly(COUNTER.from_state(state), [1, 2, 3])) == digest(
        quietly(COUNTER, [1, 2, 3])
    )


def test_a_step_that_fails_leaves_a_whole_state(backend, tmp_path):
    table = np.arange(3.0)
    loop = train.Loop(lambda c, i, key: (c + rv.take(table, i), {}), lambda i, key: table)
    with pytest.raises(IndexError) as caught:
        quietly(loop.checkpoint(tmp_path), lambda epoch: [1, 1, 1 + 9 * epoch], epochs=2)
    state = caught.value.state
    assert state.step >= 3
    assert (
        state.carry.tolist()
        == train.load_state(tmp_path).carry.tolist()
        == list(table + state.step)
    )


@needs_posix("way to delete the folder of an open lock")
def test_an_error_keeps_its_own_state_and_outranks_a_failed_save(tmp_path):
    error = Crash()
    error.state = "Ohio"

    def remove_the_folder(state):
        shutil.rmtree(tmp_path / "run")
        raise error

    with pytest.raises(Crash, match="could not be saved"):
        quietly(COUNTER.checkpoint(tmp_path / "run").on("epoch_completed", remove_the_folder), [1])
    assert error.state == "Ohio"


def test_a_best_outlives_the_contests_after_it(tmp_path):
    loop = scripted([3, 1, 2, 5, 4, 4, 4, 4]).validate([0])
    contests = [
        ("validation_loss", "min"),
        ("validation_loss", "max"),
        (None, None),
        ("loss", "min"),
    ]
    for epochs, (best, mode) in zip((3, 5, 6, 8), contests, strict=True):
        saving = loop.checkpoint(tmp_path, keep=1, best=best, mode=mode)
        loop = loop.from_state(quietly(saving, [0], epochs=epochs))
    assert [train.load_state(p).epoch for p in sorted(tmp_path.glob("step*"))] == [2, 4, 7, 8]
    assert train.load_state(tmp_path, best=True).epoch == 7


@pytest.mark.parametrize("halt_at", [None, 7, 8])
def test_restored_weights_come_with_their_figures(halt_at):
    plain = scripted([0, 3, 0, 1, 0, 2, 0, 4, 0, 5]).validate([0])
    loop = plain.early_stop("validation_loss", 9, restore_best=True)
    halting = loop.on("iteration_completed", train.State.halt, when=lambda s: s.step == halt_at)
    state, unbroken = quietly(halting, [0, 0], epochs=4), quietly(plain, [0, 0], epochs=5)
    for each in (state, pickle.loads(pickle.dumps(state))):
        assert (each.weights.item(), each.metrics) == (4, unbroken.history[1])
        assert each.history == unbroken.history[: each.epoch]
        assert quietly(loop.from_state(each), [0, 0], epochs=5).history == unbroken.history


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
@needs_posix("flock")
def test_without_flock_a_live_lock_holds_and_a_stale_one_yields(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "No locks")

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr("ranvier.train.checkpoints.locking.LEASE_SECONDS", 0.6)
    first, left = tmp_path / "first", tmp_path / "left"
    running = COUNTER.checkpoint(first).stream([1], epochs=5, progress=False)
    next(running)
    with pytest.raises(rv.Error, match=r"Another run.*the lock '.*first.\.lease'"):
        quietly(COUNTER.checkpoint(first), [1], epochs=5, resume=True)
    shutil.copytree(first, left)  # As a kill would leave it.
    running.close()
    marker = (left / ".lease").read_text()
    assert socket.gethostname() in marker
    (left / ".lease").write_text(marker.replace(socket.gethostname(), "elsewhere"))
    assert quietly(COUNTER.checkpoint(left), [1], epochs=5, resume=True).step == 5


@needs_posix("sigaction")
def test_a_signal_handler_that_was_set_from_c_is_left_as_it_was():
    """JAX's distributed runtime sets one so, and `faulthandler` does too."""
    script = (
        "import faulthandler, signal; from ranvier import train\n"
        "faulthandler.register(signal.SIGTERM)\n"
        "train.Loop(lambda c, x, key: (c, {}), lambda x, key: 0).run([1])\n"
        "signal.raise_signal(signal.SIGTERM)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert (done.returncode, "most recent call first" in done.stderr) == (0, True)
