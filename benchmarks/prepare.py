"""The files that the engines run: exported, quantized and compiled once, then kept in scratch."""

import set_env

import hashlib
import inspect
import json
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import d2py
from benchmarks import peers, workloads
from benchmarks.worker import Process
from benchmarks.workloads import PhotoToBoxes, Workload
from d2py.utils.file import atomic_write

CACHE = set_env.SCRATCH / "benchmarks"


@dataclass(frozen=True)
class Step:
    """`make(work, source, destination, target)` writes `file` from the step `source`'s file.

    It runs again when its source, its own code or one of the `tools` changes: a package's
    version or, for d2py, any of its source files.
    """

    file: str
    make: Callable[..., None]
    source: "Step | None" = None
    tools: tuple[str, ...] = ()
    by_target: bool = False


@dataclass(frozen=True)
class Prepared:
    """A step's file, and the seconds that it took to make from the exported model."""

    path: Path
    seconds: float


def prepare(step: Step, work: Workload, target: str | None) -> Prepared:
    """The step's file, from the cache or else made in a process of its own."""
    if isinstance(work, PhotoToBoxes):
        work = work.detector
    target = target if step.by_target else None
    source = prepare(step.source, work, target) if step.source else None
    code = [peers, workloads, getattr(step.make, "func", step.make)]
    recipe = [repr(work), *map(inspect.getsource, code), *map(_version, step.tools)]
    files = [source.path] if source else work.files
    key = _digest([*recipe, *map(Path.read_bytes, files)])
    home = CACHE / work.name / (f"{step.file}-{target}" if target else step.file)
    folder = home / key
    if not folder.exists():
        print(f"  preparing {work.name}: {step.file}", flush=True)
        shutil.rmtree(home, ignore_errors=True)
        with atomic_write(folder) as draft, Process() as process:
            (draft / step.file).parent.mkdir(parents=True)
            source_path = source.path if source else None
            seconds = process.call(_timed, step.make, work, source_path, draft / step.file, target)
            (draft / "seconds").write_text(str(seconds))
    seconds = source.seconds + float((folder / "seconds").read_text()) if source else 0
    return Prepared(folder / step.file, seconds)


def _timed(make: Callable[..., None], *arguments: Any) -> float:
    start = time.perf_counter()
    make(*arguments)
    return time.perf_counter() - start


@cache
def _version(tool: str) -> str:
    if tool != "d2py":
        return metadata.version(tool)
    files = sorted(Path(d2py.__file__).parent.rglob("*.py"))
    return _digest(map(Path.read_bytes, files))


def _digest(parts: Iterable[str | bytes]) -> str:
    data = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(data).hexdigest()[:16]


def _export(work: Workload, _: None, destination: Path, target: None) -> None:
    work.export(destination)


def _quantize_by_peer(
    quantize: Callable[..., None], work: Workload, source: Path, destination: Path, target: None
) -> None:
    quantize(source, destination, work.samples(source))


def _for_ultralytics(work: Any, source: Path, destination: Path, target: None) -> None:
    """The folder that Ultralytics' OpenVINO export would have written."""
    import openvino

    model = openvino.Core().read_model(source)
    openvino.save_model(model, destination, compress_to_fp16=False)
    names = {index: str(index) for index in range(model.output().shape[1] - 4)}
    facts = {"task": "detect", "stride": 32, "batch": 1, "imgsz": work.size, "names": names}
    destination.with_name("metadata.yaml").write_text(json.dumps(facts))


def _compile_stock(work: Workload, source: Path, destination: Path, target: str | None) -> None:
    import onnx
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    cpu = "haswell" if target == "avx2" else tvm.target.codegen.llvm_get_system_cpu()
    mod = from_onnx(onnx.load(source))
    tvm.compile(mod, tvm.target.Target({"kind": "llvm", "mcpu": cpu})).export_library(destination)


def _quantize(work: Workload, source: Path, destination: Path, target: None) -> None:
    import tvm

    quantized = d2py.quantize(d2py.load(source), work.samples(source))
    destination.write_text(tvm.ir.save_json(quantized))


def _build(
    work: Any, source: Path, destination: Path, target: str | None, pixels: bool = False
) -> None:
    import tvm

    from d2py.graph import fold_input

    mod = d2py.load(source) if source.suffix == ".onnx" else tvm.ir.load_json(source.read_text())
    d2py.build(fold_input(mod, work.spec) if pixels else mod, target).save(destination)


_OURS = ("apache-tvm", "d2py")

ONNX = Step("model.onnx", _export, tools=("torch",))
TORCHSCRIPT = Step("model.torchscript", _export, tools=("torch",))
QDQ = Step(
    "qdq.onnx", partial(_quantize_by_peer, peers.quantize_with_onnxruntime), ONNX, ("onnxruntime",)
)
NNCF = Step(
    "nncf.xml", partial(_quantize_by_peer, peers.quantize_with_nncf), ONNX, ("nncf", "openvino")
)
ULTRALYTICS = Step("float_openvino_model/model.xml", _for_ultralytics, ONNX, ("openvino",))
ULTRALYTICS_INT8 = Step("int8_openvino_model/model.xml", _for_ultralytics, NNCF, ("openvino",))
STOCK = Step("stock.so", _compile_stock, ONNX, ("apache-tvm",), by_target=True)
QUANTIZED = Step("quantized.json", _quantize, ONNX, _OURS)
FP32 = Step("fp32.so", _build, ONNX, _OURS, by_target=True)
INT8 = Step("int8.so", _build, QUANTIZED, _OURS, by_target=True)
INT8_PIXELS = Step("pixels.so", partial(_build, pixels=True), QUANTIZED, _OURS, by_target=True)
