import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ranvier.backends.numpy import NumpyBackend
from ranvier.bench import cases
from ranvier.cli import bench, main
from ranvier.core import devices, dtypes
from ranvier.core.backend import Interpreter
from ranvier.core.primitive import PRIMITIVES

GUIDE = Path(__file__).parents[2] / "docs" / "writing-a-backend.md"


class Faulty(NumpyBackend):
    """Goes wrong in a different way for each of a few primitives."""

    def __init__(self):
        self.calls_of_max = 0

    def run(self, primitive, buffers, params, device):
        [result, *others] = super().run(primitive, buffers, params, device)
        if primitive.name == "add":
            result = result.copy()
            result[3, 4] += 1
        elif primitive.name == "dot":
            result = result * np.float32(1.001)
        elif primitive.name == "exp":
            result = result.astype(np.float64)
        elif primitive.name == "sqrt":
            result = result * np.nan
        elif primitive.name == "sin":
            raise NotImplementedError
        elif primitive.name == "cos":
            raise RuntimeError("the device\nmelted")
        elif primitive.name == "max":
            self.calls_of_max += 1
            result = result if self.calls_of_max <= 5 else -result
        return [result, *others]

    def compile(self, graph, device):
        if graph.equations[0].primitive.name == "neg":
            graph = cases.case_for("abs", graph.input_specs[0].dtype).graph
        return Interpreter(self, graph, device)


class Misnamed(NumpyBackend):
    def devices(self):
        return ["gadget:0"]


