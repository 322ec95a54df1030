"""Time d2py beside PyTorch, ONNX Runtime, OpenVINO and stock TVM, from NumPy input to output."""

import set_env

import argparse
import datetime
import os
import platform
import re
import shutil
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from tabulate import tabulate
from tvm.target.codegen import llvm_get_system_cpu

from benchmarks import page, peers
from benchmarks.prepare import CACHE
from benchmarks.race import PHOTO_ENGINES, TENSOR_ENGINES, engines_for, race
from benchmarks.report import RESULTS, Report, result_file, result_rows
from benchmarks.workloads import SUITES, OnnxFile, Workload
from d2py.cli.options import parse_shape
from d2py.utils.cores import usable_cores

CORES = len(usable_cores())
WORKLOADS = {work.name: work for suite in SUITES.values() for work in suite}
ENGINES = list(dict.fromkeys(engine.name for engine in TENSOR_ENGINES + PHOTO_ENGINES))
PACKAGES = ["apache-tvm", "torch", "onnxruntime", "openvino", "nncf", "ultralytics-opencv-headless"]
AVX2_ONLY = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def main(arguments: list[str] | None = None) -> int:
    """Run the races. Returns 1 if a model could not be prepared or d2py failed on one."""
    parser = _parser()
    options = parser.parse_args(arguments)
    shapes = dict(options.shape)
    if None in shapes:
        parser.error("--shape needs the input's name: write NAME=1,3,640,640")
    works = [_workload(name, shapes, parser) for name in options.models]
    suites = [name for name, suite in SUITES.items() if all(work in suite for work in works)]
    suite = next(iter(suites), "custom") if works else options.suite
    if options.record and (works or options.engines):
        parser.error("--record keeps whole suites only: name no models or engines")
    names = _engine_names(options, suite)
    if not names:
        parser.error(f"none of these engines runs here: choose from {', '.join(ENGINES)}")
    if options.avx2:
        os.environ.update(AVX2_ONLY)
    works = works or SUITES[suite]
    if options.fresh:
        for work in works:
            shutil.rmtree(CACHE / work.name, ignore_errors=True)

    report, failed = Report(suite, _setting(options), []), False
    target = "avx2" if options.avx2 else None
    limit = ", AVX2 only" if options.avx2 else ""
    print(f"{report.setting['cpu']}, {CORES} usable cores{limit}")
    for work in works:
        engines = [engine for engine in engines_for(work) if engine.name in names]
        if not engines:
            continue
        for threads in sorted(set(options.threads)):
            print(f"\n{work.name}, {threads} {'thread' if threads == 1 else 'threads'}", flush=True)
            try:
                results = race(work, engines, threads, options.rounds, target)
            except Exception as error:
                print(f"  cannot be run: {error}")
                failed = True
                break
            report.results += results
            print(_table(result_rows(report.races()[work.name, threads])))
            for result in results:
                if result.failure:
                    print(f"{result.engine} failed: {result.failure}")
                    failed |= result.ours
    print("\n" + _table([item.row() for item in report.comparisons()]))

    record = options.record and not failed
    path = result_file(RESULTS if record else set_env.SCRATCH, suite, options.avx2)
    report.save(path)
    if record:
        page.write(RESULTS)
    print(f"\nSaved to {path}")
    return int(failed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"an ONNX file, or {', '.join(WORKLOADS)}")
    add("--suite", choices=SUITES, default="book", help="the models to run if none is named")
    add("--shape", type=parse_shape, action="append", default=[], help="for a file: x=1,3,640,640")
    add("--engines", nargs="+", metavar="PART", help=f"parts of the names {', '.join(ENGINES)}")
    add("--threads", nargs="+", type=_positive, default=[1, CORES], help="default: one, and all")
    add("--rounds", type=_positive, default=11, help="turns for each engine (default: 11)")
    add("--avx2", action="store_true", help="use AVX2 only; leaves out engines that cannot be held")
    add("--fresh", action="store_true", help="export, quantize and build these models again")
    add("--record", action="store_true", help="replace the result file that the book shows")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _workload(name: str, shapes: dict[str, Any], parser: argparse.ArgumentParser) -> Workload:
    if name in WORKLOADS:
        return WORKLOADS[name]
    path = Path(name).expanduser().resolve()
    if not path.is_file():
        parser.error(f"{name} is neither a file nor one of {', '.join(WORKLOADS)}")
    return OnnxFile(path.name, path, shapes)


def _engine_names(options: argparse.Namespace, suite: str) -> list[str]:
    left_out = []
    if options.avx2:
        left_out.append("onnxruntime")  # it has no switch for the instruction set
    if suite == "others" and not options.engines:
        left_out.append("tvm-stock")  # which would take minutes to come last
    if options.avx2 or not peers.openvino_has_bf16():
        left_out.append("bf16")
    wanted = [name for name in ENGINES if any(part in name for part in options.engines or ENGINES)]
    return [name for name in wanted if not any(part in name for part in left_out)]


def _setting(options: argparse.Namespace) -> dict[str, Any]:
    brand = platform.processor()
    if sys.platform == "linux":
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        brand = names[0] if names else platform.machine()
    return {
        "cpu": f"{brand} ({llvm_get_system_cpu()})",
        "cores": CORES,
        "avx2": options.avx2,
        "rounds": options.rounds,
        "date": datetime.date.today().isoformat(),
        "versions": {package: metadata.version(package) for package in PACKAGES},
    }


def _table(rows: list[dict[str, Any]]) -> str:
    return tabulate(rows, "keys", disable_numparse=True)


if __name__ == "__main__":
    sys.exit(main())
