"""Things that could kill the process, or change a bit, and do not."""

import concurrent.futures
import ctypes
import mmap
import os
import subprocess
import sys

import numpy as np
import pytest

import ranvier as rv
from ranvier.backends.native import target
from ranvier.backends.native.runtime.executable import load_or_compile
from ranvier.core import dtypes
from ranvier.system import hardware
from tests.backends.native.random_graphs import assert_same_bits, other_cpu, random_graph, run
from tests.systems import IS_WINDOWS, needs_fork, needs_posix

HOST = target.make_target(None, 2)
OLDEST = target.make_target("x86-64" if HOST.is_x86 else "generic", 1)


def run_python(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", f"import numpy as np, ranvier as rv\n{code}"],
        env={**os.environ, "RANVIER_BACKEND": "native", **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    return result.returncode, result.stdout.strip(), result.stderr


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("RANVIER_CPU", "haswel", "Unknown RANVIER_CPU 'haswel'"),
        ("RANVIER_THREADS", "0", "Set it to a number from 1"),
        ("RANVIER_THREADS", "many", "Set it to a number from 1"),
    ],
)
def test_bad_settings_are_errors(name, value, message):
    status, _, errors = run_python("rv.jit(rv.exp)(np.ones(3))", **{name: value})
    assert status == 1
    assert message in errors


def test_a_cpu_that_the_host_cannot_stand_in_for_is_refused(monkeypatch):
    bare = target.host_cpu()._replace(features={})
    monkeypatch.setattr(target, "host_cpu", lambda: bare)
    with pytest.raises(rv.Error, match=r"needs .*, which this .* lacks"):
        target.make_target("icelake-client" if HOST.is_x86 else "cortex-a76", 1)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"sys/fs/cgroup/cpu.max": "150000 100000"}, 2),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "300000 100000"}, 3),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000"}, 1),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1"}, 8),
    ],
)
def test_threads_follow_affinity_and_container_quotas(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(hardware, "allowed_cores", lambda: 8)
    for name, text in {"sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert hardware.usable_cores(str(tmp_path)) == expected


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]],
)
def test_a_damaged_cache_file_is_compiled_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("RANVIER_CACHE_DIR", str(tmp_path))
    x = rv.asarray([1.0, 4.0])
    graph = rv.make_graph(rv.sqrt)(x)
    assert [load_or_compile(graph, HOST).from_disk for _ in range(2)] == [False, True]
    (path,) = (tmp_path / "native").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    executable = load_or_compile(graph, HOST)
    assert not executable.from_disk
    assert executable([x], None)[0].tolist() == [1.0, 2.0]
    assert load_or_compile(graph, HOST).from_disk
    assert not load_or_compile(graph, HOST._replace(threads=3)).from_disk


def test_systems_that_share_a_cache_keep_their_own_code(tmp_path, monkeypatch):
    monkeypatch.setenv("RANVIER_CACHE_DIR", str(tmp_path))
    graph = rv.make_graph(rv.sqrt)(1.0)
    load_or_compile(graph, HOST)
    monkeypatch.setattr("ranvier.system.NAME", "another")
    assert not load_or_compile(graph, HOST).from_disk


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RANVIER_CACHE_DIR", str(tmp_path / "file"))
    x = rv.asarray([9.0])
    assert load_or_compile(rv.make_graph(rv.sqrt)(x), HOST)([x], None)[0].tolist() == [3.0]


def test_code_from_disk_still_calls_numpy_and_reports_bad_indices(tmp_path):
    code = """
f = rv.jit(lambda x, i: abs(rv.linalg.qr(x).R)[i])
print(f(2 * np.eye(2), 1).tolist(), rv.compile_stats().compiles)
f(np.eye(2), 5)
"""
    for compiles in (1, 0):
        _, output, errors = run_python(code, RANVIER_CACHE_DIR=str(tmp_path))
        assert output == f"[0.0, 2.0] {compiles}"
        assert "index 5 is out of range" in errors


def test_a_run_whose_code_is_on_disk_does_not_load_llvm(tmp_path):
    code = """
import sys, threading
total = rv.jit(lambda x: rv.sum(x @ x % 7))(np.ones((300, 300), np.float32)).item()
print(total, threading.active_count(), "llvmlite.binding" in sys.modules)
"""
    for loads in (True, False):
        _, output, _ = run_python(code, RANVIER_CACHE_DIR=str(tmp_path), RANVIER_THREADS="2")
        assert output == f"540000.0 2 {loads}"