class Unplugged(NumpyBackend):
    def __init__(self):
        raise OSError("no such card")


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the command in this process, and forgets any backend that it registers."""
    monkeypatch.setattr(devices, "_backends", dict(devices._backends))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "faulty", sys.modules[__name__])
    monkeypatch.setattr(devices, "_entry_points", lambda: {"card": "faulty:Unplugged"})

    def run(arguments):
        status = main(["bench", *arguments.split()])
        output, errors = capsys.readouterr()
        return status, json.loads(output) if "--json" in arguments else output + errors

    return run


def test_every_primitive_has_a_case():
    assert cases.primitive_names() == sorted(PRIMITIVES)


def test_every_primitive_passes(run, backend):
    types = "" if backend == "numpy" else "--data-types f32"
    status, rows = run(f"--repeat 2 --json {types}")
    assert [row for row in rows if row["succeeded"] != 2 or row["note"]] == []
    assert all(0 < row["min"] <= row["mean"] <= row["max"] and row["std"] >= 0 for row in rows)
    assert status == 0
    assert backend != "numpy" or {row["op"] for row in rows} == set(PRIMITIVES)


@pytest.mark.parametrize(
    ("op", "succeeded", "note"),
    [
        ("add", 0, r"wrong result un-jitted: .* at \[3, 4\]; 1 of 10000 elements differ"),
        ("dot", 0, "wrong result"),
        ("exp", 0, r"float64 \(100, 100\) in place of float32"),
        ("sqrt", 0, "nan in place of"),
        ("neg", 0, "wrong result compiled"),
        ("max", 2, "wrong result on a later call"),
        ("sin", 0, "not implemented"),
        ("cos", 0, "RuntimeError: the device"),
    ],
)
def test_a_wrong_backend_is_caught(run, op, succeeded, note):
    status, [row, sound] = run(f"--backend faulty:Faulty --ops {op},sub --data-types f32 --json")
    assert (status, row["succeeded"], sound["succeeded"]) == (1, succeeded, 5)
    assert re.search(note, row["note"])


@pytest.mark.parametrize(
    ("flags", "status", "ops"),
    [
        ("--ops sin,sub --ignore-not-implemented --stop-on-error", 0, ["sin", "sub"]),
        ("--ops sin,sub --stop-on-error", 1, ["sin"]),
        ("--ops sub,add,mul --stop-on-error --ignore-not-implemented", 1, ["sub", "add"]),
    ],
)
def test_stopping_and_ignoring(run, flags, status, ops):
    got, rows = run(f"--backend faulty:Faulty --data-types f32 --json {flags}")
    assert (got, [row["op"] for row in rows]) == (status, ops)


def test_a_module_may_have_the_name_of_the_backend_that_it_installs(run, monkeypatch):
    monkeypatch.setattr(devices, "_entry_points", lambda: {"faulty": "faulty:Faulty"})
    assert run("--backend faulty:Faulty --ops sub")[0] == 0
    assert "Unknown device" in run("--backend faulty:7")[1]


def test_the_table(run):
    _, text = run("--backend faulty:Faulty --ops full,cos --data-types f32 --time-unit ms")
    assert re.search(r"operation +dtype +succeeded +mean +std +min +max +first call +note\n", text)
    assert re.search(r"\nfull +float32 +5/5( +[\d.e-]+ ms){5}\n", text)
    assert re.search(r"\ncos +float32 +0/5( +-){5} +RuntimeError: the device\\nmelted\n", text)


def test_dtype_spellings(run):
    _, rows = run("--backend numpy --ops eq --json --data-types u8,i64,bf16,c64,float16,f4,bool")
    assert [row["dtype"] for row in rows] == [
        *("uint8", "int64", "bfloat16", "complex64", "float16", "float32", "bool")
    ]
    assert len(run("--backend numpy --ops eq --json --data-types all")[1]) == len(dtypes.ALL)


def test_cooldown_comes_between_rows(run, monkeypatch):
    rests = []
    monkeypatch.setattr(bench.time, "sleep", rests.append)
    run("--backend numpy --ops add --cooldown 0.25")
    assert sum(rests) == 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--backend nativ", "Did you mean 'native'"),
        ("--backend numpy:7", "Unknown device"),
        ("--backend no_such_module:Backend", "Cannot load a backend from no_such_module:Backend"),
        ("--backend faulty:Missing", "no attribute 'Missing'"),
        ("--backend faulty:GUIDE", "must subclass rv.Backend"),
        ("--backend faulty:Misnamed", "must be its self.name, here 'faulty'"),
        ("--backend card", "from faulty:Unplugged. OSError: no such card"),
        ("--ops dott", "Did you mean 'dot'"),
        ("--data-types f33", "'f33' is not a dtype"),
        ("--ops exp --data-types u8", "None of exp takes"),
        ("--cooldown nan", "--cooldown must be"),
    ],
)
def test_bad_arguments(run, arguments, message):
    status, text = run(arguments)
    assert status == 1
    assert message in text


def python(*arguments, cwd):
    finished = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, env=os.environ
    )
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout


@pytest.mark.parametrize("name", ["numpy", "native", "xla"])
def test_from_a_cold_process(name, tmp_path):
    flags = ["--backend", name, "--ops", "dot,full", "--data-types", "f64", "--json"]
    rows = json.loads(python("-m", "ranvier", "bench", *flags, cwd=tmp_path))
    assert [(row["op"], row["succeeded"]) for row in rows] == [("dot", 5), ("full", 5)]


def test_the_guides_backend_works_through_its_entry_point(tmp_path):
    blocks = dict(re.findall(r"```(python|toml)\n(.*?)```", GUIDE.read_text(), re.DOTALL))
    (tmp_path / "tiny_backend.py").write_text(blocks["python"])
    # What an installer would write for that pyproject.toml.
    installed = tmp_path / "tiny_backend-1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: tiny-backend\nVersion: 1.0\n")
    entry_points = blocks["toml"].replace("project.entry-points.", "").replace('"', "")
    (installed / "entry_points.txt").write_text(entry_points)

    flags = ["--backend", "tiny", "--ignore-not-implemented", "--json"]
    rows = json.loads(python("-m", "ranvier", "bench", *flags, cwd=tmp_path))
    assert {(row["succeeded"], row["note"]) for row in rows} == {(5, ""), (0, "not implemented")}
    assert len({row["op"] for row in rows if row["succeeded"]}) == 10

    script = """if True:
        import ranvier as rv
        rv.set_backend("tiny")
        x, y = rv.asarray([[1.0, 2.0], [3.0, 4.0]]), rv.asarray([[1.0], [0.0]])
        gradient = rv.jit(rv.grad(lambda w: rv.sum((x @ w - y) * (x @ w - y))))(rv.ones((2, 1)))
        print(gradient.device, gradient.tolist())
    """
    assert python("-c", script, cwd=tmp_path) == "tiny [[46.0], [64.0]]\n"
