"""How `make lab` opens a page, so that it reads as on the site."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from jupytext import AsyncTextFileContentsManager
from nbformat import NotebookNode
from nbformat.v4 import new_markdown_cell

from tools import directives, pages

# JupyterLab follows a link to a cell's id, but not one to the anchor that MyST gives a heading.
_ANCHOR, _CELL_ID = ".md#", ".md#cell-id="


class Pages(AsyncTextFileContentsManager):
    """Jupytext's contents manager. What it changes in a page on opening, it undoes on saving."""

    async def get(self, path: str, content: bool = True, *args: Any, **options: Any) -> Any:
        model = await super().get(path, content, *args, **options)
        if content and model["type"] == "notebook" and (file := self._page(path)):
            notebook = model["content"]
            notebook.cells = [part for cell in notebook.cells for part in _opened(cell, file)]
            # Or the kernel would add this, and an untouched page would count as edited.
            notebook.metadata.language_info = IPythonKernel.language_info
            pages.fold(notebook)
        return model

    async def save(self, model: Any, path: str = "") -> Any:
        if model.get("type") == "notebook" and self._page(path):
            model["content"]["cells"] = _restored(model["content"]["cells"])
        return await super().save(model, path)

    def _page(self, path: str) -> Path | None:
        file = Path(self.root_dir, path.strip("/")).resolve()
        return file if file.suffix == ".md" and file.is_relative_to(pages.ROOT / "doc") else None


def _opened(cell: NotebookNode, file: Path) -> Iterator[NotebookNode]:
    """Prose becomes a cell for each section, with its included tables written out."""
    if cell.cell_type != "markdown":
        yield cell
        return
    lines, anchors = cell.source.splitlines(), pages.anchors(cell.source)
    starts = sorted({0, *anchors})
    for start, end in zip(starts, [*starts[1:], len(lines)]):
        text = "\n".join(lines[start:end]).rstrip("\n")
        written = directives.written_out(text, file)
        for directive, markdown in written.items():
            text = text.replace(directive, markdown)
        part = new_markdown_cell(text.replace(_ANCHOR, _CELL_ID), metadata=dict(cell.metadata))
        before = "".join(f"{line}\n" for line in lines[:start])
        gap = before.removeprefix(before.rstrip("\n"))
        part.metadata.opened = {"gap": gap, "written_out": list(written.items())}
        if re.fullmatch(r"[a-z0-9_-]{1,64}", anchors.get(start, "")):
            part.id = anchors[start]
        yield part


def _restored(cells: list[Any]) -> list[Any]:
    kept: list[Any] = []
    for cell in cells:
        opened = cell["metadata"].pop("opened", {})
        if cell["cell_type"] == "markdown":
            cell["source"] = "".join(cell["source"]).replace(_CELL_ID, _ANCHOR)
            for directive, markdown in opened.get("written_out", []):
                cell["source"] = cell["source"].replace(markdown, directive, 1)
            if opened.get("gap") and kept and kept[-1]["cell_type"] == "markdown":
                kept[-1]["source"] += opened["gap"] + cell["source"]
                continue
        kept.append(cell)
    return kept