@pytest.mark.parametrize("dtype", [rv.int8, rv.int32, rv.int64])
def test_integer_division_never_traps(dtype):
    least = np.iinfo(dtype).min
    x, y = np.array([7, least, least, 0], dtype), np.array([0, -1, 0, 0], dtype)
    quotient, remainder = rv.jit(lambda x, y: (x // y, x % y), backend="native")(x, y)
    assert (quotient.tolist(), remainder.tolist()) == ([0, least, 0, 0], [0] * 4)


@pytest.mark.parametrize("half", [dtypes.bfloat16, dtypes.float16])
@pytest.mark.parametrize("cpu", [HOST, OLDEST], ids=["host", "oldest"])
@np.errstate(all="ignore")
def test_half_types_convert_as_in_numpy(half, cpu):
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    wide = every.astype(np.float32)
    ties = (wide[:-1].astype(np.float64) + wide[1:]) / 2
    near = np.concatenate(
        [ties, ties * (1 + 2.0**-40), ties * (1 - 2.0**-20), ties * (1 + 2.0**-20)]
    )
    for x, dtype in ((every, rv.float32), (near, half), (near.astype(np.float32), half)):
        graph = rv.make_graph(lambda x, dtype=dtype: rv.astype(x, dtype))(x)
        through = x.astype(np.float32) if dtype == rv.bfloat16 else x
        assert_same_bits(*run(graph, [rv.asarray(x)], cpu), through.astype(dtype), str(x.dtype))


@pytest.mark.parametrize("seed", range(12))
def test_a_cpu_without_fused_multiply_add_gives_the_same_bits(seed):
    graph, arguments = random_graph(seed)
    for old, new in zip(run(graph, arguments, OLDEST), run(graph, arguments, HOST), strict=True):
        assert_same_bits(old, new, "oldest CPU")


def fenced(tensor, at_end):
    """A copy of `tensor` next to a page that faults when it is touched."""
    page = mmap.PAGESIZE
    inside = -(-tensor.spec.nbytes // page) * page
    memory = mmap.mmap(-1, inside + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (start, start + page + inside):
        span = ctypes.c_void_p(fence), ctypes.c_size_t(page)
        if IS_WINDOWS:
            assert ctypes.windll.kernel32.VirtualProtect(*span, 1, ctypes.byref(ctypes.c_uint32()))
        else:
            assert ctypes.CDLL(None).mprotect(*span, 0) == 0
    array = np.ndarray(
        tensor.shape, tensor.dtype, memory, page + at_end * (inside - tensor.spec.nbytes)
    )
    array[...] = np.asarray(tensor)
    return rv.Tensor(tensor.spec, array)


@pytest.mark.parametrize("seed", range(100, 140))
def test_no_byte_outside_an_argument_is_read(seed):
    graph, arguments = random_graph(seed)
    executable = load_or_compile(graph, target.make_target(other_cpu() if seed % 2 else None, 2))
    before, after = (executable([fenced(x, end) for x in arguments], None) for end in (0, 1))
    for first, second in zip(before, after, strict=True):
        assert_same_bits(np.asarray(first), np.asarray(second), "fenced")


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
@pytest.mark.parametrize("columns", [3, 5, 7, 9, 12, 14, 23, 30])
def test_short_vectors_without_masks_stay_inside_their_rows(columns, dtype):
    def layer(x, w, bias):
        return x @ w + bias, w * bias, w.sum(axis=1)

    random = np.random.default_rng(columns)
    shapes = (7, 11), (11, columns), (columns,)
    arrays = [random.integers(-3, 4, shape).astype(dtype) for shape in shapes]
    arguments = [rv.asarray(array) for array in arrays]
    zen = HOST._replace(cpu="znver1", vector_bytes=32, registers=16) if HOST.is_x86 else HOST
    executable = load_or_compile(rv.make_graph(layer)(*arguments), zen)
    for end in (0, 1):
        results = executable([fenced(x, end) for x in arguments], None)
        for result, expected in zip(results, layer(*arrays), strict=True):
            np.testing.assert_array_equal(result, expected)


def test_subnormals_survive_a_caller_that_flushes_them():
    code = """
import torch
x = np.full(1 << 20, 2.0**-126, np.float32)
expected = (x / 2).tobytes()
assert torch.set_flush_denormal(True)
print(np.asarray(rv.jit(lambda x: x / 2)(x)).tobytes() == expected, (x / 2).tobytes() == expected)
"""
    assert run_python(code, RANVIER_THREADS="2")[1] == "True False"


def test_threads_can_share_one_function_and_the_pool():
    w = np.random.default_rng(0).normal(size=(200, 200)).astype(np.float32)
    product = rv.jit(lambda w, scale: rv.sum((w * scale) @ w, axis=0), backend="native")
    expected = [product(w, float(scale)).tolist() for scale in range(8)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda i: product(w, float(i % 8)).tolist(), range(400)))
    assert results == expected * 50


@needs_fork
def test_the_pool_sleeps_wakes_and_survives_fork():
    code = """
import os, threading, time, warnings
from ranvier.backends.native import abi, target
from ranvier.backends.native.runtime import pool
warnings.simplefilter("ignore")
f, x = rv.jit(lambda x: rv.sum(x @ x)), np.ones((300, 300), np.float32)
assert threading.active_count() == 1
for _ in range(3):
    assert f(x).item() == 300**3
    words = pool.pool_for(target.current_target()).words
    while not all(words[abi.THREADS + t * abi.THREAD_WORDS + abi.ASLEEP] for t in (1, 2)):
        time.sleep(0.01)
if os.fork() == 0:
    fine = f(x).item() == 300**3 and rv.jit(lambda x: x + 1)(1.0).item() == 2
    os._exit(0 if fine and threading.active_count() == 3 else 1)
print(os.wait()[1], f(x).item() == 300**3)
"""
    assert run_python(code, RANVIER_THREADS="3")[:2] == (0, "0 True")


def test_code_outlasts_the_del_method_that_calls_it():
    code = """
import gc
from ranvier.backends.native import NativeBackend
x = rv.full(1, 9.0)
class Logger:
    def __init__(self):
        self.root = NativeBackend().compile(rv.make_graph(rv.sqrt)(x), "native")
        self.cycle = self
    def __del__(self):
        print(self.root([x], None)[0].item())
Logger()
gc.collect()
"""
    assert run_python(code)[:2] == (0, "3.0")


def test_a_process_can_end_while_a_daemon_thread_is_in_compiled_code():
    code = """
import threading, time
spin = rv.jit(lambda x, stop: rv.while_loop(lambda x: x[0] < stop, rv.cos, x))
spin(rv.ones(9), 0.0)
threading.Thread(target=spin, args=(rv.ones(9), 2.0), daemon=True).start()
del spin
time.sleep(0.1)
"""
    assert run_python(code) == (0, "", "")


@needs_fork
def test_a_fork_waits_for_another_threads_first_compile(tmp_path):
    code = """
import os, threading, time, warnings
from ranvier.backends.native import NativeBackend
warnings.simplefilter("ignore")
compiling, original = threading.Event(), NativeBackend.compile
def slowly(*arguments):
    compiling.set()
    time.sleep(0.2)
    return original(*arguments)
NativeBackend.compile = slowly
f, x = rv.jit(lambda x: rv.sum(x @ x)), np.ones((300, 300), np.float32)
threading.Thread(target=f, args=(x,)).start()
compiling.wait()
if os.fork() == 0:
    os._exit(f(x).item() != 300**3)
print(os.wait()[1])
"""
    assert run_python(code, RANVIER_CACHE_DIR=str(tmp_path), RANVIER_THREADS="2") == (0, "0", "")


def test_an_impossible_result_is_an_error():
    with pytest.raises(MemoryError, match="GiB") as raised:
        rv.jit(lambda x: rv.broadcast_to(x, (10**8, 10**7)) + 1, backend="native")(np.ones(1))
    assert isinstance(raised.value, rv.Error)


@pytest.mark.parametrize("shape", [(3_000_000,), (1_000_000, 3)])
def test_long_sums_are_as_accurate_as_numpys_pairwise_sum(shape):
    x = np.full(shape, 0.1, np.float32)
    total = rv.jit(lambda x: rv.sum(x, axis=0), backend="native")(x)
    np.testing.assert_allclose(total, x.astype(np.float64).sum(axis=0), rtol=3e-6)


def test_a_rows_result_does_not_depend_on_the_batch():
    random = np.random.default_rng(0)
    x, w = (random.normal(size=shape).astype(np.float32) for shape in ((70, 1500), (1500, 40)))
    rows = rv.jit(lambda x: rv.nn.activations.softmax(x @ w / 40), backend="native")
    for count in (1, 7):
        assert_same_bits(np.asarray(rows(x[:count])), np.asarray(rows(x))[:count], "rows")


def test_threads_do_not_change_the_sign_of_a_sum_that_underflows():
    a, b = rv.full((3137, 1279), -1e-30), rv.full(1279, 1e-30)
    graph = rv.make_graph(rv.matmul)(a, b)
    (one,), (many,) = (run(graph, [a, b], HOST._replace(threads=count)) for count in (1, 16))
    assert_same_bits(one, many, "threads")


def test_products_fit_a_small_thread_stack():
    code = """
import threading
product, a, b = rv.jit(lambda a, b: a @ b.T), np.ones((504, 1279)), np.ones((512, 1279))
threading.stack_size(64 << 10)
product(a, b)
threading.Thread(target=lambda: print(product(a, b)[0, 0].item())).start()
"""
    assert run_python(code, RANVIER_THREADS="2")[:2] == (0, "1279.0")


@needs_posix("mmap of addresses alone")
def test_code_links_when_the_address_space_has_scattered_holes():
    code = """
import mmap
from ranvier.backends.native import compiler, library, target
chosen = target.current_target()
code = compiler.compile_graph(rv.make_graph(rv.exp)(np.ones(99)), chosen)
# Fill the holes that there are, and then leave only single pages, gigabytes apart.
walls, holes = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(20_000)], []
for _ in range(100):
    holes.append(mmap.mmap(-1, mmap.PAGESIZE))
    walls.append(mmap.mmap(-1, (3 << 30) + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE, prot=0))
holes.clear()
libraries = [library.Library(code) for _ in range(100)]
print(len(libraries))
"""
    assert run_python(code)[:2] == (0, "100")
