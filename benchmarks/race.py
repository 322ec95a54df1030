"""One race: every engine on one workload, checked first, then timed in alternating rounds."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import onnx

from benchmarks import steps, worker
from benchmarks.engines import Engine
from benchmarks.prepare import File
from benchmarks.report import ALONE, TOLERANCE, Result
from benchmarks.suites import Suite
from benchmarks.worker import Feeds, Found, Process
from benchmarks.workloads import ChangingShapes, FileToResults, Workload
from d2py.agreement import difference
from d2py.errors import Error
from d2py.frontend import run_onnx
from d2py.frontend.tidy import fed_inputs
from d2py.utils.cores import usable_cores
from d2py.vision import box_iou

TURN = 0.1  # seconds that an engine is timed for in each round
BUSY_TURN = 0.15  # long beside the slices in which the system shares out a busy core
WARM_UP = 0.025  # seconds before a turn, since the engine before it has emptied the caches
SLOW = 0.5  # an engine that takes more seconds an input gets two turns in all
AVX2_ONLY = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
Runners = Sequence[tuple[Process, Result]]


def files_for(work: Workload, engines: Sequence[Engine], suite: Suite) -> list[File]:
    """What can be made ahead of the race, since making it is not timed."""
    files = [File.of(steps.EXPECTED if isinstance(work, FileToResults) else steps.ONNX, work)]
    if isinstance(work, ChangingShapes):
        files.append(File.of(steps.ONNX, work.at_new_shape))
    if not suite.from_onnx:
        files += [_file(engine, work, suite) for engine in engines]
    return files


def race(work: Workload, engines: Sequence[Engine], suite: Suite, threads: int) -> list[Result]:
    """Each engine's figures, or why it has none."""
    feeds, expected = _question(work)
    cores, variables = usable_cores()[:threads], AVX2_ONLY if suite.avx2 else {}
    entries = [(e, Result(work.name, threads, e.name, e.precision), cores) for e in engines]
    if suite.busy:  # ours again, with one thread on a free core
        for e in (engine for engine in engines if engine.name.startswith("d2py")):
            entries.append((e, Result(work.name, threads, e.name + ALONE, e.precision), cores[:1]))
    made = {steps.ONNX.file: (0.0, 0.0)}
    with ExitStack() as stack:
        runners = []
        for engine, result, own in entries:
            with _failure_noted_in(result):
                file = _file(engine, work, suite)
                if suite.from_onnx and engine.step.file not in made:
                    made[engine.step.file] = file.time_to_make()
                path = file.ready()
                process = stack.enter_context(Process(own, variables))
                outputs, seconds = process.call(worker.start, engine.opener, path, len(own), feeds)
                result.error = _checked(outputs, expected, engine.precision)
                result.start_seconds = round(seconds, 3)
                if suite.from_onnx:
                    making, imports = made[engine.step.file]
                    result.onnx_seconds = round(making + seconds, 3)
                    result.import_seconds = round(imports, 3)
                runners.append((process, result))
        with worker.busy_core(cores[-1]) if suite.busy else nullcontext():
            _take_turns(runners, suite, getattr(work, "frames", len(feeds)))
        if isinstance(work, ChangingShapes):
            _meet_new_shape(work.at_new_shape, runners, engines, suite)
    return [result for _, result, _ in entries]


def _file(engine: Engine, work: Workload, suite: Suite) -> File:
    return File.of(engine.step, work, "avx2" if suite.avx2 else None)


def _question(work: Workload) -> tuple[Feeds, list]:
    """The inputs, and the outputs that a reference gives for them in fp32."""
    if isinstance(work, FileToResults):
        path = File.of(steps.EXPECTED, work).ready()
        return [[path.with_name(work.source)]], pickle.loads(path.read_bytes())
    source = File.of(steps.ONNX, work).ready()
    model, feeds = onnx.load(source), work.feeds(source)
    names = [value.name for value in fed_inputs(model.graph)]
    each = (run_onnx(model, dict(zip(names, inputs, strict=True))) for inputs in feeds)
    return feeds, [output for outputs in each for output in outputs]


