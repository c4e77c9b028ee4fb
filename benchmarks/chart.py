"""The chart of training speed: `native` against the fastest peer, for each job and size."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.jobs import JOBS, SIZES
from benchmarks.results import Row

_COLORS = dict(zip(SIZES, ("#1f5fa8", "#6fa3d8", "#b9d1ea"), strict=True))


def draw_chart(rows: list[Row], machine: str, path: Path) -> None:
    """Write the chart to `path`, in the format that its extension names."""
    charted = {
        (row.benchmark, row.size): row
        for row in rows
        if row.contender == "ranvier-native" and "step_s" in row.ratios
    }
    jobs = [job for job in JOBS if any((job, size) in charted for size in SIZES)]
    figure = Figure(figsize=(8, 1.4 + 0.8 * len(jobs)), layout="constrained")
    axes = figure.subplots()
    for offset, size in enumerate(SIZES, start=-1):
        bars = {
            place: charted[job, size] for place, job in enumerate(jobs) if (job, size) in charted
        }
        if not bars:
            continue
        drawn = axes.barh(
            [place + 0.28 * offset for place in bars],
            [row.ratios["step_s"] for row in bars.values()],
            height=0.26,
            color=_COLORS[size],
            label=f"{size} size",
        )
        labels = [
            f"{row.ratios['step_s']:.2f}x {row.best_peers['step_s']}" for row in bars.values()
        ]
        axes.bar_label(drawn, labels, padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(jobs)), jobs)
    axes.invert_yaxis()
    axes.margins(x=0.22)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Training steps per second, relative to the fastest peer (dashed)")
    axes.set_title(f"Ranvier on {machine}")
    if charted:
        figure.legend(frameon=False, loc="outside lower center", ncols=len(SIZES))
    figure.savefig(path, dpi=150)
