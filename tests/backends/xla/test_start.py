"""Backends start themselves, in whatever process or thread first needs them."""

import os
import subprocess
import sys
import textwrap

import pytest

import ranvier as rv


@pytest.fixture
def script(tmp_path):
    def run(source, **environment):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(source))
        environment = os.environ | {"RANVIER_CACHE_DIR": str(tmp_path / "cache")} | environment
        finished = subprocess.run(
            [sys.executable, "-W", "error", path], env=environment, capture_output=True, text=True
        )
        assert (finished.returncode, finished.stderr) == (0, "")
        return finished.stdout.strip()

    return run


def test_importing_loads_no_compiler_and_starts_no_thread(script):
    source = """
        import sys, threading
        import ranvier, ranvier.bench, ranvier.data, ranvier.nn, ranvier.optim, ranvier.train
        print({"jax", "jaxlib", "llvmlite"} & set(sys.modules), threading.active_count())
    """
    assert script(source, RANVIER_BACKEND="xla") == "set() 1"


@pytest.mark.parametrize("name", ["native", "xla"])
def test_first_use_from_racing_threads_and_a_spawned_process(script, name):
    device = rv.zeros((), device=name).device
    source = """
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
        import ranvier as rv

        def work(n):
            result = rv.jit(lambda x: rv.sum(x * x))(rv.full(4, float(n)))
            return result.device, result.item()

        if __name__ == "__main__":
            with ThreadPoolExecutor(8) as threads:
                print(*set(threads.map(work, [3] * 8)), rv.compile_stats().compiles)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
                print(processes.submit(work, 2).result())
    """
    assert script(source, RANVIER_BACKEND=name) == f"{device, 36.0} 1\n{device, 16.0}"


def test_without_jax_the_error_names_the_extra(script):
    source = """
        import sys
        sys.modules["jax"] = None
        import ranvier as rv
        from ranvier.cli import main

        for attempt in range(2):
            try:
                rv.set_backend("xla")
            except ImportError as error:
                print(isinstance(error, rv.Error), "ranvier[xla]" in str(error))
        print(rv.ones(1).device)
        main(["info"])
    """
    output = script(source, RANVIER_BACKEND="")
    assert output.startswith("True True\nTrue True\nnative\n")
    assert "unavailable: The xla backend needs the 'xla' extra" in output


def test_with_an_old_jax_the_error_names_it_and_the_extra(script, tmp_path):
    (tmp_path / "jax.py").write_text("__version__, __version_info__ = '0.4.30', (0, 4, 30)")
    source = """
        import ranvier as rv
        try:
            rv.set_backend("xla")
        except rv.Error as error:
            print(error)
    """
    assert script(source).startswith("JAX 0.4.30 is too old. The xla backend needs the 'xla' extra")


def test_a_second_process_reads_the_disk_cache_and_mends_damage_to_it(script, tmp_path):
    source = """
        import ranvier as rv

        rv.set_backend("xla")
        pick = rv.jit(lambda x, i: rv.tanh(x)[i])
        result = pick(rv.asarray([0.0, 1.0]), rv.asarray([0]))
        try:
            pick(rv.asarray([0.0, 1.0]), rv.asarray([2]))
        except IndexError:
            print(result.tolist(), *rv.compile_stats()[1:])
    """
    assert [script(source), script(source)] == ["[0.0] 1 0", "[0.0] 0 1"]
    [entry] = (tmp_path / "cache" / "xla").glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    assert script(source) == "[0.0] 1 0"
    assert entry.stat().st_size > 100
