"""What is imported on first use works as the first thing that a process does."""

import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import ranvier as rv
from ranvier.core import tracing
from tests.systems import needs_fork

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


def test_training_imports_no_library_that_it_does_not_use():
    program = """
from ranvier import data, nn, optim, train
rv.set_backend("numpy")
model = nn.Input("x") >> nn.Dense(2, activation="softmax")
loop = train.trainer(model, "categorical_cross_entropy", optim.adam(1e-3))
state = loop.run(data.batches((np.eye(4), np.arange(4) % 2), 2), progress=False)
print(state.step, *{"filelock", "jax", "llvmlite", "narwhals", "PIL", "rich"} & set(sys.modules))
"""
    assert fresh(program) == "2"


@needs_fork
@pytest.mark.parametrize("use", ["rv.mean([1.0, 2])", "rv.train.trainer"])
def test_a_child_forked_during_another_threads_first_use_can_do_the_same(use):
    program = f"""
import os, signal, threading, time, warnings

warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of forks among threads.
importing = threading.Event()

def on_call(frame, event, _):
    if frame.f_code.co_name == "<module>" and not importing.is_set():
        importing.set()
        time.sleep(0.2)

threading.setprofile(on_call)
threading.Thread(target=lambda: {use}).start()
assert importing.wait(30)
if not os.fork():
    signal.alarm(30)
    {use}
    os._exit(0)
print(os.wait()[1])
"""
    assert fresh(program) == "0"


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
@pytest.mark.parametrize("dtype", [rv.bfloat16, "bfloat16", ml_dtypes.bfloat16], ids=repr)
def test_bfloat16_by_each_of_its_names(dtype, backend):
    x = np.array([1.5, 2], ml_dtypes.bfloat16)
    y = rv.jit(lambda x: x * x + 257, backend=backend)(rv.asarray([1.5, 2], dtype=dtype))
    assert y.tolist() == (x * x + ml_dtypes.bfloat16(257)).astype(float).tolist()
    assert rv.finfo(dtype).eps == 2.0**-7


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
        is_foreign = module.name == "ranvier.system.windows" and sys.platform != "win32"
        if not module.name.endswith("__main__") and not is_foreign:
            importlib.import_module(module.name)
    print(len(tracing.state.trace.equations), "ranvier.ops.sorting" in sys.modules)
    return x

rv.make_graph(imports_everything)(rv.Spec((), rv.float32))
"""
    assert fresh(program) == "0 True"
