"""Checkpoints: claiming a folder, writing to it, and pruning it."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ranvier import storage
from ranvier.core.errors import ArgumentError
from ranvier.storage.errors import accessing, quoted
from ranvier.train import files
from ranvier.train.events import OPENED, Handler, Listener, Rank, at_epoch_end
from ranvier.train.files import Checkpoint
from ranvier.train.monitors import Monitor
from ranvier.train.state import State

if TYPE_CHECKING:
    from ranvier.train.runner import Run


class Folder:
    """A folder of checkpoints that one run has to itself until `resources` is closed."""

    def __init__(self, path: Path, keep: int | None, resources: contextlib.ExitStack) -> None:
        import filelock  # Slow to import, and only a run with checkpoints needs it.

        self.path = path.absolute()  # A handler may change the working directory.
        self.settings: dict[str, Any] = {}
        self._keep = keep
        self._saved: State | None = None
        with accessing(path, "keep checkpoints in"):
            path.mkdir(parents=True, exist_ok=True)
            # The operating system holds this lock for the process, and drops it however that ends.
            lock = filelock.FileLock(self.path / ".lock", timeout=0, thread_local=False)
            try:
                resources.enter_context(lock)
            except filelock.Timeout:
                raise storage.FileError(
                    errno.EBUSY,
                    f"Another run is using the folder {quoted(path)}. Wait for it to end, or give "
                    "each run a folder of its own.",
                ) from None
        storage.remove_leftovers(self.path)

    def require_unused(self, origin: State | None) -> None:
        """Raise if there are checkpoints, unless `origin` is the state of the newest of them."""
        found = files.checkpoints_in(self.path)
        if not found:
            return
        if origin is not None and (origin.step, origin.epoch) in found:
            newest = files.newest_good(self.path)
            if newest is not None and _progress(newest.state) == _progress(origin):
                self.set_aside_after(origin)
                return
        raise ArgumentError(
            f"The folder {quoted(self.path)} has checkpoints already. Run with resume=True to go "
            "on from them, or with overwrite=True to delete them and start afresh."
        )

    def set_aside_after(self, state: State) -> None:
        """Rename the damaged checkpoints that come after `state`, the newest good one."""
        for position, path in files.checkpoints_in(self.path).items():
            if position > (state.step, state.epoch):
                with accessing(path, "set aside"):
                    path.replace(path.with_suffix(".damaged"))

    def clear(self) -> None:
        """Delete every checkpoint."""
        self._delete(files.checkpoints_in(self.path).values())

    def save(self, state: State) -> None:
        """Write a checkpoint, and only then delete those that are no longer wanted."""
        if state is self._saved:
            return
        path = self.path / files.file_name((state.step, state.epoch))
        files.write(path, Checkpoint(state, self.settings))
        self._saved = state
        found = files.checkpoints_in(self.path)
        # An epoch's end supersedes the checkpoint of its last step, so steps are what is counted.
        latest_by_step = list({step: (step, epoch) for step, epoch in found}.values())
        kept = {*latest_by_step[-(self._keep or 0) :], files.best_position(state)}
        self._delete(path for position, path in found.items() if position not in kept)

    def _delete(self, paths: Iterable[Path]) -> None:
        for path in paths:
            with accessing(path, "delete the checkpoint"):
                path.unlink(missing_ok=True)


def _progress(state: State) -> str:
    return repr((state.step, state.iteration, state.history))  # As text, so that NaN equals NaN.


@dataclasses.dataclass(eq=False, repr=False)
class Checkpointing(Handler):
    """Saves the state at each epoch's end, and every so many steps."""

    folder: Path
    every: int | None
    keep: int | None
    best: Monitor | None

    rank = Rank.CHECKPOINT

    @property
    def memory_key(self) -> str:
        return files.BEST

    def attach(self, run: Run) -> Iterable[Listener]:
        folder = run.folder
        assert folder is not None
        listeners = at_epoch_end(folder.save)
        if self.every is not None:
            listeners.append(Listener("iteration_completed", folder.save, self.every))
        if self.best is None:
            return listeners
        judge = self.best.judge(run.modes)

        def mark_if_best(state: State) -> State | None:
            value = judge.read(state)
            if value is None or not judge.improves(value, state.memory.get(files.BEST)):
                return None
            record = {"best": value, "step": state.step, "epoch": state.epoch}
            return state.replace(memory={**state.memory, files.BEST: record})

        def forget_if_elsewhere(state: State) -> None:
            # A state given to `from_state` may remember the best of a run with another folder.
            if files.best_position(state) not in files.checkpoints_in(folder.path):
                state.memory.pop(files.BEST, None)

        return [Listener(OPENED, forget_if_elsewhere), *at_epoch_end(mark_if_best), *listeners]
