"""Choosing devices, and what the backend promises about data and JAX's settings."""

import os
import pickle
import threading

import jax
import numpy as np
import pytest

import ranvier as rv
from ranvier.backends.xla import XlaBackend, disk_cache
from tests.train.loops import COUNTER, quietly

ONES = np.ones(3, np.float32)
DEFAULT = f"xla:{jax.default_backend()}:0"


@pytest.mark.parametrize(
    ("name", "full"), [("xla", DEFAULT), ("xla:cpu", "xla:cpu:0"), ("xla:cpu:1", "xla:cpu:1")]
)
def test_each_way_of_choosing_a_device(name, full):
    with rv.use_backend(name):
        by_context = [rv.ones(3), rv.asarray(2.0), rv.jit(lambda: rv.arange(3))()]
    placed = [
        *by_context,
        rv.asarray(ONES, device=name) + 1,
        rv.zeros(3, device=name),
        rv.asarray(ONES).to_device(name),
        rv.jit(lambda x: x + 1, backend=name)(ONES),
        rv.jit(lambda x: x + 1)(rv.asarray(ONES, device=name)),
    ]
    assert {tensor.device for tensor in placed} == {full}
    held = [tensor._buffer.devices() for tensor in placed if tensor.ndim]
    _, platform, number = full.split(":")
    assert held == [{jax.devices(platform)[int(number)]}] * len(held)


@pytest.mark.parametrize("name", ["xla:cpu:99", "xla:quantum:0", "xla:", "xla:cp"])
def test_an_unknown_device_lists_the_real_ones(name):
    with pytest.raises(rv.Error, match="xla:cpu:0, xla:cpu:1"):
        rv.ones(3, device=name)


def test_jax_may_be_confined_to_an_accelerator(monkeypatch):
    present = jax.local_devices()[:2]

    def local_devices(backend="gpu"):
        if backend != "gpu":
            raise RuntimeError(f"Unknown backend {backend}")
        return present

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", local_devices)
    backend = XlaBackend()
    backend.name = "xla"
    assert backend.devices() == ["xla:gpu:0", "xla:gpu:1"]


def test_a_context_does_not_reach_other_threads():
    seen = []
    outside = rv.ones(1).device
    with rv.use_backend("xla:cpu:1"):
        thread = threading.Thread(target=lambda: seen.append(rv.ones(1).device))
        thread.start()
        thread.join()
    assert seen == [outside] == [rv.ones(1).device]


@pytest.mark.parametrize("default", ["native", "xla"])
@pytest.mark.parametrize("device", ["numpy", "xla:cpu:1"])
def test_constants_and_host_data_follow_a_placed_tensor_whatever_the_default(default, device):
    with rv.use_backend(default):
        x = rv.asarray(ONES, device=device)
        results = [x * 2, ONES + x, x + rv.zeros_like(rv.ones(3)) + rv.ones(3), x[[0, 2, 1]] * 2]
        results += [rv.jit(rv.add)(rv.jit(rv.abs)(ONES), x), rv.grad(lambda x: rv.sum(x * x))(x)]
        assert [(y.device, y.tolist()) for y in results] == [(device, [2, 2, 2])] * 6


def test_a_tensor_on_the_default_device_is_held_there_once_placed_or_once_the_default_changes():
    other = rv.asarray(ONES, device="xla:cpu:1")
    with rv.use_backend("xla"):
        free = rv.ones(3)
        for held in (rv.ones(3, device="xla"), free.to_device("xla"), free + free.to_device("xla")):
            with pytest.raises(rv.Error, match="two devices"):
                rv.stack([free, held, other])
    with rv.use_backend("native"), pytest.raises(rv.Error, match="two devices"):
        free + other
    assert type(free.device) is str


@pytest.mark.parametrize("add", [rv.add, rv.jit(lambda a, b: a + b)])
def test_host_data_mixes_with_one_device_and_two_devices_do_not(add):
    first, second = (rv.asarray(ONES, device=f"xla:cpu:{number}") for number in (1, 2))
    for host in (ONES, rv.asarray(ONES, device="numpy"), rv.asarray(ONES, device="native"), 1):
        for result in (add(first, host), add(host, first)):
            assert (result.device, result.tolist()) == ("xla:cpu:1", [2, 2, 2])
    with pytest.raises(rv.Error, match=r"xla:cpu:1 and xla:cpu:2.*to_device"):
        add(first, second)
    assert add(first, second.to_device(first.device)).tolist() == [2, 2, 2]


@pytest.mark.parametrize("wrap", [lambda fn: fn, rv.jit])
def test_64_bit_types_work_and_jax_keeps_its_settings(wrap):
    settings = dict(jax.config.values)
    with rv.use_backend("xla"):
        real, whole = wrap(lambda x, n: (x + 2.0**-40, n + 1))(
            rv.asarray(np.ones(1)), rv.asarray([2**60])
        )
    assert (real.tolist(), whole.tolist()) == ([1 + 2.0**-40], [2**60 + 1])
    assert dict(jax.config.values) == settings
    assert jax.numpy.ones(1).dtype == np.float32


