import itertools

import numpy as np
import pytest
import timm
from PIL import Image
from skimage import data

import d2py
from d2py.data import InputSpec, spread

PHOTO = data.chelsea()


@pytest.mark.parametrize(
    ("mode", "mean", "std", "colour", "padding"),
    [
        ("RGB", 0, 255, [200 / 255, 100 / 255, 0], [114 / 255] * 3),
        ("bgr", (10, 20, 30), (1, 2, 4), [-10, 40, 42.5], [104, 47, 21]),
        ("grey", 100, 2, [9.5], [7]),
    ],
)
def test_modes_and_normalization(mode, mean, std, colour, padding):
    spec = InputSpec("x", 32, 24, mode, mean, std)
    photo = np.full((10, 30, 3), (200, 101 if mode == "grey" else 100, 0), np.uint8)
    tensor = spec.preprocess(photo)
    assert tensor.shape == spec.shape == (1, len(colour), 32, 24)
    assert tensor.dtype == np.float32 and tensor.flags.c_contiguous
    np.testing.assert_allclose(tensor[0, :, 16, 12], colour, rtol=1e-6)
    np.testing.assert_allclose(tensor[0, :, 0, 0], padding, rtol=1e-6)
    from_pixels = (spec.pixels(photo) - spec.offset) * spec.scale
    np.testing.assert_array_equal(tensor, from_pixels.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("crop", [0.875, 0.95, 1])
@pytest.mark.parametrize("photo", [PHOTO, PHOTO.swapaxes(0, 1), PHOTO[:50, :61]])
def test_crop_equals_timm(crop, photo):
    transform = timm.data.create_transform(224, interpolation="bicubic", crop_pct=crop)
    difference = InputSpec.imagenet(crop=crop).preprocess(photo)[0]
    difference -= transform(Image.fromarray(photo)).numpy()
    assert np.abs(difference).max() < 2.5 / 57  # two grey levels, from rounding in another order


def test_batches_are_sorted_lazy_and_repeatable(tmp_path):
    for level in (3, 1, 2):
        Image.new("L", (8, 8), level).save(tmp_path / f"{level}.png")
    (tmp_path / "4.png").write_text("not a photo")
    spec = InputSpec("x", 8, 8, std=1)
    batches = spec.batches(tmp_path, count=3)
    assert len(batches) == 3
    assert [batch["x"].mean() for batch in [*batches, *batches[1:]]] == [1, 2, 3, 2, 3]
    everything = spec.batches(tmp_path)
    with pytest.raises(d2py.Error, match=r"4\.png"):
        list(everything)


def test_count_spreads_over_a_folder_or_a_list(tmp_path):
    for level in range(10):
        Image.new("L", (8, 8), level).save(tmp_path / f"{level}.png")
    for photos in (tmp_path, sorted(tmp_path.iterdir())):
        batches = InputSpec("x", 8, 8, std=1).batches(photos, count=4)
        assert [batch["x"].mean() for batch in batches] == [0, 2, 5, 7]


def test_spread():
    assert spread(range(500), 100) == list(range(0, 500, 5))
    assert spread("abc", 5) == spread("abc", None) == ["a", "b", "c"]
    assert spread(itertools.count(), 3) == [0, 1, 2]
    for count in (0, 2.5):
        with pytest.raises(d2py.Error, match="whole number"):
            spread("abc", count)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "HSV"}, "mode"),
        ({"mean": (1, 2)}, "mean"),
        ({"std": (0.229, 0.224, 0.225)}, "pixel units"),
        ({"crop": 256}, "crop"),
        ({"height": 0}, "size"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(d2py.Error, match=message):
        InputSpec(**options)
