"""`compare` runs on a clock that the tests move, so that every figure is known exactly."""

import json
import statistics
import tracemalloc
from itertools import cycle

import numpy as np
import pytest

import ranvier as rv
from ranvier.bench import Statistics, compare, sampling, units


class Clock:
    def __init__(self):
        self.now = 0.0
        self.tick = 1e-12

    def read(self):
        return self.now // self.tick * self.tick

    def taking(self, *seconds, result=None):
        durations = cycle(seconds)

        def call(*_):
            self.now += next(durations)
            return result

        return call


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(sampling, "perf_counter", clock.read)
    return clock


def test_statistics_match_the_standard_library():
    seconds = np.random.default_rng(0).lognormal(size=501).tolist()
    result = Statistics.of("f", None, seconds, 1, None)
    assert result.mean == pytest.approx(statistics.mean(seconds))
    assert result.ips == pytest.approx(1 / statistics.mean(seconds))
    assert result.std == pytest.approx(statistics.stdev(seconds))
    assert result.median == statistics.median(seconds)
    assert result.p99 == pytest.approx(statistics.quantiles(seconds, n=100, method="inclusive")[98])


def test_the_table_has_the_machine_the_figures_and_the_comparison(clock):
    report = compare({"slow": clock.taking(1.7e-3), "quick": clock.taking(1.01e-3)}, 0.1, 0.5)
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert [line.split(":")[0] for line in lines[:5]] == [
        *("OS", "CPU", "Cores", "Memory", "Versions")
    ]
    assert lines[6:] == [
        "Name ips average deviation median 99th %",
        "quick 990.10 1.01 ms ±0.00% 1.01 ms 1.01 ms",
        "slow 588.24 1.70 ms ±0.00% 1.70 ms 1.70 ms",
        "",
        "Comparison",
        "quick fastest",
        "slow 1.68x slower, +0.69 ms",
    ]


def test_the_budgets_are_kept(clock):
    report = compare({"f": clock.taking(0.25)}, warmup=0.9, time=2.9)
    assert report["f"].samples == 12
    assert clock.now == 0.25 + 1 + 3


def test_the_first_call_is_not_timed_even_without_warm_up(clock):
    report = compare({"f": clock.taking(60, 1)}, warmup=0, time=0)
    assert (report["f"].mean, report["f"].samples) == (pytest.approx(1), 1)


def test_calls_shorter_than_a_tick_are_timed_in_batches(clock):
    clock.tick = 1e-7
    result = compare({"f": clock.taking(3e-9)}, warmup=0, time=1e-4)["f"]
    assert result.calls_per_sample > 1000
    assert [result.min, result.max] == pytest.approx([3e-9, 3e-9], rel=0.02)


def test_one_slow_call_does_not_set_the_size_of_a_batch(clock):
    durations = iter([1e-8, 5e-5])

    def call():
        clock.now += next(durations, 1e-8)

    assert compare({"f": call}, warmup=0, time=2e-4)["f"].calls_per_sample >= 1000


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"out": [1, x]}])
def test_results_are_waited_for(clock, wrap):
    class Pending:
        block_until_ready = clock.taking(0.5)

    report = compare({"f": clock.taking(0.25, result=wrap(Pending()))}, warmup=0, time=2)
    assert report["f"].mean == pytest.approx(0.75)


def test_each_function_runs_on_each_input(clock):
    def work(seconds):
        clock.now += seconds

    ways = {"once": work, "twice": lambda seconds: work(2 * seconds)}
    report = compare(ways, 0, 0, inputs={"short": 1, "long": 5})
    assert {key: round(result.mean) for key, result in report.items()} == {
        ("once", "short"): 1,
        ("twice", "short"): 2,
        ("once", "long"): 5,
        ("twice", "long"): 10,
    }
    assert "With input long" in str(report)
    with pytest.raises(KeyError, match="short"):
        report["once"]


def test_memory_is_the_peak_of_one_call():
    report = compare({"f": lambda: np.ones(1_000_000).sum()}, 0, 0, memory=True)
    assert report["f"].memory == pytest.approx(8e6, rel=0.01)
    assert "8.00 MB" in str(report)
    assert not tracemalloc.is_tracing()


def test_json_has_the_machine_and_every_figure(clock):
    document = json.loads(compare({"f": clock.taking(0.5)}, 0, 1).to_json())
    assert document["system"]["versions"]["numpy"] == np.__version__
    [result] = document["results"]
    assert (result["name"], result["ips"], result["memory"]) == ("f", pytest.approx(2), None)


def test_names_cannot_steer_the_terminal():
    text = str(compare({"a\x1b[2J\n[red]": int}, 0, 0))
    assert r"a\x1b[2J\n[red]" in text


def test_an_error_names_the_function_and_the_input():
    with pytest.raises(ZeroDivisionError, match="timing 'invert' on the input 'zero'"):
        compare({"invert": lambda x: 1 / x}, 0, 0, inputs={"zero": 0})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"functions": {}}, "functions is empty"),
        ({"functions": [int]}, "must be a dict"),
        ({"functions": {"f": 3}}, "wrap the call in a lambda"),
        ({"functions": {"f": int}, "time": -1}, "time must be"),
        ({"functions": {"f": int}, "time": float("inf")}, "time must be"),
        ({"functions": {"f": int}, "warmup": float("nan")}, "warmup must be"),
        ({"functions": {"f": int}, "warmup": "2"}, "warmup must be"),
        ({"functions": {"f": int}, "inputs": [1, 2]}, "inputs must be a dict"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(rv.Error, match=message):
        compare(**arguments)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (units.format_time(0), "0.00 ns"),
        (units.format_time(2.5e-5), "25.00 us"),
        (units.format_time(90), "90.00 s"),
        (units.format_time(2.5e-5, "s"), "2.5e-05 s"),
        (units.format_bytes(12), "12 B"),
        (units.format_count(12_500), "12.50 K"),
    ],
)
def test_units(text, expected):
    assert text == expected
