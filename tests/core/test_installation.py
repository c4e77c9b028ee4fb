"""Two releases that share a cache folder never run each other's machine code."""

import compileall
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ranvier

ADD = "print(int(rv.jit(lambda x: x + 1)(5)), rv.compile_stats().disk_hits)"
DIGEST = "from ranvier.core import installation; print(installation.code_digest('backends/native'))"
SIMPLIFY = "ranvier.backends.native.compiler.schedule.simplify"
# A release whose compiler differs in a way that shows.
SUBTRACTS = "\n_REWRITES[p.add] = p.sub\n"


def release(folder, change=""):
    source = Path(ranvier.__file__).parent
    shutil.copytree(source, folder / "ranvier", ignore=shutil.ignore_patterns("__pycache__"))
    with open(folder / f"{SIMPLIFY.replace('.', '/')}.py", "a") as file:
        file.write(change)
    return folder


def zipped(folder):
    return Path(shutil.make_archive(folder, "zip", folder))


def without_source(folder):
    for package in ("core", "backends/native"):
        compileall.compile_dir(folder / "ranvier" / package, legacy=True, quiet=1)
        for path in (folder / "ranvier" / package).rglob("*.py"):
            path.unlink()
    return folder


def run(path, code):
    settings = {"PYTHONPATH": str(path), "RANVIER_CACHE_DIR": str(path.parent / "cache")}
    command = [sys.executable, "-c", f"import ranvier as rv; {code}"]
    environment = os.environ | settings | {"RANVIER_BACKEND": "native"}
    return subprocess.check_output(command, env=environment, text=True).split()


@pytest.mark.parametrize("pack", [zipped, without_source])
def test_packed_releases_are_told_apart_and_each_is_cached(pack, tmp_path):
    other, ours = pack(release(tmp_path / "other", SUBTRACTS)), pack(release(tmp_path / "ours"))
    assert [run(path, ADD) for path in (other, ours, ours)] == [["4", "0"], ["6", "0"], ["6", "1"]]


def test_a_process_that_outlives_its_files_leaves_nothing_for_the_new_ones(tmp_path):
    folder = release(tmp_path / "ours", SUBTRACTS)
    loaded = f"import importlib, pathlib; s = importlib.import_module({SIMPLIFY!r})"
    upgrade = f"f = pathlib.Path(s.__file__); f.write_text(f.read_text()[:-{len(SUBTRACTS)}])"
    assert run(folder, f"{loaded}; {upgrade}; {ADD}") == ["4", "0"]
    assert run(folder, ADD) == ["6", "0"]


def test_a_frozen_application_is_known_by_its_executable(tmp_path):
    executable = tmp_path / "application"

    def digest():
        code = f"import sys; sys.frozen, sys.executable = True, {str(executable)!r}; {DIGEST}"
        return subprocess.check_output([sys.executable, "-c", code])

    executable.write_bytes(b"one")
    first = digest()
    assert digest() == first
    executable.write_bytes(b"another")
    assert digest() != first
