"""The result of `compare`: statistics for each function, as a table or as JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np

from ranvier.bench.system import System
from ranvier.bench.table import format_table
from ranvier.bench.units import format_bytes, format_count, format_time, time_unit
from ranvier.core.errors import printable

Key = str | tuple[str, str]


@dataclass(frozen=True)
class Statistics:
    """How long one function took on one input. Times are seconds per call.

    `ips` is calls per second. Calls too short to time singly are timed `calls_per_sample` at a
    time, and then `std`, `p99`, `min` and `max` describe the averages of those batches. `memory`
    is in bytes, or None if it was not measured.
    """

    name: str
    input: str | None
    ips: float
    mean: float
    std: float
    median: float
    p99: float
    min: float
    max: float
    samples: int
    calls_per_sample: int
    memory: int | None

    @classmethod
    def of(
        cls, name: str, input: str | None, seconds: Sequence[float], calls: int, memory: int | None
    ) -> Self:
        """The statistics of samples of `calls` calls, each given as seconds per call.

        :meta private:
        """
        times = np.asarray(seconds)
        mean = float(times.mean())
        return cls(
            name=name,
            input=input,
            ips=1 / mean,
            mean=mean,
            std=float(times.std(ddof=1)) if times.size > 1 else 0.0,
            median=float(np.median(times)),
            p99=float(np.percentile(times, 99)),
            min=float(times.min()),
            max=float(times.max()),
            samples=times.size,
            calls_per_sample=calls,
            memory=memory,
        )


class Report(Mapping[Key, Statistics]):
    """What `compare` measured: `report[name]`, or `report[name, input]` if it had inputs.

    It prints as a table, fastest first, under a description of the machine.
    """

    def __init__(self, system: System, results: Sequence[Statistics]) -> None:
        self.system = system
        self._results: dict[Key, Statistics] = {
            result.name if result.input is None else (result.name, result.input): result
            for result in results
        }

    def __getitem__(self, key: Key) -> Statistics:
        if key not in self._results:
            raise KeyError(f"{key!r} is not in this report, which has {list(self._results)}")
        return self._results[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        sections = [str(self.system)]
        for input_name in dict.fromkeys(result.input for result in self.values()):
            results = [result for result in self.values() if result.input == input_name]
            results.sort(key=lambda result: result.mean)
            if input_name is not None:
                sections.append(f"With input {printable(input_name)}")
            sections.append(_table(results))
            if len(results) > 1:
                sections.append(_comparison(results))
        return "\n\n".join(sections)

    def to_json(self) -> str:
        """The report as a JSON object with `system` and a list of `results`."""
        results = [asdict(result) for result in self.values()]
        return json.dumps({"system": asdict(self.system), "results": results}, indent=2)


def _table(results: Sequence[Statistics]) -> str:
    unit = time_unit(results[0].mean)
    header = ["Name", "ips", "average", "deviation", "median", "99th %"]
    if results[0].memory is not None:
        header.append("memory")
    rows = [
        [
            result.name,
            format_count(result.ips),
            format_time(result.mean, unit),
            f"±{result.std / result.mean:.2%}",
            format_time(result.median, unit),
            format_time(result.p99, unit),
            *([] if result.memory is None else [format_bytes(result.memory)]),
        ]
        for result in results
    ]
    return format_table(header, rows)


def _comparison(results: Sequence[Statistics]) -> str:
    fastest, *others = results
    rows = [[fastest.name, "fastest"]]
    for result in others:
        extra = format_time(result.mean - fastest.mean, time_unit(result.mean))
        rows.append([result.name, f"{result.mean / fastest.mean:.2f}x slower, +{extra}"])
    return format_table(["Comparison", ""], rows, left=(0, 1))
