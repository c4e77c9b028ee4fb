"""The labels of a folder of images follow the names of its classes."""

import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import ranvier as rv
from ranvier import data, nn, optim, train
from tests.systems import needs_links
from tests.train.loops import quietly

COLOURS = {"bird": "red", "cat": "lime", "dog": "blue", "eel": "white"}
MODEL = nn.Input("x") >> nn.Flatten() >> nn.Dense(3, "softmax")
LOOP = train.trainer(MODEL, "categorical_cross_entropy", optim.sgd(2.0)).metric("accuracy")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with rv.use_backend("numpy"):
        yield


def put(*folders):
    for folder in folders:
        Path(folder).mkdir(parents=True)
        Image.new("RGB", (1, 1), COLOURS.get(Path(folder).name, "black")).save(f"{folder}/1.png")


def batches(folder, **options):
    return data.batches(data.image_folder(folder, 1, **options), 4)


@pytest.mark.parametrize(
    "source",
    [
        batches,
        lambda folder: batches(folder).map(lambda batch, key: (batch[0] * 1, batch[1])),
        lambda folder: lambda epoch: batches(folder).prefetch(),
    ],
    ids=["batches", "a map", "a function"],
)
def test_a_later_folder_that_lacks_a_class(source):
    put("train/bird", "train/cat", "train/dog", "val/cat", "val/dog")
    state = quietly(LOOP.validate(source("val")), source("train"), epochs=3)
    assert state.metrics["validation_accuracy"] == 1

    nn.save("model", MODEL, state.weights)
    for weights in nn.load("model")[1], pickle.loads(pickle.dumps(state)).weights:
        assert weights.classes == ("bird", "cat", "dog")
        for loop in train.evaluator(MODEL).metric("accuracy"), LOOP:
            assert quietly(loop, source("val"), weights).metrics["accuracy"] == 1


def test_a_class_that_the_weights_do_not_know():
    put("train/bird", "train/cat", "train/dog", "new/cat", "new/dog", "new/eel")
    weights = quietly(LOOP, batches("train")).weights
    with pytest.raises(rv.Error, match="class 'eel'"):
        quietly(LOOP, batches("new"), weights)
    with pytest.raises(rv.Error, match="class 'eel'"):
        quietly(LOOP.validate(batches("new")), batches("train"))
    anew = quietly(LOOP, batches("new"), weights.without_names()).weights
    assert anew.classes == ("cat", "dog", "eel")


@pytest.mark.parametrize(
    ("classes", "labels"),
    [(["dog", "cat"], (1, 0)), (("bird", "cat", "dog"), (1, 2)), (np.array(["dog"]), (0,))],
)
def test_given_classes(classes, labels):
    put("pets/cat", "pets/dog")
    pets = data.image_folder("pets", 1, classes=classes)
    assert (pets.classes, pets.labels) == (tuple(classes), labels)


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (["cat", "Dog"], "no subfolder for the class 'Dog', and has 'dog'"),
        (["cat", "cat"], "more than once"),
        ([], "empty"),
        ("cat", "list"),
        ({"cat", "dog"}, "list"),
    ],
)
def test_bad_classes(classes, message):
    put("pets/cat", "pets/dog")
    with pytest.raises(rv.Error, match=message):
        data.image_folder("pets", 1, classes)


@pytest.mark.parametrize(
    "folders",
    [
        ("train/cat", "val/cat"),
        ("Training/cat", "Testing/cat", "extras"),
        ("seg_train/seg_train/cat", "seg_test/seg_test/cat"),
        ("train/cat", "train/dog", "test"),
        ("train/cat", "train/dog"),
    ],
)
def test_splits_are_no_classes(folders):
    put(*(f"all/{folder}" for folder in folders))
    with pytest.raises(rv.Error, match="splits of a dataset"):
        data.image_folder("all", 1)


def test_classes_may_have_folders_of_their_own():
    put("all/train/day", "all/train/night", "all/bus/day", "all/bus/night")
    assert data.image_folder("all", 1).classes == ("bus", "train")


@pytest.mark.parametrize("link", ["pets/bird", "pets/cat/more"])
@needs_links
def test_a_broken_link_is_named(link):
    put("pets/cat", "pets/dog")
    Path(link).symlink_to("unmounted")
    with pytest.raises(rv.Error, match=f"{link.replace('/', '.')}.*does not exist"):
        data.image_folder("pets", 1)


def directory(entries):
    """A TIFF header and one directory of `(tag, type, count, value)`, as EXIF also has."""
    packed = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + packed + bytes(4)


@pytest.mark.parametrize(("pixels", "level"), [(b"\xff\xff\xff", 1), (b"\x33\x33\x33", 0.2)])
def test_a_tiff_of_12_bits(pixels, level):
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 122, 277: 1, 278: 1, 279: 3}
    Path("scans/a").mkdir(parents=True)
    head = directory([(tag, 3, 1, value) for tag, value in tags.items()])
    Path("scans/a/1.tif").write_bytes(head + pixels)
    np.testing.assert_allclose(data.image_folder("scans", 1)[0][0], level, 1e-6)


@pytest.mark.parametrize(
    "mistyped",
    [(282, 2, 3, 0x3237), (296, 2, 2, 0x32), (305, 11, 1, 0x3F800000), (531, 2, 2, 0x31)],
    ids=["resolution as text", "unit as text", "software as a float", "positioning as text"],
)
def test_a_photo_with_a_mistyped_tag_is_read_upright(mistyped):
    Path("photos/a").mkdir(parents=True)
    lying = Image.fromarray(np.repeat(np.uint8([[0] * 8 + [255] * 8]), 8, axis=0))
    lying.save("photos/a/1.jpg", exif=b"Exif\0\0" + directory([(274, 3, 1, 6), mistyped]))
    image, _ = data.image_folder("photos", (16, 8))[0]
    assert np.rint(image[..., 0]).tolist() == [[0] * 8] * 8 + [[1] * 8] * 8


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(suffix, orientation):
    Path("photos/a").mkdir(parents=True)
    exif, path = Image.Exif(), f"photos/a/1.{suffix}"
    exif[274] = orientation
    Image.fromarray(np.arange(9, dtype=np.uint8).reshape(3, 3)).save(path, exif=exif)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert np.rint(data.image_folder("photos", 3)[0][0][..., 0] * 255).tolist() == expected.tolist()
