import set_env

import json
import multiprocessing
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from benchmarks import accuracy, page, peers, prepare, race, steps, worker
from benchmarks.__main__ import main
from benchmarks.engines import Engine, engines_for
from benchmarks.peers import decoding_nodes
from benchmarks.report import RESULTS, Report, Result, result_file
from benchmarks.suites import CORES, SUITES, WORKLOADS, Suite
from benchmarks.summary import summary
from benchmarks.worker import Found
from benchmarks.workloads import OnnxFile
from d2py import Error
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
    assert main([*options, "--shape", "x=2,4,8,8", "--suite", "first-result"]) == 0
    report = Report.load(result_file(onnx_file.parent, "first-result"))
    assert [r.engine for r in report.results] == ["onnxruntime-fp32", "d2py-fp32"]
    assert all(r.calls > 1 and r.peak_mb > 1 and r.error < 1e-5 for r in report.results)
    peer, ours = report.results
    assert peer.onnx_seconds == peer.start_seconds > 0
    assert ours.onnx_seconds > ours.start_seconds + ours.import_seconds > ours.start_seconds
    assert "ONNX to result, fp32" in capsys.readouterr().out


def test_wrong_and_crashing_engines_are_not_timed(onnx_file):
    openers = [open_wrong, open_crashing, peers.onnxruntime_model]
    engines = [Engine("engine", "fp32", steps.ONNX, opener) for opener in openers]
    work = OnnxFile("mine", onnx_file, {"x": (1, 4, 8, 8)})
    wrong, crashed, right = race.race(work, engines, Suite([work], rounds=1), threads=1)
    assert "output is wrong" in wrong.failure and crashed.failure and not right.failure
    assert wrong.calls == crashed.calls == 0 < right.calls


def test_a_shape_needs_a_name(onnx_file, capsys):
    with pytest.raises(SystemExit):
        main([str(onnx_file), "--shape", "2,4,8,8"])
    assert "needs the input's name" in capsys.readouterr().err


@pytest.mark.skipif(CORES < 2 or not hasattr(os, "sched_getaffinity"), reason="needs Linux cores")
def test_the_busy_process_holds_its_core_and_ends():
    core, before = max(os.sched_getaffinity(0)), set(multiprocessing.active_children())
    with pytest.raises(KeyError), worker.busy_core(core):
        (busy,) = set(multiprocessing.active_children()) - before
        assert os.sched_getaffinity(busy.pid) == {core}
        assert "State:\tR" in Path(f"/proc/{busy.pid}/status").read_text()
        raise KeyError
    assert not busy.is_alive()


def test_a_change_in_d2py_makes_its_files_stale_and_no_others(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare.d2py, "__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setattr(prepare, "_version", prepare._version.__wrapped__)
    ours, theirs = [steps.FP32, steps.BF16, steps.INT8, steps.COMPILED], [steps.ONNX, steps.NNCF]
    files = [prepare.File.of(step, WORKLOADS["yolo11n"]) for step in ours + theirs]
    before = [file.path for file in files]
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / "code.py").write_text("change")
    assert [file.step for file, path in zip(files, before) if file.path != path] == ours


def test_slow_starters_race_where_they_may_win_or_are_asked_for():
    def names(model, asked=()):
        return {e.name for e in engines_for(WORKLOADS[model], SUITES["book"], CORES, asked)}

    assert {"pytorch-fp32", "tvm-stock"} <= names("yolo11n")
    assert {"pytorch-fp32", "onnxruntime-int8-dynamic"} <= names("vit-tiny")
    assert not {"pytorch-fp32", "tvm-stock", "onnxruntime-int8-dynamic"} & names("resnet18")
    assert names("resnet18", ["pytorch"]) == {"pytorch-fp32"}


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


def test_missed_frames_boxes_and_masks_are_noticed():
    mask = np.zeros((1, 40, 80), bool)
    mask[:, 8:24, 16:48] = True
    right = Found((40, 80), np.array([[16.0, 8, 48, 24]]), np.array([0.9]), np.array([3]), mask)

    def error(**changes):
        return race.found_error([worker.kept(right._replace(**changes))], [worker.kept(right)])

    assert error() == 0
    assert error(masks=np.pad(mask[:, ::2, ::2], [(0, 0), (10, 10), (0, 0)])) == 0  # letterboxed
    assert error(classes=np.array([4])) == 1
    assert error(boxes=np.array([[16.0, 8, 32, 24]])) == 0.5
    assert error(masks=~mask) > 0.9
    with pytest.raises(Error, match="no masks"):
        error(masks=None)
    with pytest.raises(Error, match="1 of 2 frames"):
        race.found_error([right], [right, right])


def report_of(suite="book", **changes):
    """d2py is twice as good as the peer in everything, but for `changes` to our fp32 on "b"."""
    figures = ["ms", "peak_mb", "start_seconds", "onnx_seconds", "shape_seconds"]
    results = [
        Result(
            model, 2, f"{engine}-{precision}", precision, **dict.fromkeys(figures, value * scale)
        )
        for model in "ba"
        for engine, scale in (("d2py", 1), ("openvino", 2))
        for precision, value in (("fp32", 6), ("bf16", 4), ("int8", 2))
    ]
    vars(results[0]).update(changes)
    results.append(Result("a", 2, "broken-fp32", "fp32", failure="crashed"))
    return Report(
        suite, {"date": "", "rounds": 1, "cpu": "Z80", "cores": 2, "versions": {}}, results
    )


def part(name, report, folder):
    report.save(result_file(folder, report.suite))
    text = page.markdown(folder).replace("\N{NO-BREAK SPACE}", " ")
    return text.split(f"<!-- {name} -->")[1].split("<!-- end")[0]


@pytest.mark.parametrize(
    ("suite", "changes", "choices"),
    [
        ("book", {}, []),
        ("book", {"ms": 9}, ["Speed with default settings"]),
        ("others", {"ms": 13}, ["Speed at each precision", "Speed with default settings"]),
        ("book", {"peak_mb": 13}, ["Peak memory"]),
        ("transformers", {"start_seconds": 13}, ["First result from a saved file"]),
        ("first-result", {"onnx_seconds": 13}, ["First result from an ONNX file"]),
        ("shapes", {"shape_seconds": 13}, ["A new shape"]),
        ("busy", {"ms": 13}, ["A busy core"]),
        ("book", {"failure": "crashed"}, ["Failed"]),
        ("book", {"error": 0.5}, ["Inexact"]),
    ],
)
def test_every_loss_is_listed(tmp_path, suite, changes, choices):
    losses = part("losses", report_of(suite, **changes), tmp_path)
    assert losses.split("**")[1::2] == choices


def test_advice_follows_the_results(tmp_path):
    advice = part("advice", report_of(peak_mb=96), tmp_path)
    assert "Z80" in advice and "no sample photos: **`d2py` in bf16**, by 2.0×" in advice
    assert "Little memory, in fp32: **OpenVINO**, by 2.0× (0.50× to 8.0×)" in advice
    page.write(tmp_path)
    assert "bf16" in (tmp_path / "speed.svg").read_text()


def test_summary_has_the_mean_and_the_lowest():
    (line,) = [line for line in summary([report_of(ms=24)]).splitlines() if "speed, fp32" in line]
    assert line.split()[3:6] == ["1.00x", "0.50x", "b,"]


def test_pages_match_the_result_files():
    assert (RESULTS / "speed.md").read_text() == page.markdown(RESULTS)
    recorded = json.loads(accuracy.FILE.read_text())
    assert accuracy.FILE.with_suffix(".md").read_text() == accuracy.table(recorded)
