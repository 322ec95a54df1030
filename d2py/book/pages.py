"""A page as a notebook: reading it, checking it, and executing it through a cache."""

import hashlib
import os
import re
import sys
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from myst_nb.core.read import read_myst_markdown_notebook
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode

from d2py.book.assets import DECLARED, strict
from d2py.errors import Error
from d2py.utils.file import atomic_write

CELL_SECONDS = 900
# Run after the last cell. Linux counts kilobytes, macOS bytes.
_PEAK_MEMORY = (
    "import resource, sys; resource.getrusage(resource.RUSAGE_SELF).ru_maxrss"
    " * (1 if sys.platform == 'darwin' else 1024)"
)
ABSOLUTE_PATH = re.compile(r"(?<![\w.])/(home|root|tmp|usr|var|opt|Users|private)/[\w.]+")


class PageError(Error):
    """A cell failed."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


def read(text: str, path: Path) -> NotebookNode:
    """A MyST Markdown page as a notebook without outputs."""
    page = read_myst_markdown_notebook(text, add_source_map=True, path=path)
    # Whatever a reader's JupyterLab saved, these hold. Without them ruff skips the page.
    page.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    page.metadata.language_info = {"name": "python", "pygments_lexer": "ipython3"}
    return page


def code_cells(page: NotebookNode) -> list[tuple[int, NotebookNode]]:
    """Each code cell, after the line of the page where it starts."""
    cells = zip(page.metadata.source_map, page.cells)
    return [(line, cell) for line, cell in cells if cell.cell_type == "code"]


def source_faults(page: NotebookNode) -> Iterator[tuple[int, str]]:
    """The line and description of each rule that a page's code breaks."""
    cells = code_cells(page)
    if cells and not re.match(r"import set_env\b", cells[0][1].source):
        yield cells[0][0], "the first cell must start with `import set_env`"
    assertion = re.compile(r"^\s*(assert\b|[\w.]*\bassert_\w+\()", re.MULTILINE)
    if cells and not any(assertion.search(cell.source) for _, cell in cells):
        yield cells[-1][0], "the page has code but no assertion: check its result"


def output_faults(page: NotebookNode) -> Iterator[tuple[int, str]]:
    """The line and description of each output that does not belong in a book."""
    for line, cell in code_cells(page):
        for fault in _stray_outputs(cell):
            yield line, fault


def _stray_outputs(cell: NotebookNode) -> Iterator[str]:
    for output in cell.outputs:
        text = output.get("text") or output.get("data", {}).get("text/plain", "")
        if output.get("name") == "stderr":
            yield f"the cell prints a warning or a log:\n{text[:600]}"
        elif ABSOLUTE_PATH.search(text) or f"{Path.cwd()}/" in text or sys.prefix in text:
            yield f"the cell prints an absolute path:\n{text[:600]}"


def package_digest() -> str:
    """Changes with any edit to d2py or set_env, and with any installed package's version."""
    package = Path(__file__).parents[1]
    files = [f for f in package.rglob("*") if f.is_file() and "__pycache__" not in f.parts]
    digest = hashlib.sha256()
    for file in [package.parent / "set_env.py", *sorted(files)]:
        digest.update(file.name.encode() + file.read_bytes())
    versions = sorted({f"{dist.name} {dist.version}" for dist in metadata.distributions()})
    return hashlib.sha256(digest.digest() + repr(versions).encode()).hexdigest()


def execute(page: NotebookNode, cache: Path, context: str) -> bool:
    """Fill in the page's outputs, and return whether they came from the file `cache`.

    That file serves while the cells and `context` stay the same. A failure is never cached.
    """
    cells = [cell for _, cell in code_cells(page)]
    inputs = [context, [(cell.source, cell.metadata.get("tags")) for cell in cells]]
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    done = nbformat.read(cache, as_version=4) if cache.exists() else None
    if done is not None and strict() and any(any(_stray_outputs(cell)) for cell in done.cells):
        done = None  # the warning's cause may lie outside the key, and be gone
    cached = done is not None and done.metadata.key == key
    if done is None or not cached:
        cache.unlink(missing_ok=True)
        done = _run(page)
        done.metadata.key = key
        with atomic_write(cache) as draft:
            nbformat.write(done, draft)
    for cell, result in zip(cells, done.cells):
        cell.update(outputs=result.outputs, execution_count=result.execution_count)
    page.metadata.cost = done.metadata.cost
    return cached


def _run(page: NotebookNode) -> NotebookNode:
    """The page's code cells, executed in an empty folder, as a downloaded notebook would be."""
    lines, cells = zip(*code_cells(page))
    copies = [nbformat.v4.new_code_cell(cell.source, metadata=cell.metadata) for cell in cells]
    notebook = nbformat.v4.new_notebook(cells=[*copies, nbformat.v4.new_code_cell(_PEAK_MEMORY)])
    started: list[int] = []
    client = NotebookClient(
        notebook,
        kernel_name="python3",
        timeout=CELL_SECONDS,
        startup_timeout=300,
        shutdown_kernel="immediate",  # with PyTorch loaded, a polite exit takes over a second
        record_timing=False,
        coalesce_streams=True,
        skip_cells_with_tag="",
        extra_arguments=["--HistoryManager.enabled=False", "--log-level=ERROR"],
        on_cell_start=lambda cell, cell_index: started.append(cell_index),
    )
    environment = {**os.environ, DECLARED: " ".join(page.metadata.get("assets") or [])}
    start = time.perf_counter()
    with TemporaryDirectory() as folder, TemporaryDirectory() as leftovers:
        try:
            client.execute(cwd=folder, env={**environment, "TMPDIR": leftovers})
        except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
            index = min(started[-1], len(lines) - 1)
            cause = re.sub(r"\x1b\[[\d;]*m", "", str(error))
            raise PageError(f"code cell {index + 1} failed. {cause}", lines[index]) from error
        if litter := sorted(file.name for file in Path(folder).iterdir()):
            raise PageError(f"the page writes outside the scratch folder: {litter}", lines[0])
    # A library's thread may print while the last cell runs.
    (answer,) = (o for o in notebook.cells.pop().outputs if o.output_type == "execute_result")
    peak = int(answer.data["text/plain"])
    notebook.metadata.cost = {"seconds": time.perf_counter() - start, "bytes": peak}
    return notebook
