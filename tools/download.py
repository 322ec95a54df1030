"""A page as one file, for any Jupyter: it needs no other file of the book, and no extension."""

import base64
import copy
import html
import json
import mimetypes
import posixpath
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output
from sphinx.application import Sphinx

from d2py.utils.file import atomic_write
from tools import directives, execution, pages
from tools.source import ARCHIVE, MARKER, NAME, Source

_LINK = re.compile(r"(!?)\[([^][]*)\]\((?![a-z]+:|#)([^()#\s]+)#?([^()\s]*)\)")
_BOX = re.compile(r"(?ms)^:::\{(\w+)\} ?(.*?)\n(.*?)\n:::$")
_VALUE = re.compile(r"\{eval\}`(.+?)`")


def write_notebook(
    app: Sphinx, name: str, page: NotebookNode, values: dict[str, str], source: Source
) -> None:
    """Put the executed page among the site's files."""
    notebook = standalone(page, Path(app.srcdir, f"{name}.md"), values, source)
    path, text = Path(app.outdir, "_notebooks", f"{name}.ipynb"), nbformat.writes(notebook)
    with atomic_write(path) as draft:
        draft.write_text(text, "utf-8")
    write_script(path, text)


def write_script(path: Path, text: str) -> None:
    """Write the file as a script too: from a file:// address, a page can load nothing else."""
    with atomic_write(path.with_name(f"{path.name}.js")) as draft:
        draft.write_text(f"saveFile({json.dumps(path.name)}, {json.dumps(text)});\n")


def standalone(
    page: NotebookNode, path: Path, values: dict[str, str], source: Source
) -> NotebookNode:
    """The page at `path`, with the note on installing first."""
    cells = [new_markdown_cell(_how_to_run(source))]
    for cell in copy.deepcopy(page.cells):
        if cell.cell_type == "markdown":
            cells += _prose_cells(cell.source, path, values, source)
        else:
            _embed_diagrams(cell)
            cells.append(cell)
    metadata = {key: page.metadata[key] for key in ("kernelspec", "language_info")}
    notebook = nbformat.v4.new_notebook(cells=cells, metadata=metadata)
    pages.fold(notebook)
    return notebook


def _how_to_run(source: Source) -> str:
    if source.repository:
        where, package = "", f"{NAME}[notebooks] @ git+{source.repository}"
    else:
        where = f" It is the file `{ARCHIVE}`, in the same download menu as this notebook."
        package = f"./{ARCHIVE}[notebooks]"
    return (
        f"**Before you run this notebook,** install the book's package.{where}\n\n"
        f'```bash\npip install "{package}"\n```\n\n'
        "The outputs below come from the machine that built the book. Run all cells to replace "
        "them, and the numbers in the text, with your own."
    )


def _prose_cells(
    prose: str, path: Path, values: dict[str, str], source: Source
) -> Iterator[NotebookNode]:
    """The prose as plain Markdown. A paragraph with a number in it is a cell that shows it."""
    for directive, text in directives.written_out(prose, path).items():
        prose = prose.replace(directive, text)
    clone = source.commands("") if source.repository else f"Unpack `{ARCHIVE}`."
    attachments = {}

    def link(match: re.Match[str]) -> str:
        is_image, text, target, anchor = match.groups()
        file = Path(posixpath.normpath(path.parent / target))
        if is_image and file.is_file():  # Sphinx reports one that is not there
            kind = mimetypes.guess_type(file)[0]
            attachments[file.name] = {kind: base64.b64encode(file.read_bytes()).decode()}
            return f"![{text}](attachment:{file.name})"
        address = source.page_address(posixpath.relpath(file, pages.ROOT), anchor)
        return f"[{text}]({address})" if address else f"*{text}*"

    for part in _split_at_values(prose.replace(MARKER, clone)):
        attachments.clear()
        text = _BOX.sub(_box, _LINK.sub(link, part))
        if _VALUE.search(text):
            yield _cell_that_shows(text, values)
        else:
            yield new_markdown_cell(text, **({"attachments": attachments} if attachments else {}))


def _split_at_values(prose: str) -> list[str]:
    """The prose, cut before and after each block that holds an {eval}."""
    lines = prose.splitlines()
    cuts = [0]
    for block in pages.MARKDOWN.parse(prose):
        if block.level == 0 and block.map and _VALUE.search("\n".join(lines[slice(*block.map)])):
            cuts += block.map
    parts = ("\n".join(lines[start:end]).strip() for start, end in zip(cuts, [*cuts[1:], None]))
    return [part for part in parts if part]


def _box(match: re.Match[str]) -> str:
    kind, title, body = match.groups()
    if kind == "dropdown":
        return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"
    return textwrap.indent(f"**{title or kind.capitalize()}.** {body}", "> ", lambda _: True)


def _cell_that_shows(text: str, values: dict[str, str]) -> NotebookNode:
    parts = _VALUE.split(text)
    template = "{}".join(part.replace("{", "{{").replace("}", "}}") for part in parts[::2])
    lines = "".join(f"    {line!r}\n" for line in template.splitlines(keepends=True))
    code = (
        "# The text below, with the numbers of this run\n"
        f"paragraph = (\n{lines}).format({', '.join(parts[1::2])})\n"
        'display({"text/markdown": paragraph}, raw=True)'
    )
    shown = template.format(*(values.get(expression, "?") for expression in parts[1::2]))
    output = new_output("display_data", {"text/markdown": shown})
    return new_code_cell(code, metadata={"tags": ["hide-input"]}, outputs=[output])


def _embed_diagrams(cell: NotebookNode) -> None:
    """Jupyter shows no SVG output of a notebook that was run elsewhere, but it shows an image."""
    alt = html.escape(execution.description(cell))
    for output in cell.outputs:
        if svg := output.get("data", {}).pop("image/svg+xml", None):
            data = base64.b64encode(svg.encode()).decode()
            output.data["text/html"] = f'<img alt="{alt}" src="data:image/svg+xml;base64,{data}">'


def add_buttons(app: Sphinx, name: str, context: Any, source: Source) -> None:
    """Add the notebook, and the archive if there is one, to the page's download menu."""

    def button(url: str, text: str, tooltip: str, icon: str, label: str) -> dict[str, str]:
        looks = {"text": text, "tooltip": tooltip, "icon": f"fas fa-{icon}", "label": label}
        return {"type": "link", "url": url, **looks}

    buttons = context.get("header_buttons", [])
    for menu in (b["buttons"] for b in buttons if b.get("label") == "download-buttons"):
        if Path(app.outdir, notebook := f"_notebooks/{name}.ipynb").exists():
            url = context["pathto"](notebook, 1)
            menu.insert(0, button(url, ".ipynb", "Download notebook", "code", "download-notebook"))
        if not source.repository:
            url = context["pathto"](ARCHIVE, 1)
            menu.append(button(url, ".tar.gz", "Download the whole book", "box", "download-book"))
    if source.repository and not source.provider:  # the theme has no buttons for this host
        buttons.insert(0, button(source.repository, "", "Source repository", "code-branch", "repo"))