def _take_turns(runners: Runners, suite: Suite, inputs: int) -> None:
    """Fills in each runner's time for one of a pass's `inputs`, and its memory."""
    times: list[list[list[float]]] = [[] for _ in runners]
    order = list(zip(runners, times))
    for _ in range(suite.rounds):
        for (process, result), turns in order:
            fastest = min(map(min, turns), default=0)
            if not result.failure and not (len(turns) > 1 and fastest / inputs > SLOW):
                with _failure_noted_in(result):
                    warm_up = WARM_UP if fastest < TURN else 0  # a long pass warms itself
                    seconds = BUSY_TURN if suite.busy else TURN
                    turns.append(process.call(worker.take_turn, warm_up, seconds))
        order.reverse()  # so that no engine always follows the same one
    for (process, result), turns in zip(runners, times):
        if not result.failure:
            # A median would hide the stalls that a busy core causes.
            average: Any = np.mean if suite.busy else np.median
            figures = [1e3 * average(turn) / inputs for turn in turns]
            result.low_ms, result.high_ms = np.percentile(figures, [25, 75]).round(4).tolist()
            result.ms = round(float(average(figures)), 4)
            result.calls = sum(map(len, turns))
            result.peak_mb = round(process.call(worker.peak_megabytes), 1)


def _meet_new_shape(
    work: Workload, runners: Runners, engines: Sequence[Engine], suite: Suite
) -> None:
    """A peer is just called. d2py has to build first, which is timed without its imports."""
    feeds, expected = _question(work)
    for process, result in runners:
        engine = next(engine for engine in engines if result.engine.startswith(engine.name))
        with _failure_noted_in(result):
            if result.ours:
                file = _file(engine, work, suite)
                making, imports = file.time_to_make()
                arguments = engine.opener, file.path, result.threads, feeds
                outputs, seconds = process.call(worker.start, *arguments)
                seconds += making - imports
            else:
                outputs, seconds = process.call(worker.call_once, feeds)
            result.error = max(result.error, _checked(outputs, expected, result.precision))
            result.shape_seconds = round(seconds, 4)


@contextmanager
def _failure_noted_in(result: Result) -> Iterator[None]:
    """One engine's failure is a line of the report, and the others go on."""
    try:
        yield
    except Exception as error:
        result.failure = f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


def _checked(outputs: list, expected: list, precision: str) -> float:
    if isinstance(expected[0], Found):
        error = found_error(outputs, expected)
    else:
        error = tensor_error(outputs, expected, precision)
    if precision == "fp32" and error > TOLERANCE["fp32"]:
        raise Error(f"its output is wrong, with a relative error of {error:.2g}")
    return float(f"{error:.2g}")


def tensor_error(
    outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray], precision: str
) -> float:
    """The relative error of the worst part of any output, by d2py's one measure of agreement."""
    if [np.shape(output) for output in outputs] != [np.shape(right) for right in expected]:
        raise Error("its outputs have the wrong shapes")
    if not all(np.isfinite(output).all() for output in outputs):
        raise Error("its output is not finite")
    pairs = zip(outputs, expected, strict=True)
    snr = min(difference("", output, right, precision != "fp32").snr for output, right in pairs)
    return float(10 ** (-snr / 20))


def found_error(frames: Sequence[Found], expected: Sequence[Found]) -> float:
    """One less the mean overlap with what the reference is sure of: its boxes, or else its masks
    if those agree less. An object that was missed counts as no overlap."""
    if len(frames) != len(expected):
        raise Error(f"it gave results for {len(frames)} of {len(expected)} frames")
    overlaps = []
    for found, right in zip(frames, expected):
        for row in np.flatnonzero(right.scores > 0.5):
            same = found.classes == right.classes[row]
            boxes = np.where(same, box_iou(right.boxes[row], found.boxes), 0)
            box = mask = boxes.max(initial=0)
            if box and right.masks is not None:
                if found.masks is None:
                    raise Error("it gave no masks")
                first, second = found.masks[boxes.argmax()], right.masks[row]
                mask = ((first & second).sum() + 1) / ((first | second).sum() + 1)
            overlaps.append((box, mask))
    if not overlaps:
        raise Error("the reference is sure of nothing, so there is nothing to check")
    return float(1 - np.mean(overlaps, axis=0).min())
