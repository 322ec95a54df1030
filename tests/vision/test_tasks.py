"""Every task and head that Ultralytics exports, from its file to what its `predict` finds."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import yaml
from ultralytics import RTDETR, YOLO
from ultralytics.utils.metrics import batch_probiou
from ultralytics.utils.nms import non_max_suppression

import d2py
from d2py.book import assets, models
from d2py.data import Card, InputSpec, read_photo
from d2py.vision import Detections, Detector, decode, draw, rotated_iou, suppress

SIZE = 64, 96
LEVELS = [2, 3, 4]
# The head, its arguments, and whether it is exported end to end. YOLOv8 and YOLO11 share theirs.
HEADS = {
    "segment": ("Segment", ["nc", 8, 16], False),
    "segment 26, end to end": ("Segment26", ["nc", 8, 16], True),
    "pose": ("Pose", ["nc", [17, 3]], False),
    "pose 26, end to end, no confidences": ("Pose26", ["nc", [4, 2]], True),
    "obb": ("OBB", ["nc", 1], False),
    "obb 26, end to end": ("OBB26", ["nc", 1], True),
    "detect 26, end to end": ("Detect", ["nc"], True),
    "RT-DETR": ("RTDETRDecoder", ["nc", 32, 20, 2, 2, 1, 32], False),
}


def export(folder, head, arguments, end2end, size=SIZE, format="onnx"):
    """Five seeded convolutions under one of Ultralytics' heads, and their exported file."""
    config = {"nc": 3, "backbone": [[-1, 1, "Conv", [16, 3, 2]]] * 5}
    config["head"] = [[-1 if head == "Classify" else LEVELS, 1, head, arguments]]
    if end2end:
        config |= {"end2end": True, "reg_max": 1}
    if head.startswith("Pose"):
        config["kpt_shape"] = arguments[1]
    (folder / "tiny.yaml").write_text(yaml.safe_dump(config))
    with models.quiet():
        torch.manual_seed(0)
        model = (RTDETR if head == "RTDETRDecoder" else YOLO)(folder / "tiny.yaml")
        for name, values in model.model.model[-1].named_parameters():
            if "cv3" in name and name.endswith(".2.bias"):
                values.data.fill_(-1.5)
            elif "score_head" in name or "bbox_head" in name:
                values.data.normal_(0, 0.2)
        models.settle(model.model, models.photo_batch(64, 64))
        model.model.pt_path = str(folder / "tiny.pt")
        nms = False if end2end else None
        options = {"simplify": False} if format == "onnx" else {}
        return model.export(format=format, imgsz=size, nms=nms, **options)


def on_onnx_runtime(path, **options):
    session = onnxruntime.InferenceSession(path)
    card = d2py.graph.card_of(d2py.load(path))
    return Detector(lambda x: session.run(None, {"images": x}), card, **options)


def predict(path, image, **options):
    with models.quiet():
        model = YOLO(path, task=onnx_task(path))
        bgr = np.ascontiguousarray(image[..., ::-1])
        return model.predict(bgr, device="cpu", retina_masks=True, verbose=False, **options)[0]


def onnx_task(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}["task"]


def assert_same(found, theirs, atol=0.01):
    rows = (theirs.boxes or theirs.obb).numpy()
    assert found.classes.tolist() == rows.cls.tolist() != []
    np.testing.assert_allclose(found.scores, rows.conf, atol=1e-4)
    corners = [0, theirs.orig_shape[::-1] * 2]  # RT-DETR's and rotated boxes come unclipped
    np.testing.assert_allclose(found.boxes, rows.xyxy.clip(*corners), atol=atol)
    extras = found.masks, found.keypoints, found.rotated
    assert [x is None for x in extras] == [
        x is None for x in (theirs.masks, theirs.keypoints, theirs.obb)
    ]
    if theirs.obb:
        np.testing.assert_allclose(found.rotated, rows.xywhr, atol=atol)
    if theirs.keypoints:
        points = theirs.keypoints.data.numpy()
        np.testing.assert_allclose(found.keypoints[..., : points.shape[2]], points, atol=atol)
        assert found.keypoints.shape[2] == 3
    if theirs.masks:
        masks = theirs.masks.data.numpy() > 0
        assert found.masks.shape == masks.shape and found.masks.dtype == bool
        inside = np.prod(found.boxes[:, 2:] - found.boxes[:, :2], axis=1).sum()
        assert 0.05 < masks.sum() / inside < 0.95
        assert (found.masks != masks).sum() < 1e-4 * masks.sum()


@pytest.fixture(scope="module")
def image():
    return read_photo(assets.photo("bus"))[400:880:3, ::3].copy()  # 160 x 270, padded by 3 and 4


