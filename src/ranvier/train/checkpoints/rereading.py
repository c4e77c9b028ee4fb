"""Bringing a resumed run's sources to where they stood, and checking that they are the same.

A source may have a state that nothing shows, such as a loader's random generator. The one way to
restore that is to read the source again as the run did, in turn with the others, which may draw
from the same generator. So that is done, but only for sources that turn out to need it.
"""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from ranvier import data
from ranvier.core import tracing
from ranvier.core.errors import ArgumentError
from ranvier.core.ragged import Indices
from ranvier.storage.errors import quoted
from ranvier.train.feeds.base import Feed, Source
from ranvier.train.feeds.iterables import IterableFeed, flatten_batch
from ranvier.train.feeds.ledger import After, Ledger, Reading, SourceRecord
from ranvier.train.options import TRAINING, Options
from ranvier.train.placement import Placement
from ranvier.train.record import StateRecord

_INDEXED = (data.Batches, list, tuple)

# The ledger of the last run in this process to read a source, by the source's `id` and its name.
_last_read: dict[tuple[int, str], Ledger] = {}


class Sources:
    """The sources of a run with checkpoints, each with a ledger. The training data comes first."""

    def __init__(self) -> None:
        self._feeds: dict[str, IterableFeed] = {}

    def add(self, name: str, feed: Feed) -> None:
        """Record what `feed` reads. Arrays in memory need no record: the settings cover them."""
        if isinstance(feed, IterableFeed):
            feed.ledger = Ledger(feed.share)
            self._feeds[name] = feed

    def records(self, state: StateRecord) -> dict[str, SourceRecord]:
        """What each source had given when the run was at `state`."""
        records = {
            name: feed.ledger.up_to(state.epoch, state.iteration if name == TRAINING else 0)
            for name, feed in self._feeds.items()
            if feed.ledger is not None
        }
        return {name: record for name, record in records.items() if record is not None}

    def catch_up(self, records: Mapping[str, SourceRecord] | None, resume: Resume) -> None:
        """Go to where a checkpoint's `records` end. It is an error if a source departs from one."""
        if records is None:
            self._repeat_unrecorded(resume)
            return
        readers = [
            _Reader(name, feed, records[name], resume)
            for name, feed in self._feeds.items()
            if name in records
        ]
        resume.read_again(resume.not_in_place(readers))
        for reader in readers:
            reader.hand_over()
            if reader.rounds_otherwise:
                message = (
                    f"The {reader.name} rounds differently here than where the checkpoint was "
                    "written, so only its epochs' lengths and first batches were compared. Going "
                    "on, though not to the bits of an unbroken run."
                )
                warnings.warn(message, RuntimeWarning, stacklevel=tracing.user_level())

    def before_first_step(self) -> None:
        """Note which sources are open already, and let later runs in this process see them."""
        for name, feed in self._feeds.items():
            assert feed.ledger is not None
            feed.ledger.mark_if_early()
            owner = _owner(feed)
            key = (id(owner), name)
            if not type(owner).__weakrefoffset__:
                continue
            if key not in _last_read:
                weakref.finalize(owner, _last_read.pop, key)
            _last_read[key] = feed.ledger

    def _repeat_unrecorded(self, resume: Resume) -> None:
        """A checkpoint of format version 1 has no records. Take it that no epoch was halted."""
        feeds, state, iterations = self._feeds, resume.state, resume.options.iterations
        is_any_stream = any(feed.one_shot for feed in feeds.values())
        if is_any_stream or not any(_is_opaque(feed.source) for feed in feeds.values()):
            return
        for epoch in range(state.epoch):
            for name, feed in feeds.items():
                limit = (iterations or state.step + 1) if name == TRAINING else sys.maxsize
                feed.go_to(epoch, 0, 0, resume.placement)
                _use(feed, limit)
                feed.close()
        if state.iteration and TRAINING in feeds:
            feeds[TRAINING].go_to(state.epoch, 0, 0, resume.placement)
            if _use(feeds[TRAINING], state.iteration) < state.iteration:
                raise resume.refusal(TRAINING, f"has fewer batches in epoch {state.epoch + 1}")


