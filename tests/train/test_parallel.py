"""Data-parallel runs against the same loop on the `numpy` backend."""

import json
import os
import pickle
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import ranvier as rv
from ranvier import data, train
from ranvier.core import compilation
from ranvier.core.cache import BoundedCache
from ranvier.train.step.stepper import Stepper
from tests.systems import KILLED
from tests.train import parallel_job as job


@pytest.fixture(scope="module")
def reference():
    with rv.use_backend("numpy"):
        return job.make_loop().run(job.make_batches(), epochs=job.EPOCHS, progress=False)


@pytest.fixture(autouse=True)
def _on_four_cpu_devices():
    with rv.use_backend("xla:cpu"):
        yield


def assert_close(got, expected):
    np.testing.assert_allclose(got, job.outcome(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("are_kept", [True, False], ids=["whole arrays", "a batch a call"])
def test_devices_share_the_rows_and_agree_with_one(reference, monkeypatch, are_kept):
    if not are_kept:
        monkeypatch.setattr("ranvier.train.strategies.parallel._MOST_BYTES_KEPT", 0)
    loop = pickle.loads(pickle.dumps(job.make_loop().data_parallel()))
    state = loop.run(job.make_batches(), epochs=job.EPOCHS, progress=False)
    assert_close(job.outcome(state), reference)
    assert {leaf.device for leaf in rv.tree.leaves(state.weights)} == {"xla:cpu:0"}
    program = loop.explain(job.make_batches())
    assert "Each of 4 devices" in program
    assert "all-reduce" in program
    assert "f32[3,8]" in program  # The hidden layer for a quarter of a batch.
    assert "f32[12,8]" not in program


def test_under_another_backend_the_devices_are_those_of_jaxs_default_platform(reference):
    loop = job.make_loop().data_parallel()
    with rv.use_backend("numpy"):
        state = loop.run(job.make_batches(), epochs=job.EPOCHS, progress=False)
        assert f"Each of {jax.device_count()} devices" in loop.explain(job.make_batches())
    assert_close(job.outcome(state), reference)
    first = f"xla:{jax.default_backend()}:0"
    assert {leaf.device for leaf in rv.tree.leaves(state.weights)} == {first}


def test_a_run_resumes_exactly_and_on_other_numbers_of_devices(reference, tmp_path):
    def run(loop, folder, epochs):
        loop = loop.checkpoint(tmp_path / folder)
        return job.outcome(loop.run(job.make_batches(), epochs=epochs, resume=True, progress=False))

    loop = job.make_loop()
    unbroken = run(loop.data_parallel(), "unbroken", 3)
    compiles = rv.compile_stats().compiles
    run(job.make_loop().data_parallel(), "same", 1)
    assert run(loop.data_parallel(), "same", 3) == unbroken
    assert rv.compile_stats().compiles == compiles

    run(loop.data_parallel(), "other", 1)
    run(loop.data_parallel(3), "other", 2)
    with rv.use_backend("numpy"):
        assert_close(run(loop, "other", 3), reference)


def test_a_call_takes_many_steps_in_place_and_its_code_is_kept_on_disk(monkeypatch):
    def noting(self, state, *arguments):
        taken = take(self, state, *arguments)
        calls.append((taken.step - state.step, self.has_used_up(state)))
        return taken

    def run():
        loop = train.Loop(lambda n, x, key: (n + rv.sum(x), {}), lambda x, key: 0).data_parallel()
        return loop.run(data.batches(np.arange(40), 8), epochs=18, progress=False).carry.item()

    calls, take = [], Stepper._take
    monkeypatch.setattr("ranvier.train.step.stepper.SECONDS_PER_CALL", 1e6)
    monkeypatch.setattr("ranvier.train.run.stretches._MOST_SECONDS", 1e6)
    monkeypatch.setattr("ranvier.train.run.guard._SECONDS_BETWEEN_COPIES", 1e6)
    monkeypatch.setattr(Stepper, "_take", noting)
    assert run() == 18 * 780
    assert calls == [(1, False), (4, True), (80, False), (5, True)]

    monkeypatch.setattr(compilation, "_executables", BoundedCache(8))
    before = rv.compile_stats()
    assert run() == 18 * 780
    assert rv.compile_stats().compiles == before.compiles


def test_padding_never_counts_and_arrays_without_rows_stay_whole():
    def step(total, batch, key):
        rv.debug.callback(seen.append, batch["rows"])
        return total + rv.sum(batch["rows"]) * batch["scale"] + rv.sum(batch["table"]), {
            "mean": rv.mean(rv.astype(batch["rows"], rv.float64))
        }

    seen = []
    batches = [
        {"rows": np.arange(rows) + 2**40, "scale": np.array(2), "table": np.array([1, 2, 3])}
        for rows in (5, 2)
    ]
    state = train.Loop(step, lambda batch, key: 0).data_parallel().run(batches, progress=False)
    assert state.carry.item() == 2 * (7 * 2**40 + 11) + 12
    assert state.metrics["mean"] == pytest.approx(2**40 + 11 / 7, abs=1e-3)
    assert [rows.tolist() for rows in seen] == [batch["rows"].tolist() for batch in batches]


def test_a_map_may_change_the_number_of_rows():
    batches = data.batches(np.arange(7), 4).map(lambda x, key: np.asarray(x)[1:])
    loop = train.Loop(lambda total, x, key: (total + rv.sum(x), {}), lambda x, key: 0)
    assert loop.data_parallel().run(batches, progress=False).carry.item() == 1 + 2 + 3 + 5 + 6


def test_a_bad_label_on_any_device_raises():
    labels = np.where(np.arange(12) == 11, 3, 0)
    with pytest.raises(IndexError, match="3 is out of range"):
        job.make_loop().data_parallel().run([(job.X[:12], labels)], progress=False)


@pytest.mark.parametrize(("devices", "message"), [(0, "devices"), (5, "JAX_NUM_CPU_DEVICES=5")])
def test_bad_numbers_of_devices(devices, message):
    with pytest.raises(rv.Error, match=message):
        job.make_loop().data_parallel(devices).run(job.make_batches())


def run_two_processes(folder, victim):
    """The exit status, output and errors of each. They have two devices each."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", job.__name__, str(port), str(number), folder, victim],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for number in range(2)
    ]
    try:
        streams = [process.communicate(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    return [(process.returncode, *pair) for process, pair in zip(processes, streams, strict=True)]


def test_two_processes_agree_with_one_and_resume_after_a_kill(reference, tmp_path):
    survivor, killed = run_two_processes(tmp_path, victim="1")
    assert killed[0] == KILLED
    assert survivor[0] == 1  # JAX would abort it, but only once it had missed the heartbeats.
    assert "one of the others has stopped" in survivor[2]
    assert train.load_state(tmp_path / "checkpoints").step == 6

    first, second = run_two_processes(tmp_path, victim="nobody")
    assert (first[0], second[0]) == (0, 0), first[2] + second[2]
    reports = [json.loads((tmp_path / f"report-{n}.json").read_text()) for n in range(2)]
    with rv.use_backend("numpy"):
        one_epoch = job.make_loop().run(job.make_batches(), progress=False)
    for report in reports:
        assert report["preempted"] == [143, train.load_state(tmp_path / "preempted").step]
        assert report["steps"] == list(range(7, 13))
        assert report["resumed"] == report["unbroken"] == reports[0]["unbroken"]
        assert_close(report["unbroken"], reference)
        assert report["counted"] == [30 * 780] * 3
        assert_close(report["from a list"], one_epoch)
        for name in ("loop or data", "first batch", "metrics", "epochs or iterations"):
            assert f"differ in their {name}" in report[name]
        assert "differ in their handlers' changes" in report["handlers' changes"]

    assert reports[0]["failed"].startswith("Process 1 has stopped (OSError: unreadable).")
    assert reports[1]["failed"] == "unreadable"
    assert train.load_state(tmp_path / "failed").step == 2
    assert "Process 1 has stopped (its program has ended)." in first[1]

    # Past the first batch, which both read whole to make the weights, each reads its own rows.
    second_batch = job.make_batches().order(0)[12:24].tolist()
    assert [report["read"][18:24] for report in reports] == [second_batch[:6], second_batch[6:]]
    assert ("epoch 3/3" in first[1], "epoch" in second[1]) == (True, False)
    assert [path.name for path in tmp_path.glob("log-*")] == ["log-0.csv"]
