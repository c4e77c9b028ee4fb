"""A bar for calls that take long."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from ranvier.core import lazy
from ranvier.pretrained.extra import library

_QUIET_SECONDS = 2.0


@contextlib.contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each amount of work that is done.

    After two seconds a bar appears on stderr, if that is a terminal. It goes when the work ends.
    """
    started, done = time.perf_counter(), 0
    bar: Any = None

    def advance(amount: int) -> None:
        nonlocal bar, done
        done += amount
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done, refresh=True)
        elif done < total and time.perf_counter() - started >= _QUIET_SECONDS and _on_terminal():
            bar = _new_bar()
            bar.add_task(description, total=total, completed=done)
            bar.start()

    try:
        yield advance
    finally:
        if bar is not None:
            bar.stop()


@contextlib.contextmanager
def download_bars() -> Iterator[type]:
    """A class for huggingface_hub's bars, which appear as late and go as ours do.

    Its own would stay on the terminal, three to a call, even when every file is cached.
    """
    due = time.perf_counter() + _QUIET_SECONDS
    with contextlib.ExitStack() as opened:

        class Bar(library("huggingface_hub.utils").tqdm):  # type: ignore[misc]
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"leave": False})
                opened.callback(self.close)

            def display(self, *arguments: Any, **options: Any) -> bool:
                return time.perf_counter() >= due and super().display(*arguments, **options)

        yield Bar


def _on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _new_bar() -> Any:
    with lazy.importing():  # It is slow to import.
        from rich import console
        from rich import progress as bars

    return bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
