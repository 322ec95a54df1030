"""`evaluate` against Ultralytics' `val`, both on the same ONNX file in ONNX Runtime."""

import json
from dataclasses import replace

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import d2py
from d2py.book import models
from d2py.book.datasets import coco_yaml, ultralytics_val
from d2py.data import Card, InputSpec, read_dataset
from d2py.vision import Detector, evaluate
from d2py.vision.rotated import rotated_corners

NAMES = ["ant", "bee", "cow", "dog", "eel", "fox", "gnu", "hen"]
PHOTOS, OBJECTS, GUESSES = 12, 6, 24
SIZES = [(200, 301), (333, 250), (90, 61), (128, 128)]


def table_model(path, tables, size, **metadata):
    """An ONNX model that answers a photo of grey level 10 * i with row i of each table."""
    sides = [", ".join(map(str, table.shape[1:])) for table in tables]
    outputs = ", ".join(f"float[1, {side}] output{index}" for index, side in enumerate(sides))
    gathers = "\n".join(f"output{index} = Gather(table{index}, row)" for index in range(len(sides)))
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        table (float[1, 3, {size[0]}, {size[1]}] images) => ({outputs})
        <int64[1] flat = {{-1}}, int64[1] centre = {{{(size[0] + 1) * size[1] // 2}}},
         float scale = {{25.5}}> {{
            pixels = Reshape(images, flat)
            grey = Gather(pixels, centre)
            level = Mul(grey, scale)
            whole = Round(level)
            row = Cast<to = 7>(whole)
            {gathers}
        }}""")
    for index, table in enumerate(tables):
        model.graph.initializer.append(numpy_helper.from_array(np.float32(table), f"table{index}"))
    metadata = {"names": dict(enumerate(NAMES)), "imgsz": list(size), "stride": 32, **metadata}
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path)
    return path


def save_photo(path, index):
    path.parent.mkdir(parents=True, exist_ok=True)
    shape = SIZES[index % len(SIZES)]
    cv2.imwrite(str(path), np.full((*shape, 3), 10 * index, np.uint8))
    return shape


def scene(rng, task, shape, spec, keypoint_shape):
    """One photo's label lines, and outputs that find its objects more or less well."""
    classes = rng.integers(0, 3, OBJECTS)
    centres, sizes = rng.uniform(0.2, 0.8, (OBJECTS, 2)), rng.uniform(0.15, 0.4, (OBJECTS, 2))
    placement, which = spec.place(shape), rng.integers(0, OBJECTS, GUESSES)
    scale, corner = np.array(placement.resized[::-1]), np.array(placement.corner[::-1])
    error = rng.uniform(0, 0.2, (GUESSES, 1))
    boxes = np.hstack([centres * scale + corner, sizes * scale])
    guesses = boxes[which] + error * rng.normal(size=(GUESSES, 4)) * np.tile(boxes[which, 2:], 2)
    scores = rng.uniform(0, 0.4, (GUESSES, len(NAMES))) ** 4
    scores[range(GUESSES), classes[which]] = rng.uniform(0.3, 1, GUESSES) - error[:, 0]
    rows, extras, maps = np.hstack([centres, sizes]), np.empty((GUESSES, 0)), []
    if task == "obb":
        angles = rng.uniform(0, 1.5, (OBJECTS, 1))
        rows = (rotated_corners(np.hstack([boxes, angles])) - corner) / scale
        extras = angles[which] + error * rng.normal(size=(GUESSES, 1))
    elif task == "pose":
        count, depth = keypoint_shape
        points = centres[:, None] + sizes[:, None] * rng.uniform(-0.5, 0.5, (OBJECTS, count, 2))
        marked = np.dstack([points, rng.integers(0, 3, (OBJECTS, count))])[..., :depth]
        rows = np.hstack([rows, marked.reshape(OBJECTS, -1)])
        extras = np.ones((GUESSES, count, depth))
        noise = 25 * error[:, None] * rng.normal(size=(GUESSES, count, 2))
        extras[..., :2] = points[which] * scale + corner + noise
    elif task == "segment":
        turn = np.linspace(0, 2 * np.pi, 8, endpoint=False)
        rays = np.column_stack([np.cos(turn), np.sin(turn)]) * rng.uniform(0.8, 1, (OBJECTS, 8, 1))
        rows = centres[:, None] + rays * sizes[:, None] / 2
        grid = np.dstack(np.meshgrid(np.arange(0, spec.width, 4), np.arange(0, spec.height, 4))) + 2
        blobs = [0.8 - np.sum((2 * (grid - box[:2]) / box[2:]) ** 2, axis=2) for box in boxes]
        maps = [[*blobs, *rng.normal(size=(32 - OBJECTS, *grid.shape[:2]))]]
        extras = np.hstack([np.eye(OBJECTS)[which], error / 4 * np.ones(32 - OBJECTS)])
    lines = [f"{index} {' '.join(map(str, row.ravel()))}" for index, row in zip(classes, rows)]
    return lines, [np.hstack([guesses, scores, extras.reshape(GUESSES, -1)]).T, *maps]


def generate(root, task, size=(128, 128), keypoint_shape=None, more=""):
    """A data set, and the ONNX file and the detector of a middling model for it."""
    rng, spec, outputs = np.random.default_rng(0), InputSpec("images", *size), []
    (root / "labels").mkdir()
    for index in range(PHOTOS):
        shape = save_photo(root / f"images/{index}.png", index)
        lines, answer = scene(rng, task, shape, spec, keypoint_shape)
        outputs.append(answer)
        if index != 5:  # a photo of nothing, on which all that is found is wrong
            (root / f"labels/{index}.txt").write_text("\n".join(lines))
    pose = {"kpt_shape": list(keypoint_shape)} if keypoint_shape else {}
    fields = {"train": "images", "val": "images", "names": NAMES, **pose}
    (root / "data.yaml").write_text("".join(f"{k}: {v}\n" for k, v in fields.items()) + more)
    tables = [np.array(table) for table in zip(*outputs)]
    file = table_model(root / "model.onnx", tables, size, task=task, **pose)
    return file, detector_of(file, Card(task, NAMES, spec, "anchor-free", keypoint_shape))


def detector_of(file, card):
    session = onnxruntime.InferenceSession(file)
    return Detector(lambda x: session.run(None, {"images": x}), card)


def assert_same(ours, theirs, tolerance=0.01):
    assert 10 < ours.map < 80
    figures = [ours.precision, ours.recall, ours.map50, ours.map]
    np.testing.assert_allclose(figures, 100 * np.array(theirs.mean_results()), atol=tolerance)
    assert [row.index for row in ours.classes] == list(theirs.ap_class_index)
    np.testing.assert_allclose([row.ap for row in ours.classes], 100 * theirs.ap, atol=tolerance)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("detect", {}),
        ("segment", {}),
        ("segment", {"size": (96, 160)}),
        ("obb", {}),
        ("pose", {"keypoint_shape": (17, 3)}),
        ("pose", {"keypoint_shape": (9, 2)}),
        ("pose", {"keypoint_shape": (3, 3), "more": "kpt_oks_sigmas: [0.05, 0.1, 0.2]"}),
    ],
)
def test_each_task_scores_as_in_ultralytics(tmp_path, task, options):
    file, detector = generate(tmp_path, task, **options)
    ours = evaluate(replace(detector, confidence=0.9, limit=2), tmp_path)
    theirs = ultralytics_val(file, task, tmp_path / "data.yaml")
    assert_same(ours.boxes, theirs.box)
    if task == "segment":
        assert_same(ours.masks, theirs.seg)
    if task == "pose":
        assert_same(ours.keypoints, theirs.pose)


def test_a_classifier_scores_as_in_ultralytics(tmp_path):
    rng = np.random.default_rng(1)
    for index in range(24):
        for split in ("train", "val"):
            save_photo(tmp_path / split / NAMES[index % 7 + 1] / f"{index}.png", index)
    scores = rng.dirichlet(np.ones(len(NAMES)), 24)
    file = table_model(tmp_path / "model.onnx", [scores], (32, 32), task="classify")
    card = Card("classify", NAMES, InputSpec("images", 32, 32, crop=1), "probabilities")
    ours = evaluate(detector_of(file, card), tmp_path)
    theirs = ultralytics_val(file, "classify", tmp_path)
    assert 0 < ours.top1 < ours.top5 < 100
    assert (ours.top1, ours.top5) == pytest.approx((100 * theirs.top1, 100 * theirs.top5))
    assert ours.as_dict()["top-5"] == ours.top5 and f"{ours.top1:.1f}" in str(ours)


def test_a_trained_detector_scores_as_in_ultralytics(tmp_path, asset):
    asset("yolo11n.pt"), asset("coco128_yolo")
    file = models.yolo_file(trained=True, size=(256, 256))
    photos = read_dataset(coco_yaml()).photos[:24]
    (tmp_path / "val.txt").write_text("\n".join(map(str, photos)))
    (data := tmp_path / "data.yaml").write_text("train: val.txt\nval: val.txt\nnc: 80")
    ours = evaluate(detector_of(file, InputSpec("images", 256, 256)), data)
    assert_same(ours.boxes, ultralytics_val(file, "detect", data).box, tolerance=0.3)


def test_the_record_as_json_and_as_a_table(tmp_path, capsys):
    _, detector = generate(tmp_path, "segment")
    result = evaluate(detector, read_dataset(tmp_path))
    assert capsys.readouterr() == ("", "")
    record = json.loads(json.dumps(result.as_dict(), allow_nan=False))
    assert (record["mAP50-95"], record["mAP50"]) == (result.boxes.map, result.boxes.map50)
    assert record["masks"]["mAP50-95"] == result.masks.map != result.boxes.map
    assert [row["name"] for row in record["classes"]] == NAMES[:3]
    last = str(result).splitlines()[-1].split()
    assert last[:3] == ["masks", str((PHOTOS - 1) * OBJECTS), f"{result.masks.map:.1f}"]
    assert "bee" in str(result) and "bee" not in repr(result)
    assert evaluate(detector, tmp_path, progress=True) == result
    assert f"/{PHOTOS}" in capsys.readouterr().err


@pytest.mark.parametrize("task", ["detect", "segment", "pose", "obb"])
def test_a_model_that_finds_nothing_scores_0(tmp_path, task):
    shape = (17, 3) if task == "pose" else None
    _, detector = generate(tmp_path, task, keypoint_shape=shape)
    blind = replace(detector, model=lambda x: [0 * output for output in detector.model(x)])
    for score in evaluate(blind, tmp_path).scores.values():
        assert (score.map, score.map50, score.precision, score.recall) == (0, 0, 0, 0)


def test_a_model_without_names_still_has_a_number_of_classes(tmp_path):
    _, detector = generate(tmp_path, "detect")
    unnamed = replace(detector, spec=replace(detector.card, names=()))
    assert evaluate(unnamed, tmp_path) == evaluate(detector, tmp_path)
    (tmp_path / "data.yaml").write_text("val: images")
    (tmp_path / "labels/0.txt").write_text("8 0.5 0.5 0.1 0.1")
    with pytest.raises(d2py.Error, match="class 8, but the model has only the classes 0 to 7"):
        evaluate(unnamed, tmp_path)


def test_keypoints_come_from_the_model_or_agree_with_it(tmp_path):
    _, detector = generate(tmp_path, "pose", keypoint_shape=(6, 2))
    expected = evaluate(detector, tmp_path)
    (tmp_path / "data.yaml").write_text("val: images")
    assert evaluate(detector, tmp_path) == expected
    (tmp_path / "data.yaml").write_text("val: images\nkpt_shape: [4, 3]")
    with pytest.raises(d2py.Error, match="4 keypoints, but the model finds 6"):
        evaluate(detector, tmp_path)
