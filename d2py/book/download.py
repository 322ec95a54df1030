"""A page as a notebook to download, for a Jupyter that knows nothing of MyST or of the book."""

import copy
import re
import textwrap
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.directives.code import LiteralIncludeReader
from sphinx.util import docname_join

from d2py.book import pages

_GLUED = re.compile(r"\{glue(?::\w*)?\}`([^`:]+)(?::([^`]*))?`")
_BARE_LINK = re.compile(r"\{doc\}`([^`<]+)`")
_DIRECTIVE = re.compile(r"(?ms)^```\{(literalinclude|warning)\} ?(.*?)\n(.*?)^```$")
_HOW_TO_RUN = (
    "---\nThis notebook needs the book's package. In a checkout of the book, run "
    '`pip install ".[notebooks]"`.'
)


def without_glue(page: NotebookNode, values: dict[str, str] | None = None) -> None:
    """Write glued values into the prose, and a question mark where there is none."""

    def text(match: re.Match[str]) -> str:
        value = (values or {}).get(match[1])
        if value is not None and match[2]:
            return format(float(value.replace(",", "")), match[2])
        return "?" if value is None else value

    for cell in page.cells:
        if cell.cell_type == "markdown":
            cell.source = _GLUED.sub(text, cell.source)


def _title(root: Path, name: str, target: str) -> str:
    """The title of the page that the page `name` links to as `target`."""
    path = root / docname_join(name, f"{target}.md")
    heading = re.search(r"(?m)^# (.*)$", path.read_text("utf-8")) if path.exists() else None
    return heading[1] if heading else target


def _plain_markdown(root: Path, directive: re.Match[str]) -> str:
    """An included piece of source as a block of code, or a warning as a quotation."""
    kind, argument, body = directive.groups()
    if kind == "warning":
        return textwrap.indent(f"**Warning.** {body.strip()}", "> ")
    options = dict(re.findall(r'(?m)^:([\w-]+): "?(.*?)"?$', body))
    options.pop("dedent", None)  # all of it is dedented below
    try:
        code, _ = LiteralIncludeReader(f"{root}{argument}", options, Config()).read()
    except (OSError, ValueError):
        return directive[0]  # Sphinx reports it, with the line
    language = options.get("language", "python")
    return f"From `{argument[1:]}`:\n\n```{language}\n{textwrap.dedent(code)}```"


def standalone(page: NotebookNode, root: Path, name: str) -> NotebookNode:
    """The page as plain Jupyter shows it best: values and links as text, and no build metadata."""
    notebook = copy.deepcopy(page)
    outputs = [output for _, cell in pages.code_cells(notebook) for output in cell.outputs]
    scraps = [output for output in outputs if "scrapbook" in output.get("metadata", {})]
    values = {s.metadata.scrapbook.name: str(next(iter(s.data.values()))) for s in scraps}
    without_glue(notebook, values)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = _BARE_LINK.sub(lambda to: f"*{_title(root, name, to[1])}*", cell.source)
            cell.source = re.sub(r"\{(?:doc|term|ref)\}`([^`<]+?)( <.*?>)?`", r"*\1*", cell.source)
            cell.source = re.sub(r"(?m)\{py:\w+\}|^\([\w-]+\)=$", "", cell.source)
            cell.source = _DIRECTIVE.sub(lambda found: _plain_markdown(root, found), cell.source)
    notebook.cells.append(nbformat.v4.new_markdown_cell(_HOW_TO_RUN))
    for key in ("source_map", "jupytext", "file_format"):
        notebook.metadata.pop(key, None)
    return notebook


def offer_notebook(app: Sphinx, name: str, template: str, context: Any, tree: Any) -> None:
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
