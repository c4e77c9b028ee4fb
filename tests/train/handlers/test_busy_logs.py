"""A log that cannot be written for a while costs neither the run nor a row."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from ranvier.train.handlers.logs import CsvFile, TensorBoardFolder
from tests.train.loops import COUNTER, Crash, quietly, raising

pytestmark = pytest.mark.usefixtures("on_numpy")

ROWS = [{"loss": f"{epoch}.0"} for epoch in range(4)]


@pytest.fixture
def locked(monkeypatch):
    """The paths under which, as with a spreadsheet on Windows, files can only be read."""
    paths, open_, replace = set(), Path.open, os.replace

    def require_free(path):
        if paths & {Path(path), *Path(path).parents}:
            raise PermissionError(errno.EACCES, "Permission denied")

    def opening(path, mode="r", *arguments, **options):
        if "r" not in mode:
            require_free(path)
        return open_(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", opening)
    monkeypatch.setattr(os, "replace", lambda old, new: require_free(new) or replace(old, new))
    return paths


def run(loop, epochs=4, **options):
    return quietly(loop, lambda epoch: [epoch], epochs=epochs, **options)


def before(loop, epoch, action):
    return loop.on("epoch_started", lambda _: action() and None, once=epoch)


@pytest.mark.parametrize("format", [CsvFile, TensorBoardFolder])
def test_it_catches_up_once_it_is_free(tmp_path, locked, format):
    path, seen = tmp_path / "log", []
    loop = COUNTER.log_csv(path) if format is CsvFile else COUNTER.log_tensorboard(path)
    loop = before(before(loop, 2, lambda: locked.add(path)), 4, locked.clear)
    loop = loop.on("completed", lambda _: seen.extend(format(path).open()))
    with pytest.warns(RuntimeWarning, match="Cannot write the log.*goes on") as caught:
        run(loop)
    assert len(caught) == 1
    assert seen == ROWS


def test_one_that_stays_locked_is_written_beside_it_even_after_an_error(tmp_path, locked):
    path = tmp_path / "log.csv"
    (tmp_path / "log-1.csv").write_text("mine")
    loop = before(COUNTER.log_csv(path), 2, lambda: locked.add(path))
    with pytest.warns(RuntimeWarning) as caught, pytest.raises(Crash):
        run(loop.on("epoch_started", raising(Crash), once=4))
    assert "log-2.csv" in str(caught[-1].message)
    assert (CsvFile(path).open(), CsvFile(tmp_path / "log-2.csv").open()) == (ROWS[:1], ROWS[:3])
    assert (tmp_path / "log-1.csv").read_text() == "mine"


def test_with_nowhere_to_write_the_run_still_gives_its_state(tmp_path, locked):
    loop = before(COUNTER.log_csv(tmp_path / "log.csv"), 2, lambda: locked.add(tmp_path))
    with pytest.warns(RuntimeWarning) as caught:
        assert len(run(loop).history) == 4
    assert "state.history" in str(caught[-1].message)


def test_a_resume_goes_on_while_it_is_locked(tmp_path, locked):
    path = tmp_path / "log.csv"
    loop = COUNTER.log_csv(path).checkpoint(tmp_path / "run")
    run(loop, 2)
    locked.add(path)
    with pytest.warns(RuntimeWarning, match="goes on"):
        run(loop.on("completed", lambda _: locked.clear()), resume=True)
    assert CsvFile(path).open() == ROWS


def test_half_a_row_on_a_full_disk_is_replaced(tmp_path, monkeypatch):
    path, add = tmp_path / "log.csv", CsvFile._add

    def filling(file, content):
        add(file, content[:3] if content.startswith(b"2") else content)
        if content.startswith(b"2"):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(CsvFile, "_add", filling)
    with pytest.warns(RuntimeWarning, match="No space left"):
        run(COUNTER.log_csv(path))
    assert CsvFile(path).open() == ROWS


@pytest.mark.parametrize("format", [CsvFile, TensorBoardFolder])
def test_one_that_is_deleted_comes_back_whole(tmp_path, format):
    path = tmp_path / "logs" / "log"
    loop = COUNTER.log_csv(path) if format is CsvFile else COUNTER.log_tensorboard(path)
    run(before(loop, 3, lambda: shutil.rmtree(path.parent)))
    assert format(path).open() == ROWS
