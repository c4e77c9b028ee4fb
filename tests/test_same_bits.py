"""The promise of equal bits, checked on whatever machine runs the suite."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ranvier.backends.native import target
from ranvier.core import compilation
from ranvier.core.cache import BoundedCache
from ranvier.train.step import traced
from tests.backends.native.random_graphs import SHAPES, other_cpu, shaped_like
from tests.backends.native.random_products import in_words
from tests.digests import DIGESTS, INFERENCE_DIGESTS, MIXED_DIGESTS, SYSTEM_DIGESTS, digest


@pytest.mark.parametrize(
    ("cpu", "threads"), [("", 1), ("", 2), ("", 3), (other_cpu(), 1), (other_cpu(), 3)]
)
def test_every_job_trains_to_its_recorded_bits(cpu, threads):
    check(DIGESTS, cpu, threads)


@pytest.mark.parametrize(("cpu", "threads"), [("", 3), (other_cpu(), 1)])
def test_embeddings_generated_tokens_and_mixed_precision_have_their_recorded_bits(cpu, threads):
    check(INFERENCE_DIGESTS | MIXED_DIGESTS, cpu, threads)


@pytest.mark.parametrize(("dtype", "shape"), [("float32", SHAPES[2]), ("float64", SHAPES[0])])
def test_linear_systems_have_their_recorded_bits(dtype, shape, monkeypatch):
    monkeypatch.setattr(target, "current_target", lambda: shaped_like(shape, 3))
    monkeypatch.setattr(compilation, "_executables", BoundedCache(8))
    assert digest(f"systems-{dtype}") == SYSTEM_DIGESTS[f"systems-{dtype}"]


def test_bfloat16_in_words_has_the_recorded_bits(monkeypatch):
    # A target of its own, or the cache on disk would give the code that has no words.
    modelled = target.make_target(None, 2)
    modelled = modelled._replace(features=f"{modelled.features},")
    monkeypatch.setattr(target, "current_target", lambda: modelled)
    monkeypatch.setattr(compilation, "_executables", BoundedCache(8))
    monkeypatch.setattr(traced, "_shared", BoundedCache(8))
    with in_words():
        assert {name: digest(name) for name in MIXED_DIGESTS} == MIXED_DIGESTS


def check(digests, cpu, threads):
    settings = {"RANVIER_CPU": cpu, "RANVIER_THREADS": str(threads), "PYTHONHASHSEED": str(threads)}
    result = subprocess.run(
        [sys.executable, "-m", "tests.digests", *digests],
        cwd=Path(__file__).parent.parent,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    expected = [f"{name} {recorded} as recorded" for name, recorded in digests.items()]
    assert result.stdout.splitlines() == expected, result.stderr


@pytest.mark.parametrize("shape", SHAPES[1:], ids=["avx-512", "neon"])
def test_tiles_and_vectors_for_other_cpus_give_those_bits_too(shape, monkeypatch):
    monkeypatch.setattr(target, "current_target", lambda: shaped_like(shape, 2))
    monkeypatch.setattr(compilation, "_executables", BoundedCache(8))
    monkeypatch.setattr(traced, "_shared", BoundedCache(8))
    assert {name: digest(name) for name in DIGESTS} == DIGESTS
