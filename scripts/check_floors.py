"""Runs the tests that use each dependency, on the oldest release that pyproject.toml allows.

    python scripts/check_floors.py FOLDER [ARGUMENTS OF PYTEST...]

Run it with the development environment's Python. FOLDER becomes a virtual environment that holds
the floors, and finds everything else, such as pytest and the oracles, in the development one.
"""

import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent

# Every floor needs an entry, so that a new dependency cannot go unchecked.
TESTS = {
    "cyclopts": ["cli/test_commands.py", "cli/test_inspect.py"],
    "filelock": ["train/checkpoints/test_checkpoints.py"],
    "huggingface_hub": ["pretrained/test_loading.py"],
    "jax": ["backends/xla/test_backend.py", "backends/xla/test_control.py"],
    "jinja2": ["pretrained/test_generation.py"],
    "llvmlite": ["test_same_bits.py", "backends/native/test_loading.py"],
    "matplotlib": ["train/handlers/test_reports.py"],
    "ml_dtypes": ["core/test_tensor.py", "storage/test_round_trip.py"],
    "narwhals": ["core/test_intake.py", "data/test_frames.py", "train/run/test_column_names.py"],
    "numpy": ["core", "ops/test_edges.py", "ops/linalg/test_edges.py", "storage", "data"],
    "onnx": ["export"],
    "onnxruntime": ["export"],
    "pillow": ["data/test_images.py", "data/test_image_formats.py"],
    "prometheus_client": ["serving"],
    "pydantic": ["serving"],
    "rich": ["train/handlers/test_reports.py"],
    "scikit-learn": ["estimators"],
    "starlette": ["serving"],
    "tensorboardX": ["train/handlers/test_reports.py"],
    "tokenizers": ["pretrained/test_texts.py", "pretrained/test_generation.py"],
    "uvicorn": ["serving"],
}


def floors() -> dict[str, str]:
    """The least version of each requirement that has one."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    matches = [re.match(r"([\w-]+)>=([\d.]+)", line) for group in groups for line in group]
    return {match[1]: match[2] for match in matches if match}


def install(folder: Path, versions: dict[str, str]) -> Path:
    """Make the environment, and give its Python."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    # While pip runs, it must not take the development environment's packages for installed.
    link = Path(sysconfig.get_path("purelib", vars={"base": folder})) / "development.pth"
    link.unlink(missing_ok=True)
    pins = [f"{name}=={version}" for name, version in versions.items()]
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--quiet", "--only-binary", ":all:", *pins], check=True)
    link.write_text("\n".join(path for path in sys.path[1:] if Path(path).is_dir()))
    return python


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    versions = floors()
    tests = sorted({f"tests/{path}" for name in versions for path in TESTS[name]})
    python = install(Path(sys.argv[1]).resolve(), versions)
    # An old release may use what its own dependencies have since deprecated.
    pytest = [python, "-m", "pytest", "-W", "ignore::DeprecationWarning"]
    sys.exit(subprocess.run([*pytest, *tests, *sys.argv[2:]], cwd=PROJECT).returncode)
