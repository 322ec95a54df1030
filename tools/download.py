"""A page as a notebook to download."""

import copy
import re
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode
from sphinx.application import Sphinx

from d2py.utils.file import atomic_write

_HOW_TO_RUN = (
    "This notebook needs the book's package. In a checkout of the book, run "
    '`pip install ".[notebooks]"`.'
)


def write(app: Sphinx, name: str, page: NotebookNode, values: dict[str, str]) -> None:
    """Put the executed page among the site's files."""
    notebook = copy.deepcopy(page)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = re.sub(r"\{eval\}`(.*?)`", lambda m: values.get(m[1], "?"), cell.source)
    notebook.cells.insert(0, nbformat.v4.new_markdown_cell(_HOW_TO_RUN))
    for key in ("source_map", "jupytext"):
        notebook.metadata.pop(key, None)
    with atomic_write(Path(app.outdir, "_notebooks", f"{name}.ipynb")) as draft:
        nbformat.write(notebook, draft)


def offer(app: Sphinx, name: str, template: str, context: Any, tree: Any) -> None:
    """Adds the notebook to the page's download menu."""
    if not Path(app.outdir, "_notebooks", f"{name}.ipynb").exists():
        return
    for menu in context.get("header_buttons", []):
        if menu.get("label") == "download-buttons":
            url = context["pathto"](f"_notebooks/{name}.ipynb", 1)
            button = {"type": "link", "url": url, "text": ".ipynb", "icon": "fas fa-code"}
            menu["buttons"].insert(
                0, {**button, "tooltip": "Download notebook", "label": "download-notebook-button"}
            )
