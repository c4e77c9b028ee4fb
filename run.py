"""Runs the demo, the linters, the tests or the benchmarks, in an environment that it makes first.

    python3 run.py demo
    python3 run.py lint
    python3 run.py test [ARGUMENTS OF PYTEST...]
    python3 run.py bench [ARGUMENTS OF THE BENCHMARKS...]

The environment is in .venv, or in the folder that the variable VENV names.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

PROJECT = Path(__file__).resolve().parent
VENV = PROJECT / os.environ.get("VENV", ".venv")
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")

PACKAGES = {"demo": ["-e", ".", "scikit-learn"], "dev": ["-e", ".[dev]"]}
LINT = ["ruff check .", "ruff format --check .", "mypy", "lint-imports"]
# Each task's packages, and its commands. The last of those gets the arguments.
TASKS = {
    "demo": ("demo", ["python examples/digits.py"]),
    "lint": ("dev", LINT),
    "test": ("dev", [*LINT, "python -m pytest -q -n 2 --dist worksteal"]),
    "bench": ("dev", ["python -m benchmarks"]),
}


def run(program, *arguments):
    """Run one of the environment's programs, and stop if it fails."""
    print(program, *arguments, file=sys.stderr, flush=True)
    # The tests and the linters read and write UTF-8, whatever the system's code page.
    variables = {**os.environ, "PYTHONUTF8": "1"}
    status = subprocess.call([PROGRAMS / program, *arguments], cwd=PROJECT, env=variables)
    if status:
        sys.exit(status)


def install(packages):
    """Install a set of packages, unless that has been done since their versions changed."""
    stamp = VENV / f"{packages}-ready"
    changed = max((PROJECT / n).stat().st_mtime for n in ("pyproject.toml", "constraints.txt"))
    if stamp.exists() and stamp.stat().st_mtime >= changed:
        return
    if not any(PROGRAMS.glob("pip*")):  # It comes last, so an attempt that was cut short has none.
        venv.create(VENV, symlinks=os.name != "nt", with_pip=True)
    options = "--quiet", "--disable-pip-version-check", "-c", "constraints.txt"
    run("python", "-m", "pip", "install", *options, *PACKAGES[packages])
    stamp.touch()


def main(task=None, *arguments):
    if task not in TASKS:
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036 - The system's own Python may run this.
        sys.exit(f"Ranvier needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    packages, (*earlier, last) = TASKS[task]
    install(packages)
    for command in earlier:
        run(*command.split())
    run(*last.split(), *arguments)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
