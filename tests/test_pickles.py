"""Pickles hold public names, so that files can move, and the first release's names resolve."""

import ast
import doctest
import importlib
import inspect
import io
import pickle
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train
from ranvier.core import exports, moved_names
from scripts import build_reference
from tests.released import samples

PUBLIC_MODULES = {module.__name__ for _, module in build_reference.namespaces()}
RELEASED = Path(__file__).parent / "released" / "version_1" / "pickled_names.txt"


def error_of(mistake):
    with pytest.raises(rv.Error) as caught:
        mistake()
    return caught.value


def subclasses(cls):
    """Those that Ranvier's files define, and not its tests or its docstrings' examples."""
    homes = {child: exports.defined_in(child) for child in cls.__subclasses__()}
    files = {child: sys.modules[home] for child, home in homes.items() if exports.is_ours(home)}
    ours = [child for child, file in files.items() if vars(file).get(child.__name__) is child]
    return [each for child in ours for each in (child, *subclasses(child))]


def trained():
    model = nn.Input("x") >> nn.Dense(1)
    loop = train.trainer(model, "mean_squared_error", optim.adam(0.1))
    return loop.run([(samples.ROWS, samples.ROWS[:, :1])], progress=False)


def looping(x):
    return rv.scan(lambda carry, row: (carry * row, None), x[0], x)[0]


OBJECTS = {
    "names": lambda: [
        value
        for _, module in build_reference.namespaces()
        for value in build_reference.contents(module).values()
    ],
    "kinds": lambda: [
        subclasses(base) for base in (nn.Layer, nn.Metric, optim.Transform, optim.Schedule)
    ],
    "tensors": samples.tensors,
    "model": samples.model,
    "weights": lambda: (nn.Input("x") >> nn.Dense(1)).init(samples.ROWS),
    "optimizers": samples.optimizers,
    "state": trained,
    "jitted": lambda: rv.jit(rv.sin),
    "graph": lambda: rv.make_graph(looping)(rv.Spec((2,), rv.float32)),
    "structure": lambda: rv.tree.flatten({"a": (1, [2])})[1],
    "batches": lambda: [data.batches(samples.ROWS, 2), data.prefetch([1])],
    "results": lambda: [
        *(f(np.eye(2)) for f in (rv.linalg.svd, rv.linalg.qr, rv.linalg.eigh, rv.unique_all)),
        *(rv.top_k([1, 2], 1), rv.finfo(rv.float32), rv.compile_stats()),
    ],
    "error": lambda: error_of(lambda: rv.ones(2) + rv.ones(3)),
}


@pytest.mark.parametrize("name", OBJECTS)
def test_a_pickle_names_no_private_module(name):
    named = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    with rv.use_backend("numpy"):
        Recording(io.BytesIO(pickle.dumps(OBJECTS[name]()))).load()
    ours = {(module, name) for module, name in named if module.startswith("ranvier")}
    assert ours
    private = {(module, name) for module, name in ours if module not in PUBLIC_MODULES}
    assert private == set(), "List these as `pickled` in their package's `exports.publish`."


def test_every_name_in_the_first_releases_pickles_resolves():

    program = """
import pickle, sys
for line in sys.stdin:
    module, name = line.split()
    try:
        pickle.loads(f"c{module}\\n{name}\\n.".encode())
    except (ImportError, AttributeError):
        print(module, name)
"""
    moved = [f"ranvier.{' '.join(old.rsplit('.', 1))}\n" for old in moved_names.MOVED]
    names = "".join(moved) + RELEASED.read_text()
    command = [sys.executable, "-c", program]
    lost = subprocess.run(command, input=names, capture_output=True, text=True, check=True).stdout
    assert lost == "", "Add these to core/moved_names.py."


def test_a_moved_name_resolves_though_its_folder_is_gone():
    program = """
import pickle
from ranvier.core import moved_names
moved_names.MOVED["nn.gone.too.Linear"] = "nn.Dense"
print(pickle.loads(b"cranvier.nn.gone.too\\nLinear\\n.").__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "Dense\n"


def test_the_annotations_of_a_users_layer_resolve():
    class Wider(nn.Dense):
        factor: int = 2

    assert typing.get_type_hints(Wider).items() >= {"units": int, "factor": int}.items()


def test_the_source_of_functions_and_methods_is_found():
    assert inspect.getsource(rv.mean).startswith("def mean(")
    assert "def apply(" in inspect.getsource(nn.Dense.apply)


@pytest.mark.parametrize("name", ["ops.statistics", "nn.layers.linear", "optim.transform"])
def test_examples_are_collected_from_the_file_that_holds_them(name):
    module = importlib.import_module(f"ranvier.{name}")
    kinds = (ast.Module, ast.ClassDef, ast.FunctionDef)
    nodes = [x for x in ast.walk(ast.parse(inspect.getsource(module))) if isinstance(x, kinds)]
    written = sum(">>>" in (ast.get_docstring(node) or "") for node in nodes)
    assert sum(bool(test.examples) for test in doctest.DocTestFinder().find(module)) == written > 0