def test_strict_jax_settings_do_not_reach_the_rules():
    def function(x, index):
        return rv.linalg.det(x[index] + rv.eye(2)), rv.window_max(x, (2, 1)), index**index // 2

    x, index = np.arange(6, dtype=np.float32).reshape(3, 2), np.array([2, 0], np.uint8)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.disable_jit():
        got = rv.jit(function, backend="xla")(x, index)
    for result, expected in zip(got, rv.jit(function, backend="numpy")(x, index), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_tensors_keep_their_values_whatever_happens_to_their_source():
    # JAX takes over an array that is aligned to 64 bytes, so try each alignment.
    for offset in range(16):
        source = np.zeros(2**16 + 16, np.float32)[offset : offset + 2**16]
        borrowed = rv.asarray(source, copy=False)
        results = [borrowed.to_device("xla"), rv.jit(lambda x: x, backend="xla")(borrowed)]
        source += 1
        assert not any(np.asarray(result).any() for result in results)


def test_arguments_outlive_a_compiled_loop():
    start = rv.zeros(1000, device="xla")
    count = rv.jit(lambda x: rv.while_loop(lambda x: x[0] < 5, lambda x: x + 1, x))
    assert [count(start)[7].item() for _ in range(2)] == [5, 5]
    assert not np.asarray(start).any()


def test_constants_of_different_values_share_one_program():
    compiles = []

    def listen(event, duration, **_):
        compiles.extend([event] * event.endswith("backend_compile_duration"))

    x = rv.ones(59, device="xla")
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with rv.use_backend("xla"):
            assert (x * 0.5)[0].item() == 0.5
            first = len(compiles)
            assert [(x * k)[0].item() for k in range(2, 9)] == list(range(2, 9))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(compiles) == first > 0


def test_a_runs_arrays_go_to_the_device_once_and_never_come_back(monkeypatch):
    moved, put, get = [], XlaBackend.put, XlaBackend.get
    monkeypatch.setattr(
        XlaBackend, "put", lambda self, x, to: moved.append(("put", x.shape)) or put(self, x, to)
    )
    monkeypatch.setattr(
        XlaBackend, "get", lambda self, x: moved.append(("get", x.shape)) or get(self, x)
    )
    with rv.use_backend("xla"):
        quietly(COUNTER, rv.data.batches(np.ones((9, 5), int), 3, shuffle=True), epochs=3)
    assert [way for way, shape in moved if shape == (9, 5)] == ["put"]


def test_tensors_pickle():
    tensor = pickle.loads(pickle.dumps(rv.asarray(np.arange(3.0), device="xla")))
    assert (tensor.dtype, tensor.tolist()) == (np.float64, [0, 1, 2])


def test_an_impossible_allocation_is_an_error():
    with pytest.raises(MemoryError, match="memory") as caught:
        rv.zeros(2**45, device="xla").block_until_ready()
    assert isinstance(caught.value, rv.Error)


@pytest.mark.parametrize("owner", [jax, jax.stages.Lowered])
def test_running_out_of_memory_in_a_transfer_or_the_compiler_is_an_error(monkeypatch, owner):
    def fail(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    rv.zeros((), device="xla")
    monkeypatch.setattr(owner, "device_put" if owner is jax else "compile", fail)
    with pytest.raises(MemoryError, match="smaller batches"):
        rv.cbrt(rv.asarray(np.ones(71), device="xla"))


def test_a_forked_child_gets_an_error_where_it_would_hang(monkeypatch):
    x = rv.ones(3, device="xla") + 1
    monkeypatch.setattr(os, "getpid", lambda: 0)
    for work in (lambda: x + 1, lambda: rv.tan(x), lambda: rv.asarray(ONES, device="xla")):
        with pytest.raises(rv.Error, match=r"forked.*spawn"):
            work()
    assert x.tolist() == [2, 2, 2]


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RANVIER_CACHE_DIR", str(tmp_path / "file"))
    assert rv.jit(lambda x: x * 61.5, backend="xla")(ONES).tolist() == [61.5] * 3


def test_some_compiles_trim_the_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RANVIER_CACHE_DIR", str(tmp_path))
    (tmp_path / "xla").mkdir()
    old = tmp_path / "xla" / f"jit_old-{0:064}-cache"
    with old.open("wb") as file:
        file.truncate(2**30 + 1)
    graphs = (rv.make_graph(rv.abs)(rv.Spec((size,), rv.int8)) for size in range(999))
    disk_cache.through(min(graphs, key=lambda graph: graph.fingerprint), list)
    assert not old.exists()


def test_explain_shows_the_optimised_program():
    text = rv.jit(lambda x: rv.tanh(x) + x, backend="xla").explain(ONES)
    assert DEFAULT in text
    assert "tanh" in text
