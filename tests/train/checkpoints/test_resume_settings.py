"""A resume is refused if the run was given other arguments, and knows which Ranvier wrote it."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import ranvier as rv
from ranvier import train
from ranvier.train.checkpoints import identity
from tests.train.loops import quietly

pytestmark = pytest.mark.usefixtures("on_numpy")

ADDING = train.Loop(
    lambda c, x, key: ({"weights": c["weights"] + x}, {}), lambda x, key: {"weights": 0}
)


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ({"iterations": 2}, {"iterations": 1}, "iterations differs: it was 2, and is now 1"),
        ({"iterations": 2}, {}, "iterations differs: it was 2, and is now None"),
        ({}, {"iterations": 2}, "iterations differs"),
        ({"weights": 10}, {"weights": 11}, "starting weights differs"),
        ({}, {"weights": 10}, "starting weights differs"),
    ],
)
def test_other_arguments_are_refused(tmp_path, before, after, cause):
    loop = ADDING.checkpoint(tmp_path)
    quietly(loop, [1, 2, 3], **before)
    with pytest.raises(rv.Error, match=cause):
        quietly(loop, [1, 2, 3], epochs=2, resume=True, **after)


def test_the_starting_weights_may_be_left_out_and_are_still_remembered(tmp_path):
    loop = ADDING.checkpoint(tmp_path)
    for epochs, weights in enumerate([10, None, 10], 1):
        assert quietly(loop, [1], weights, epochs=epochs, resume=True).weights == 10 + epochs
    with pytest.raises(rv.Error, match="starting weights"):
        quietly(loop, [1], 11, epochs=4, resume=True)


def test_another_state_to_start_from_is_refused_and_a_later_one_is_not(tmp_path):
    def run(state, epochs):
        return quietly(
            ADDING.from_state(state).checkpoint(tmp_path), [1], epochs=epochs, resume=True
        )

    first = quietly(ADDING, [1])
    run(first, 2)
    assert run(run(first, 3), 4).weights == 4
    with pytest.raises(rv.Error, match="state given to from_state"):
        run(first.replace(weights=7), 5)


def test_a_release_in_a_zip_file_is_known_by_its_source(tmp_path):
    package = Path(rv.__file__).parent
    with zipfile.ZipFile(tmp_path / "ranvier.zip", "w") as archive:
        for path in package.rglob("*.py"):
            archive.write(path, path.relative_to(package.parent))
    script = (
        "import sys; sys.path.insert(0, 'ranvier.zip');"
        "from ranvier.train.checkpoints import identity;"
        "assert '.zip' in identity.__file__; print(identity._library())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.strip() == identity._library()
