"""The ways to run a model, and which of them take part in a race."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from benchmarks import peers, steps, worker
from benchmarks.steps import Step
from benchmarks.suites import YOLO11N, Suite
from benchmarks.workloads import ChangingShapes, FileToResults, Workload


@dataclass(frozen=True)
class Engine:
    """One way to run a model: the file that it needs, and the function that opens that file."""

    name: str
    precision: str
    step: Step
    opener: Callable[..., worker.Run]


_open_bf16 = partial(worker.open_openvino, precision="bf16")
_open_small_masks = partial(worker.open_ultralytics, full_masks=False)
TENSOR_ENGINES = [
    Engine("pytorch-fp32", "fp32", steps.TORCHSCRIPT, worker.open_pytorch),
    Engine("onnxruntime-fp32", "fp32", steps.ONNX, peers.onnxruntime_model),
    Engine("onnxruntime-int8", "int8", steps.QDQ, peers.onnxruntime_model),
    Engine("onnxruntime-int8-dynamic", "int8", steps.DYNAMIC, peers.onnxruntime_model),
    Engine("openvino-fp32", "fp32", steps.ONNX, worker.open_openvino),
    Engine("openvino-bf16", "bf16", steps.ONNX, _open_bf16),
    Engine("openvino-int8", "int8", steps.NNCF, worker.open_openvino),
    Engine("openvino-int8-bf16", "int8", steps.NNCF, _open_bf16),
    Engine("tvm-stock", "fp32", steps.STOCK, worker.open_stock),
    Engine("d2py-fp32", "fp32", steps.FP32, worker.open_d2py),
    Engine("d2py-bf16", "bf16", steps.BF16, worker.open_d2py),
    Engine("d2py-int8", "int8", steps.INT8, worker.open_d2py),
]
FILE_ENGINES = [
    Engine("ultralytics-float", "float", steps.ULTRALYTICS, worker.open_ultralytics),
    Engine("ultralytics-int8", "int8", steps.ULTRALYTICS_INT8, worker.open_ultralytics),
    Engine("ultralytics-int8-input-masks", "int8", steps.ULTRALYTICS_INT8, _open_small_masks),
    Engine("d2py-int8", "int8", steps.COMPILED, worker.open_detector),
]
NAMES = list(dict.fromkeys(engine.name for engine in TENSOR_ENGINES + FILE_ENGINES))
has_bf16 = cache(peers.openvino_has_bf16)


def engines_for(work: Workload, suite: Suite, threads: int, asked: Sequence[str]) -> list[Engine]:
    """Those that can run, and whose names hold one of `asked` or, without any, that can win."""
    left_out = []
    if suite.avx2:
        left_out.append("onnxruntime")  # it has no switch for the instruction set
    if suite.avx2 or not has_bf16():
        left_out.append("bf16")
    if not work.has_torch or suite.from_onnx:
        left_out.append("pytorch")
    if not work.transformer:
        left_out.append("dynamic")
    if isinstance(work, ChangingShapes):
        left_out.append("tvm-stock")
    if isinstance(work, FileToResults) and not work.has_masks:
        left_out.append("input-masks")
    # These two are slow to start, and are there for scale: one race shows it.
    plain = not (suite.avx2 or suite.busy or suite.from_onnx)
    if not (asked or (plain and work == YOLO11N and threads == max(suite.threads))):
        left_out += ["tvm-stock"] if work.transformer else ["tvm-stock", "pytorch"]
    return [
        engine
        for engine in (FILE_ENGINES if isinstance(work, FileToResults) else TENSOR_ENGINES)
        if any(part in engine.name for part in asked or NAMES)
        and not any(part in engine.name for part in left_out)
    ]