@pytest.mark.parametrize("name", HEADS)
def test_equal_to_predict(name, image, tmp_path):
    path = export(tmp_path, *HEADS[name])
    detector = on_onnx_runtime(path, confidence=0.15, limit=12)
    found = detector(image)
    assert_same(found, predict(path, image, conf=0.15, max_det=12))
    for other in (image[:128, :256], image[:, :100]):  # padded by whole cells, and at the sides
        assert_same(detector(other), predict(path, other, conf=0.15, max_det=12))
    assert detector.names == ("0", "1", "2")

    boxes_alone = Detections(found.boxes, found.scores, found.classes)
    differs = draw(image, found) != draw(image, boxes_alone)
    assert differs == (detector.card.task != "detect")
    nothing = Detector(detector.model, detector.card, confidence=1)(image)
    assert len(nothing) == 0 and np.array_equal(draw(image, nothing), image)
    for extra in ("masks", "keypoints", "rotated"):
        if (values := getattr(found, extra)) is not None:
            assert getattr(nothing, extra).shape == (0, *values.shape[1:])
            np.testing.assert_array_equal(getattr(found[1::2], extra), values[1::2])


@pytest.mark.parametrize("size", [(64, 64), (64, 96)])
def test_a_classifier_equals_predict(size, image, tmp_path):
    path = export(tmp_path, "Classify", ["nc"], False, size)
    found, theirs = on_onnx_runtime(path)(image), predict(path, image).probs
    assert found.classes.tolist() == theirs.top5 and found.whole_photo
    np.testing.assert_allclose(found.scores, theirs.top5conf, atol=1e-4)
    seen = [55, 0, 215, 160] if size == (64, 64) else [0, 0, 270, 160]
    np.testing.assert_allclose(found.boxes, [seen] * 3, atol=1)
    drawn = np.array(draw(image, found))
    assert (drawn[:40] != image[:40]).any() and (drawn[80:] == image[80:]).all()


def test_logits_become_probabilities(image):
    logits = np.float32([[1, 3, -2]])
    found = Detector(lambda x: [logits], Card("classify", spec=InputSpec.imagenet()))(image)
    np.testing.assert_allclose(found.scores, torch.tensor(logits).softmax(1)[0, [1, 0, 2]], 1e-6)


def test_torchscript_describes_itself(tmp_path):
    path = export(tmp_path, *HEADS["pose"], format="torchscript")
    card = d2py.graph.card_of(d2py.load(path, {"images": (1, 3, *SIZE)}))
    assert card == Card("pose", ["0", "1", "2"], InputSpec("images", *SIZE), "anchor-free", (17, 3))


def test_several_labels_a_box():
    rng = np.random.default_rng(0)
    output = np.float32([np.vstack([rng.uniform(20, 90, (4, 100)), rng.random((5, 100)) ** 9])])
    found = decode(output, 0.001, multi_label=True)
    (rows,) = non_max_suppression(torch.tensor(output), 0.001, 0.7, multi_label=True)
    assert len(found) > len(decode(output, 0.001))
    np.testing.assert_allclose(np.c_[found.boxes, found.scores, found.classes], rows, 1e-5)


def test_a_crowd_of_rotated_boxes():
    rng = np.random.default_rng(0)
    boxes = np.float32(rng.uniform([0, 0, 10, 10, -1], [90, 90, 60, 60, 3], (400, 5)))
    np.testing.assert_allclose(
        rotated_iou(boxes[:, None], boxes), batch_probiou(boxes, boxes), atol=2e-3
    )
    by_class = np.float32(rng.random((400, 2)))
    output = torch.tensor(np.hstack([boxes[:, :4], by_class, boxes[:, 4:]]).T[None])
    (rows,) = non_max_suppression(output, 0, 0.6, nc=2, rotated=True)
    found = Detections(boxes[:, :4], by_class.max(axis=1), by_class.argmax(axis=1), rotated=boxes)
    assert 20 < len(rows) < 300
    np.testing.assert_array_equal(suppress(found, 0.6).rotated, rows[:, [0, 1, 2, 3, 6]])


def test_the_trained_detector_under_a_seeded_mask_head(asset, image):
    asset("yolo11n.pt")
    path = models.yolo_file("yolo11n-seg", trained="detector", size=(128, 192), simplify=False)
    detector = on_onnx_runtime(path, confidence=0.4)
    found = detector(image)
    assert_same(found, predict(path, image, conf=0.4))
    assert detector.names[found.classes[0]] == "person"


@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_built_in_fp32_and_close_in_int8(task, image, tmp_path):
    path = export(tmp_path, *HEADS[task])
    mod = d2py.load(path)
    fp32 = Detector(d2py.build(mod), confidence=0.15, limit=12)
    found = fp32(image)
    assert_same(found, predict(path, image, conf=0.15, max_det=12))

    photos = fp32.card.spec.batches([image, *map(assets.photo, assets.PHOTOS)])
    int8 = d2py.build(d2py.quantize(mod, photos, widen=False, check=False))

    def same_proposals(x):
        """Seeded scores nearly tie, so the float model says which proposals are compared."""
        table, *others = int8(x)
        table[:, :7] = fp32.model(x)[0][:, :7]
        return table, *others

    close = Detector(same_proposals, fp32.card, confidence=0.15, limit=12)(image)
    if task == "segment":
        assert 0.9 < (found.masks & close.masks).sum() / (found.masks | close.masks).sum() < 1
    elif task == "pose":
        input_pixel = image.shape[1] / SIZE[1]
        assert 0 < np.abs(found.keypoints - close.keypoints).max() < 2 * input_pixel
    else:
        assert 0 < np.abs(found.rotated - close.rotated).max() < 0.03
