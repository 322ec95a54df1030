"""The card on its way from a source's metadata to a saved file, and Detector on that file."""

import io
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image

import d2py
from d2py.data import Card, InputSpec
from d2py.graph import card_of, describe, fold_input, layers
from d2py.vision import Detector

NAMES = ('cat\'s "toy"', "狗")
METADATA = {"author": "Ultralytics", "task": "detect", "names": str(dict(enumerate(NAMES)))}
CARD = Card("detect", NAMES, InputSpec("images", 32, 64), "anchor-free")


def source(shape=(1, 3, 32, 64), **metadata):
    """One proposal for each 32 x 32 cell. The red in it scores class 0, and the blue class 1."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        colours (float{list(shape)} images) => (float[{shape[0]}, 6, ?] output0)
        <int64[3] table = {{0, 6, -1}}, float[6] bias = {{20, 16, 10, 8, 0, 0}},
         float[6, 3, 1, 1] weight = {{0,0,0, 0,0,0, 0,0,0, 0,0,0, 0.9,0,0, 0,0,0.9}}> {{
            [pool] pooled = AveragePool <kernel_shape = [32, 32], strides = [32, 32]> (images)
            [conv] cells = Conv (pooled, weight, bias)
            output0 = Reshape (cells, table)
        }}""")
    onnx.helper.set_model_props(model, METADATA | metadata)
    return model


def plain(colour, height=32, width=64):
    return np.full((height, width, 3), colour, np.uint8)


def test_the_card_survives_every_step(tmp_path):
    mod = d2py.load(source())
    photos = list(np.random.default_rng(0).integers(256, size=(2, 32, 64, 3), dtype=np.uint8))
    quantized = d2py.quantize(mod, CARD.spec.batches(photos))
    folded = fold_input(quantized)
    steps = [mod, d2py.optimize(mod), quantized, folded, d2py.partition(quantized, "vta_special")]
    steps += [d2py.load(d2py.to_onnx(step, tmp_path / "again.onnx")) for step in (mod, folded)]
    assert [card_of(step) for step in steps] == [CARD] * 7
    assert card_of(d2py.extract(mod, next(iter(layers(mod))))) == Card(spec=CARD.spec)
    assert card_of(d2py.load(source((1, 3, 64, 64)))).spec.height == 64


@pytest.mark.parametrize(
    "odd",
    [
        {"author": "someone else"},
        {"task": "depth"},
        {"task": "pose"},
        {"task": "segment"},
        {"names": "{0: 'one class too few'}"},
        {"names": "{0: 'a', 1000000000000: 'b'}"},
        {"names": "dict(a=1, b=2)"},
        {"names": "[" * 100_000},
        {"channels": "1"},
        {"d2py": "{not JSON"},
        {"d2py": '{"spec": {"mode": 3}}', "author": ""},
    ],
)
def test_odd_metadata_is_left_out(odd):
    assert card_of(d2py.load(source(**odd))) == Card()


def test_describe():
    mod = d2py.load(source())
    spec = InputSpec(mode="BGR", mean=np.float32([1, 2, 3]), stretch=True)
    changed = card_of(describe(mod, names={1: "b", 0: "a"}, spec=spec))
    assert changed == replace(CARD, names=["a", "b"], spec=replace(spec, height=32, width=64))
    assert card_of(mod) == CARD
    assert card_of(describe(mod, task="obb", names=["a"])) == Card("obb", ["a"], CARD.spec)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"names": ["a", "b", "c"]}, "3 class names"),
        ({"names": "ab"}, "names is a list"),
        ({"task": "detection"}, "task is one of"),
        ({"task": "pose"}, "keypoint_shape"),
        ({"task": "segment"}, "prototypes"),
        ({"layout": "nms-free"}, "does not fit"),
        ({"spec": InputSpec(mode="L")}, "mode"),
    ],
)
def test_describe_refuses_what_cannot_be_true(options, cause):
    with pytest.raises(d2py.Error, match=cause):
        describe(d2py.load(source()), **options)


