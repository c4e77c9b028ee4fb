"""What is imported on first use works as the first thing that a process does."""

import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import ranvier as rv
from ranvier.core import tracing

PRELUDE = """
import pickle, sys
import numpy as np
import ranvier as rv
from ranvier.core import tracing
given = sys.stdin.buffer.read()
"""


def fresh(program, given=b""):
    """What `program` prints in a new process, which has the bytes `given`."""
    command = [sys.executable, "-W", "error", "-c", PRELUDE + program]
    done = subprocess.run(command, input=given, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def test_training_in_float32_imports_no_ml_dtypes():
    program = """
from ranvier import data, nn, optim, train
model = nn.Input("x") >> nn.Dense(2, activation="softmax")
loop = train.trainer(model, "categorical_cross_entropy", optim.adam(1e-3))
state = loop.run(data.batches((np.eye(4), np.arange(4) % 2), 2), progress=False)
print(state.step, "ml_dtypes" in sys.modules)
"""
    assert fresh(program) == "2 False"


@pytest.mark.parametrize("name", ["optim.adam", "nn.Dense", "train.trainer", "data.batches"])
def test_threads_that_come_during_an_import_wait_for_it(name):
    program = f"""
from concurrent.futures import ThreadPoolExecutor, wait

pool, uses = ThreadPoolExecutor(200), []

def on_return(frame, event, _):
    # Send another thread in as each module of ours ends.
    if event == "return" and frame.f_code.co_name == "<module>":
        if frame.f_globals["__name__"].startswith("ranvier"):
            uses.append(pool.submit(lambda: rv.{name}))
            wait(uses[-1:], 0.005)

sys.setprofile(on_return)
first = rv.{name}
sys.setprofile(None)
print(len(uses) > 1, all(use.result() is first for use in uses))
"""
    assert fresh(program) == "True True"


@pytest.mark.parametrize("backend", ["native", "numpy"])
@pytest.mark.parametrize(
    "made",
    [
        "rv.asarray([1.5, 2], dtype=rv.bfloat16)",
        "rv.asarray([1.5, 2], dtype='bfloat16')",
        "rv.asarray([1.5, 2]).astype('bfloat16')",
        "np.array([1.5, 2], __import__('ml_dtypes').bfloat16)",
        "rv.stack([__import__('ml_dtypes').bfloat16(x) for x in (1.5, 2)])",
        "pickle.loads(given)",
    ],
)
def test_bfloat16_can_come_first(made, backend):
    program = f"""
rv.set_backend({backend!r})
assert "ml_dtypes" not in sys.modules
y = rv.jit(lambda x: x * x + 257)({made})
print(y.dtype, y.tolist())
"""
    x = np.array([1.5, 2], ml_dtypes.bfloat16)
    expected = (x * x + ml_dtypes.bfloat16(257)).astype(float).tolist()
    assert fresh(program, pickle.dumps(rv.asarray(x))) == f"bfloat16 {expected}"


def test_a_file_can_bring_the_first_bfloat16(tmp_path):
    path = str(tmp_path / "x.safetensors")
    rv.save(path, {"x": rv.asarray([1.5, -2], dtype=rv.bfloat16)})
    program = f"x = rv.load({path!r})['x']; print(x.dtype, x.tolist())"
    assert fresh(program) == "bfloat16 [1.5, -2.0]"


def test_the_limits_of_bfloat16_can_come_first():
    assert fresh("print(rv.finfo('bfloat16').eps)") == str(2.0**-7)


CONTROL = {
    "scan": lambda x: rv.scan(lambda c, _: (c * x, None), x, rv.arange(2))[0],
    "cond": lambda x: rv.cond(x > 0, lambda x: x * x * x, lambda x: x, x),
    "remat": rv.remat(lambda x: x * x * x),
}


@pytest.mark.parametrize("name", CONTROL)
def test_an_unpickled_graph_finds_the_rules_of_its_control_flow(name):
    program = """
graph = pickle.loads(given)
slope = rv.grad(lambda x: tracing.evaluate(graph, [x])[0])
print(slope(rv.asarray(2.0)).item(), rv.vmap(slope)(rv.asarray([1.0, 3])).tolist())
"""
    graph = rv.make_graph(CONTROL[name])(rv.Spec((), rv.float32))
    assert tracing.evaluate(graph, [rv.asarray(2.0)])[0].item() == 8
    assert fresh(program, pickle.dumps(graph)) == "12.0 [3.0, 27.0]"


def test_an_unpickled_while_loop_finds_its_rules():
    program = """
graph = pickle.loads(given)
print(rv.vmap(lambda x: tracing.evaluate(graph, [x])[0])(rv.asarray([1.0, 3])).tolist())
"""
    doubling = rv.make_graph(lambda x: rv.while_loop(lambda x: x < 10, lambda x: x * 2, x))
    assert fresh(program, pickle.dumps(doubling(rv.Spec((), rv.float32)))) == "[16.0, 12.0]"


def test_an_import_in_the_middle_of_a_trace_adds_nothing_to_it():
    """A tensor that a module made as it loaded would belong to that trace for ever."""
    program = """
import importlib, pkgutil

def imports_everything(x):
    for module in pkgutil.walk_packages(rv.__path__, "ranvier."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    print(len(tracing.state.trace.equations), "ranvier.ops.sorting" in sys.modules)
    return x

rv.make_graph(imports_everything)(rv.Spec((), rv.float32))
"""
    assert fresh(program) == "0 True"
