"""compile, val and predict in a row, on a detector that finds the bright square in a photo."""

import io
import json
import shlex
from contextlib import redirect_stdout
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

import d2py
from d2py.cli import main
from d2py.vision import Detector

CELL = 16
# Each cell of the image proposes its own box, and scores it by how red and how green it is.
DETECTOR = """
    <ir_version: 8, opset_import: ["": 17]>
    net (float[N, 3, H, 64] images) => (float[N, 6, M] output0) {
        logits = Conv<strides=[16, 16]>(images, w, b)
        scores = Sigmoid(logits)
        shape = Shape(scores)
        rows = Slice(shape, two, three)
        grid = Slice(cells, zero, rows, two)
        first = Slice(scores, zero, one, one)
        nothing = Mul(first, none)
        boxes = Add(grid, nothing)
        both = Concat<axis=1>(boxes, scores)
        output0 = Reshape(both, flat)
    }"""


def photo(row, column, colour, height=64):
    pixels = np.full((height, 64, 3), 20, "uint8")
    pixels[row * CELL : (row + 1) * CELL, column * CELL : (column + 1) * CELL, colour] = 250
    return pixels


def save_detector(path, described=True):
    y, x = np.indices((4, 4)) * CELL + CELL / 2
    w = np.zeros((2, 3, CELL, CELL), "float32")
    w[0, 0] = w[1, 1] = 10 / CELL**2
    constants = {"w": w, "b": np.float32([-6, -6]), "none": np.float32(0)}
    constants["cells"] = np.float32([[x, y, 0 * x + CELL, 0 * y + CELL]])
    constants["flat"] = np.int64([0, 6, -1])
    constants |= {name: np.int64([n]) for n, name in enumerate(["zero", "one", "two", "three"])}
    model = onnx.parser.parse_model(DETECTOR)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in constants.items())
    entries = {"author": "Ultralytics", "task": "detect", "imgsz": "[64, 64]"}
    if described:
        onnx.helper.set_model_props(model, entries | {"names": "{0: 'red', 1: 'green'}"})
    onnx.save(model, path)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, asset):
    asset("g++")
    monkeypatch.chdir(tmp_path)
    save_detector("best.onnx")
    for split in ("train", "val"):
        for kind in ("images", "labels"):
            Path(kind, split).mkdir(parents=True)
        for index in range(8):
            row, column, colour = index % 4, index // 2, index % 2
            Image.fromarray(photo(row, column, colour)).save(f"images/{split}/{index}.png")
            wrong = split == "val" and index == 7  # so that the score is not simply 100
            label = f"{colour} {(column + 0.5) / 4} {(0.5 if wrong else row + 0.5) / 4} .25 .25"
            Path(f"labels/{split}/{index}.txt").write_text(label)
    Path("data.yaml").write_text("train: images/train\nval: images/val\nnames: [red, green]\n")


def run(line, capfd, status=0):
    assert main(shlex.split(line)) == status, capfd.readouterr().err
    return capfd.readouterr()


