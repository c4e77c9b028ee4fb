"""A model shown as text, a table, a Mermaid flowchart or HTML. Names are always only text."""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ranvier.core import lazy, tree
from ranvier.core.dtypes import DType
from ranvier.core.errors import printable
from ranvier.nn.graph.execution import Survey
from ranvier.nn.graph.plan import Plan, PlanStep
from ranvier.nn.graph.structure import InputLayer
from ranvier.nn.layer import Layer
from ranvier.nn.paths import ancestors

_MARKUP = re.compile(
    r"""[^\w /=,.'()-]                 # Anything that is not known to be safe.
    | (?<![^\W_])_ | _(?![^\W_])       # Emphasis, which an underscore inside a word is not.
    | (?<!\d)\. | \.(?!\d)             # Links and numbered lists.
    | -(?!\d) | ^[\d\ ](?=[\d\ ]*\))   # Rules and other lists.
    """,
    re.VERBOSE,
)


class Row(NamedTuple):
    """One application of a layer. A shared layer's weights count only where it is first used."""

    name: str
    layer: str
    inputs: tuple[str, ...]
    #: A `Spec`, or a tree of them.
    output: Any
    params: int
    buffers: int
    output_bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """The shapes, parameters and memory of a model. It prints as a table."""

    rows: tuple[Row, ...]
    params: int
    buffers: int
    weight_bytes: int
    #: The outputs of all layers for the example: about what training keeps for the backward pass.
    activation_bytes: int

    def __repr__(self) -> str:
        return "\n".join([*_text_table(*self._table(), numeric=2), *self._totals()])

    def __contains__(self, text: str) -> bool:
        return text in repr(self)

    def _repr_html_(self) -> str:
        return _html_table(*self._table()) + "".join(f"<p>{line}</p>" for line in self._totals())

    def _table(self) -> tuple[Sequence[str], list[Sequence[str]]]:
        return ("Name", "Layer", "Inputs", "Output", "Parameters", "Output size"), [
            (
                row.name,
                row.layer,
                ", ".join(row.inputs),
                ", ".join(f"{spec.shape} {spec.dtype}" for spec in tree.leaves(row.output)),
                f"{row.params:,}",
                _size(row.output_bytes),
            )
            for row in self.rows
        ]

    def _totals(self) -> list[str]:
        return [
            f"Parameters: {self.params:,}. Buffered values: {self.buffers:,}.",
            f"Memory: {_size(self.weight_bytes)} of weights, "
            f"{_size(self.activation_bytes)} of outputs.",
        ]


def summarize(plan: Plan, survey: Survey, dtype: DType) -> Summary:
    """The summary of a surveyed plan."""
    paths = {step.path for step in plan.steps}
    counts = {group: collections.Counter[str]() for group in survey.needs}
    for group, needs in survey.needs.items():
        for path, need in needs.items():
            counts[group][next(p for p in ancestors(path) if p in paths)] += math.prod(need.shape)
    params, buffers = counts["params"].total(), counts["buffers"].total()
    rows = tuple(
        Row(
            step.path,
            _label(step.layer),
            _sources(plan, step),
            output,
            counts["params"].pop(step.path, 0),
            counts["buffers"].pop(step.path, 0),
            sum(spec.nbytes for spec in tree.leaves(output)),
        )
        for step, output in zip(plan.steps, survey.outputs, strict=True)
    )
    outputs = sum(row.output_bytes for row in rows)
    return Summary(rows, params, buffers, (params + buffers) * dtype.itemsize, outputs)


def text(plan: Plan) -> str:
    """The layers and their inputs, one to a line."""
    return "\n".join(["Model", *_text_table(*_structure(plan), numeric=0)])


def html(plan: Plan) -> str:
    """The layers and their inputs as an HTML table."""
    return _html_table(*_structure(plan))


def mermaid(plan: Plan) -> str:
    """The graph as a Mermaid flowchart."""
    lines = ["flowchart TD"]
    for index, step in enumerate(plan.steps):
        label = f'"{_mermaid_text(step.path)}<br/>{_mermaid_text(_label(step.layer))}"'
        shape = f"([{label}])" if isinstance(step.layer, InputLayer) else f"[{label}]"
        lines.append(f"    n{index}{shape}")
        lines += [f"    n{source} --> n{index}" for source in step.inputs]
        lines += [
            f'    n{source} -. "{_mermaid_text(keyword)}" .-> n{index}'
            for keyword, source in step.keywords
        ]
    return "\n".join(lines)


def _structure(plan: Plan) -> tuple[Sequence[str], list[Sequence[str]]]:
    return ("Name", "Layer", "Inputs"), [
        (step.path, _label(step.layer), ", ".join(_sources(plan, step))) for step in plan.steps
    ]


def _label(layer: Layer) -> str:
    unnamed = repr(layer if layer.name is None else layer.copy())
    return unnamed.replace("Layer(", "(", 1) if unnamed.startswith(_SOURCES) else unnamed


_SOURCES = ("InputLayer(", "ConstantLayer(")


def _sources(plan: Plan, step: PlanStep) -> tuple[str, ...]:
    return (
        *(plan.steps[source].path for source in step.inputs),
        *(f"{keyword}={plan.steps[source].path}" for keyword, source in step.keywords),
    )


def _text_table(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: int) -> list[str]:
    """Aligned lines. The last `numeric` columns are set to the right."""
    table = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    align = [str.ljust] * (len(widths) - numeric) + [str.rjust] * numeric
    return [
        "  ".join(pad(c, width) for pad, c, width in zip(align, row, widths, strict=True)).rstrip()
        for row in table
    ]


def _html_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    with lazy.importing():  # Its table of entities would slow every start.
        from html import escape

    def line(tag: str, cells: Sequence[str]) -> str:
        style = 'style="text-align: left"'
        return f"<tr>{''.join(f'<{tag} {style}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


def _mermaid_text(label: str) -> str:
    """Entity codes for whatever Mermaid, its Markdown or HTML might interpret."""
    return _MARKUP.sub(lambda found: f"#{ord(found[0])};", label)


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000 or unit == "GB":
            break
        count /= 1000
    return f"{count:,.0f} B" if unit == "B" else f"{count:,.1f} {unit}"
