import os
import re
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import d2py
from d2py import taps
from d2py.cli import main
from d2py.data import InputSpec
from d2py.frontend import run_onnx
from d2py.runtime.host import host_cpu
from tests.frontend.models import graph_model, normal

PHOTOS = "--calibrate photos --mean 120,110,100 --std 60 50 40"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, asset):
    """The working folder, with `net.onnx`, whose batch size is open, and some photos."""
    asset("g++")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[N, 3, 12, 16] image) => (float[N, 8, 10, 14] features) {
            sums = Conv(image, w)
            features = Relu(sums)
        }""")
    weights = rng.standard_normal((8, 3, 3, 3), "float32")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, "net.onnx")
    os.mkdir("photos")
    for index in range(5):
        Image.fromarray(rng.integers(0, 256, (12, 16, 3), "uint8")).save(f"photos/{index}.PNG")


def run(line):
    return main(["compile", *shlex.split(line)])


def test_it_writes_a_model_and_reports_how_close_and_how_fast(capfd):
    assert run("net.onnx -o out/net.so --shape image=2,3,12,16 --threads 1") == 0
    out, err = capfd.readouterr()
    assert float(re.search(r"features: signal to noise (\S+) dB", out)[1]) > 100
    assert "ms a call" in out and "Building" in err
    x = np.random.default_rng(1).standard_normal((2, 3, 12, 16), "float32")
    expected = run_onnx(onnx.load("net.onnx"), {"image": x})
    np.testing.assert_allclose(d2py.Model.load("out/net.so")(image=x), expected, atol=1e-5)


def test_int8_is_calibrated_with_the_given_preprocessing():
    assert run(f"net.onnx -o net.so --shape 2x3x12x16 --int8 {PHOTOS} --bgr") == 0
    spec = InputSpec("image", 12, 16, "BGR", (120, 110, 100), (60, 50, 40))
    x = np.concatenate([spec.preprocess(f"photos/{index}.PNG") for index in range(2)])
    model, (expected,) = d2py.Model.load("net.so"), run_onnx(onnx.load("net.onnx"), {"image": x})
    assert any(kernel.rsplit("_", 1)[0].endswith("int8") for _, kernel in model.kernels)
    assert np.abs(model(x)[0] - expected).max() < 0.03 * expected.max()


@pytest.mark.skipif(host_cpu().architecture == "aarch64", reason="needs a CPU that is not Arm")
def test_for_another_cpu_it_claims_no_time(asset, capfd):
    asset("aarch64-linux-gnu-g++")
    assert run("net.onnx -o net.so --shape 1,3,12,16 --target neon") == 0
    out = capfd.readouterr().out
    assert "signal to noise" in out and "ms a call" not in out
    with pytest.raises(d2py.Error, match="lacks aarch64"):
        d2py.Model.load("net.so")


def test_a_wrong_result_fails_and_keeps_the_old_file(tmp_path, monkeypatch, capfd):
    (tmp_path / "net.so").write_text("old")
    monkeypatch.setattr(taps, "run_onnx", lambda *given: [1.01 * run_onnx(*given)[0]])
    assert run("net.onnx -o net.so --shape 1,3,12,16") == 1
    assert "'features' is too far from the source's: 40.1 dB" in capfd.readouterr().err
    assert (tmp_path / "net.so").read_text() == "old"


HEADS = {
    "faint scores": "y = Sigmoid(logits)",
    "boxes and scores": "scores = Sigmoid(logits)  y = Concat<axis=1>(boxes, scores)",
    "class map": "y = ArgMax<axis=1>(logits)",
    "best rows": """
        scores = Sigmoid(logits)
        best, rows = TopK<axis=3>(scores, k)
        kept = GatherElements<axis=3>(boxes, rows)
        y = Concat<axis=1>(kept, best)""",
}


def save_detector(head, bias=-13, gain=1e-5):
    """Its boxes are large, and its scores faint and so close together that rounding ranks them."""
    rng = np.random.default_rng(0)
    weights = {
        "w": 100 * rng.random((4, 3, 3, 3), "float32"),
        "v": gain * rng.standard_normal((4, 3, 3, 3), "float32"),
        "b": np.full(4, bias, "float32"),
        "k": np.int64([5]),
    }
    text = f"boxes = Conv(x, w)  logits = Conv(x, v, b)  {HEADS[head]}"
    onnx.save(graph_model(text, {"x": normal(1, 3, 40, 40)}, weights), "detector.onnx")


@pytest.mark.parametrize("head", HEADS)
def test_a_right_build_passes_though_its_scores_are_faint_or_tied(head):
    save_detector(head)
    assert run("detector.onnx -o net.so") == 0


@pytest.mark.parametrize("flags", ["", f"--int8 {PHOTOS}"])
@pytest.mark.parametrize("head", HEADS)
def test_wrong_scores_fail_whatever_follows_them(head, flags, monkeypatch, capfd):
    save_detector(head, bias=-200, gain=0.1)
    wrong = d2py.load("detector.onnx")
    save_detector(head, bias=-6, gain=0.1)
    assert run(f"detector.onnx -o right.so {flags}") == 0
    monkeypatch.setattr(d2py, "load", lambda _: wrong)
    assert run(f"detector.onnx -o net.so {flags}") == 1
    assert "too far from the source's" in capfd.readouterr().err and not os.path.exists("net.so")


def test_a_wrong_choice_fails(monkeypatch):
    save_detector("class map", gain=1)
    source = onnx.load("detector.onnx")
    source.graph.node[-1].op_type = "ArgMin"
    wrong = d2py.load(source)
    monkeypatch.setattr(d2py, "load", lambda _: wrong)
    assert run("detector.onnx -o net.so") == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("net.onnx", "required: -o"),
        ("absent.onnx -o x.so --shape 1,3", "Cannot read absent.onnx"),
        ("photos/0.PNG -o x.so --shape 1,3", "is not an ONNX"),
        ("net.onnx -o x.so", "--shape NAME="),
        ("net.onnx -o x.so --shape image=1,three", "is not like"),
        ("net.onnx -o x.so --shape photo=1,3,12,16", "no input 'photo'"),
        ("net.onnx -o x.so --target abacus", "'abacus' is unknown"),
        ("net.onnx -o x.so --threads 0", "threads is 0"),
        ("net.onnx -o ./net.onnx", "the model itself"),
        ("net.onnx --output=~/net.onnx", "the model itself"),
        ("net.onnx -o photos", "is a folder"),
        ("net.onnx -o net.onnx/x.so", "Cannot make the folder"),
        ("net.onnx -o x.so --shape 1,3,12,16 --int8", "--mean and --std"),
        ("net.onnx -o x.so --shape 1,3,12,16 --calibrate photos --std 255", "--mean and --std"),
        ("net.onnx -o x.so --int8 --bf16", "not allowed with"),
        ("net.onnx -o x.so --data absent.yaml", "absent.yaml does not exist"),
        ("net.onnx -o x.so --target avx2 --target neon", "one architecture"),
        ("net.onnx -o x.so --shape 1,3,12,16 --task detect", "under `description`"),
        ("net.onnx -o x.so --int8 --calibrate . --mean 0 --std 255", "holds no photo"),
        (f"net.onnx -o x.so --int8 {PHOTOS} --count 0", "--count"),
        (f"net.onnx -o x.so --shape 1,3,12,16 {PHOTOS} --std 0.2", "pixel units"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(capfd, line, message):
    assert run(line) == 1
    out, err = capfd.readouterr()
    *progress, last = err.splitlines()
    assert last.startswith("d2py: error: ") and message in last
    assert not out and all(step.startswith("Importing") for step in progress)
    assert sorted(os.listdir()) == ["net.onnx", "photos"]


def test_the_module_is_a_command():
    done = subprocess.run([sys.executable, "-m", "d2py.cli"], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("d2py: error: ")
