"""What an earlier release stored still opens, whole, and resumes."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import ranvier as rv
from ranvier import train
from tests.released import samples
from tests.train.loops import bits, digest

FOLDER = Path(__file__).with_name("version_1")
RESULTS = rv.load(FOLDER / "results.safetensors")

pytestmark = pytest.mark.filterwarnings("ignore:.*from another release of Ranvier")


@pytest.fixture(autouse=True)
def _without_compiling():
    with rv.use_backend("numpy"):
        yield


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def assert_close(ours, theirs):
    for mine, recorded in zip(rv.tree.leaves(ours), rv.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(mine, recorded, rtol=1e-4, atol=1e-5)


def test_pickled_tensors():
    loaded = unpickled("tensors")
    assert {name: each.dtype.name for name, each in loaded.items()} == {n: n for n in loaded}
    assert bits(loaded) == bits(samples.tensors())


def test_a_pickled_model_and_its_weights():
    model, weights = unpickled("model"), unpickled("weights")
    assert model == samples.model()
    assert weights.frozen == ("embedding_0/kernel",)
    assert_close(model.predict(weights, samples.INPUTS), RESULTS["model"])
    assert_close(model.init(samples.INPUTS, seed=4), weights)
    assert bits(pickle.loads(pickle.dumps(weights.unfreeze()))) == bits(weights)


def test_pickles_still_find_each_layer_and_function_where_it_was():
    now = samples.parts()
    assert all(part in now for part in unpickled("parts"))


def test_pickled_optimizers():
    params = {"w": rv.ones(2)}
    for loaded, fresh in zip(unpickled("optimizers"), samples.optimizers(), strict=True):
        assert loaded == fresh
        updates = [each.update(params, each.init(params), params) for each in (loaded, fresh)]
        assert bits(updates[0]) == bits(updates[1])


@pytest.mark.parametrize("name", [name for name in samples.RUNS if "classifier" not in name])
def test_a_checkpoint_resumes_to_the_bits_of_the_unbroken_run(tmp_path, name):
    shutil.copytree(FOLDER / name, tmp_path, dirs_exist_ok=True)
    assert train.load_state(tmp_path).iteration == 1
    resumed = samples.run(name, lambda loop: loop.checkpoint(tmp_path), resume=True)
    assert bits(resumed.carry) == bits(RESULTS[name]) == bits(samples.run(name).carry)


@pytest.mark.parametrize("name", ["folding-dataset", "folding-generator", "line-list"])
def test_a_checkpoint_of_version_2_resumes_and_its_record_still_matches(tmp_path, name):
    shutil.copytree(FOLDER.with_name("version_2") / name, tmp_path, dirs_exist_ok=True)
    (path,) = tmp_path.glob("*.safetensors")
    assert list(rv.load(path)["sources"]) == ["data"]
    resumed = samples.run(name, lambda loop: loop.checkpoint(tmp_path), resume=True)
    assert bits(resumed.carry) == bits(RESULTS[name])


def test_a_trainer_goes_on_from_its_checkpoint_and_from_its_pickled_state(tmp_path):
    """These steps round, and a release may change their last bits."""
    name = "classifier-arrays"
    shutil.copytree(FOLDER / name, tmp_path, dirs_exist_ok=True)
    resumed = samples.run(name, lambda loop: loop.checkpoint(tmp_path), resume=True)
    continued = samples.run(name, lambda loop: loop.from_state(unpickled("state")))
    assert digest(resumed) == digest(continued)
    assert_close(resumed.weights.params, RESULTS[name])
