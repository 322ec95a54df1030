"""A built model: NumPy arrays in, NumPy arrays out."""

import threading
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine, VMInstrumentReturnKind

from d2py.errors import InputError, UnsupportedError
from d2py.runtime.host import CPU, host_cpu
from d2py.runtime.threads import check_threads, usable_cores, use_threads


class TensorSpec(NamedTuple):
    """The name, shape and element type of an input or an output."""

    name: str
    shape: tuple[int, ...]
    dtype: str


class KernelTime(NamedTuple):
    """The median time of one kernel call, and the source layer that it computes."""

    layer: str
    kernel: str
    seconds: float


class Model:
    """What `d2py.build` returns. Call it with arrays, by position or by name, from any thread.

    Taught in :doc:`/doc/yolo/anatomy` and :doc:`/doc/deploy/save-load`.
    """

    def __init__(
        self,
        executable: tvm.runtime.Executable,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        cpu: CPU,
        threads: int | None = None,
        kernels: Sequence[tuple[str, str]] = (),
    ) -> None:
        check_threads(threads)
        self.executable = executable
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.cpu = cpu
        self.requested_threads = threads
        self.threads = min(int(threads or len(usable_cores())), len(usable_cores()))
        self.kernels = tuple(kernels)  # (layer, kernel) for each call that `main` makes, in order
        self._caller = threading.local()

    def __call__(self, /, *arrays: np.ndarray, **named: np.ndarray) -> tuple[np.ndarray, ...]:
        """Runs the model. The results are the caller's: no later call touches them."""
        tensors = self._tensors(arrays, named)
        if not hasattr(self._caller, "main"):  # a virtual machine serves one thread at a time
            self._caller.main = self._start()["main"]
        use_threads(self.threads)
        return tuple(np.from_dlpack(result) for result in self._caller.main(*tensors))

    def time(self, /, *arrays: np.ndarray, **named: np.ndarray) -> np.ndarray:
        """The seconds that each call took, over half a second of calls that follow a warm-up."""
        seconds: list[float] = []
        for duration in (0.1, 0.5):
            seconds, end = [], perf_counter() + duration
            while len(seconds) < 3 or perf_counter() < end:
                start = perf_counter()
                self(*arrays, **named)
                seconds.append(perf_counter() - start)
        return np.array(seconds)

    def profile(self, /, *arrays: np.ndarray, **named: np.ndarray) -> list[KernelTime]:
        """The time of each kernel within a whole run. Measuring adds a few microseconds to each."""
        tensors, machine = self._tensors(arrays, named), self._start()
        kernels = {kernel for _, kernel in self.kernels}
        stamps: list[float] = []

        def stamp(_: object, symbol: str, *__: object) -> int:
            if symbol in kernels:  # called before and after each kernel
                stamps.append(perf_counter())
            return VMInstrumentReturnKind.NO_OP

        machine.set_instrument(stamp)
        use_threads(self.threads)
        runs = 21
        for _ in range(runs):
            machine["main"](*tensors)
        seconds = np.median(np.diff(np.reshape(stamps, (runs, len(self.kernels), 2))), axis=0)
        return [KernelTime(*k, float(s)) for k, (s,) in zip(self.kernels, seconds, strict=True)]

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {dtype}{list(shape)}" for name, shape, dtype in specs)
            for specs in (self.inputs, self.outputs)
        )
        return f"Model({inputs} -> {outputs})"

    def _start(self) -> VirtualMachine:
        if missing := host_cpu().lacks(self.cpu):
            raise UnsupportedError(
                f"This model was built for another CPU: this one lacks {', '.join(missing)}. "
                "Save it and run it there, or build it again without `target`."
            )
        return VirtualMachine(self.executable, tvm.cpu())

    def _tensors(self, arrays: Sequence[Any], named: dict[str, Any]) -> list[tvm_ffi.Tensor]:
        names = [spec.name for spec in self.inputs]
        if len(arrays) > len(names) or set(named) != set(names[len(arrays) :]):
            raise InputError(
                f"The model takes the inputs {names}, each once, but got {len(arrays)} by position "
                f"and {list(named)} by name."
            )
        given = [*arrays, *(named[name] for name in names[len(arrays) :])]
        return [_tensor(spec, array) for spec, array in zip(self.inputs, given, strict=True)]


def _tensor(spec: TensorSpec, given: Any) -> tvm_ffi.Tensor:
    array = np.asarray(given)
    if array.dtype != spec.dtype:
        raise InputError(
            f"Input {spec.name!r} must be an array of {spec.dtype}, but got a "
            f"{type(given).__name__} of {array.dtype}. Preprocess it, or convert it with "
            f".astype({spec.dtype!r})."
        )
    if array.shape != spec.shape:
        raise InputError(
            f"Input {spec.name!r} has shape {array.shape}, but the model was built for "
            f"{spec.shape}. Resize it, or load the model with other `shapes` and build it again."
        )
    # The kernels read the caller's memory in place, whatever its alignment.
    return tvm_ffi.from_dlpack(np.require(array, requirements="CAW"))
