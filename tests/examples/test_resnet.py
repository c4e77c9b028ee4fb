"""The pretrained ResNet-18 against PyTorch and ONNX Runtime. The weights are downloaded once."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from sklearn.datasets import load_sample_images

import ranvier as rv
from benchmarks import resnet18 as benchmark
from benchmarks.contenders.torch_resnet18 import ResNet18
from examples import resnet
from ranvier import export, nn, optim, train

DAISY = 985  # Among ImageNet's classes.


@pytest.fixture(scope="module")
def file():
    return Path(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


@pytest.fixture(scope="module")
def photos():
    """A temple and a flower."""
    resized = [Image.fromarray(each).resize((224, 224)) for each in load_sample_images().images]
    return np.stack(resized).astype(np.float32) / 255


@pytest.fixture(scope="module")
def weights(photos):
    return nn.from_pytorch(resnet.resnet18(), resnet.pretrained(), photos)


@pytest.mark.parametrize("device", ["native", "xla"])
def test_logits_match_pytorchs(device, file, photos, weights):
    reference = ResNet18().eval()
    reference.load_state_dict(safetensors.torch.load_file(file))
    with torch.inference_mode():
        expected = reference(torch.from_numpy(photos)).numpy()

    placed = rv.tree.map(lambda tensor: tensor.to_device(device), weights)
    logits = resnet.resnet18().predict(placed, rv.asarray(photos, device=device))
    assert logits.device.startswith(device)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
    assert DAISY in np.argsort(logits[1])[-5:]


def test_a_training_step_matches_pytorchs(file, photos, weights):
    crops, labels = photos[:, 80:144, 80:144], np.array([0, DAISY])
    reference = ResNet18()
    reference.load_state_dict(safetensors.torch.load_file(file))
    reference.double()
    logits = reference(torch.from_numpy(crops).double())
    expected_loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels))
    expected_loss.backward()
    torch.optim.SGD(reference.parameters(), 1.0).step()

    model = resnet.resnet18()
    loop = train.trainer(
        model >> nn.Activation("softmax"), "categorical_cross_entropy", optim.sgd(1.0)
    )
    state = loop.run([(crops, labels)], weights, progress=False)
    assert state.metrics["loss"] == pytest.approx(expected_loss.item(), abs=1e-4)
    expected = nn.from_pytorch(model, reference.state_dict(), crops)
    trees = (rv.tree.leaves(each.params) for each in (weights, state.weights, expected))
    for before, ours, theirs in zip(*trees, strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs - before)


def test_onnx_runtime_agrees_at_another_batch_size(photos, weights, tmp_path):
    model = resnet.resnet18()
    export.to_onnx(tmp_path / "resnet.onnx", model, weights, photos[:1])
    session = onnxruntime.InferenceSession(tmp_path / "resnet.onnx")
    (logits,) = session.run(None, {"image": photos})
    np.testing.assert_allclose(logits, model.predict(weights, photos), rtol=0, atol=1e-4)


def test_fine_tuning_moves_the_head_and_then_everything(run, file, weights, monkeypatch):
    for name, photo in zip(("temple", "flower"), load_sample_images().images, strict=True):
        tiles = photo[20:404].reshape(6, 64, 10, 64, 3).swapaxes(1, 2).reshape(60, 64, 64, 3)
        for number, tile in enumerate(tiles[:48]):
            path = Path("tiles", "train" if number % 3 else "valid", name, f"{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(tile).save(path)

    stages, fine_tune = [], resnet.fine_tune

    def recorded(*arguments):
        stages.append(fine_tune(*arguments))
        return stages[-1]

    monkeypatch.setattr(resnet, "fine_tune", recorded)
    output = run(resnet, images=Path("tiles"), weights=file.parent, size=32, epochs=3)
    assert output.figure("Validation accuracy, frozen") >= 80

    def moved(state):
        """For each pretrained tensor of the body, whether it has changed."""
        return [
            not np.array_equal(before, after)
            for group in ("params", "buffers")
            for name, tensors in getattr(weights, group).items()
            if name != "fc"
            for before, after in zip(
                *map(rv.tree.leaves, (tensors, getattr(state.weights, group)[name])), strict=True
            )
        ]

    frozen, unfrozen = stages
    assert not any(moved(frozen)) and all(moved(unfrozen))
    assert unfrozen.history[-1]["loss"] < unfrozen.history[0]["loss"]


def test_a_file_of_another_network_is_refused(run, file):
    state = safetensors.torch.load_file(file)
    state["layer1.0.conv1.weight"] = torch.zeros(64, 64, 1, 1)
    safetensors.torch.save_file(state, "model.safetensors")
    with pytest.raises(rv.Error, match="layer1/0/conv1/kernel"):
        run(resnet, weights=Path(), size=32)


@pytest.mark.parametrize("contender", ["ranvier-native", "torch-eager"])
def test_the_benchmark_gives_speeds_and_compile_times(contender, monkeypatch):
    monkeypatch.setattr(benchmark, "STEPS", 1)
    monkeypatch.setattr(benchmark, "BATCH", 2)
    figures = benchmark.measure(contender, budget=0, side=32)
    assert all(figures.pop(name) > 0 for name in ("infer_1_s", "infer_2_s", "train_step_s"))
    assert set(figures) == {"infer_1_compile_s", "infer_2_compile_s", "train_compile_s"}
