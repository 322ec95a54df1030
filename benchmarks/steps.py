"""How each engine's file is made. Imports are part of that time, so none is made up front."""

import json
import pickle
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import d2py
from benchmarks import peers, worker
from benchmarks.workloads import CALIBRATION_PHOTOS, Workload, calibration_folder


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
    imports: tuple[str, ...] = ()
    by_target: bool = False

    @property
    def depth(self) -> int:
        """How many steps come before it."""
        return self.source.depth + 1 if self.source else 0


def timed(step: Step, *arguments: Any) -> tuple[float, float]:
    """Run a step. Returns its seconds, and how many of them went into imports."""
    began = time.perf_counter()
    for name in step.imports:
        resolve_name(name)
    imported = time.perf_counter()
    step.make(*arguments)
    return time.perf_counter() - began, imported - began


def _export(work: Workload, _: None, destination: Path, target: None) -> None:
    work.export(destination)


def _qdq(work: Workload, source: Path, destination: Path, target: None) -> None:
    peers.quantize_with_onnxruntime(source, destination, work.samples(source))


def _dynamic(work: Workload, source: Path, destination: Path, target: None) -> None:
    peers.quantize_dynamically(source, destination)


def _nncf(work: Workload, source: Path, destination: Path, target: None) -> None:
    import nncf

    kind = nncf.ModelType.TRANSFORMER if work.transformer else None
    peers.quantize_with_nncf(source, destination, work.samples(source), model_type=kind)


def _for_ultralytics(work: Any, source: Path, destination: Path, target: None) -> None:
    """The folder that Ultralytics' OpenVINO export would have written."""
    import openvino

    model = openvino.Core().read_model(source)
    openvino.save_model(model, destination, compress_to_fp16=False)
    coefficients = model.output(1).shape[1] if len(model.outputs) > 1 else 0
    names = {index: str(index) for index in range(model.output(0).shape[1] - 4 - coefficients)}
    task = "segment" if coefficients else "detect"
    facts = {"task": task, "stride": 32, "batch": 1, "imgsz": work.size, "names": names}
    destination.with_name("metadata.yaml").write_text(json.dumps(facts))


def _expect(work: Any, source: Path, destination: Path, target: None) -> None:
    """The photos or the video, and beside them what Ultralytics finds there in fp32."""
    work.export(media := destination.with_name(work.source))
    predict = worker.open_ultralytics(source, 1, task="segment" if work.has_masks else "detect")
    destination.write_bytes(pickle.dumps(list(map(worker.kept, predict(media)))))


def _compile_stock(work: Workload, source: Path, destination: Path, target: str | None) -> None:
    import onnx
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    cpu = "haswell" if target == "avx2" else tvm.target.codegen.llvm_get_system_cpu()
    mod = from_onnx(onnx.load(source))
    tvm.compile(mod, tvm.target.Target({"kind": "llvm", "mcpu": cpu})).export_library(destination)


def _build(
    work: Workload, source: Path, destination: Path, target: str | None, precision: str = "fp32"
) -> None:
    mods = [d2py.load(source, shapes) for shapes in work.shape_sets]
    d2py.build(mods, target, precision=precision).save(destination)


def _build_int8(
    work: Workload, source: Path, destination: Path, target: str | None, **options: Any
) -> None:
    """Also writes what `quantize` says of its result, as a .json file."""
    from d2py import quant

    if not getattr(work, "trained", True):
        options["widen"] = False  # generated images take long, and there is no accuracy to keep
    mods = [d2py.load(source, shapes) for shapes in work.shape_sets]
    with warnings.catch_warnings(record=True, action="always") as caught:
        mods = d2py.quantize(mods, work.samples(source), **options)
    d2py.build(mods, target).save(destination)
    report = quant.report(mods[0])
    warned = any(warning.category is quant.QuantizationWarning for warning in caught)
    facts = {"int8_share": report.int8_share, "snr": report.output_snr, "warned": warned}
    destination.with_suffix(".json").write_text(json.dumps(facts))


def _compile(work: Any, source: Path, destination: Path, target: str | None) -> None:
    from d2py.cli.compiling import compile_file
    from d2py.cli.options import parse

    words = ["compile", source, "-o", destination, "--int8", "--count", CALIBRATION_PHOTOS]
    words += ["--calibrate", calibration_folder()]
    if target:
        words += ["--target", target]
    if work.trained is not True:
        words += ["--min-snr", 0]  # seeded branches are noisy; the race reports the error
    compile_file(parse(list(map(str, words))), progress=print)


def _ours(file: str, make: Callable[..., None], *imports: str) -> Step:
    imports = ("d2py:load", "d2py:build", *imports)  # as a user reaches them
    return Step(file, make, ONNX, ("apache-tvm", "d2py"), imports, by_target=True)


_ULTRALYTICS = "ultralytics-opencv-headless"
ONNX = Step("model.onnx", _export, tools=("torch", "timm", _ULTRALYTICS))
TORCHSCRIPT = Step("model.torchscript", _export, tools=ONNX.tools)
QDQ = Step("qdq.onnx", _qdq, ONNX, ("onnxruntime",), ("onnxruntime.quantization",))
DYNAMIC = Step("dynamic.onnx", _dynamic, ONNX, QDQ.tools, QDQ.imports)
NNCF = Step("nncf.xml", _nncf, ONNX, ("nncf", "openvino"), ("nncf", "openvino"))
ULTRALYTICS = Step("float_openvino_model/model.xml", _for_ultralytics, ONNX, ("openvino",))
ULTRALYTICS_INT8 = Step("int8_openvino_model/model.xml", _for_ultralytics, NNCF, ("openvino",))
EXPECTED = Step("expected.pickle", _expect, ONNX, (_ULTRALYTICS,))
STOCK = Step("stock.so", _compile_stock, ONNX, ("apache-tvm",), ("tvm.relax",), by_target=True)
FP32 = _ours("fp32.so", _build)
BF16 = _ours("bf16.so", partial(_build, precision="bf16"))
INT8 = _ours("int8.so", _build_int8, "d2py:quantize")
ACCELERATOR = _ours("accelerator.so", partial(_build_int8, preset="accelerator"), "d2py:quantize")
COMPILED = _ours("compiled.so", _compile, "d2py:quantize")
