"""Figures from one run, their ratios to the peers of that run, and how they print."""

from dataclasses import dataclass
from itertools import groupby

from benchmarks.tasks import Task
from benchmarks.worker import Figures
from ranvier.bench.table import format_table
from ranvier.bench.units import format_bytes, format_time


@dataclass(frozen=True)
class Row:
    """One task's figures. A ratio is the best peer's figure over Ranvier's: above 1 is a win."""

    benchmark: str
    size: str
    contender: str
    figures: Figures
    ratios: Figures
    best_peers: dict[str, str]


def with_ratios(measured: list[tuple[Task, Figures]]) -> list[Row]:
    """Rows for the tasks of one benchmark at one size.

    Where the machine's limit is among them, each step is also given as a share of it.
    """
    limit = next((figures["limit_s"] for _, figures in measured if "limit_s" in figures), None)
    peers = {task.contender: figures for task, figures in measured if not _is_ours(task)}
    rows = []
    for task, figures in measured:
        rivals = [name for name in peers if _is_ours(task) and task.rival in (None, name)]
        ratios, best_peers = {}, {}
        for name, value in figures.items():
            candidates = [(_peer_figure(peers[rival], name), rival) for rival in rivals]
            known = [candidate for candidate in candidates if candidate[0] is not None]
            if known and value > 0:
                best, best_peers[name] = min(known)
                ratios[name] = best / value
        if limit and "step_s" in figures:
            figures = figures | {"share_of_limit": limit / figures["step_s"]}
        rows.append(Row(task.benchmark, task.size, task.contender, figures, ratios, best_peers))
    return rows


def _is_ours(task: Task) -> bool:
    return task.contender.startswith("ranvier")


def _peer_figure(figures: Figures, name: str) -> float | None:
    # A peer that keeps no compiled code starts no faster the second time.
    if name == "warm_start_s":
        return figures.get(name, figures.get("cold_start_s"))
    return figures.get(name)


def format_rows(rows: list[Row]) -> str:
    """A table for each benchmark and size, with a line for each figure."""
    tables = []
    for (benchmark, size), members in groupby(rows, lambda row: (row.benchmark, row.size)):
        group = list(members)
        names = dict.fromkeys(name for row in group for name in row.figures)
        header = [f"{benchmark} ({size})", *(row.contender for row in group)]
        lines = [[_label(name), *(_cell(row, name) for row in group)] for name in names]
        tables.append(format_table(header, lines))
    return "\n\n".join(tables)


def _label(name: str) -> str:
    return name.removesuffix("_s").replace("_bytes", " memory").replace("_", " ")


def _cell(row: Row, name: str) -> str:
    if name not in row.figures:
        return "-"
    value = row.figures[name]
    if name.endswith("_s"):
        text = format_time(value)
    elif name.endswith("_bytes"):
        text = format_bytes(value)
    else:
        text = f"{value:.3g}"
    return f"{text} ({row.ratios[name]:.2f}x)" if name in row.ratios else text
