"""The accuracy of each quantizer's int8 model, on photos that calibration did not see.

python -m benchmarks.accuracy [--models yolo11n ...] [--quantizers d2py ...]
"""

import set_env

import argparse
import json
import warnings
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import d2py
from benchmarks import peers
from benchmarks.workloads import SUITES, Samples, Yolo
from d2py import quant
from d2py.book import models
from d2py.book.assets import imagenet_sample
from d2py.book.datasets import coco_yaml
from d2py.data import InputSpec
from d2py.utils.file import atomic_write
from d2py.vision import Detector, evaluate

RESULTS = Path(__file__).parent / "results" / "accuracy.json"
MODELS = {work.name: work for work in SUITES["book"] if getattr(work, "trained", False)}
Made = tuple[peers.Network, dict[str, Any]]  # a model, and what its maker says of it


def fp32(source: Path, _: Samples) -> Made:
    return d2py.build(d2py.load(source)), {}


def ours(source: Path, samples: Samples, **options: Any) -> Made:
    with warnings.catch_warnings(record=True, action="always") as caught:
        qmod = d2py.quantize(d2py.load(source), samples, **options)
    report = quant.report(qmod)
    warned = any(warning.category is quant.QuantizationWarning for warning in caught)
    facts = {"int8_share": report.int8_share, "snr": report.output_snr, "warned": warned}
    return d2py.build(qmod), facts


def onnxruntime(source: Path, samples: Samples) -> Made:
    with models.quiet():
        peers.quantize_with_onnxruntime(source, path := source.with_name("int8.onnx"), samples)
    return peers.onnxruntime_model(path), {}


def nncf(source: Path, samples: Samples) -> Made:
    with models.quiet():
        peers.quantize_with_nncf(source, path := source.with_name("int8.xml"), samples)
    return peers.openvino_model(path), {}


QUANTIZERS: dict[str, Callable[[Path, Samples], Made]] = {
    "fp32": fp32,
    "d2py": ours,
    "d2py-accelerator": partial(ours, preset="accelerator"),
    "onnxruntime": onnxruntime,
    "nncf": nncf,
}


def measure(name: str, quantizers: list[str]) -> dict[str, dict[str, Any]]:
    """One model's figures, in fp32 and from each quantizer.

    `score` is mAP50-95 or top-1, and `same` the share of fp32's answers, both from 0 to 100.
    """
    work, rows, answers = MODELS[name], {}, {}
    with TemporaryDirectory(dir=set_env.SCRATCH) as folder:
        with models.quiet():
            work.export(source := Path(folder, "model.onnx"))
        for quantizer in dict.fromkeys(["fp32", *quantizers]):
            model, row = QUANTIZERS[quantizer](source, work.samples(source))
            if isinstance(work, Yolo):
                row["score"] = evaluate(Detector(model, work.spec), coco_yaml()).scores["boxes"].map
            else:
                # Every fifth photo belongs to calibration.
                labelled = imagenet_sample()
                paths, labels = zip(*(pair for index, pair in enumerate(labelled) if index % 5))
                inputs = map(InputSpec.imagenet().preprocess, paths)
                answers[quantizer] = np.array([model(x)[0].argmax() for x in inputs])
                row["score"] = 100 * np.mean(answers[quantizer] == labels)
                row["same"] = 100 * np.mean(answers[quantizer] == answers["fp32"])
            rows[quantizer] = row
    return rows


def table(results: dict[str, dict[str, dict[str, Any]]]) -> str:
    """The results as Markdown, for the book."""
    lines = [
        "| Model | Quantizer | mAP50-95 or top-1 | Same answers | Multiply-adds in int8 | Check |",
        "| --- | --- | --: | --: | --: | --- |",
    ]
    for name, rows in results.items():
        for quantizer in (known for known in QUANTIZERS if known in rows):
            row = rows[quantizer]
            warns = ", warns" if row.get("warned") else ""
            cells = [
                name,
                quantizer,
                f"{row['score']:.1f}",
                f"{row['same']:.1f}%" if "same" in row else "",
                f"{row['int8_share']:.1%}" if "int8_share" in row else "",
                f"{row['snr']:.0f} dB{warns}" if "snr" in row else "",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    """Measures the chosen rows, and keeps the result file's others."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--quantizers", nargs="+", choices=QUANTIZERS, default=list(QUANTIZERS))
    arguments = parser.parse_args()
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in arguments.models:
        rows = measure(name, arguments.quantizers)
        for peer in rows.keys() & {"onnxruntime", "nncf"}:
            rows[peer]["version"] = metadata.version(peer)
        results.setdefault(name, {}).update(rows)
        print(table({name: rows}), flush=True)
        for suffix, text in ((".json", json.dumps(results, indent=1)), (".md", table(results))):
            with atomic_write(RESULTS.with_suffix(suffix)) as draft:
                draft.write_text(text.rstrip() + "\n")


if __name__ == "__main__":
    main()
