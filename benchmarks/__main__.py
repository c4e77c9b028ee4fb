"""The `python -m benchmarks` command."""

import compileall
import json
import sys
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter, validators

import benchmarks
import ranvier as rv
from benchmarks.results import Row, format_rows, with_ratios
from benchmarks.tasks import Task, TaskError, all_tasks, run_task
from benchmarks.worker import Figures
from ranvier.bench.system import describe_system
from ranvier.core.errors import unknown_name

app = App(name="python -m benchmarks", version_flags=(), default_parameter=Parameter(negative=()))


@app.default
def main(
    *names: str,
    sizes: str = "",
    contenders: str = "",
    device: Literal["cpu", "gpu"] = "cpu",
    torch_compile: bool = False,
    budget: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 1.0,
    rounds: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 1,
    output: Annotated[Path | None, Parameter(name="--json")] = None,
    chart: Path | None = None,
) -> int:
    """Measure Ranvier and its peers, each in a process of its own.

    Beside each of Ranvier's figures is the best peer's divided by it, so above 1x is a win.

    Parameters
    ----------
    names
        Any of small-mlp, wide-mlp, cnn, lstm, encoder, long-attention, attention-by-length,
        recommender, stack, predict, matmul, top-k, rerun, scaling, dead-relu, cache-slot, old-rows,
        table-size, many-lengths, fine-tune, fine-tune-lora, decoding, resnet, resnet-18, mobilenet,
        gpt, gpt-bfloat16, big-mlp, big-mlp-bfloat16, tabular, bigru, minilm, corpus, corpus-int8,
        corpus-singly, smollm-bfloat16, smollm-int8, smollm-prompt, smollm-quality, distilgpt2,
        digits, wine, breast-cancer, diabetes, systems-float32, systems-float64, kalman,
        short-epochs and many-cores. The default is all.
    sizes
        Any of standard, awkward and large, separated by commas. The default is all.
    contenders
        Libraries (ranvier, jax, torch, keras, numpy, onnxruntime, llama.cpp, sklearn, limit) or
        single ones (jax-scan), separated by commas. The default is all. On the CPU, ranvier-xla
        trains the standard small-mlp alone unless it is named. The limit is a step's products at
        this CPU's peak rate.
    device
        Where to compute. An NVIDIA gpu runs the training jobs, on the xla backend and with
        every library at full float32 precision.
    torch_compile
        Include torch.compile, which needs a C++ compiler and most of a minute for each job.
    budget
        Seconds for which each timing is repeated. The best time counts.
    rounds
        How many processes each contender gets, taking turns with the others. The best counts.
    output
        Write the machine, the figures and the ratios to this file.
    chart
        Draw training speed to this SVG or PNG file.
    """
    also = ("torch-compile",) if torch_compile else ()
    try:
        tasks = select(names, _listed(sizes), _listed(contenders), also, device)
    except ValueError as error:
        sys.exit(str(error))
    # Installing a peer compiled its bytecode. An editable Ranvier must start on equal terms.
    for package in (rv, benchmarks):
        compileall.compile_dir(package.__path__[0], quiet=1)
    system = describe_system(("optax", "torch", "keras"))
    print(system, flush=True)
    rows: list[Row] = []
    for _, members in groupby(tasks, lambda task: (task.benchmark, task.size)):
        measured = with_ratios(_measure(list(members), budget, rounds))
        print(f"\n{format_rows(measured)}", flush=True)
        rows += measured
        # Written as the run goes, so that stopping it loses nothing.
        if output:
            document = {"system": asdict(system), "rows": [asdict(row) for row in rows]}
            output.write_text(json.dumps(document, indent=2) + "\n")
    if chart:
        from benchmarks.chart import draw_chart

        draw_chart(rows, f"{system.cores} cores of {system.cpu}", chart)
    return int(len(rows) < len(tasks))


def select(
    names: tuple[str, ...],
    sizes: tuple[str, ...],
    contenders: tuple[str, ...],
    also: tuple[str, ...] = (),
    device: str = "cpu",
) -> list[Task]:
    """The tasks that match each of the choices that is not empty.

    An optional task must have its contender named in full, in `contenders` or in `also`.
    """
    everything = tasks = list(all_tasks(device))
    for kind, chosen, labels in (
        ("benchmark", names, lambda task: {task.benchmark}),
        ("size", sizes, lambda task: {task.size}),
        ("contender", contenders, lambda task: {task.contender, task.contender.split("-")[0]}),
    ):
        known = set().union(*map(labels, everything))
        for name in chosen:
            if name not in known:
                raise unknown_name(kind, name, known)
        tasks = [task for task in tasks if not chosen or labels(task).intersection(chosen)]
    tasks = [task for task in tasks if not task.optional or task.contender in contenders + also]
    if not tasks:
        raise ValueError("No benchmark has that combination of name, size and contender.")
    return tasks


def _listed(text: str) -> tuple[str, ...]:
    return tuple(filter(None, text.split(",")))


def _measure(tasks: list[Task], budget: float, rounds: int) -> list[tuple[Task, Figures]]:
    """The best of each figure over the rounds, for the tasks that never failed."""
    best: dict[str, Figures] = {task.contender: {} for task in tasks}
    for task in tasks * rounds:
        if task.contender not in best:
            continue
        try:
            figures = run_task(task, budget)
        except TaskError as error:
            print(f"\n{task.contender} failed on {task.benchmark}:\n{error}", file=sys.stderr)
            del best[task.contender]
        else:
            so_far = best[task.contender]
            so_far |= {name: min(value, so_far.get(name, value)) for name, value in figures.items()}
    return [(task, best[task.contender]) for task in tasks if task.contender in best]


if __name__ == "__main__":
    app()