class Resume:
    """A run that goes on from `state`, which is a checkpoint in `folder`."""

    def __init__(
        self, state: StateRecord, options: Options, placement: Placement, folder: Path
    ) -> None:
        self.state = state
        self.options = options
        self.placement = placement
        self._folder = folder

    def not_in_place(self, readers: list[_Reader]) -> list[_Reader]:
        """Leave out the very objects that the run read, if they have kept their place since."""
        opaque = [reader for reader in readers if _is_opaque(reader.source)]
        if opaque and opaque[0].was_left_here and self._is_in_place(opaque[0], readers):
            return [reader for reader in readers if not reader.was_left_here]
        return readers

    def _is_in_place(self, first: _Reader, readers: list[_Reader]) -> bool:
        state, epochs = self.state, self.options.epochs
        is_over = state.halted or (epochs is not None and state.epoch >= epochs)
        if first.feed.one_shot:
            if is_over or first.feed.position == state.source_position:
                return True
            raise self.refusal(first.name, "is an iterator that has been read further since")
        # A pass that was left halfway cannot be taken up, and a constant source can be compared.
        if first.reaches(state.epoch) or first.is_constant:
            return False
        # Reading a new loader to compare it would draw from a generator that the first may share.
        if any(not (each.was_left_here or isinstance(each.source, _INDEXED)) for each in readers):
            return False
        return is_over or first.gives_a_new_pass()

    def read_again(self, readers: list[_Reader]) -> None:
        """Read as few finished epochs again as will do, and then the unfinished one."""
        now = self.state.epoch
        epochs = range(min((reader.record.start.epoch for reader in readers), default=now), now)
        if len(epochs) > 1 and not any(reader.needs_every_epoch for reader in readers):
            # If a source has a state after all, this counts as its first epoch. So read all of it.
            matches = [reader.matches(now - 1) for reader in _in_turn(readers, now - 1, epochs[0])]
            if all(matches):
                for reader in readers:
                    reader.count_passes(epochs[:-1])
                    reader.require_other_examples(epochs)
            epochs = epochs[:0] if all(matches) else epochs[1:]
        if len(epochs) > 1 and self.options.progress:
            print(f"Reading {len(epochs)} epochs again, to restore the data.", file=sys.stderr)
        for epoch in (*epochs, now):
            for reader in _in_turn(readers, epoch, epoch):
                reader.require(epoch)

    def refusal(self, name: str, cause: str) -> ArgumentError:
        """The error for a source that is not what it was."""
        return ArgumentError(
            f"Cannot resume from {quoted(self._folder)}: the {name} {cause}. It must give the "
            "batches that it gave before. If it is random, make it anew and seed it as for the "
            "first run. To go on regardless, use loop.from_state(train.load_state(folder)) "
            "without resume=True. To start afresh, use another folder or overwrite=True."
        )


