"""A built model: NumPy arrays in, NumPy arrays out."""

import os
import re
import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

from d2py.errors import InputError, UnsupportedError
from d2py.runtime import team
from d2py.runtime.container import checksum_of, seal, unseal
from d2py.runtime.host import CPU, host_cpu
from d2py.runtime.library import Code, link, open_library, page_out_weights
from d2py.runtime.native import (
    TVM_VERSION,
    release_unused_memory,
    start_machine,
    tvm_ffi,
)
from d2py.runtime.threads import check_threads, run_on_pool, within_limit
from d2py.runtime.variants import TensorSpec, Variant, choose
from d2py.utils.cores import default_threads, usable_cores
from d2py.utils.file import atomic_write, temporary_folder

_starting = threading.Lock()
# A fork waits for it, or the child might inherit it locked, with no thread to release it.
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


class KernelTime(NamedTuple):
    """The median time of one kernel call, and the source layer that it computes."""

    layer: str
    kernel: str
    seconds: float


class Model:
    """What `d2py.build` returns. Call it with arrays, by position or by name, from any thread.

    It goes on working in a forked process, and it can be pickled.
    Taught in :doc:`/doc/yolo/anatomy` and :doc:`/doc/deploy/save-load`.
    """

    def __init__(
        self,
        code: Code | tvm_ffi.Module,
        variants: Sequence[Variant],
        threads: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        target: str | None = None,
    ) -> None:
        """`code` is what a back end has compiled, or the library of a saved file."""
        check_threads(threads)
        self.variants, self.metadata = tuple(variants), dict(metadata or {})
        chosen = choose(variants, target)
        self.signatures = tuple(variant.signature for variant in chosen)
        self.inputs, self.outputs = self.signatures[0]
        self.target, self.cpu, self.kernels = chosen[0].target, chosen[0].cpu, chosen[0].kernels
        self.requested_threads = None if threads is None else int(threads)
        self.threads = min(self.requested_threads or default_threads(), len(usable_cores()))
        self._code, self._requested_target = code, target
        self._by_shapes = {tuple(spec.shape for spec in v.signature.inputs): v for v in chosen}
        # A virtual machine serves one call at a time.
        self._idle: dict[str, list[tvm_ffi.Function]] = {v.function: [] for v in chosen}
        self._run = team.run if team.is_installed() else run_on_pool
        self._origin: tuple[BinaryIO, bytes] | None = None  # a saved file, and its checksum
        self._running = code if isinstance(code, tvm_ffi.Module) else None
        weakref.finalize(self, _release, vars(self)).atexit = False

    @cached_property
    def executable(self) -> Any:
        """TVM's own `VMExecutable`; after `load`, its runtime module."""
        return self._code if isinstance(self._code, tvm_ffi.Module) else self._code.whole()

    def __call__(self, /, *arrays: np.ndarray, **named: np.ndarray) -> tuple[np.ndarray, ...]:
        """Runs the model. The results are the caller's: no later call touches them."""
        variant, tensors = self._bind(arrays, named)
        idle = self._idle[variant.function]
        try:
            main = idle.pop()
        except IndexError:
            main = self._start()[variant.function]
        results = self._run(lambda: main(*tensors), within_limit(self.threads))
        idle.append(main)
        return tuple(np.from_dlpack(result) for result in results)

    def time(self, /, *arrays: np.ndarray, **named: np.ndarray) -> np.ndarray:
        """The seconds that each call took, over half a second of calls that follow a warm-up."""
        seconds: list[float] = []
        for duration in (0.1, 0.5):  # the first round is the warm-up
            seconds, end = [], perf_counter() + duration
            while len(seconds) < 3 or perf_counter() < end:
                start = perf_counter()
                self(*arrays, **named)
                seconds.append(perf_counter() - start)
        return np.array(seconds)

    def profile(self, /, *arrays: np.ndarray, **named: np.ndarray) -> list[KernelTime]:
        """The time of each kernel within a whole run. Measuring adds a few microseconds to each."""
        (variant, tensors), machine = self._bind(arrays, named), self._start()
        kernels = {kernel for _, kernel in variant.kernels}
        stamps: list[float] = []

        def stamp(_: object, symbol: str, *__: object) -> int:
            if symbol in kernels:  # called before and after each kernel
                stamps.append(perf_counter())
            return 0  # do not skip the call

        machine["set_instrument"](stamp)
        runs = 21
        for _ in range(runs):
            self._run(lambda: machine[variant.function](*tensors), self.threads)
        times = np.reshape(stamps, (runs, len(variant.kernels), 2))
        medians = np.median(times[..., 1] - times[..., 0], axis=0).tolist()
        return [KernelTime(*names, s) for names, s in zip(variant.kernels, medians, strict=True)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, a shared library. Taught in :doc:`/doc/deploy/save-load`."""
        with atomic_write(path) as draft:
            if self._origin:  # TVM cannot export a library that it has loaded
                origin, expected = self._origin
                description, checksum = unseal(origin, draft)
                if checksum != expected:
                    raise InputError(f"{origin.name} has changed since this model was loaded.")
            else:
                first, *others = (variant.to_json() for variant in self.variants)
                description = first | {
                    "variants": others,
                    "tvm": TVM_VERSION,
                    "threads": self.requested_threads,
                    "metadata": self.metadata,
                }
                link(self._code, self.cpu, draft)
            seal(draft, description)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], threads: int | None = None, target: str | None = None
    ) -> Self:
        """Opens a saved model, which is native code: load only files that you trust.

        `threads` defaults to what `build` was given, and `target` to the best instruction set in
        the file that this CPU runs. Taught in :doc:`/doc/deploy/save-load`.
        """
        check_threads(threads)
        try:
            file = Path(path).expanduser().open("rb")
        except OSError as error:
            raise InputError(f"Cannot read the saved model {path}: {error.strerror}.") from None
        try:
            # The system maps a library's file, and hands out the same code if that name is loaded
            # again. Loading a copy lets the user overwrite the file, and load the new one.
            with temporary_folder() as folder:
                library = folder / "model.so"
                description, checksum = unseal(file, library)
                listed = [description, *description.get("variants", [])]
                variants = [Variant.from_json(keys) for keys in listed]
                cpu = choose(variants, target)[0].cpu
                _check_cpu(file.name, cpu, "Build it again on this machine, or with its `target`")
                _check_tvm(file.name, description["tvm"])
                executable = open_library(library)
        except BaseException:
            file.close()
            raise
        threads = threads or description["threads"]
        model = cls(executable, variants, threads, description.get("metadata"), target)
        # The model keeps the file open, so that it can be saved again once the name is gone.
        model._origin = file, checksum
        return model

    @classmethod
    def _from_bytes(cls, saved: bytes, threads: int | None, target: str | None = None) -> Self:
        with temporary_folder() as folder:
            (folder / "pickled.so").write_bytes(saved)
            return cls.load(folder / "pickled.so", threads, target)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the saved file."""
        with temporary_folder() as folder:
            path = folder / "model.so"
            self.save(path)
            saved = path.read_bytes()
            # A process pool pickles for each task. With the file kept, only the first one links.
            if self._origin is None:
                self._origin = path.open("rb"), checksum_of(saved)
        return type(self)._from_bytes, (saved, self.requested_threads, self._requested_target)

    def __copy__(self) -> Self:
        return self  # no call changes a model

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def __repr__(self) -> str:
        def text(specs: Sequence[TensorSpec]) -> str:
            return ", ".join(f"{name}: {dtype}{list(shape)}" for name, shape, dtype in specs)

        each = (f"{text(inputs)} -> {text(outputs)}" for inputs, outputs in self.signatures)
        return f"Model({'; '.join(each)})"

    def _start(self) -> tvm_ffi.Module:
        _check_cpu("This model", self.cpu, "Save it and run it there, or build it without `target`")
        # Starting a machine writes to its executable, which is not thread-safe, and after which
        # TVM would log a warning for each constant on export. So `executable` is another one.
        with _starting:
            if self._running is None:
                self._running = self._code.whole().jit()
            return start_machine(self._running)

    def _bind(
        self, arrays: Sequence[Any], named: dict[str, Any]
    ) -> tuple[Variant, list[tvm_ffi.Tensor]]:
        """The variant for a call's shapes, and its arguments in order."""
        names = [spec.name for spec in self.inputs]
        if len(arrays) > len(names) or set(named) != set(names[len(arrays) :]):
            raise InputError(
                f"The model takes the inputs {names}, each once, but got {len(arrays)} by position "
                f"and {list(named)} by name."
            )
        given = [*arrays, *(named[name] for name in names[len(arrays) :])]
        given = [_array(spec, array) for spec, array in zip(self.inputs, given, strict=True)]
        shapes = tuple(array.shape for array in given)
        if shapes not in self._by_shapes:
            raise _wrong_shapes(names, shapes, list(self._by_shapes))
        return self._by_shapes[shapes], [tvm_ffi.from_dlpack(array) for array in given]


def _release(attributes: dict[str, Any]) -> None:
    if origin := attributes["_origin"]:
        origin[0].close()
    if isinstance(attributes["_code"], tvm_ffi.Module):
        page_out_weights(attributes["_code"])
    attributes.clear()
    release_unused_memory()


def _check_cpu(subject: str, needed: CPU, advice: str) -> None:
    if missing := host_cpu().lacks(needed):
        raise UnsupportedError(
            f"{subject} was built for another CPU: this one lacks {', '.join(missing)}. {advice}."
        )


def _check_tvm(subject: str, needed: str) -> None:
    """A later TVM runs an earlier one's models, but not the other way round."""
    if _major_minor(TVM_VERSION) < _major_minor(needed):
        raise UnsupportedError(
            f"{subject} needs TVM {needed} or later, and this is {TVM_VERSION}. Upgrade d2py."
        )


def _major_minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _array(spec: TensorSpec, given: Any) -> np.ndarray:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"Input {spec.name!r} is no array: {error}") from error
    if array.dtype != spec.dtype:
        raise InputError(
            f"Input {spec.name!r} must be an array of {spec.dtype}, but got a "
            f"{type(given).__name__} of {array.dtype}. Preprocess it, or convert it with "
            f".astype({spec.dtype!r})."
        )
    # The kernels read the caller's memory in place, whatever its alignment.
    return np.require(array, requirements=("C", "A", "W"))


def _wrong_shapes(names: Sequence[str], given: tuple, built: Sequence[tuple]) -> InputError:
    remedy = "Resize it, or load the model with other `shapes` and build it again."
    for name, shape, shapes in zip(names, given, zip(*built), strict=True):
        if shape not in shapes:
            choices = " or ".join(map(str, dict.fromkeys(shapes)))
            return InputError(
                f"Input {name!r} has shape {shape}, but the model was built for {choices}. {remedy}"
            )
    return InputError(f"The inputs have shapes {given}, but the model takes {built}. {remedy}")
