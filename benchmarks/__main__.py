"""Time d2py beside PyTorch, ONNX Runtime, OpenVINO, Ultralytics and stock TVM."""

import set_env

import argparse
import datetime
import platform
import re
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from tabulate import tabulate
from tvm.target.codegen import llvm_get_system_cpu

from benchmarks import accuracy, page, prepare
from benchmarks.engines import NAMES, Engine, engines_for
from benchmarks.prepare import File, prepare_all
from benchmarks.race import files_for, race
from benchmarks.report import RESULTS, Report, Result, result_file, result_rows, shown
from benchmarks.suites import CORES, SUITES, WORKLOADS, Suite
from benchmarks.summary import summary
from benchmarks.workloads import OnnxFile, Workload
from d2py.cli.options import parse_shape

PACKAGES = ["apache-tvm", "torch", "onnxruntime", "openvino", "nncf", "ultralytics-opencv-headless"]


def main(arguments: list[str] | None = None) -> int:
    """Run the races. Returns 1 if a model could not be prepared or d2py failed on one."""
    parser = _parser()
    options = parser.parse_args(arguments)
    suites = _suites(options, parser)
    files = {name: list(_files(suite, options.engines)) for name, suite in suites.items()}
    if not all(files.values()):
        parser.error(f"none of these engines runs here: choose from {', '.join(NAMES)}")
    everything = [file for each in files.values() for file in each]
    if options.fresh:
        for name in {each.work.name for file in everything for each in (file, file.source) if each}:
            shutil.rmtree(prepare.CACHE / name, ignore_errors=True)
    if options.prepare:
        return int(not prepare_all(file for file in everything if "d2py" not in file.step.tools))

    reports, failed, began = [], False, time.perf_counter()
    print(f"{_cpu()}, {CORES} usable cores")
    for name, suite in suites.items():
        print(f"\n== {name} ==", flush=True)
        prepare_all(files[name])  # a race reports the files that it lacks
        report = Report(name, _setting(suite), list(_results(suite, options.engines)))
        failed |= any(result.failure and result.ours for result in report.results)
        report.save(path := result_file(RESULTS if options.record else set_env.SCRATCH, name))
        if options.record:
            page.write(RESULTS)
        print(f"\nSaved to {path}, {(time.perf_counter() - began) / 60:.1f} minutes in", flush=True)
        reports.append(report)
    print(f"\n{summary(reports)}", flush=True)
    if options.record and not options.suite:
        failed |= bool(accuracy.main([]))
    return int(failed)


def _races(suite: Suite, asked: Sequence[str]) -> Iterator[tuple[Workload, list[Engine], int]]:
    for work in suite.works:
        for threads in sorted(set(suite.threads)):
            if engines := engines_for(work, suite, threads, asked):
                yield work, engines, threads


def _files(suite: Suite, asked: Sequence[str]) -> Iterator[File]:
    for work, engines, _ in _races(suite, asked):
        yield from files_for(work, engines, suite)


def _results(suite: Suite, asked: Sequence[str]) -> Iterator[Result]:
    for work, engines, threads in _races(suite, asked):
        print(f"\n{work.name}, {threads} {'thread' if threads == 1 else 'threads'}", flush=True)
        try:
            results = race(work, engines, suite, threads)
        except Exception as error:
            print(f"  cannot be run: {error}")
            yield Result(work.name, threads, "d2py", "", failure=f"cannot be run: {error}"[:300])
            continue
        timed = sorted((each for each in results if not each.failure), key=lambda each: each.ms)
        rows = result_rows(timed)
        for row, result in zip(rows, timed, strict=True):
            for title, figure in page.WAITS.items():
                if getattr(result, figure):
                    row[title] = shown(result, figure)
        print(tabulate(rows, "keys", disable_numparse=True))
        for result in results:
            if result.failure:
                print(f"{result.engine} failed: {result.failure}")
        yield from results


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"an ONNX file, or {', '.join(WORKLOADS)}")
    about = "the conditions, and the models if none is named (default: book)"
    add("--suite", nargs="+", choices=SUITES, default=[], help=about)
    add("--shape", type=parse_shape, action="append", default=[], help="for a file: x=1,3,640,640")
    add("--engines", nargs="+", metavar="PART", default=[], help=f"parts of {', '.join(NAMES)}")
    add("--threads", nargs="+", type=_positive, help="default: all, and for the book's also one")
    add("--rounds", type=_positive, help="turns for each engine (default: 9, or 5 for files)")
    add("--avx2", action="store_true", help="use AVX2 only; leaves out engines that cannot be held")
    add("--fresh", action="store_true", help="export, quantize and build these models again")
    about = "only export, and make the peers' files (default: for every suite)"
    add("--prepare", action="store_true", help=about)
    about = "replace the results that the book shows (default: every suite's, and accuracy)"
    add("--record", action="store_true", help=about)
    return parser


def _suites(options: argparse.Namespace, parser: argparse.ArgumentParser) -> dict[str, Suite]:
    shapes = dict(options.shape)
    if None in shapes:
        parser.error("--shape needs the input's name: write NAME=1,3,640,640")
    if options.record and (options.models or options.engines or options.avx2):
        parser.error("--record keeps whole suites only: give it no models, engines or --avx2")
    changes = {
        "works": [_workload(name, shapes, parser) for name in options.models],
        "threads": options.threads,
        "rounds": options.rounds,
        "avx2": options.avx2,
    }
    whole = (options.record or options.prepare) and not options.models
    suites = {}
    for name in options.suite or (SUITES if whole else ["book"]):
        suite = replace(SUITES[name], **{key: value for key, value in changes.items() if value})
        if suite.busy and min(CORES, *suite.threads) < 2:
            parser.error("the suite busy needs two cores and two threads: name others in --suite")
        suites["custom" if options.models and not options.suite else name] = suite
    return suites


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


def _cpu() -> str:
    brand = platform.processor()
    if sys.platform == "linux":
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        brand = names[0] if names else platform.machine()
    return f"{brand} ({llvm_get_system_cpu()})"


def _setting(suite: Suite) -> dict[str, Any]:
    return {
        "cpu": _cpu(),
        "cores": CORES,
        "avx2": suite.avx2,
        "rounds": suite.rounds,
        "date": datetime.date.today().isoformat(),
        "versions": {package: metadata.version(package) for package in PACKAGES},
    }


if __name__ == "__main__":
    sys.exit(main())
