"""The accuracy of trained models in bf16 and int8, on photos that calibration did not see.

python -m benchmarks.accuracy [--models yolo11n ...] [--quantizers d2py ...]
"""

import set_env

import argparse
import json
import sys
from importlib import metadata
from threading import Lock
from typing import Any

import numpy as np

import d2py
from benchmarks import peers, steps
from benchmarks.engines import has_bf16
from benchmarks.prepare import File, prepare_all, side_by_side
from benchmarks.report import RESULTS
from benchmarks.suites import SUITES
from benchmarks.worker import Process
from benchmarks.workloads import Yolo
from d2py.book.assets import imagenet_sample
from d2py.book.datasets import coco_yaml
from d2py.book.models import quiet
from d2py.utils.cores import default_threads
from d2py.utils.file import atomic_write
from d2py.vision import Detector, evaluate

Rows = dict[str, dict[str, Any]]
FILE = RESULTS / "accuracy.json"
MODELS: dict[str, Any] = {
    work.name: work
    for suite in ("book", "others", "transformers")
    for work in SUITES[suite].works
    if getattr(work, "trained", False)
}
#: The files are those that the races time.
QUANTIZERS = {
    "fp32": (steps.FP32, d2py.Model.load),
    "bf16": (steps.BF16, d2py.Model.load),
    "d2py": (steps.INT8, d2py.Model.load),
    "d2py-accelerator": (steps.ACCELERATOR, d2py.Model.load),
    "onnxruntime": (steps.QDQ, peers.onnxruntime_model),
    "nncf": (steps.NNCF, peers.openvino_model),
}


def measure(name: str, quantizers: list[str]) -> Rows:
    """One model's figures, in fp32 and from each quantizer.

    `score` is mAP50-95 or top-1, and `same` the share of fp32's answers, both from 0 to 100.
    """
    work, rows, answers = MODELS[name], {}, {}
    if not isinstance(work, Yolo):
        # Every fifth photo belongs to calibration.
        paths, labels = zip(*(pair for index, pair in enumerate(imagenet_sample()) if index % 5))
        inputs = list(map(work.spec.preprocess, paths))
    for quantizer in dict.fromkeys(["fp32", *quantizers]):
        step, load = QUANTIZERS[quantizer]
        with quiet():
            path = File.of(step, work).get()
        model, facts = load(path, default_threads()), path.with_suffix(".json")
        row = json.loads(facts.read_text()) if facts.exists() else {}
        if isinstance(work, Yolo):
            row["score"] = evaluate(Detector(model, work.spec), coco_yaml()).scores["boxes"].map
        else:
            answers[quantizer] = np.array([model(x)[0].argmax() for x in inputs])
            row["score"] = 100 * np.mean(answers[quantizer] == labels)
            row["same"] = 100 * np.mean(answers[quantizer] == answers["fp32"])
        if "d2py" not in step.tools:
            row["version"] = metadata.version(quantizer)
        rows[quantizer] = row
    return rows


def table(results: dict[str, Rows]) -> str:
    """The results as Markdown, for the book: d2py's precisions, and then each int8 quantizer."""
    lines = ["| Model | fp32 | bf16 | int8 |", "| --- | --: | --: | --: |"]
    for name, rows in results.items():
        scores = (f"{rows[q]['score']:.1f}" if q in rows else "" for q in ("fp32", "bf16", "d2py"))
        lines.append(f"| {name} | {' | '.join(scores)} |")
    lines += ["", "| Model, int8 quantizer | Score | Same answers | Work in int8 | Check |"]
    lines.append("| --- | --: | --: | --: | --- |")
    for name, rows in results.items():
        for quantizer in (q for q in QUANTIZERS if q in rows and q not in ("fp32", "bf16")):
            row = rows[quantizer]
            warns = ", warns" if row.get("warned") else ""
            cells = [
                f"{name}, {quantizer}",
                f"{row['score']:.1f}",
                f"{row['same']:.1f}%" if "same" in row else "",
                f"{row['int8_share']:.1%}" if "int8_share" in row else "",
                f"{row['snr']:.0f} dB{warns}" if "snr" in row else "",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main(arguments: list[str] | None = None) -> int:
    """Measures the chosen rows, and keeps the result file's others. Returns 1 if any failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    about = "default: all, but d2py-accelerator for the book's models only"
    parser.add_argument("--quantizers", nargs="+", choices=QUANTIZERS, help=about)
    options = parser.parse_args(arguments)
    wanted = {name: options.quantizers or _usual(name) for name in options.models}
    prepare_all(
        File.of(QUANTIZERS[quantizer][0], MODELS[name])
        for name, quantizers in wanted.items()
        for quantizer in ["fp32", *quantizers]
    )
    results, writing = json.loads(FILE.read_text()) if FILE.exists() else {}, Lock()

    def record(process: Process, name: str) -> None:
        rows = process.call(measure, name, wanted[name])
        with writing:
            print(table({name: rows}), flush=True)
            results.setdefault(name, {}).update(rows)
            ordered = dict(sorted(results.items()))
            for suffix, text in ((".json", json.dumps(ordered, indent=1)), (".md", table(ordered))):
                with atomic_write(FILE.with_suffix(suffix)) as draft:
                    draft.write_text(text.rstrip() + "\n")

    return int(not side_by_side(record, [list(wanted)]))


def _usual(name: str) -> list[str]:
    left_out = [] if MODELS[name] in SUITES["book"].works else ["d2py-accelerator"]
    if not has_bf16():  # it would be fp32 again
        left_out.append("bf16")
    return [quantizer for quantizer in QUANTIZERS if quantizer not in left_out]


if __name__ == "__main__":
    sys.exit(main())
