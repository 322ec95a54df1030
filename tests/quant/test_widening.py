"""Calibration data that is narrow, useless or missing."""

import warnings

import numpy as np
import pytest
from PIL import Image
from tvm.relax import op

import d2py
from d2py import quant
from d2py.book.assets import PHOTOS, photo
from d2py.data import InputSpec
from d2py.graph.ir import const
from d2py.quant.pixels import pixel_format
from tests.quant import nets
from tests.quant.nets import module, snr, stock

SPEC = InputSpec.imagenet("x", 32, 32, crop=1)
CLASSIFIER = module(nets.plain, SPEC.shape)


@pytest.fixture(scope="module")
def photos():
    return [np.array(Image.open(photo(name)).convert("RGB").resize((64, 64))) for name in PHOTOS]


def fidelity(qmod, photos):
    inputs = [SPEC.preprocess(image) for image in photos]
    got, wanted = ([model(x)[0] for x in inputs] for model in (d2py.build(qmod), stock(CLASSIFIER)))
    return snr(np.array(got), np.array(wanted))


@pytest.mark.parametrize("light", [0, 96, 191])
@pytest.mark.parametrize(
    "spec",
    [
        SPEC,
        InputSpec("x", 32, 32),
        InputSpec("x", 32, 32, "BGR", (104, 117, 123), 1),
        InputSpec("x", 32, 32, "L", 127.5, 127.5),
    ],
)
def test_black_and_white_are_found_from_faint_photos(photos, spec, light):
    if spec.std == 1 and light == 191:
        spec = InputSpec("x", 32, 32, std=1)  # all above the mean, they look like darker pixels
    arrays = [spec.preprocess(image // 4 + light) for image in photos]
    for axis, layout in [(-3, arrays), (-1, [x.transpose(0, 2, 3, 1) for x in arrays])]:
        found = pixel_format(layout)
        assert found.axis == axis
        np.testing.assert_allclose(found.step, spec.scale, rtol=1e-3)
        np.testing.assert_allclose(-found.black / found.step, spec.offset, atol=15)


def test_photos_that_were_dimmed_as_floats_get_the_usual_range(photos):
    found = pixel_format([InputSpec("x", 32, 32).preprocess(image) / 4 for image in photos])
    np.testing.assert_allclose([found.black, found.black + 255 * found.step], [[0] * 3, [1] * 3])


def test_other_inputs_are_not_taken_for_photos():
    random = np.random.default_rng(0)
    walk = random.normal(size=(4, 1, 3, 32, 32)).cumsum(-1).cumsum(-2).astype("float32")
    noise = random.integers(256, size=walk.shape).astype("float32")
    labels = (walk > 0).astype("float32")
    for arrays in (noise, labels, walk[:, :, :1] / 100, walk[:, 0, 0], walk.repeat(2, axis=2)):
        assert pixel_format(list(arrays)) is None


def test_dark_photos_serve_by_day_and_by_night(photos):
    dark = [image // 4 for image in photos]
    wide, narrow = (d2py.quantize(CLASSIFIER, SPEC.batches(dark), widen=w) for w in (True, False))
    assert fidelity(wide, photos) > 25 > 15 > fidelity(narrow, photos)
    assert fidelity(wide, dark) > 20
    assert "generated images" in repr(quant.report(wide)) and not quant.report(narrow).generated


def test_varied_images_are_left_as_they_are():
    plan = quant.annotate(CLASSIFIER)
    varied = SPEC.batches([quant.generate_image(32, 32, seed) for seed in range(100, 200)])
    calibration = quant.calibrate(plan, varied)
    assert pixel_format([x for (x,) in calibration.samples])
    assert quant.widen(plan, calibration) is calibration


def test_a_model_that_knows_only_grey_keeps_its_ranges(photos):
    def forward(net, x):
        weights = np.resize([1001, -1000, 0], (4, 3, 1, 1))  # any colour at all is off the scale
        return net.conv(op.nn.relu(net.conv(x, 4, weights=weights)), 4)

    plan, spec = quant.annotate(module(forward, SPEC.shape)), InputSpec("x", 32, 32)
    calibration = quant.calibrate(plan, spec.batches([image[..., [1, 1, 1]] for image in photos]))
    assert quant.widen(plan, calibration) is calibration


def test_a_spec_stands_in_for_data(photos):
    assert fidelity(d2py.quantize(CLASSIFIER, SPEC), photos) > 25
    batched = d2py.quantize(module(nets.plain, (2, 3, 32, 32)), InputSpec(height=32, width=32))
    assert quant.report(batched).generated
    with pytest.raises(d2py.Error, match="model's height, width and mode"):
        d2py.quantize(CLASSIFIER, InputSpec())


def test_data_that_cannot_serve_gives_a_warning(photos):
    zeros = [{"x": np.zeros(SPEC.shape, "float32")}]
    flat = SPEC.batches([np.full((32, 32, 3), level, "uint8") for level in (0, 9)])
    for data, flaw in [(zeros, "blank"), (flat, "blank"), (SPEC.batches(photos[:1] * 9), "alike")]:
        with pytest.warns(quant.QuantizationWarning, match=flaw):
            d2py.quantize(CLASSIFIER, data, check=False, protect=False)
    with warnings.catch_warnings(action="error"):
        d2py.quantize(CLASSIFIER, [*zeros, *SPEC.batches(photos)])


def test_wrong_scores_show_beside_right_boxes():
    def forward(net, x):
        x = net(op.nn.relu(net.conv(x, 8, 3)))
        logits = net.conv(x, 4)  # close to float, but so steep a score turns any noise into error
        scores = op.sigmoid(op.sin(logits * const(500, "float32")) * const(5, "float32"))
        return op.concat([net.conv(x, 4, gains=300), scores], axis=1)

    with pytest.warns(quant.QuantizationWarning, match="far from the float one"):
        report = quant.report(d2py.quantize(module(forward), nets.samples()))
    assert report.output_snr < 6 and report.layers[0].snr > 25
