"""The handler that saves checkpoints, and marks the best of them."""

import contextlib
import dataclasses
from collections.abc import Iterable
from pathlib import Path

from ranvier.train.checkpoints import files
from ranvier.train.checkpoints.folder import Folder
from ranvier.train.checkpoints.rereading import Resume
from ranvier.train.events import OPENED
from ranvier.train.handlers.base import Handler, Listener, Rank, RunContext, at_epoch_end
from ranvier.train.handlers.monitors import Monitor
from ranvier.train.record import StateRecord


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

    def claim(self, resources: contextlib.ExitStack, writes: bool, overwrite: bool) -> Folder:
        """The folder, for one run."""
        return Folder(self.folder, self.keep, resources, writes, overwrite)

    def attach(self, run: RunContext) -> Iterable[Listener]:
        folder = run.folder
        assert folder is not None
        # This handler is attached last, so the run has all its sources by now.
        resume = Resume(run.state, run.options, run.placement, folder.path)
        try:
            folder.sources.catch_up(folder.records, resume)
        except BaseException:
            folder.own_handlers.undo()  # The user may start afresh with the same handlers.
            raise

        def save(state: StateRecord) -> None:
            folder.save(state, run.is_sound(state))

        def forget_if_foreign(state: StateRecord) -> None:
            # The state may remember the best in another folder, or the best by another figure.
            record = state.memory.pop(files.BEST, None)
            if record is None or folder.is_superseded:
                return
            here = files.checkpoints_in(folder.path)
            kept = [list(each) for each in files.best_positions(record) if each in here]
            is_same_contest = self.best is None or record.get("by") == criterion
            if is_same_contest and files.best_position(record) in here:
                state.memory[files.BEST] = record
            elif kept:
                state.memory[files.BEST] = {"best": None, "earlier": kept}

        listeners = [Listener(OPENED, forget_if_foreign), *at_epoch_end(save)]
        listeners.append(Listener(OPENED, lambda _: folder.sources.before_first_step()))
        if self.every is not None:
            listeners.append(Listener("iteration_completed", save, self.every))
        if self.best is None:
            return listeners
        judge = self.best.judge(run.modes)
        criterion = f"{'least' if judge.sign > 0 else 'greatest'} {judge.name}"

        def mark_if_best(state: StateRecord) -> StateRecord | None:
            value, record = judge.read(state), state.memory.get(files.BEST)
            if value is None or not (judge.improves(value, record) and run.is_sound(state)):
                return None
            best = {"best": value, "step": state.step, "epoch": state.epoch, "by": criterion}
            return state.remembering(files.BEST, {**(record or {}), **best})

        return [*at_epoch_end(mark_if_best), *listeners]
