import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from ultralytics.utils.nms import non_max_suppression

import d2py
from d2py.data import InputSpec
from d2py.vision import Detections, Detector, box_iou, decode, draw, output_layout

seeds, class_counts = st.integers(0, 1000), st.sampled_from([1, 2, 3, 80, 600])


def anchor_free(seed, classes, count=200):
    """A crowd of overlapping boxes, some of which stick out of the image."""
    rng = np.random.default_rng(seed)
    boxes = np.vstack([rng.uniform(5, 100, (2, count)), rng.uniform(30, 90, (2, count))])
    scores = rng.random((classes, count)) ** (2 * classes)
    return np.vstack([boxes, scores]).astype(np.float32)[None]


def assert_as_ultralytics(found, output, *options, **named):
    (rows,) = non_max_suppression(torch.tensor(output), *options, **named)
    assert len(found) == len(rows) > 0
    np.testing.assert_allclose(np.c_[found.boxes, found.scores, found.classes], rows[:, :6], 1e-5)


@given(seeds, class_counts, st.sampled_from([0.001, 0.25]), st.sampled_from([0.2, 0.7]))
def test_anchor_free(seed, classes, confidence, iou):
    output = anchor_free(seed, classes)
    found = decode(output, confidence, iou, limit=100)
    assert_as_ultralytics(found, output, confidence, iou, max_det=100)


@given(seeds, class_counts)
def test_objectness(seed, classes):
    product = anchor_free(seed, classes)
    objectness = np.random.default_rng(seed).random(200, np.float32)
    output = np.insert(product, 4, objectness, axis=1).swapaxes(1, 2)
    product[:, 4:] *= objectness
    assert output_layout(output) == "objectness"
    assert_as_ultralytics(decode(output), product, 0.25, 0.7)


def test_objectness_with_one_certain_class_is_not_nms_free():
    output = np.float32([[[50, 50, 20, 20, 0.6, 1], [50, 51, 20, 20, 0.9, 1]]])
    assert decode(output).boxes.tolist() == [[40, 41, 60, 61]]


@pytest.mark.parametrize("extra", [0, 32])
def test_nms_free_keeps_overlapping_boxes(extra):
    output = np.zeros((1, 300, 6 + extra), np.float32)
    output[0, :3, :6] = [[9, 9, 50, 50, 0.9, 7], [9, 9, 50, 51, 0.8, 7], [0, 0, 9, 9, 0.1, 2]]
    found = decode(output)
    assert len(found) == 2
    assert_as_ultralytics(found, output, 0.25, end2end=True)


def test_mask_values_are_not_taken_for_scores():
    masks = np.random.default_rng(0).normal(size=(1, 32, 200)).astype(np.float32)
    output = np.concatenate([anchor_free(0, 3), masks], axis=1)
    with pytest.raises(d2py.Error, match="class_count"):
        decode(output)
    assert_as_ultralytics(decode(output, class_count=3), output, 0.25, 0.7, nc=3)


def test_nothing_found_and_argument_unchanged():
    output = anchor_free(0, 3)
    output.flags.writeable = False
    assert len(decode(output)) > 0
    assert decode(output, confidence=1).boxes.shape == (0, 4)


@pytest.mark.parametrize(
    ("output", "options"),
    [
        (np.arange(1000)[None], {}),
        (np.ones((2, 84, 100)), {}),
        ((anchor_free(0, 3),), {}),
        (anchor_free(0, 3) * np.nan, {}),
        (anchor_free(0, 3), {"confidence": 25}),
        (anchor_free(0, 3), {"layout": "yolo"}),
        (anchor_free(0, 3), {"class_count": 4}),
    ],
)
def test_bad_arguments(output, options):
    with pytest.raises(d2py.Error):
        decode(output, **options)


def test_iou_equals_torchvision():
    boxes = decode(anchor_free(0, 3)).boxes
    expected = torchvision.ops.box_iou(torch.tensor(boxes), torch.tensor(boxes))
    np.testing.assert_allclose(box_iou(boxes[:, None], boxes), expected, atol=1e-6)
    assert box_iou(np.zeros(4), np.zeros(4)) == 0


def test_detector_puts_boxes_on_the_photo():
    def bright_region(x):
        rows, columns = np.nonzero(x[0, 0] > 0.6)
        box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        return (np.float32([[[*box, 0.9, 4]]]),)

    photo = np.zeros((200, 400, 3), np.uint8)
    photo[40:120, 200:360] = 255
    found = Detector(bright_region, InputSpec(height=128, width=100))(photo)
    assert found.boxes.tolist() == [[200, 40, 360, 120]]


def test_draw():
    photo = np.zeros((100, 100, 3), np.uint8)
    found = Detections(np.float32([[20, 40, 80, 90]]), np.float32([0.5]), np.array([1]))
    drawn = np.array(draw(photo, found, {1: "chat é"}))
    assert drawn[60, 20].any() and drawn[90, 50].any() and drawn[30:40, 20:40].any()
    assert not drawn[45:85, 25:75].any() and not photo.any()
    with pytest.raises(d2py.Error, match="class 1"):
        draw(photo, found, ["dog"])
