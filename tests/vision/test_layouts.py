"""Outputs that must be read, and those that must be refused, from Ultralytics' own heads."""

import numpy as np
import pytest
import torch
from ultralytics.nn.modules import head as heads
from ultralytics.utils.nms import non_max_suppression

import d2py
from d2py.data import InputSpec
from d2py.vision import Detector, decode, output_layout

STRIDES = (8, 16, 32)


def run(kind, classes=3, side=128, end2end=False, corners=False):
    """A seeded head's output, on noise."""
    torch.manual_seed(0)
    options = {"reg_max": 1, "end2end": True} if end2end else {}
    head = getattr(heads, kind)(nc=classes, ch=(16, 16, 16), **options).eval()
    head.stride, head.export, head.format = torch.tensor(STRIDES).float(), True, "onnx"
    head.end2end, head.xyxy = end2end, corners
    with torch.no_grad():
        for name, bias in head.named_parameters():
            if name.endswith(".2.bias") and "cv4" not in name:
                bias.fill_(2 if "cv2" in name else -1.5)
        output = head([20 * torch.randn(1, 16, side // s, side // s) for s in STRIDES])
    return (output[0] if isinstance(output, tuple) else output).numpy()


def scene(layout, classes=80, count=1344, objects=5):
    """As from a trained model, which scores the background near 0."""
    rng = np.random.default_rng(0)
    boxes = np.hstack([rng.uniform(0, 256, (count, 2)), rng.uniform(8, 90, (count, 2))])
    scores = rng.uniform(0, 1e-4, (count, classes))
    found = rng.choice(count, objects, replace=False)
    if layout == "objectness":
        scores = np.hstack([scores[:, :1], rng.dirichlet(np.ones(classes), count)])
        scores[found, 0] = 0.95
    scores[found, -1] = 0.9
    rows = np.hstack([boxes, scores]).astype(np.float32)
    return (rows if layout == "objectness" else rows.T)[None]


def padded(*boxes, width=6):
    output = np.zeros((1, 300, width), np.float32)
    output[0, : len(boxes)] = np.reshape(boxes, (-1, width))
    return output


def changed(output, where, change):
    output = output.copy()
    output[where] = change(output[where])
    return output


@pytest.mark.parametrize("side", [32, 128])
@pytest.mark.parametrize("classes", [1, 2, 80])
@pytest.mark.parametrize("end2end", [False, True])
@pytest.mark.parametrize("kind", ["Detect", "Segment", "Pose"])
def test_heads_are_read_as_ultralytics_reads_them(kind, end2end, classes, side):
    output = run(kind, classes, side, end2end)
    found = decode(output, 0.1, class_count=None if kind == "Detect" or end2end else classes)
    (rows,) = non_max_suppression(torch.tensor(output), 0.1, 0.7, nc=classes, end2end=end2end)
    assert len(found) == len(rows) > 0
    np.testing.assert_allclose(found.scores, rows[:, 4])
    np.testing.assert_allclose(np.sort(found.boxes, 0), np.sort(rows[:, :4], 0), atol=1e-4)


@pytest.mark.parametrize("objects", [0, 5])
@pytest.mark.parametrize("classes", [1, 2, 80])
@pytest.mark.parametrize("count", [21, 63, 1344, 4032])
@pytest.mark.parametrize("layout", ["anchor-free", "objectness"])
def test_scenes_in_float_and_in_eight_bits(layout, count, classes, objects):
    output = scene(layout, classes, count, objects)
    rounded = np.where(output > 1, output.round(), (output * 255).round() / 255)
    assert len(decode(output, iou=1)) == len(decode(rounded, iou=1)) == objects
    assert output_layout(output) == layout


@pytest.mark.parametrize("boxes", [[], [[0, 0, 5, 4, 0.9, 0]], [[0, 0, 640, 640, 0.9, 1]] * 5])
def test_padded_lists(boxes):
    assert decode(padded(*boxes)).boxes.tolist() == [box[:4] for box in boxes]
    assert len(decode(np.float32(boxes).reshape(1, -1, 6))) == len(boxes)


V8, V5 = scene("anchor-free"), scene("objectness", count=4032)
OFFSETS = np.random.default_rng(0).normal(1, 1, (1, 4032, 4))
REFUSED = {
    "RT-DETR": (lambda: padded([0.2, 0.2, 0.3, 0.4, 0.9, 16]), "shares"),
    "TFLite": (lambda: changed(V8, np.s_[:, :4], lambda b: b / 256), "not in pixels"),
    "YOLOX": (lambda: changed(V5, np.s_[..., :4], lambda _: OFFSETS), "not decoded"),
    "centres in a list": (lambda: padded([200, 90, 30, 40, 0.9, 1]), "not corners"),
    "corners in a grid": (lambda: run("Detect", corners=True), "seem to be corners"),
    "OBB": (lambda: run("OBB"), "rotated"),
    "OBB, any angle": (lambda: changed(V8, np.s_[:, -1], lambda a: a - 0.5), "rotated"),
    "OBB, end to end": (lambda: run("OBB26", end2end=True), "rotated"),
    "masks": (lambda: run("Segment"), "class_count"),
    "pose, no object": (lambda: changed(run("Pose", 1), np.s_[:, 4], np.zeros_like), "class_count"),
    "logits": (lambda: changed(V8, np.s_[:, 4:], lambda s: np.log(s / (1 - s))), "logits"),
    "classifier": (lambda: np.full((1, 1000), 0.001), "classifier"),
    "classifier of six": (lambda: np.full((1, 6), 1 / 6), "classifier"),
    "pooled classifier": (lambda: np.full((1, 10, 1, 1), 0.1), "classifier"),
    "map": (lambda: np.ones((1, 255, 20, 20)), "is a map"),
    "transposed YOLOv8": (lambda: V8.swapaxes(1, 2), "transpose it"),
    "transposed YOLOv5": (lambda: V5.swapaxes(1, 2), "transpose it"),
    "transposed list": (lambda: run("Detect", 1, end2end=True).swapaxes(1, 2), "transpose it"),
    "unsorted list": (lambda: run("Detect", 1, end2end=True)[:, ::-1], "not sorted"),
    "list without classes": (lambda: padded([9, 9, 50, 50, 0.9], width=5), "another output"),
    "NaN score": (lambda: changed(V8, np.s_[0, 50, 50], lambda _: np.nan), "NaN"),
    "NaN box": (lambda: changed(V5, np.s_[0, 50, 1], lambda _: np.nan), "NaN"),
    "infinite class": (lambda: padded([9, 9, 50, 50, 0.9, np.inf]), "infinity"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_lookalikes_are_refused_with_their_cause(name):
    output, cause = REFUSED[name]
    with pytest.raises(d2py.Error, match=cause):
        decode(output())


@pytest.mark.parametrize(
    ("output", "options"),
    [
        (lambda: run("OBB"), {"class_count": 3}),
        (REFUSED["RT-DETR"][0], {"layout": "nms-free"}),
        (lambda: V5, {"layout": "nms-free"}),
        (lambda: V5, {"layout": "anchor-free"}),
        (lambda: V8, {"layout": "objectness"}),
    ],
)
def test_options_do_not_force_a_wrong_reading(output, options):
    with pytest.raises(d2py.Error):
        decode(output(), **options)


def test_a_stated_layout_settles_a_doubt():
    output = run("Detect", 1, end2end=True)
    found = decode(output[:, ::-1], 0.1, layout="nms-free")
    np.testing.assert_array_equal(found.scores, decode(output, 0.1).scores)


def test_several_outputs():
    def detect(*outputs):
        return Detector(lambda x: outputs, InputSpec())(np.zeros((64, 64, 3), np.uint8))

    assert len(detect(V5, np.zeros((1, 3, 32, 32, 85)), np.zeros((1, 32, 64, 64)))) == 5
    for outputs in ([V5[:, :3072], V5[:, 3072:]], [V8[:, :4], V8[:, 4:]]):
        with pytest.raises(d2py.Error, match="several outputs"):
            detect(*outputs)
