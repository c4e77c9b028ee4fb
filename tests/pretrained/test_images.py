"""Images into a pretrained model, against the Pillow processors of transformers."""

import functools
import json
import pickle
import shutil

import numpy as np
import PIL.Image
import pytest
import torch
import transformers

import ranvier as rv
from ranvier import data, nn, optim, pretrained, train
from tests.pretrained.tiny import assert_close, edit_json, saved

VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT |= {"intermediate_size": 10, "image_size": 16, "patch_size": 8}
RESNET = {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [1, 1]}
MODELS = {"ViT": VIT, "ResNet": RESNET}
FILE = "preprocessor_config.json"
CONVNEXT = {"feature_extractor_type": "ConvNextFeatureExtractor"}

RNG = np.random.default_rng(0)
ARRAYS = [RNG.integers(256, size=(*size, 3), dtype=np.uint8) for size in [(37, 22), (9, 30)]]
IMAGES = [PIL.Image.fromarray(array) for array in ARRAYS]


def processed(folder, images):
    options = json.loads((folder / FILE).read_text())
    is_vit = "ViT" in str(options) or ("ConvNext" not in str(options) and "ViT" in folder.name)
    name = "ViTImageProcessorPil" if is_vit else "ConvNextImageProcessorPil"
    processor = getattr(transformers, name).from_pretrained(folder)
    return processor(images, return_tensors="pt")["pixel_values"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    for family, options in MODELS.items():
        saved(root / family, f"{family}ForImageClassification", num_labels=3, **options)
        edit_json(root / family / FILE, size=16)
    return root


@pytest.fixture
def root(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "models")


@pytest.fixture
def vit(originals):
    return pretrained.load(originals / "ViT")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": 16, "do_normalize": None, "do_rescale": None, "do_pad": None},
        {"size": [7, 12], "resample": 0, "image_mean": 0.1, "image_std": [1, 2, 0.5]},
        {"size": {"height": 5, "width": 40}, "resample": 1, "do_rescale": False},
        {"size": {"shortest_edge": 13}, "resample": 3, "do_normalize": False},
        {"size": 13, "default_to_square": False, "rescale_factor": 0.01},
        {"do_center_crop": True, "crop_size": {"height": 11, "width": 19}},
        {"do_resize": False, "do_center_crop": True, "crop_size": 14},
        {"image_processor_type": "ViTImageProcessorFast", **CONVNEXT},
        CONVNEXT,
        CONVNEXT | {"size": 16},
        CONVNEXT | {"size": {"shortest_edge": 15}, "crop_pct": 0.6, "resample": 2},
        CONVNEXT | {"size": 16, "crop_pct": 1.3, "do_center_crop": True, "crop_size": 21},
    ],
    ids=str,
)
def test_pixels_are_those_of_transformers(root, options):
    (root / "ViT" / FILE).write_text(json.dumps(options))
    ours = pretrained.load(root / "ViT")
    for image in IMAGES:
        expected = processed(root / "ViT", [image]).permute(0, 2, 3, 1).numpy()
        np.testing.assert_array_equal(ours.preprocess([image]), np.float32(expected), strict=True)


def test_a_model_of_one_channel_gets_grey(tmp_path):
    folder = tmp_path / "ViT"
    saved(folder, "ViTModel", num_channels=1, **VIT)
    edit_json(folder / FILE, size=16, image_mean=[0.3], image_std=[0.2])
    expected = processed(folder, [IMAGES[0].convert("L")]).permute(0, 2, 3, 1)
    assert_close(pretrained.load(folder).preprocess(IMAGES[:1]), expected)


@pytest.mark.parametrize(
    "option",
    [
        {"image_processor_type": "CLIPImageProcessor"},
        {"feature_extractor_type": "DeiTFeatureExtractor"},
        {"size": {"shortest_edge": 8, "longest_edge": 9}},
        {"size": {"height": 8, "width": 8}, **CONVNEXT},
        {"crop_pct": 0, **CONVNEXT},
        {"crop_size": None, "do_center_crop": True},
        {"do_pad": True},
        {"resample": 6},
        {"image_mean": [0.5, 0.5]},
        {"image_std": 0},
    ],
    ids=str,
)
def test_an_option_that_is_not_honoured_is_named(root, option):
    edit_json(root / "ViT" / FILE, **option)
    with pytest.raises(rv.Error, match=next(iter(option))):
        pretrained.load(root / "ViT").classify(IMAGES)


def test_images_need_the_repositorys_preprocessing(root):
    (root / "ViT" / FILE).unlink()
    with pytest.raises(rv.Error, match=FILE):
        pretrained.load(root / "ViT").embed(IMAGES)


def test_every_form_of_an_image_gives_the_same_pixels(vit, tmp_path):
    array, image, exif = ARRAYS[0], IMAGES[0], PIL.Image.Exif()
    exif[274] = 6
    image.transpose(PIL.Image.Transpose.ROTATE_90).save(path := tmp_path / "a.png", exif=exif)
    with PIL.Image.open(path) as turned:
        forms = [path, str(path), turned, image.convert("RGBA"), array, array / np.float32(255)]
        forms += [array.astype(int), rv.asarray(array), torch.tensor(array)]
        pixels = vit.preprocess(forms)
    np.testing.assert_array_equal(pixels, vit.preprocess(np.stack([array] * len(forms))))


