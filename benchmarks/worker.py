"""A process that holds one engine, and how each engine is started and timed in it.

Its peak memory is reported, so this file imports nothing but NumPy up front.
"""

import multiprocessing
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

import d2py
from benchmarks import peers

Call = Callable[[], Sequence[np.ndarray]]
_call: Call


class Process:
    """A fresh interpreter, frozen between calls so that its idle threads cannot spin."""

    def __init__(self, threads: int | None = None) -> None:
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, _enter, (threads,))
        self._pid: int = self._pool.submit(os.getpid).result()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function's result, computed in that process."""
        self._signal(signal.SIGCONT)
        result = self._pool.submit(function, *arguments).result()
        self._signal(signal.SIGSTOP)
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._signal(signal.SIGKILL if error else signal.SIGCONT)
        self._pool.shutdown()

    def _signal(self, number: int) -> None:
        for child in multiprocessing.active_children():  # not among them if it has crashed
            if child.pid == self._pid:
                os.kill(self._pid, number)


def _enter(threads: int | None) -> None:
    silence = os.open(os.devnull, os.O_WRONLY)  # tools' logs; an error travels as an exception
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    if threads and hasattr(os, "sched_setaffinity"):  # also holds engines that have no setting
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])


def start(
    opener: Callable[..., Call], path: Path, threads: int, inputs: Sequence[np.ndarray]
) -> tuple[list[np.ndarray], float]:
    """Load an engine. Returns its first outputs, and the seconds that loading took."""
    global _call
    began = time.perf_counter()
    _call = opener(path, threads, *inputs)
    seconds = time.perf_counter() - began
    return [np.array(output) for output in _call()], seconds


def take_turn(warm_up: float, seconds: float) -> list[float]:
    """Run for `warm_up` seconds, then time each call for `seconds`, and at least one."""
    end = time.perf_counter() + warm_up
    while time.perf_counter() < end:
        _call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (began := time.perf_counter()) < end or not times:
        _call()
        times.append(time.perf_counter() - began)
    return times


def peak_megabytes() -> float:
    """The most memory that this process has held."""
    if sys.platform == "linux":  # where getrusage counts the parent's memory too
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1.024e-3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def open_pytorch(path: Path, threads: int, *inputs: np.ndarray) -> Call:
    """Frozen TorchScript with channels last."""
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.set_flush_denormal(True)
    last = torch.channels_last
    net = torch.jit.freeze(torch.jit.load(path).to(memory_format=last).eval())

    def call() -> list[np.ndarray]:
        result = net(*(torch.from_numpy(x).contiguous(memory_format=last) for x in inputs))
        return [tensor.numpy() for tensor in (result if isinstance(result, tuple) else [result])]

    for _ in range(2):  # the first calls profile and optimize the graph
        call()
    return call


def open_onnxruntime(path: Path, threads: int, *inputs: np.ndarray) -> Call:
    """A float or a QDQ file."""
    return partial(peers.onnxruntime_model(path, threads), *inputs)


def open_reference(path: Path, _: int, *inputs: np.ndarray) -> Call:
    """ONNX Runtime as every check of d2py's uses it, with sigmoids that keep faint scores."""
    import onnx

    from d2py.frontend import run_onnx
    from d2py.frontend.tidy import fed_inputs

    model = onnx.load(path)
    names = [value.name for value in fed_inputs(model.graph)]
    return partial(run_onnx, model, dict(zip(names, inputs, strict=True)))


def open_openvino(path: Path, threads: int, *inputs: np.ndarray, precision: str = "f32") -> Call:
    """A float or an NNCF file, with inputs and outputs that are not copied."""
    return partial(peers.openvino_model(path, threads, precision, share_outputs=True), *inputs)


def open_stock(path: Path, threads: int, *inputs: np.ndarray) -> Call:
    """What `tvm.compile` made, with no pass or schedule of ours."""
    os.environ["TVM_NUM_THREADS"] = str(threads)
    import tvm
    from tvm import relax

    main = relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())["main"]

    def call() -> list[np.ndarray]:
        result = main(*map(tvm.runtime.tensor, inputs))
        return [part.numpy() for part in ([result] if hasattr(result, "numpy") else result)]

    return call


def open_d2py(path: Path, threads: int, *inputs: np.ndarray) -> Call:
    """A saved model."""
    return partial(d2py.Model.load(path, threads=threads), *inputs)


def open_detector(
    path: Path, threads: int, photo: np.ndarray, load: Callable[..., Any] | None = None
) -> Call:
    """`d2py.vision.Detector` around a saved model, or around what `load` makes of the file."""
    from d2py.data import InputSpec
    from d2py.vision import Detector

    model = load(path, threads) if load else d2py.Model.load(path, threads=threads)
    detect = Detector(model, InputSpec())

    def call() -> list[np.ndarray]:
        found = detect(photo)
        return [found.boxes, found.scores, found.classes]

    return call


def open_ultralytics(path: Path, threads: int, photo: np.ndarray) -> Call:
    """Ultralytics' `predict` on an OpenVINO model."""
    import torch
    from ultralytics import YOLO

    model, bgr = YOLO(path.parent, task="detect"), np.ascontiguousarray(photo[..., ::-1])

    def call() -> list[np.ndarray]:
        rows = model.predict(bgr, verbose=False)[0].boxes.data.numpy()
        return [rows[:, :4], rows[:, 4], rows[:, 5]]

    call()
    torch.set_num_threads(1)  # or PyTorch's idle threads take the cores from OpenVINO's
    return call
