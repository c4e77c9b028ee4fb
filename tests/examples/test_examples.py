"""Each example runs, in a quick form, and learns what it says it does."""

import collections
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

import ranvier as rv
from examples import (
    gan,
    image_folder,
    mnist,
    physics,
    recommender,
    resnet,
    sweep,
    tabular,
    text,
    transformer,
)
from ranvier import train


def test_mnist_reaches_96_percent_on_held_out_digits(run):
    assert run(mnist, epochs=4).figure("Held-out accuracy") >= 96


def test_the_text_classifier_beats_the_commonest_label(run):
    output = run(text, epochs=3)
    assert output.figure("Held-out accuracy") > output.figure("Share of the commonest package") + 25
    assert output.endswith("asyncio\n")


def test_the_recommender_beats_popularity(run):
    output = run(recommender, epochs=6)
    baseline = output.figure("Held-out hit rate of popularity")
    assert output.figure("Held-out hit rate of the model") > baseline + 0.03


def test_image_folder_goes_on_from_its_checkpoint(run):
    assert "epoch 1/1" in run(image_folder, epochs=1)
    again = run(image_folder, epochs=3)
    assert "epoch 1/3" not in again and "epoch 2/3" in again
    assert "Classes: four, nine" in again and again.figure("Validation accuracy") >= 95

    run(image_folder, images=Path("runs/image_folder/digits"), run=Path("unbroken"), epochs=3)
    resumed, unbroken = (
        rv.tree.leaves(train.load_state(f"{folder}/checkpoints").weights)
        for folder in ("runs/image_folder", "unbroken")
    )
    for ours, theirs in zip(resumed, unbroken, strict=True):
        np.testing.assert_array_equal(ours, theirs)

    finished = run(image_folder, epochs=3)
    assert finished.figure("Validation accuracy") == again.figure("Validation accuracy")


@pytest.mark.parametrize(
    ("example", "training", "validation"),
    [(image_folder, "abc", "abc"), (image_folder, "ab", "b"), (resnet, "abc", "ac")],
)
def test_folders_whose_labels_would_be_wrong_are_refused(run, example, training, validation):
    for part, classes in (("train", training), ("valid", validation)):
        for name in classes:
            Path(part, name).mkdir(parents=True)
            Image.new("L", (4, 4)).save(Path(part, name, "1.png"))
    with pytest.raises(SystemExit, match="need the same"):
        run(example, images=Path())


def test_tabular_stops_early_and_class_weights_find_the_rare_cases(run):
    balanced, plain = run(tabular), run(tabular, balance=False)
    assert 5 < balanced.figure("Epochs") < 200
    assert balanced.figure("Held-out auc") > 0.85
    assert balanced.figure("Held-out recall") > max(0.7, plain.figure("Held-out recall") + 0.2)


def test_gan_draws_every_digit(run):
    run(gan, epochs=100)
    with Image.open("runs/gan.png") as picture:
        sheet = np.asarray(picture) / 255
    invented = sheet.reshape(16, 8, 16, 8).swapaxes(1, 2).reshape(256, 64)
    pixels, labels = load_digits(return_X_y=True)
    pixels = pixels / 16
    judge = KNeighborsClassifier(1).fit(pixels, labels)

    def distance(images):
        return judge.kneighbors(images)[0].mean()

    assert np.bincount(judge.predict(invented), minlength=10).min() >= 5
    # Shuffling each pixel among the images keeps its statistics, and loses the strokes.
    assert distance(invented) < 0.8 * distance(np.random.default_rng(0).permuted(pixels, axis=0))


def test_transformer_learns_a_text_and_continues_it(run):
    verse = "the quick brown fox jumps over the lazy dog, and the dog naps ☾ "
    Path("verse.txt").write_text((verse + "again. ") * 300, "utf-8")
    output = run(transformer, text=Path("verse.txt"), epochs=4, length=100, temperature=0.1)
    assert output.figure("Held-out nats per character") < 0.2
    written = output.splitlines()[-1]
    assert len(written) == transformer.CONTEXT + 100 and written in (verse + "again. ") * 3


def test_transformer_refuses_a_text_too_short_for_a_batch(run):
    Path("word.txt").write_text("word")
    with pytest.raises(SystemExit, match="but has 4"):
        run(transformer, text=Path("word.txt"))


def test_transformer_beats_letter_frequencies_on_its_own_text(run, monkeypatch):
    some = dict(list(transformer.topics.items())[:8])
    monkeypatch.setattr(transformer, "topics", some)
    counts = np.array([*collections.Counter(transformer.language_reference()).values()])
    shares = counts / counts.sum()
    loss = run(transformer, epochs=3, length=10).figure("Held-out nats per character")
    assert loss < -(shares * np.log(shares)).sum() - 0.3


def test_physics_finds_the_exact_solution(run):
    assert run(physics, epochs=5).figure("Largest error in float64") < 0.01


def test_sweep_compiles_for_its_first_run_alone():
    # From the command line, in a process that has compiled nothing yet.
    command = [sys.executable, "-W", "error", sweep.__file__, "--epochs", "5"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    *rows, best, first, others = lines
    losses = {float(row.split()[1]): float(row.split()[3]) for row in rows}
    assert tuple(losses) == sweep.RATES
    assert losses[float(best.split()[-1])] < 0.1 < 1 < losses[1e-4]
    assert int(first.split()[-1]) > 0
    assert others == "Programs for the other 99: 0"
