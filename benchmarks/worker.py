"""A process that holds one engine, and how each engine is started and timed in it.

Its peak memory is reported, so this file imports nothing but NumPy up front.
"""

import multiprocessing
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

import d2py
from benchmarks import peers

Run = Callable[..., Iterable[Any]]  # from arrays to arrays, or from a file to each frame's `Found`
Feeds = Sequence[Sequence[Any]]
_CONTEXT = multiprocessing.get_context("spawn")
_run: Run
_feeds: Feeds


class Found(NamedTuple):
    """The results for one frame, whose height and width are `size`."""

    size: tuple[int, ...]
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    masks: np.ndarray | None


class Process:
    """A fresh interpreter, frozen between calls so that its idle threads cannot spin."""

    def __init__(self, cores: Sequence[int] = (), variables: Mapping[str, str] = {}) -> None:
        self._pool = ProcessPoolExecutor(1, _CONTEXT, _enter, (cores, dict(variables)))
        self._pid: int = self._pool.submit(os.getpid).result()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function's result, computed in that process."""
        self._signal(signal.SIGCONT)
        result = self._pool.submit(function, *arguments).result()
        self._signal(signal.SIGSTOP)
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._signal(signal.SIGKILL)  # a tidy exit takes PyTorch a second
        self._pool.shutdown()

    def _signal(self, number: int) -> None:
        for child in multiprocessing.active_children():  # not among them if it has crashed
            if child.pid == self._pid:
                os.kill(self._pid, number)


@contextmanager
def busy_core(core: int) -> Iterator[None]:
    """Another process keeps that core busy during the block."""
    running = _CONTEXT.Event()
    process = _CONTEXT.Process(target=_spin, args=(core, os.getpid(), running))
    process.start()
    try:
        if not running.wait(60):
            raise d2py.Error("the process that should keep a core busy did not start")
        yield
    finally:
        process.kill()
        process.join()


def _spin(core: int, parent: int, running: Any) -> None:
    _enter([core], {})
    running.set()
    while os.getppid() == parent:  # so that it never outlives the benchmark
        sum(range(100_000))


def _enter(cores: Sequence[int], variables: dict[str, str]) -> None:
    silence = os.open(os.devnull, os.O_WRONLY)  # tools' logs; an error travels as an exception
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    os.environ.update(variables)
    if cores and hasattr(os, "sched_setaffinity"):  # also holds engines that have no setting
        os.sched_setaffinity(0, cores)


def start(opener: Callable[..., Run], path: Path, threads: int, feeds: Feeds) -> tuple[list, float]:
    """Import and load an engine. Returns all feeds' outputs, and the seconds until the first."""
    global _run, _feeds
    began = time.perf_counter()
    _run, _feeds = opener(path, threads), feeds
    loading = time.perf_counter() - began
    outputs, seconds = call_once(feeds)
    return outputs, loading + seconds


def call_once(feeds: Feeds) -> tuple[list, float]:
    """All feeds' outputs from the loaded engine, and the seconds until the first."""
    began, outputs, times = time.perf_counter(), [], []
    for inputs in feeds:
        for output in _run(*inputs):
            times.append(time.perf_counter() - began)
            outputs.append(kept(output))
    return outputs, times[0]


def kept(output: Any) -> Any:
    """A copy to check. Masks are sampled at every fourth row and column, to save memory."""
    if not isinstance(output, Found):
        return np.array(output)
    if output.masks is None:
        return output
    # Masks at the size of the network's input have the letterbox's bars around them.
    canvas, size = np.array(output.masks.shape[1:]), np.array(output.size)
    scale = min(canvas / size)
    bars = (canvas - size * scale) // 2
    rows, columns = (bar + (np.arange(0, end, 4) + 0.5) * scale for bar, end in zip(bars, size))
    return output._replace(
        masks=output.masks[:, rows.astype(int)[:, None], columns.astype(int)] > 0
    )


def take_turn(warm_up: float, seconds: float) -> list[float]:
    """Run for `warm_up` seconds, then time each pass over the feeds for `seconds`, at least one."""
    end = time.perf_counter() + warm_up
    while time.perf_counter() < end:
        _pass()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (began := time.perf_counter()) < end or not times:
        _pass()
        times.append(time.perf_counter() - began)
    return times


def _pass() -> None:
    for inputs in _feeds:
        for _ in _run(*inputs):
            pass


def peak_megabytes() -> float:
    """The most memory that this process has held."""
    if sys.platform == "linux":  # where getrusage counts the parent's memory too
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1.024e-3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def open_pytorch(path: Path, threads: int) -> Run:
    """Frozen TorchScript with channels last."""
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.set_flush_denormal(True)
    last = torch.channels_last
    net = torch.jit.freeze(torch.jit.load(path).to(memory_format=last).eval())

    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        result = net(*(torch.from_numpy(x).contiguous(memory_format=last) for x in inputs))
        return [tensor.numpy() for tensor in (result if isinstance(result, tuple) else [result])]

    return run


def open_openvino(path: Path, threads: int, precision: str = "f32") -> Run:
    """A float or an NNCF file, with inputs and outputs that are not copied."""
    return peers.openvino_model(path, threads, precision, share_outputs=True)


def open_stock(path: Path, threads: int) -> Run:
    """What `tvm.compile` made, with no pass or schedule of ours."""
    os.environ["TVM_NUM_THREADS"] = str(threads)
    import tvm
    from tvm import relax

    main = relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())["main"]

    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        result = main(*map(tvm.runtime.tensor, inputs))
        return [part.numpy() for part in ([result] if hasattr(result, "numpy") else result)]

    return run


def open_d2py(path: Path, threads: int) -> Run:
    """A saved model."""
    return d2py.Model.load(path, threads=threads)


def open_detector(path: Path, threads: int) -> Run:
    """A saved detector. Reading `masks` makes each a full array of the photo's size."""
    from d2py.data import read_photo
    from d2py.vision import Detector

    detector = Detector.load(path, threads)

    def run(source: Path) -> Iterator[Found]:
        results: Iterable[Any]
        if source.suffix == ".jpg":
            results = [(image := read_photo(source), detector(image))]
        else:
            results = ((frame.image, found) for frame, found in detector.stream(source))
        for image, found in results:
            yield Found(image.shape[:2], found.boxes, found.scores, found.classes, found.masks)

    return run


def open_ultralytics(path: Path, _: int, task: str | None = None, full_masks: bool = True) -> Run:
    """Ultralytics' `predict`. Without `full_masks`, masks have the size of the network's input."""
    import torch
    from ultralytics import YOLO

    model = YOLO(path.parent if path.suffix == ".xml" else path, task)

    def run(source: Path) -> Iterator[Found]:
        options = {"retina_masks": full_masks, "device": "cpu", "verbose": False}
        for result in model.predict(str(source), stream=True, **options):
            if torch.get_num_threads() > 1:  # or its idle threads take the cores from OpenVINO's
                torch.set_num_threads(1)
            rows = result.boxes.data.numpy()
            masks = result.masks.data.numpy() if result.masks else None
            yield Found(result.orig_shape, rows[:, :4], rows[:, 4], rows[:, 5], masks)

    return run