@pytest.mark.parametrize("flags", ["--int8", "--bf16 --pixels --target generic --target generic"])
def test_three_commands_need_nothing_but_the_export_and_the_data(flags, capfd):
    report = run(f"compile best.onnx -o best.so {flags} --data data.yaml", capfd).out
    in_float, compiled = map(float, report.split("mAP50-95")[1].split()[:2])
    scores = json.loads(run("val best.so --data data.yaml --json", capfd).out)
    assert 70 < scores["mAP50-95"] < 95 and round(scores["mAP50-95"], 1) == compiled == in_float
    assert "green" in run("val best.so --data data.yaml", capfd).out
    if "--pixels" in flags:
        assert "built into it" in run("val best.so --data data.yaml --std 9", capfd, 1).err

    clip = cv2.VideoWriter("clip.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 10, (64, 64))
    for column in range(3):
        clip.write(photo(1, column, 0)[..., ::-1].copy())
    clip.release()
    lines = run("predict best.so images/val clip.mp4 --json -o out", capfd).out.splitlines()
    found = [json.loads(line)["detections"] for line in lines]
    assert [row["name"] for (row,) in found] == ["red", "green"] * 4 + ["red"] * 3
    assert [row["box"] for (row,) in found[8:]] == [[x, 16, x + 16, 32] for x in (0, 16, 32)]
    assert len(list(Path("out").iterdir())) == 9
    summary = run("predict best.so images/val/1.png clip.mp4", capfd).out
    assert summary == "images/val/1.png: 1 green\nclip.mp4: 3 red, over 3 frames\n"


def test_several_shapes_and_targets_are_all_checked_even_without_a_train_split(capfd):
    Path("data.yaml").write_text("val: images/val\n")
    best = d2py.cpu.instruction_set().name
    shapes = "--shape 1,3,64,64 --shape images=1,3,32,64 --shape 4,3,64,64 --shape 1,3,64,64"
    line = f"compile best.onnx -o best.so --int8 {shapes} --target generic --target {best}"
    report, said = run(f"{line} --data data.yaml", capfd)
    assert report.count("signal to noise") == 6
    assert "warning: Calibrating on the photos that are scored" in said
    detector = Detector.load("best.so")
    assert detector.spec_for((32, 64)).height == 32 and detector.model.target == best
    found = detector([photo(1, 2, 1, height=32)] + [photo(3, 0, 0)] * 4)
    assert [each.boxes.tolist() for each in found] == [[[32, 16, 48, 32]]] + [[[0, 48, 16, 64]]] * 4


def test_options_describe_a_model_that_does_not_describe_itself(capfd):
    save_detector("plain.onnx", described=False)
    Path("names.txt").write_bytes(b"\xef\xbb\xbfr\xc3\xb6d\r\n\r\ngreen\x1b[2J\r\n")
    start, image = "compile plain.onnx --shape 1,3,64,64 -o", "images/val/0.png"
    run(f"{start} bare.so", capfd)
    assert "--mean and --std" in run(f"predict bare.so {image}", capfd, 1).err
    stated = "--mean 0 --std 255 --task detect --layout anchor-free"
    assert "1 röd" in run(f"predict bare.so {image} {stated} --names names.txt", capfd).out
    run(f"{start} named.so {stated} --names names.txt --int8", capfd)
    assert "1 röd" in run(f"predict named.so {image}", capfd).out
    assert "1 green\\x1b[2J" in run("predict named.so images/val/1.png", capfd).out
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as terminal:
        run(f"predict named.so {image}", capfd)
    assert b"1 r\\xf6d" in terminal.buffer.getvalue()
    assert "nothing" in run(f"predict named.so {image} --bgr", capfd).out
    run(f"{start} from-yaml.so {stated} --data data.yaml", capfd)
    assert Detector.load("from-yaml.so").names == ("red", "green")

    Path("one.txt").write_text("red")
    Path("none.txt").touch()
    bare = f"predict bare.so {image} --mean 0 --std 255"
    assert run(f"{bare} --names data.yaml", capfd).out == f"{image}: 1 red\n"
    for line, cause in {
        f"{bare} --names one.txt": "1 class names",
        f"{bare} --names none.txt": "holds no class names",
        f"{bare} --task pose": "--keypoints 17 3",
        f"{bare} --confidence 25": "--confidence: '25' is not a number from 0 to 1",
        f"predict named.so {image} --task classify": "does not fit task='classify'",
        "val best.onnx --data data.yaml": "not compiled yet",
    }.items():
        assert cause in run(line, capfd, 1).err


def test_wrong_labels_are_found_before_the_build(capfd):
    Path("labels/val/0.txt").write_text("2 .5 .5 .1 .1")
    said = run("compile best.onnx -o best.so --int8 --data data.yaml", capfd, 1).err
    assert "has class 2" in said and "Quantizing" not in said and not Path("best.so").exists()
