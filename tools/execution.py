"""Executing a page through a cache, and checking its outputs."""

import hashlib
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode

import d2py
from d2py.book.assets import DECLARED, strict
from d2py.utils.file import atomic_write
from tools import pages
from tools.names import names
from tools.pages import Fault, PageError

CELL_SECONDS = 900
# TVM says this of some CPUs, and it does no harm. d2py hides it, but a page's subprocess cannot.
CLOCK_SPEEDS = re.compile(r"^.*more than two frequencies detected!.*\n?", re.MULTILINE)
ABSOLUTE_PATH = re.compile(r"(?<![\w.])/(home|root|tmp|usr|var|opt|Users|private)/[\w.]+")
# Linux counts kilobytes, macOS bytes.
_PEAK_MEMORY = (
    "__import__('resource').getrusage(0).ru_maxrss"
    " * (1 if __import__('sys').platform == 'darwin' else 1024)"
)


@dataclass
class Run:
    """What executing a page gave."""

    key: str = ""
    #: For each code cell, its outputs, or None if it needs an asset that is missing.
    outputs: list[list[dict[str, Any]] | None] = field(default_factory=list)
    #: The text of each {eval} expression that has a value.
    values: dict[str, str] = field(default_factory=dict)
    seconds: float = 0
    peak_bytes: int = 0


def package_digest() -> str:
    """Changes with any edit to d2py or set_env, and with any installed package's version."""
    package = Path(d2py.__file__).parent
    files = [f for f in package.rglob("*") if f.is_file() and "__pycache__" not in f.parts]
    digest = hashlib.sha256()
    for file in [package.parent / "set_env.py", Path(__file__), *sorted(files)]:
        digest.update(file.name.encode() + file.read_bytes())
    versions = sorted({f"{dist.name} {dist.version}" for dist in metadata.distributions()})
    return hashlib.sha256(digest.digest() + repr(versions).encode()).hexdigest()


def execute(page: NotebookNode, cache: Path, context: str, partly: bool) -> tuple[Run, bool]:
    """Fill in the page's outputs. Returns the run, and whether it came from the file `cache`.

    That file serves while the code and `context` stay the same. A failure is never cached.
    With `partly`, an asset is missing, and the cells that fail without it are left out.
    """
    inputs: list[Any] = [context]
    for cell in page.cells:
        is_code = cell.cell_type == "code"
        inputs += [cell.source] if is_code else [[e] for _, e in pages.expressions(cell.source)]
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    run = Run(**json.loads(cache.read_text("utf-8"))) if cache.exists() else Run()
    # A warning's cause may lie outside the key, and be gone.
    doubtful = strict() and any(any(_stray(outputs or [])) for outputs in run.outputs)
    cached = run.key == key and not doubtful
    if not cached:
        cache.unlink(missing_ok=True)
        run = _run(page, partly)
        run.key = key
        with atomic_write(cache) as draft:
            draft.write_text(json.dumps(asdict(run)), "utf-8")
    for count, ((_, cell), outputs) in enumerate(zip(pages.code_cells(page), run.outputs), 1):
        if outputs is not None:
            cell.update(outputs=nbformat.from_dict(outputs), execution_count=count)
    return run, cached


def output_faults(page: NotebookNode) -> Iterator[Fault]:
    """Each output that does not belong in a book."""
    for line, cell in pages.code_cells(page):
        for fault in _stray(cell.outputs):
            yield line, fault
        kinds = [kind for output in cell.outputs for kind in output.get("data", {})]
        if any(kind.startswith("image/") for kind in kinds) and not description(cell):
            yield line, "describe the cell's figure, in a line `:alt: One short sentence.`"


def description(cell: NotebookNode) -> str:
    """The alternative text of a cell's figures. A diagram from `draw` brings its own."""
    bundles = [output.get("data", {}) for output in cell.outputs]
    own = [bundle.get("text/plain", "") for bundle in bundles if "image/svg+xml" in bundle]
    return str(cell.metadata.get("alt") or "; ".join(own))