class _Reader:
    """Reads one source as its record says that it was read."""

    def __init__(self, name: str, feed: IterableFeed, record: SourceRecord, resume: Resume) -> None:
        self.name = name
        self.source = feed.source
        self.record = record
        self._resume = resume
        self._own = self.feed = feed
        if feed.share or record.share:
            self.feed = _reading_share(feed.source, record.share)
        self._key = (id(_owner(feed)), name)
        last = _last_read.get(self._key)
        #: Whether a run in this process left this very object where the record ends.
        self.was_left_here = last is not None and _ends_alike(last.whole(), record, feed.one_shot)
        self.rounds_otherwise = False
        self._position = record.start.position
        self._is_open = False

    @property
    def is_constant(self) -> bool:
        """Whether several epochs have shown the source to give the same batches in each."""
        finished = self.record.passes[: self._resume.state.epoch - self.record.start.epoch]
        return len(finished) > 1 and len({each.whole for each in finished}) == 1

    @property
    def needs_every_epoch(self) -> bool:
        """Whether the last epoch alone could not show that the source has no state."""
        if self.feed.one_shot or self.is_constant or isinstance(self.source, list | tuple):
            return self.feed.one_shot
        last = self._resume.state.epoch - 1
        if last <= self.record.start.epoch:
            return False
        return _is_opaque(self.source) or self._pass(last).whole == self.record.passes[0].whole

    def reaches(self, epoch: int) -> bool:
        """Whether the record has a pass for `epoch`."""
        return 0 <= epoch - self.record.start.epoch < len(self.record.passes)

    def matches(self, epoch: int) -> bool:
        """Read `epoch` to its end, and say whether it is as recorded."""
        ledger = self._open(epoch)
        return self._accepts(epoch, self._read_rest(self._pass(epoch), ledger))

    def require(self, epoch: int) -> None:
        """Read `epoch`, and raise as soon as it is known not to be as recorded."""
        then, ledger = self._pass(epoch), self._open(epoch)
        _use(self.feed, min(then.used, 1))
        cause = "gives other batches"
        if ledger.current.first == then.first or ledger.current.is_rounded_from(then):
            now = self._read_rest(then, ledger)
            if self._accepts(epoch, now):
                return
            if (now.used, now.after) != (then.used, then.after):
                is_shorter = now.after == After.END
                cause = f"has {'fewer' if is_shorter else 'more'} batches"
        raise self._resume.refusal(self.name, f"{cause} in epoch {epoch + 1} than it did")

    def count_passes(self, epochs: range) -> None:
        """Open the source for each of `epochs`: it may count them, and change in a later one."""
        for epoch in epochs if _is_opaque(self.source) else ():
            if self.reaches(epoch):
                self._open(epoch)
                self.feed.ready(0)

    def require_other_examples(self, epochs: range) -> None:
        """Require those of `epochs` that used examples which the last of them did not.

        An epoch leaves some out if it is cut short, or drops its last batch.
        """
        if not isinstance(self.source, data.Batches):
            return
        is_compared = np.zeros(self.source.examples, bool)
        for epoch in filter(self.reaches, reversed(epochs)):
            used = self._examples_used(epoch)
            if epoch != epochs[-1] and not is_compared[used].all():
                self.require(epoch)
            is_compared[used] = True
            if is_compared.all():
                return

    def look(self, epoch: int) -> bool:
        """Open `epoch` for the next reading, and say whether it has a batch."""
        self._open(epoch)
        self._is_open = True
        return bool(self.feed.ready(0))

    def gives_a_new_pass(self) -> bool:
        """Open the next epoch, and say whether it is new. A source seeded again repeats one."""
        if not self.look(self._resume.state.epoch):
            return False
        ledger = Ledger()
        ledger.add(*flatten_batch(self.feed.example()))
        return all(ledger.current.first != each.first for each in self.record.passes)

    def hand_over(self) -> None:
        """Leave the run's own feed at its next batch, with a ledger that goes on from here."""
        feed, epoch = self._own, self._resume.state.epoch
        if self.feed is not feed or not (self._is_open or self.reaches(epoch)):
            self.feed.close()
        if feed.share == self.record.share:
            feed.ledger = Ledger.continuing(self.record)
            if self._is_open:
                feed.ledger.open(epoch, 0, 0)

    def _accepts(self, epoch: int, now: Reading) -> bool:
        then = self._pass(epoch)
        if (now.used, now.after) != (then.used, then.after):
            return False
        if now.whole != then.whole:
            if not now.is_rounded_from(then):
                return False
            self.rounds_otherwise = True
        self.record.passes[epoch - self.record.start.epoch] = now  # As this machine gives it.
        return True

    def _examples_used(self, epoch: int) -> Indices:
        batches: data.Batches = self.source
        first = self.record.start.iteration if epoch == self.record.start.epoch else 0
        last = first + self._pass(epoch).used
        return batches.order(epoch)[first * batches.size : last * batches.size]

    def _pass(self, epoch: int) -> Reading:
        return self.record.passes[epoch - self.record.start.epoch]

    def _open(self, epoch: int) -> Ledger:
        feed, start = self.feed, self.record.start
        if self._key in _last_read:
            _last_read[self._key] = Ledger()  # It is no longer where any run left it.
        if not self._is_open:
            feed.close()
            iteration = start.iteration if epoch == start.epoch else 0
            feed.go_to(epoch, iteration, self._position, self._resume.placement)
        self._is_open = False
        feed.ledger = Ledger()
        return feed.ledger

    def _read_rest(self, then: Reading, ledger: Ledger) -> Reading:
        _use(self.feed, then.used - ledger.current.used)
        if then.after != After.NOT_ASKED:
            ledger.ask(found=bool(self.feed.ready(0)))
        self._position = 0 if ledger.current.after == After.END else self._position + then.used
        return ledger.current


def _in_turn(readers: list[_Reader], epoch: int, turn: int) -> list[_Reader]:
    """The readers of `epoch`. Those that the run looked at before epoch `turn` are looked at."""
    readers = [reader for reader in readers if reader.reaches(epoch)]
    for reader in readers:
        if reader.record.early and reader.record.start.epoch == turn:
            reader.look(epoch)
    return readers


def _use(feed: IterableFeed, limit: int) -> int:
    """Read up to `limit` batches as steps would, and say how many there were."""
    for used in range(limit):
        if not feed.ready(used):
            return used
        feed.consume()
    return limit


def _is_opaque(source: Source) -> bool:
    """Whether a source is not told the epoch, and so needs a state if its epochs are to differ."""
    return isinstance(source, Iterable) and not isinstance(source, _INDEXED)


def _owner(feed: IterableFeed) -> object:
    return feed.bookmark or feed.source


def _ends_alike(read: SourceRecord | None, record: SourceRecord, one_shot: bool) -> bool:
    if read is None or read.start != record.start:
        return False
    if one_shot:  # It keeps a batch that was read and not used, and knows its own position.
        return read.passes[0].first == record.passes[0].first
    return read.passes == record.passes


def _reading_share(batches: data.Batches, share: tuple[int, int] | None) -> IterableFeed:
    """A feed of the rows that the recording process read, so that all come to one verdict."""
    feed = IterableFeed(batches if share is None else lambda e: batches.share(e, 0, (0, *share)))
    feed.check_with(lambda _batch: None)
    return feed
