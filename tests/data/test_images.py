import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import ranvier as rv
from ranvier import data
from tests.systems import needs_links


def put(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (5, 9))).save(path, **options)


def palette():
    image = Image.new("P", (7, 5), 1)
    image.putpalette([0, 0, 0, 255, 0, 51])
    return image


def grey(value, dtype):
    return Image.fromarray(np.full((5, 7), value, dtype))


IMAGES = {
    "rgb.PNG": (Image.new("RGB", (30, 11), (255, 0, 51)), {}, (1, 0, 0.2)),
    "photo.JPeG": (Image.new("RGB", (3, 40), (51, 51, 51)), {}, 0.2),
    "png inside.jpg": (grey(51, np.uint8), {"format": "PNG"}, 0.2),
    "grey.bmp": (grey(102, np.uint8), {}, 0.4),
    "bilevel.png": (Image.new("1", (1, 1), 1), {}, 1),
    "palette.gif": (palette(), {}, (1, 0, 0.2)),
    "clear palette.png": (palette(), {"transparency": b"\xff\0"}, 1),
    "rgba.webp": (Image.new("RGBA", (4, 4), (0, 255, 0, 204)), {"lossless": True}, (0.2, 1, 0.2)),
    "grey alpha.png": (Image.new("LA", (4, 4), (0, 0)), {}, 1),
    "cmyk.tif": (Image.new("CMYK", (4, 4), (0, 255, 204, 0)), {}, (1, 0, 0.2)),
    "16 bits.png": (grey(1000, np.uint16), {}, 1000 / 65535),
    "big-endian.tiff": (grey(1000, ">u2"), {}, 1000 / 65535),
    "16 bits.pgm": (grey(1000, np.uint16), {}, 1000 / 65535),
    "float.tiff": (grey(0.2, np.float32), {}, 0.2),
}


@pytest.mark.parametrize("name", IMAGES)
def test_every_mode_becomes_rgb_in_the_unit_range(tmp_path, name):
    image, options, colour = IMAGES[name]
    put(tmp_path / "a" / name, image, **options)
    pixels, _ = data.image_folder(tmp_path, (4, 6))[0]
    assert pixels.dtype == np.float32
    np.testing.assert_allclose(pixels, np.broadcast_to(colour, (4, 6, 3)), atol=1e-6)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_turns_images_upright(tmp_path, suffix, orientation, turns):
    upright = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    exif = Image.Exif()
    exif[0x0112] = orientation
    put(tmp_path / "a" / f"x.{suffix}", Image.fromarray(np.rot90(upright, turns)), exif=exif)
    np.testing.assert_allclose(data.image_folder(tmp_path, (2, 3))[0][0] * 255, upright, atol=1e-4)


@needs_links
def test_an_untidy_folder(tmp_path):
    root = tmp_path / "pets"
    kept = ["Zebra/1.png", "cats/b.png", "cats/kittens/a.png", "e\u0301lan/1.png", "猫/写真.jpg"]
    for name in [*kept, "cover.png", ".cache/a.png", "__MACOSX/cats/a.png", "cats/.old/a.png"]:
        put(root / name)
    for name in ["README.md", "cats/Thumbs.db", "cats/._b.png", "cats/.DS_Store", "cats/a.txt"]:
        (root / name).write_text("stray")
    (root / "cats" / "loop").symlink_to(root)
    folder = data.image_folder(root, 4)
    assert folder.classes == ("Zebra", "cats", "\xe9lan", "猫")
    assert folder.paths == tuple(root / name for name in kept)
    ((x, y),) = data.batches(folder, 8)
    assert (x.shape, y.tolist()) == ((5, 4, 4, 3), [0, 1, 1, 2, 3])


def test_the_identity_survives_a_move_but_not_a_changed_image(tmp_path):
    def identity(name):
        return data.batches(data.image_folder(tmp_path / name, 4), 2).identity()

    put(tmp_path / "here" / "a" / "1.png")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert identity("here") == identity("there")
    put(tmp_path / "there" / "a" / "1.png", Image.new("RGB", (50, 50), "red"))
    assert identity("here") != identity("there")


SPOILERS = {
    "empty": lambda path: path.write_bytes(b""),
    "text": lambda path: path.write_text("<html>404</html>"),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-400]),
    "deleted": lambda path: path.unlink(),
    "postscript": lambda path: put(path, format="EPS"),
    "out of range": lambda path: put(path, grey(300, np.float32), format="TIFF"),
}


@pytest.mark.parametrize("name", SPOILERS)
def test_an_unreadable_image_names_its_file(tmp_path, name):
    path = tmp_path / "a" / "spoilt.jpg"
    put(path, Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8)))
    batches = data.batches(data.image_folder(tmp_path, 4), 1).prefetch()
    SPOILERS[name](path)
    with pytest.raises(rv.Error, match=r"spoilt\.jpg"):
        list(batches)


def test_bad_folders(tmp_path, monkeypatch):
    put(tmp_path / "cats" / "1.png")
    (tmp_path / "dogs").mkdir()
    for path, size, message in [
        (tmp_path / "cast", 4, "Did you mean 'cats'"),
        (tmp_path / "cats", 4, "no subfolders"),
        (tmp_path / "cats" / "1.png", 4, r"1\.png"),
        (tmp_path, 4, "dogs' has no images"),
        (tmp_path, (4, 4, 3), "height, width"),
        (tmp_path, 0, "at least 1"),
    ]:
        with pytest.raises(rv.Error, match=message):
            data.image_folder(path, size)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(rv.Error, match="'images' extra"):
        data.image_folder(tmp_path, 4)