def test_one_image_gives_one_result(vit, tmp_path):
    IMAGES[0].save(path := tmp_path / "a.png")
    for image in (path, str(path), IMAGES[0], ARRAYS[0]):
        assert vit.classify(image) == vit.classify(iter([image]))[0]
        np.testing.assert_array_equal(vit.embed(image), vit.embed([image])[0], strict=True)
        np.testing.assert_array_equal(vit.preprocess(image), vit.preprocess([image])[0])


def test_white_is_white_at_any_depth_and_under_transparency(vit):
    whites = [np.full((4, 4), 65535, np.uint16), np.ones((4, 4, 1)), np.ones((4, 4), bool)]
    assert_close(vit.preprocess([*whites, np.zeros((4, 4, 4), np.uint8)]), 1)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([ARRAYS[0].transpose(2, 0, 1)], "channels last"),
        ([ARRAYS[0].astype(float)], "floats from 0 to 1"),
        ([np.full((2, 2), np.nan)], "nan"),
        ([np.zeros((0, 2, 3))], "shape"),
        ([PIL.Image.new("RGB", (0, 2))], "empty"),
        ([None], "NoneType"),
        (["no such file.png"], "no such file.png"),
        ([__file__], "no known format"),
        (ARRAYS[0].transpose(2, 0, 1), "channels last"),
        (b"PNG", "not as a bytes"),
        (None, "not as a NoneType"),
    ],
)
def test_what_is_no_image_is_refused(vit, images, message):
    with pytest.raises(rv.Error, match=message):
        vit.embed(images)


def test_a_sliver_is_not_enlarged_without_bound(originals):
    with pytest.raises(rv.ShapeError, match="too narrow"):
        pretrained.load(originals / "ResNet").embed([np.zeros((1, 10**6), np.uint8)])


@pytest.mark.parametrize("family", MODELS)
def test_classify_and_embed_match_transformers(originals, family):
    folder, images = originals / family, IMAGES * 9  # More than a batch.
    theirs = transformers.AutoModelForImageClassification.from_pretrained(folder)
    with torch.no_grad():
        pixels = processed(folder, images)
        probabilities, body = theirs(pixels).logits.softmax(-1), theirs.base_model(pixels)
    ours = pretrained.load(folder)
    results = ours.classify(images)
    assert_close([[each[f"LABEL_{i}"] for i in range(3)] for each in results], probabilities)
    vectors = body[0][:, 0] if family == "ViT" else body.pooler_output.flatten(1)
    assert_close(ours.embed(images), vectors)
    assert (ours.embed([]).shape, ours.classify([])) == ((0, vectors.shape[1]), [])


def test_images_that_keep_their_sizes_run_each_at_its_own(root):
    edit_json(root / "ResNet" / FILE, do_resize=False)
    ours = pretrained.load(root / "ResNet")
    assert_close(ours.embed(IMAGES), [ours.embed([image])[0] for image in IMAGES])
    with pytest.raises(rv.ShapeError, match="2 sizes"):
        ours.preprocess(IMAGES)


@pytest.fixture
def shades(tmp_path):
    for name, level in {"dark": 0, "light": 200}.items():
        (tmp_path / "shades" / name).mkdir(parents=True)
        for index, array in enumerate(ARRAYS):
            PIL.Image.fromarray(array // 5 + level).save(tmp_path / f"shades/{name}/{index}.png")
    return data.image_folder(tmp_path / "shades", 4)


def test_a_folder_is_preprocessed_from_its_files(originals, shades):
    vit = pretrained.load(originals / "ViT", labels=["light", "dark"])
    dataset = pickle.loads(pickle.dumps(vit.preprocess(shades)))
    np.testing.assert_array_equal([x for x, _ in dataset], vit.preprocess(shades.paths))
    assert [label for _, label in dataset] == [1, 1, 0, 0]
    other = pretrained.load(originals / "ResNet", labels=["light", "dark"]).preprocess(shades)
    assert len({shades.fingerprint, dataset.fingerprint, other.fingerprint}) == 3


def test_a_folder_of_other_classes_is_refused(vit, shades):
    with pytest.raises(rv.ArgumentError, match=r"labels=folder\.classes"):
        vit.preprocess(shades)


@pytest.mark.parametrize("family", MODELS)
def test_a_new_head_is_fine_tuned_and_saved_for_transformers(root, shades, family):
    start = pretrained.load(root / family, labels=shades.classes)
    loss = functools.partial(nn.losses.categorical_cross_entropy, from_logits=True)
    trainer = train.trainer(start.model, loss, optim.adam(0.03))
    batches = data.batches(start.preprocess(shades), 4)
    tuned = start.replace(weights=trainer.run(batches, epochs=20, weights=start.weights).weights)
    results = tuned.classify(shades)
    assert [next(iter(each)) for each in results] == ["dark", "dark", "light", "light"]

    tuned.save(root / "tuned")
    assert pretrained.load(root / "tuned").classify(shades) == results
    theirs, report = transformers.AutoModelForImageClassification.from_pretrained(
        root / "tuned", output_loading_info=True
    )
    assert not any(report.values())
    pixels = torch.tensor(tuned.preprocess(shades.paths)).permute(0, 3, 1, 2)
    assert_close(
        [each["dark"] for each in results], theirs(pixels).logits.softmax(-1)[:, 0].detach()
    )
