"""Ruff on the pages' cells, and the one form of a page that JupyterLab saves unchanged."""

import difflib
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import jupytext
import nbformat
from jupytext.config import load_jupytext_configuration_file
from nbformat import NotebookNode

from d2py.utils.file import atomic_write, mkdir
from tools import pages

_TEMPLATE = Path("doc/_template.md")


def lint(paths: list[Path], fix: bool) -> bool:
    """Print each fault with its page and line. With `fix`, first mend what can be mended."""
    faults: list[tuple[Path, int, str]] = []
    notebooks = {}
    for path in paths:
        try:
            notebooks[path] = pages.read(path.read_text("utf-8"))
        except pages.PageError as error:
            faults.append((path, error.line, str(error)))
    findings = _ruff(notebooks, fix)
    for path, page in notebooks.items():
        old, new = path.read_text("utf-8"), as_saved(page)
        if fix and new != old:
            with atomic_write(path) as draft:
                draft.write_text(new, "utf-8")
        elif new != old:
            faults.append((path, *_first_change(old, new)))
        text = path.read_text("utf-8")
        written, lines = pages.read(text), text.splitlines()
        faults += [(path, *fault) for fault in pages.source_faults(written)]
        faults += [(path, *fault) for fault in pages.rerun_faults(written)]
        for index, row, message in findings.get(path, []):
            fence, cell = pages.code_cells(written)[index]
            first = lines.index(cell.source.splitlines()[0], fence)  # past the cell's options
            faults.append((path, first + row, message))
    for path, line, message in sorted(faults):
        print(f"{path}:{line}: {message}")
    return not faults


def as_saved(page: NotebookNode) -> str:
    """The text that JupyterLab writes for the page, under the template's header."""
    config = load_jupytext_configuration_file("pyproject.toml")
    notebook = jupytext.reads(_TEMPLATE.read_text("utf-8"), "md:myst", config=config)
    notebook.metadata.assets = page.metadata.get("assets", [])
    notebook.cells = page.cells
    return str(jupytext.writes(notebook, "md:myst", config=config))


def _ruff(notebooks: dict[Path, NotebookNode], fix: bool) -> dict[Path, list[tuple[int, int, str]]]:
    """Format the code cells in place. Returns each page's findings, as cell, row and message."""
    ruff = [sys.executable, "-m", "ruff", "--config", str(Path("pyproject.toml").resolve())]
    with TemporaryDirectory() as folder:

        def run(*arguments: str) -> str:
            done = subprocess.run([*ruff, *arguments], cwd=folder, capture_output=True, text=True)
            if "json" in arguments and not done.stdout:
                sys.exit(done.stderr)
            return done.stdout

        # Ruff can read the cells only as notebooks.
        copies = {Path(folder, p).resolve().with_suffix(".ipynb"): p for p in notebooks}
        for copy, path in copies.items():
            cells = [cell for _, cell in pages.code_cells(notebooks[path])]
            mkdir(copy.parent)
            metadata = notebooks[path].metadata
            nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), copy)
        if fix:
            run("check", "--fix-only")
            run("format")
        report = json.loads(run("check", "--output-format", "json"))
        run("format")
        for copy, path in copies.items():
            formatted = nbformat.read(copy, as_version=4).cells
            for (_, cell), mended in zip(pages.code_cells(notebooks[path]), formatted):
                cell.source = mended.source
    findings: dict[Path, list[tuple[int, int, str]]] = {}
    for found in report:
        finding = (
            found["cell"] - 1,
            found["location"]["row"],
            f"{found['code']} {found['message']}",
        )
        findings.setdefault(copies[Path(found["filename"])], []).append(finding)
    return findings


def _first_change(old: str, new: str) -> pages.Fault:
    before, after = old.splitlines(keepends=True), new.splitlines(keepends=True)
    changes = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    line = next(start for kind, start, *_ in changes if kind != "equal") + 1
    return line, "`make format` would change this line"