def _stray(outputs: list[dict[str, Any]]) -> Iterator[str]:
    for output in outputs:
        text = output.get("text") or output.get("data", {}).get("text/plain", "")
        if output.get("name") == "stderr":
            yield f"the cell prints a warning or a log:\n{text[:600]}"
        elif ABSOLUTE_PATH.search(text) or f"{Path.cwd()}/" in text or sys.prefix in text:
            yield f"the cell prints an absolute path:\n{text[:600]}"


class _Kernel(NotebookClient):
    """Runs one piece of code at a time."""

    def run(self, source: str) -> list[NotebookNode]:
        self.nb.cells.append(nbformat.v4.new_code_cell(source))
        count = sum(cell.execution_count is not None for cell in self.nb.cells)
        cell = self.execute_cell(self.nb.cells[-1], len(self.nb.cells) - 1, count + 1)
        for output in cell.outputs:
            if output.output_type == "stream":
                output.text = CLOCK_SPEEDS.sub("", output.text)
        return [output for output in cell.outputs if output.get("text") != ""]

    def text(self, expression: str) -> str:
        # A library's thread may print meanwhile, so the answer is an output of a type of its own.
        outputs = self.run(f"display({{'text/x-value': str(({expression}))}}, raw=True)")
        return next(o.data["text/x-value"] for o in outputs if "text/x-value" in o.get("data", {}))


def _run(page: NotebookNode, partly: bool) -> Run:
    """Execute the page in an empty folder, as a downloaded notebook would be."""
    kernel = _Kernel(
        nbformat.v4.new_notebook(),
        kernel_name="python3",
        timeout=CELL_SECONDS,
        startup_timeout=300,
        shutdown_kernel="immediate",  # with PyTorch loaded, a polite exit takes over a second
        record_timing=False,
        coalesce_streams=True,
        extra_arguments=["--HistoryManager.enabled=False", "--log-level=ERROR"],
    )
    environment = {**os.environ, DECLARED: " ".join(page.metadata.get("assets", []))}
    if partly:
        environment["D2PY_OFFLINE"] = "1"  # the build has just tried the download
    run, start = Run(), time.perf_counter()
    with TemporaryDirectory() as folder, TemporaryDirectory() as leftovers:
        with kernel.setup_kernel(cwd=folder, env={**environment, "TMPDIR": leftovers}):
            for line, cell in zip(page.metadata.source_map, page.cells):
                if cell.cell_type == "code":
                    _run_cell(kernel, run, line, cell.source, partly)
                else:
                    for at, expression in pages.expressions(cell.source, line):
                        _evaluate(kernel, run, at, expression)
            run.peak_bytes = int(kernel.text(_PEAK_MEMORY))
        if litter := sorted(file.name for file in Path(folder).iterdir()):
            raise PageError(1, f"the page writes outside the scratch folder: {litter}")
    run.seconds = time.perf_counter() - start
    return run


def _run_cell(kernel: _Kernel, run: Run, line: int, source: str, partly: bool) -> None:
    try:
        run.outputs.append(list(kernel.run(source)))
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        # A missing asset shows in many ways: no weights, no compiler, no file from an earlier cell.
        if not (partly and isinstance(error, CellExecutionError)):
            cause = re.sub(r"\x1b\[[\d;]*m", "", str(error))
            raise PageError(line, f"code cell {len(run.outputs) + 1} failed. {cause}") from error
        run.outputs.append(None)
        # What the cell left half done must not be used: a cell that reads it now fails in turn.
        kernel.run("\n".join(f"globals().pop({name!r}, None)" for name in names(source).sets))


def _evaluate(kernel: _Kernel, run: Run, line: int, expression: str) -> None:
    try:
        value = kernel.text(expression)
    except CellExecutionError as error:
        if None in run.outputs:
            return
        message = f"{{eval}}`{expression}` failed. {error.ename}: {error.evalue}"
        raise PageError(line, message) from error
    if run.values.setdefault(expression, value) != value:
        raise PageError(line, f"{{eval}}`{expression}` had another value above: use a new name")
