"""The files that the engines run: exported, quantized and compiled once, then kept in scratch.

Exports and the peers' files depend neither on d2py's source nor on where the checkout lies.
"""

import set_env

import hashlib
import inspect
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import d2py
from benchmarks import peers, steps
from benchmarks.steps import Step
from benchmarks.worker import Process
from benchmarks.workloads import FileToResults, Workload
from d2py.utils.cores import usable_cores
from d2py.utils.file import atomic_write

CACHE = set_env.SCRATCH / "benchmarks"
_MOST_PROCESSES = 4  # each takes gigabytes
_source = cache(inspect.getsource)


@dataclass(frozen=True)
class File:
    """What one step makes of one workload."""

    step: Step
    work: Workload
    target: str | None = None

    @classmethod
    def of(cls, step: Step, work: Workload, target: str | None = None) -> "File":
        """Workloads and targets share a file where it would be the same."""
        if isinstance(work, FileToResults) and step.file != steps.EXPECTED.file:
            work = work.detector
        return cls(step, work, target if step.by_target else None)

    def __str__(self) -> str:
        return f"{self.work.name}/{self.step.file.split('/')[0]}-{self.target or 'host'}"

    @property
    def source(self) -> "File | None":
        """The file that it is made from."""
        return File.of(self.step.source, self.work, self.target) if self.step.source else None

    @property
    def key(self) -> str:
        """Changes with all that the file depends on."""
        code: list[Any] = [peers, type(self.work), getattr(self.step.make, "func", self.step.make)]
        recipe = [repr(self.work), *map(_source, code), *map(_version, self.step.tools)]
        sources = [self.source.key] if self.source else map(Path.read_bytes, self.work.files)
        return _digest([*recipe, *sources])

    @property
    def path(self) -> Path:
        """Where it is, or will be."""
        return CACHE / str(self) / self.key / self.step.file

    def get(self, process: Process | None = None) -> Path:
        """Its path, once it is there."""
        if not self.path.exists():
            self.make(process)
        return self.path

    def make(self, process: Process | None = None) -> tuple[float, float]:
        """Make it anew, in `process` or else in this one. Returns what `steps.timed` does."""
        source, home = self.source.get(process) if self.source else None, CACHE / str(self)
        shutil.rmtree(home, ignore_errors=True)
        with atomic_write(home / self.key) as draft:
            (draft / self.step.file).parent.mkdir(parents=True)
            arguments = self.step, self.work, source, draft / self.step.file, self.target
            return process.call(steps.timed, *arguments) if process else steps.timed(*arguments)

    def ready(self) -> Path:
        """As `get`, but a tool that crashes, or sets variables, leaves this process alone."""
        if not self.path.exists():
            with Process() as process:
                self.make(process)
        return self.path

    def time_to_make(self) -> tuple[float, float]:
        """As `make`, in a fresh process that has the machine to itself."""
        if self.source:
            self.source.ready()
        with Process() as process:
            return self.make(process)


def prepare_all(files: Iterable[File]) -> bool:
    """Make the missing files side by side. Returns whether all could be made."""
    wanted, pending = {}, list(files)
    while pending:
        file = pending.pop(0)
        wanted[str(file)] = file
        if file.source:
            pending.append(file.source)
    missing = [file for file in wanted.values() if not file.path.exists()]

    def make(process: Process, file: File) -> None:
        if file.source and not file.source.path.exists():
            raise d2py.Error(f"{file.source} is missing")
        began = time.perf_counter()
        file.make(process)
        print(f"  prepared {file} in {time.perf_counter() - began:.0f} s", flush=True)

    # The longest go first, so that no core is left waiting for one at the end.
    missing.sort(key=lambda file: "d2py:quantize" not in file.step.imports)
    stages = [[file for file in missing if file.step.depth == depth] for depth in range(3)]
    return side_by_side(make, stages)


def side_by_side(job: Callable[[Process, Any], None], stages: Sequence[Sequence[Any]]) -> bool:
    """`job(process, item)` for all items, stage by stage. Returns whether none has failed.

    Each process has its share of the cores, and serves many items, since imports take seconds.
    """
    cores = usable_cores()
    count = min(len(cores), _MOST_PROCESSES, max(map(len, stages)))
    if not count:
        return True
    idle: SimpleQueue[tuple[Process, list[int]]] = SimpleQueue()

    def run(item: Any) -> bool:
        process, share = idle.get()
        try:
            job(process, item)
            return True
        except Exception as error:
            print(f"  {item} failed: {error}", flush=True)
            process = stack.enter_context(Process(share))  # the old one may have crashed
            return False
        finally:
            idle.put((process, share))

    with ThreadPoolExecutor(count) as pool, ExitStack() as stack:
        for share in (cores[index::count] for index in range(count)):
            idle.put((stack.enter_context(Process(share)), share))
        done = [success for stage in stages for success in pool.map(run, stage)]
    return all(done)


@cache
def _version(tool: str) -> str:
    if tool != "d2py":
        return metadata.version(tool)
    files = sorted(Path(d2py.__file__).parent.rglob("*.py"))
    return _digest(map(Path.read_bytes, files))


def _digest(parts: Iterable[str | bytes]) -> str:
    data = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(data).hexdigest()[:16]
