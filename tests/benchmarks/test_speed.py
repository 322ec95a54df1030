import set_env

import numpy as np
import onnx
import pytest

from benchmarks import page, prepare, race, worker
from benchmarks.__main__ import main
from benchmarks.peers import decoding_nodes
from benchmarks.report import FP32_MODELS, RESULTS, Report, Result, result_file
from benchmarks.workloads import OnnxFile
from tests.benchmarks.faulty import open_crashing, open_wrong

DETECTOR = """
<ir_version: 8, opset_import: ["": 17]>
detector (float[N, 4, 8, 8] x) => (float[N, 3, 8, 8] y)
<float[2, 4, 1, 1] w = {1, 2, 3, 4, -1, 0, 1, 0}, float[1, 2, 1, 1] bins = {0, 1}> {
    [learned] features = Conv(x, w)
    [softmax] chances = Softmax<axis = 1>(features)
    [mean] sides = Conv(chances, bins)
    [sigmoid] scores = Sigmoid(features)
    [join] y = Concat<axis = 1>(sides, scores)
}"""


@pytest.fixture
def onnx_file(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "CACHE", tmp_path / "cache")
    monkeypatch.setattr(set_env, "SCRATCH", tmp_path)
    onnx.save(onnx.parser.parse_model(DETECTOR), tmp_path / "my model.onnx")
    return tmp_path / "my model.onnx"


def test_own_file_from_the_command_line(onnx_file, capsys):
    options = [
        str(onnx_file),
        "--engines",
        "onnxruntime-fp32",
        "d2py-fp32",
        "--threads=1",
        "--rounds=2",
    ]
    assert main([*options, "--shape", "x=2,4,8,8"]) == 0
    report = Report.load(result_file(onnx_file.parent, "custom", False))
    assert [r.engine for r in report.results] == ["onnxruntime-fp32", "d2py-fp32"]
    assert all(r.calls > 1 and r.peak_mb > 1 and r.error < 1e-5 for r in report.results)
    assert report.comparisons()[0].row()["Ratio"] in capsys.readouterr().out


def test_wrong_and_crashing_engines_are_not_timed(onnx_file):
    openers = [open_wrong, open_crashing, worker.open_onnxruntime]
    engines = [race.Engine("engine", "fp32", prepare.ONNX, opener) for opener in openers]
    work = OnnxFile("mine", onnx_file, {"x": (1, 4, 8, 8)})
    wrong, crashed, right = race.race(work, engines, threads=1, rounds=1, target=None)
    assert "output is wrong" in wrong.failure and crashed.failure and not right.failure
    assert wrong.calls == crashed.calls == 0 < right.calls


def test_a_shape_needs_a_name(onnx_file, capsys):
    with pytest.raises(SystemExit):
        main([str(onnx_file), "--shape", "2,4,8,8"])
    assert "needs the input's name" in capsys.readouterr().err


def test_a_change_in_any_folder_of_d2py_makes_its_files_stale(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare.d2py, "__file__", str(tmp_path / "__init__.py"))
    (tmp_path / "new").mkdir()
    for step in (prepare.QUANTIZED, prepare.FP32, prepare.INT8, prepare.INT8_PIXELS):
        before = list(map(prepare._version.__wrapped__, step.tools))
        (tmp_path / "new" / "code.py").write_text(step.file)
        assert list(map(prepare._version.__wrapped__, step.tools)) != before


def test_open_axis_is_explained(onnx_file):
    with pytest.raises(ValueError, match="--shape x="):
        OnnxFile("mine", onnx_file).export(onnx_file.with_name("fixed.onnx"))


def test_decoding_ends_at_the_learned_layers():
    names = decoding_nodes(onnx.parser.parse_model(DETECTOR))
    assert sorted(names) == ["join", "mean", "sigmoid", "softmax"]


def test_boxes_do_not_drown_erased_scores():
    right = np.random.default_rng(0).random((1, 6, 50)) * [[640], [640], [640], [640], [1], [1]]
    erased = right * [[1], [1], [1], [1], [0], [0]]
    for precision in ("fp32", "int8"):
        assert race.tensor_error([erased], [right], precision) == 1
        assert race.tensor_error([right * 1.01], [right], precision) == pytest.approx(0.01)


def book_report():
    times = {"d2py-fp32": 8, "d2py-int8": 2, "peer-fp32": 12, "peer-bf16": 3, "peer-int8": 5}
    results = [
        Result(model, 1, engine, engine[-4:], ms, ms, ms)
        for model in FP32_MODELS
        for engine, ms in times.items()
    ]
    results.append(Result("yolo11n", 1, "broken-fp32", "fp32", failure="crashed"))
    setting = {"date": "", "rounds": 1, "cpu": "", "cores": 1, "versions": {}}
    return Report("book", setting, results)


def test_rivals_and_verdicts():
    report = book_report()
    next(r for r in report.results if (r.model, r.engine) == ("resnet18", "d2py-int8")).error = 0.9
    found = {item.work: (item.ratio, item.missed) for item in report.comparisons()}
    assert found["yolo11n, int8"] == (1.5, True)
    assert found["mobilenetv3, int8"] == (1.5, False)
    assert found["resnet18, int8"] == (1.5, True)
    assert found["fp32, geometric mean"] == (pytest.approx(1.5), False)
    report.suite = "others"
    assert {item.ratio for item in report.comparisons()} == {1.5, 2.5}


def test_page_lists_losses(tmp_path):
    report = book_report()
    report.results[0].median_ms = report.results[0].high_ms = 24
    report.save(result_file(tmp_path, "book", False))
    page.write(tmp_path)
    losses = (tmp_path / "speed.md").read_text().split("<!-- losses -->")[1].split("<!-- end")[0]
    assert "yolo11n, fp32" in losses and "0.50x" in losses and "resnet18" not in losses
    assert "peer-bf16" in (tmp_path / "speed.svg").read_text()


def test_page_matches_the_result_files():
    assert (RESULTS / "speed.md").read_text() == page.markdown(RESULTS)
