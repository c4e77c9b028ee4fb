"""A folder of checkpoints: claiming it, writing to it, and pruning it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ranvier import storage
from ranvier.core import lazy
from ranvier.core.errors import ArgumentError, Error
from ranvier.storage.errors import accessing, quoted
from ranvier.system.files import delete, delete_unless_open, replace
from ranvier.train.checkpoints import files, identity
from ranvier.train.checkpoints.files import Checkpoint
from ranvier.train.checkpoints.frozen import FrozenFiles
from ranvier.train.checkpoints.own_handlers import OwnHandlers
from ranvier.train.checkpoints.rereading import Sources
from ranvier.train.feeds.base import BatchTypes
from ranvier.train.feeds.ledger import SourceRecord
from ranvier.train.record import StateRecord


class Folder:
    """A folder of checkpoints that one run has to itself until `resources` is closed.

    Of a run's processes only the one that `writes` changes it.
    """

    def __init__(
        self,
        path: Path,
        keep: int | None,
        resources: contextlib.ExitStack,
        writes: bool,
        overwrite: bool,
    ) -> None:
        with lazy.importing():  # filelock is slow to import.
            from ranvier.train.checkpoints.locking import locked

        self.path = path.absolute()  # A handler may change the working directory.
        self.sources = Sources()
        self.own_handlers = OwnHandlers()
        #: The records of the checkpoint that the run goes on from. A new run has none.
        self.records: dict[str, SourceRecord] | None = {}
        self._settings: dict[str, Any] = {}
        self._keep = keep
        self._writes = writes
        self._saved: StateRecord | None = None
        #: Whether the checkpoints here are another run's, which go when this one has saved its own.
        self.is_superseded = overwrite
        #: What else is to be replaced at that moment, given the state that was saved.
        self.on_superseding: list[Callable[[StateRecord], None]] = []
        self._unsound: Path | None = None
        self._frozen = FrozenFiles(self.path)
        # The files of frozen weights that each checkpoint names, where that is known.
        self._shared: dict[Path, list[str]] = {}
        with accessing(path, "keep checkpoints in"):
            path.mkdir(parents=True, exist_ok=True)
            if not writes:
                return
            self._require_held = resources.enter_context(locked(self.path))
        storage.remove_leftovers(self.path)

    def newest(self) -> Checkpoint | None:
        """The checkpoint to resume from, if there is one."""
        found = files.newest_good(self.path)
        self._frozen.trust(found.shared if found else ())
        return found

    def require_unused(self, origin: StateRecord | None) -> None:
        """Raise if there are checkpoints, unless `origin` is the state of the newest of them."""
        found = files.checkpoints_in(self.path)
        if not found:
            return
        if origin is not None and (origin.step, origin.epoch) in found:
            newest = self.newest()
            if newest is not None and _progress(newest.state) == _progress(origin):
                self._set_aside_after(origin)
                return
        raise ArgumentError(
            f"The folder {quoted(self.path)} has checkpoints already. Run with resume=True to go "
            "on from them, or with overwrite=True to delete them and start afresh."
        )

    def begin(
        self,
        inputs: identity.RunInputs,
        own: OwnHandlers,
        start: Checkpoint | StateRecord,
        types: BatchTypes | None,
    ) -> None:
        """Note what run this is. One that starts from a checkpoint must be that checkpoint's."""
        # Another process's handlers may differ in what they print, or in its number.
        followed = own if self._writes else None
        self.own_handlers = followed or self.own_handlers
        if isinstance(start, StateRecord):
            self._settings = identity.of_new_run(inputs, start, types)
        else:
            self._settings = identity.of_resumed_run(inputs, followed, start, self.path)
            self.records = start.sources
            self._set_aside_after(start.state)

    def _set_aside_after(self, state: StateRecord) -> None:
        """Rename the damaged checkpoints that come after `state`, the newest good one."""
        for position, path in files.checkpoints_in(self.path).items():
            if self._writes and position > (state.step, state.epoch):
                with accessing(path, "set aside"):
                    replace(path, path.with_suffix(".damaged"))

    def save_aside(self, state: StateRecord) -> Path | None:
        """Write `state` where it displaces no checkpoint and no resume finds it."""
        if not self._writes:
            return None
        path = (self.path / files.file_name((state.step, state.epoch))).with_suffix(".stopped")
        files.write(path, self._checkpoint(state))
        return path

    def save(self, state: StateRecord, is_sound: bool) -> None:
        """Write a checkpoint, and only then delete those that are no longer wanted."""
        if state is self._saved or not self._writes:
            return
        self._require_held()
        path = self.path / files.file_name((state.step, state.epoch))
        self._shared.pop(path, None)
        self._shared[path] = files.write(path, self._checkpoint(state), self._frozen)
        self._saved = state
        # A state that is not finite displaces no checkpoint, and gives way to the next.
        self._delete([self._unsound] if self._unsound and self._unsound != path else [])
        self._unsound = None if is_sound else path
        if not is_sound:
            return
        found = files.checkpoints_in(self.path)
        if self.is_superseded:
            self.is_superseded = False
            self._delete(other for other in found.values() if other != path)
            self._prune_frozen()
            while self.on_superseding:
                self.on_superseding.pop()(state)
            return
        # An epoch's end supersedes the checkpoint of its last step, so steps are what is counted.
        latest_by_step = list({step: (step, epoch) for step, epoch in found}.values())
        kept = {
            *latest_by_step[-(self._keep or 0) :],
            *files.best_positions(state.memory.get(files.BEST, {})),
        }
        # One that somebody is reading can wait for the next save.
        self._delete((path for at, path in found.items() if at not in kept), delete_unless_open)
        self._prune_frozen()

    def _prune_frozen(self) -> None:
        """Delete the files of frozen weights that no checkpoint names."""
        unused = self._frozen.others()
        for path in files.checkpoints_in(self.path).values() if unused else ():
            if path not in self._shared:
                try:
                    self._shared[path] = files.shared_by(path)
                except Error:  # It may need any of them, so they stay for as long as it does.
                    return
            unused.difference_update(self._shared[path])
        self._delete((self.path / name for name in unused), delete_unless_open)

    def _checkpoint(self, state: StateRecord) -> Checkpoint:
        settings = self._settings | self.own_handlers.settings(state)
        return Checkpoint(state, settings, self.sources.records(state))

    def _delete(self, paths: Iterable[Path], how: Callable[[Path], None] = delete) -> None:
        for path in paths:
            with accessing(path, "delete the checkpoint"):
                how(path)
            self._shared.pop(path, None)


def _progress(state: StateRecord) -> str:
    return repr((state.step, state.iteration, state.history))  # As text, so that NaN equals NaN.
