"""The promise of equal bits, checked on whatever machine runs the suite."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.native.random_graphs import other_cpu
from tests.digests import DIGESTS


@pytest.mark.parametrize(
    ("cpu", "threads"), [("", 1), ("", 2), ("", 3), (other_cpu(), 1), (other_cpu(), 3)]
)
def test_every_job_trains_to_its_recorded_bits(cpu, threads):
    settings = {"RANVIER_CPU": cpu, "RANVIER_THREADS": str(threads), "PYTHONHASHSEED": str(threads)}
    result = subprocess.run(
        [sys.executable, "-m", "tests.digests"],
        cwd=Path(__file__).parent.parent,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    expected = [f"{name} {digest} as recorded" for name, digest in DIGESTS.items()]
    assert result.stdout.splitlines() == expected, result.stderr
