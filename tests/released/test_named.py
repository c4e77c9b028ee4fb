"""What each format version stored of a run on a frame opens and resumes, with the names it has."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn, storage, train
from tests.released import named

pytestmark = pytest.mark.usefixtures("on_numpy")

COLUMNS = {1: {}, 2: {"x": ("age", "pay", "own")}}
TARGET_COLUMNS = {1: (), 2: ("low", "high")}


def folder_of(version):
    return Path(__file__).with_name(f"version_{version}") / "frame"


@pytest.mark.parametrize("version", [1, 2])
def test_weights_in_each_kind_of_file(version):
    folder = folder_of(version)
    assert {storage.examine(path).version for path in folder.iterdir()} == {version}
    model, of_model = nn.load(folder / "model.safetensors")
    of_tree, expected = rv.load(folder / "weights.safetensors")
    frame = named.FRAME if version == 1 else named.FRAME[["own", "pay", "age"]]
    for weights in of_model, of_tree, train.load_state(folder).weights:
        assert weights.columns == COLUMNS[version]
        assert weights.target_columns == TARGET_COLUMNS[version]
        np.testing.assert_allclose(model.predict(weights, frame), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*from another release of Ranvier")
@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_resumes_on_its_frame(tmp_path, version):
    shutil.copytree(folder_of(version), tmp_path / "old")
    resumed = named.run(tmp_path / "old", named.FRAME[["own", "pay", "age"]], resume=True)
    unbroken = named.run(tmp_path / "new")
    assert resumed.history[1] == pytest.approx(unbroken.history[1], rel=1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_a_tree_of_weights_is_written_as_it_was(tmp_path, version):
    original = folder_of(version) / "weights.safetensors"
    rv.save(tmp_path / "again", rv.load(original))
    assert (tmp_path / "again").read_bytes() == original.read_bytes()