@pytest.mark.parametrize("folded", [False, True])
def test_a_saved_file_with_several_shapes_needs_nothing_else(folded, tmp_path, monkeypatch):
    shapes = [(1, 3, 64, 64), (1, 3, 32, 64), (4, 3, 32, 64), (2, 3, 64, 32)]
    mods = [d2py.load(source(shape)) for shape in shapes]
    d2py.build([fold_input(mod) if folded else mod for mod in mods]).save(tmp_path / "best.so")
    detector = Detector.load(tmp_path / "best.so", confidence=0.5)
    assert detector.names == NAMES

    calls, call = [], d2py.Model.__call__

    def recorded(model, x):
        calls.append(x.transpose(0, 3, 1, 2).shape if folded else x.shape)
        return call(model, x)

    monkeypatch.setattr(d2py.Model, "__call__", recorded)
    reds = [plain((200 + 10 * index, 0, 0), 64, 128) for index in range(5)]
    tall, square = plain((0, 0, 255), 64, 32), plain((0, 0, 255), 64, 64)
    *found, in_tall, in_square = detector([*reds, tall, square])
    assert calls == [shapes[2], shapes[1], shapes[3], shapes[0]]
    expected = [0.9 * red[0, 0, 0] / 255 for red in reds]
    np.testing.assert_allclose([each.scores[0] for each in found], expected, 1e-4)
    assert found[0].boxes.tolist() == [[30, 24, 50, 40]] and found[0].classes.tolist() == [0]
    assert in_tall.boxes.tolist() == in_square.boxes.tolist() == [[15, 12, 25, 20]]
    assert detector([]) == []
    assert [detector.spec_for((rows, 640)).height for rows in (322, 340)] == [32, 64]
    streamed = [each.scores[0] for _, each in detector.stream(reds)]
    np.testing.assert_allclose(streamed, expected, 1e-4)

    path = tmp_path / "blue.png"
    Image.fromarray(square).save(path)
    with path.open("rb") as file:
        forms = [path, str(path), path.read_bytes(), file, io.BytesIO(path.read_bytes())]
        assert [detector(form).classes.tolist() for form in forms] == [[1]] * 5
    swapped = Detector(detector.model, InputSpec(height=64, width=64, mode="BGR"))
    assert swapped(path).classes.tolist() == [0] and swapped.names == NAMES
    with pytest.raises(d2py.Error, match="built for"):
        Detector(detector.model, InputSpec())


def test_a_file_without_a_card_says_what_to_do(tmp_path):
    d2py.build(d2py.load(source(author=""))).save(tmp_path / "bare.so")
    with pytest.raises(d2py.Error, match=r"bare\.so.*spec=InputSpec.*describe"):
        Detector.load(tmp_path / "bare.so")
    detector = Detector.load(tmp_path / "bare.so", spec=CARD.spec, layout="anchor-free")
    assert detector(plain((255, 0, 0))).classes.tolist() == [0]


@pytest.mark.parametrize(
    ("layout", "rows"),
    [
        ("detr", [[0.5, 0.25, 0.25, 0.5, 0.9, 1]]),
        ("detr-scores", [[0.5, 0.25, 0.25, 0.5, 0.3, 0.9]]),
        ("objectness", [[32, 8, 16, 16, 1, 0.3, 0.9]]),
        ("nms-free", [[0, 0, 9, 9, 0.1, 0], [24, 0, 40, 16, 0.9, 1]]),  # unsorted, so in doubt
    ],
)
def test_a_stated_layout_is_not_guessed(layout, rows):
    found = Detector(lambda x: [np.float32([rows])], replace(CARD, layout=layout))(plain(0))
    assert found.boxes.tolist() == [[24, 0, 40, 16]] and found.classes.tolist() == [1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([0.5, 0.25, 0.25, 0.5, 0.9, 1], "shares"),
        ([24, 0, 40, 16, 7, 1], "sigmoid"),
        ([24, 0, np.nan, 16, 0.9, 1], "NaN"),
    ],
)
def test_a_stated_layout_does_not_hide_the_impossible(row, cause):
    with pytest.raises(d2py.Error, match=cause):
        Detector(lambda x: [np.float32([[row]])], replace(CARD, layout="nms-free"))(plain(0))


def test_batches_of_several_photos():
    batches = CARD.spec.batches([plain(51 * index) for index in range(6)], batch=4)
    levels = [(batch["images"][:, 0, 0, 0] * 5).round().tolist() for batch in batches]
    assert levels == [[0, 1, 2, 3], [4, 5, 0, 1]]
    with pytest.raises(d2py.Error, match="batch"):
        CARD.spec.batches([plain(0)], batch=0)


def test_running_and_scoring_need_no_compiler_or_framework():
    heavy = {"tvm", "onnx", "torch", "scipy"}
    program = f"import sys, d2py.vision; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
