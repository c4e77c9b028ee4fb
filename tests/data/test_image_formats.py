"""Every format that the manual lists. The oldest Pillow that we allow must read them too."""

import numpy as np
import pytest
from PIL import Image

from ranvier import data


@pytest.mark.parametrize(
    "suffix", ["avif", "bmp", "gif", "jp2", "jpg", "png", "ppm", "tif", "webp"]
)
def test_each_format_is_read(tmp_path, suffix):
    (tmp_path / "grey").mkdir()
    Image.new("RGB", (16, 16), (102, 102, 102)).save(tmp_path / "grey" / f"a.{suffix}")
    ((images, _),) = data.batches(data.image_folder(tmp_path, (16, 16)), 1)
    np.testing.assert_allclose(images, 0.4, atol=0.01)
