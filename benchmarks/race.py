"""One race: every engine on one workload, checked first, then timed in alternating rounds."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks import peers, worker
from benchmarks import prepare as files
from benchmarks.prepare import Step, prepare
from benchmarks.report import TOLERANCE, Result
from benchmarks.workloads import PhotoToBoxes, Workload
from d2py.agreement import difference
from d2py.errors import Error
from d2py.vision import box_iou

TURN = 0.1  # seconds that an engine is timed for in each round
WARM_UP = 0.025  # seconds before that, since the engine before it has emptied the caches
SLOW = 0.5  # an engine that takes more seconds a call gets two calls in all


@dataclass(frozen=True)
class Engine:
    """One way to run a model: the file that it needs, and the function that opens that file."""

    name: str
    precision: str
    step: Step
    opener: Callable[..., worker.Call]


_open_bf16 = partial(worker.open_openvino, precision="bf16")
TENSOR_ENGINES = [
    Engine("pytorch-fp32", "fp32", files.TORCHSCRIPT, worker.open_pytorch),
    Engine("onnxruntime-fp32", "fp32", files.ONNX, worker.open_onnxruntime),
    Engine("onnxruntime-int8", "int8", files.QDQ, worker.open_onnxruntime),
    Engine("openvino-fp32", "fp32", files.ONNX, worker.open_openvino),
    Engine("openvino-bf16", "bf16", files.ONNX, _open_bf16),
    Engine("openvino-int8", "int8", files.NNCF, worker.open_openvino),
    Engine("openvino-int8-bf16", "int8", files.NNCF, _open_bf16),
    Engine("tvm-stock", "fp32", files.STOCK, worker.open_stock),
    Engine("d2py-fp32", "fp32", files.FP32, worker.open_d2py),
    Engine("d2py-int8", "int8", files.INT8, worker.open_d2py),
]
PHOTO_ENGINES = [
    Engine("ultralytics-openvino-float", "float", files.ULTRALYTICS, worker.open_ultralytics),
    Engine("ultralytics-openvino-int8", "int8", files.ULTRALYTICS_INT8, worker.open_ultralytics),
    Engine("d2py-int8", "int8", files.INT8_PIXELS, worker.open_detector),
]


def engines_for(work: Workload) -> list[Engine]:
    """The engines that can run this workload."""
    if isinstance(work, PhotoToBoxes):
        return PHOTO_ENGINES
    return [e for e in TENSOR_ENGINES if work.has_torch or e.step != files.TORCHSCRIPT]


def race(
    work: Workload, engines: Sequence[Engine], threads: int, rounds: int, target: str | None
) -> list[Result]:
    """Each engine's figures, or why it has none."""
    source = prepare(files.ONNX, work, None).path
    if isinstance(work, PhotoToBoxes):
        reference = partial(worker.open_detector, load=peers.onnxruntime_model)
    else:
        reference = partial(worker.open_reference)
    inputs = work.inputs(source)
    with worker.Process() as process:
        expected, _ = process.call(worker.start, reference, source, 1, inputs)

    results = [Result(work.name, threads, engine.name, engine.precision) for engine in engines]
    with contextlib.ExitStack() as stack:
        runners = []
        for engine, result in zip(engines, results, strict=True):
            with _failure_noted_in(result):
                file = prepare(engine.step, work, target)
                process = stack.enter_context(worker.Process(threads))
                outputs, loading = process.call(
                    worker.start, engine.opener, file.path, threads, inputs
                )
                result.build_seconds = round(file.seconds + loading, 2)
                if isinstance(work, PhotoToBoxes):
                    error = box_error(outputs, expected)
                else:
                    error = tensor_error(outputs, expected, engine.precision)
                result.error = float(f"{error:.2g}")
                if engine.precision == "fp32" and result.error > TOLERANCE["fp32"]:
                    raise Error(f"its output is wrong, with a relative error of {result.error}")
                runners.append((process, result))
        _take_turns(runners, rounds)
    return results


def _take_turns(runners: Sequence[tuple[worker.Process, Result]], rounds: int) -> None:
    times: list[list[list[float]]] = [[] for _ in runners]
    order = list(zip(runners, times))
    for _ in range(rounds):
        for (process, result), turns in order:
            slow = bool(turns) and min(map(min, turns)) > SLOW
            if not result.failure and not (slow and len(turns) > 1):
                with _failure_noted_in(result):
                    # The checked call has warmed up the first turn.
                    warm_up = WARM_UP if turns and not slow else 0
                    turns.append(process.call(worker.take_turn, warm_up, TURN))
        order.reverse()  # so that no engine always follows the same one
    for (process, result), turns in zip(runners, times):
        if not result.failure:
            medians = [1e3 * np.median(turn) for turn in turns]
            quartiles = np.percentile(medians, [25, 50, 75]).round(4).tolist()
            result.low_ms, result.median_ms, result.high_ms = quartiles
            result.calls = sum(map(len, turns))
            result.peak_mb = round(process.call(worker.peak_megabytes), 1)


@contextlib.contextmanager
def _failure_noted_in(result: Result) -> Iterator[None]:
    """One engine's failure is a line of the report, and the others go on."""
    try:
        yield
    except Exception as error:
        result.failure = f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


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


def box_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """One less the overlap of the worst matched box that the reference is sure of."""
    (boxes, _, classes), (right_boxes, right_scores, right_classes) = outputs, expected
    overlaps = np.where(right_classes[:, None] == classes, box_iou(right_boxes[:, None], boxes), 0)
    return float(1 - overlaps[right_scores > 0.5].max(axis=1, initial=0).min())
