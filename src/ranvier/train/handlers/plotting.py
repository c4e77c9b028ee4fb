"""Plots of the history, once or live in a notebook."""

from __future__ import annotations

import functools
import io
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from ranvier.core import lazy
from ranvier.core.errors import ArgumentError, DTypeError, MissingExtraError, UnsupportedError
from ranvier.train.handlers.base import Handler, Listener, Rank, RunContext, at_epoch_end
from ranvier.train.record import StateRecord

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANELS_IN_A_ROW = 3
# Drawing takes a good part of a second, so the pause after it is a multiple of what it took.
_PAUSE_PER_DRAW = 10


def plot(history: Sequence[Mapping[str, float]]) -> Figure:
    """A Matplotlib figure of `state.history`, with a panel for each metric. Needs `ranvier[plot]`.

    A validation metric shares the panel of its training metric. The figure shows itself in a
    notebook; elsewhere, call its `savefig`. `Loop.live_plot` redraws one as training goes on.

    >>> figure = train.plot([{"loss": 2.0, "validation_loss": 3.0}, {"loss": 1.0}])
    >>> [len(panel.lines) for panel in figure.axes]
    [2]
    """
    try:
        with lazy.importing():
            from matplotlib.figure import Figure
            from matplotlib.ticker import MaxNLocator
    except ImportError as error:
        raise MissingExtraError.of("Plotting", "plot") from error
    if not isinstance(history, Sequence) or not all(isinstance(r, Mapping) for r in history):
        raise DTypeError(f"plot takes state.history, a list of dicts, not {history!r}.")
    panels = _panels(dict.fromkeys(name for row in history for name in row))
    if not panels:
        raise ArgumentError("There is nothing to plot: no epoch has finished yet.")

    columns = min(len(panels), _PANELS_IN_A_ROW)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(4.5 * columns, 3.2 * rows), layout="constrained")
    for index, (title, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        for name in names:
            epochs = [epoch for epoch, row in enumerate(history, 1) if name in row]
            axes.plot(epochs, [history[epoch - 1][name] for epoch in epochs], marker=".")
        axes.set_title(title, parse_math=False)
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        for label in axes.legend(axes.lines, names).get_texts():
            label.set_parse_math(False)
    # Notebooks know how to show a figure only once pyplot has started, and pyplot keeps it alive.
    vars(figure)["_repr_png_"] = functools.partial(_png, figure)
    return figure


def _panels(names: Mapping[str, None]) -> dict[str, list[str]]:
    panels: dict[str, list[str]] = {}
    for name in names:
        bases = [base for base in names if name == base or name.endswith(f"_{base}")]
        panels.setdefault(min(bases, key=len), []).append(name)
    return panels


def _png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


class LivePlot(Handler):
    """A plot in a notebook's output that is redrawn as epochs end."""

    rank = Rank.REPORT

    def attach(self, run: RunContext) -> Iterable[Listener]:
        try:
            with lazy.importing():
                from IPython.display import DisplayHandle
        except ImportError as error:
            raise UnsupportedError(
                "A live plot needs a notebook, and IPython is not installed. In a script, use "
                "train.plot(state.history).savefig(path)."
            ) from error
        output = DisplayHandle()
        drawn_epoch, next_draw = 0, 0.0

        def draw(state: StateRecord) -> None:
            nonlocal drawn_epoch, next_draw
            if state.epoch > drawn_epoch and any(state.history):
                started = time.perf_counter()
                show = output.update if drawn_epoch else output.display
                show({"image/png": _png(plot(state.history))}, raw=True)
                finished = time.perf_counter()
                drawn_epoch = state.epoch
                next_draw = finished + (finished - started) * _PAUSE_PER_DRAW

        def draw_if_due(state: StateRecord) -> None:
            if time.perf_counter() >= next_draw:
                draw(state)

        return [*at_epoch_end(draw_if_due), Listener("halted", draw), Listener("completed", draw)]
