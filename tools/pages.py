"""A page as a notebook: reading it, and checking what can be checked without running it."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from jupytext import myst
from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdit_py_plugins.colon_fence import colon_fence_plugin
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.myst_role import myst_role_plugin
from myst_parser.mdit_to_docutils.base import default_slugify
from nbformat import NotebookNode

from d2py.book.assets import REGISTRY
from tools import formulas
from tools.names import names

ROOT = Path(__file__).resolve().parents[1]
#: A line of a page, counted from 1, and what is wrong there.
Fault = tuple[int, str]
TAGS = ("solution", "hide-input", "remove-input")
_OPTIONS = ("tags", "alt")
_HEADER = ("assets", "jupytext", "kernelspec")
MARKDOWN = (
    MarkdownIt("commonmark")
    .enable("table")
    .use(colon_fence_plugin)
    .use(dollarmath_plugin)
    .use(myst_role_plugin)
)


class PageError(Exception):
    """A page cannot be read, or one of its cells failed."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def every_page() -> list[Path]:
    """The pages and the template, without the copies that JupyterLab keeps in hidden folders."""
    return sorted(p for p in Path("doc").rglob("*.md") if ".ipynb_checkpoints" not in p.parts)


def read(text: str) -> NotebookNode:
    """A page as a notebook without outputs. Its `source_map` has the first line of each cell."""
    tokens = myst.get_parser().parse(text + "\n")
    if text.startswith("--") and tokens[0].type != "front_matter":
        raise PageError(1, "the front matter must stand between two lines of `---`")
    for token in tokens:
        if token.type == "front_matter":
            _check_header(token.content)
        elif token.type == "fence" and token.info.startswith(myst.CODE_DIRECTIVE):
            _check_options(token)
        elif token.type == "fence" and token.map and re.match(r"\{code.?c", token.info):
            raise PageError(token.map[0] + 1, "a cell begins with ```{code-cell} ipython3")
    page = myst.myst_to_notebook(text, add_source_map=True)
    lines, starts = text.splitlines(), page.metadata.source_map
    for index, cell in enumerate(page.cells):
        if cell.cell_type == "markdown":  # jupytext counts from 0 here, and from a blank line
            starts[index] = next(n for n in range(starts[index], len(lines)) if lines[n]) + 1
    page.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    page.metadata.language_info = {"name": "python", "pygments_lexer": "ipython3"}
    return page


def title(path: Path) -> str:
    """The first heading of a page."""
    return re.findall(r"(?m)^# (.*)$", path.read_text("utf-8"))[0]


def anchors(prose: str) -> dict[int, str]:
    """The anchor by which a link names each heading, by the heading's line, counted from 0."""
    tokens = MARKDOWN.parse(prose)
    return {
        opening.map[0]: default_slugify(text.content)
        for opening, text in pairwise(tokens)
        if opening.type == "heading_open" and opening.map
    }


def fold(page: NotebookNode) -> None:
    """Have Jupyter fold the cells that the site folds or leaves out."""
    for cell in page.cells:
        tags = cell.metadata.get("tags", [])
        if set(tags) & set(TAGS):
            cell.metadata["jupyter"] = {"source_hidden": True, "outputs_hidden": "solution" in tags}


def code_cells(page: NotebookNode) -> list[tuple[int, NotebookNode]]:
    """Each code cell, after the line of the page where it starts."""
    cells = zip(page.metadata.source_map, page.cells)
    return [(line, cell) for line, cell in cells if cell.cell_type == "code"]


def expressions(prose: str, line: int = 1) -> list[tuple[int, str]]:
    """The line and text of each {eval} expression, in prose that starts at `line`."""
    roles = (found for found in _tokens(prose, line) if found[1].type == "myst_role")
    return [(at, role.content) for at, role in roles if role.meta["name"] == "eval"]


def source_faults(page: NotebookNode) -> Iterator[Fault]:
    """Each rule that a page's text breaks."""
    cells = code_cells(page)
    if cells and not re.match(r"import set_env\b", cells[0][1].source):
        yield cells[0][0], "the first cell must start with `import set_env`"
    assertion = re.compile(r"^\s*(assert\b|[\w.]*\bassert_\w+\()", re.MULTILINE)
    if cells and not any(assertion.search(cell.source) for _, cell in cells):
        yield cells[-1][0], "the page has code but no assertion: check its result"
    for start, cell in zip(page.metadata.source_map, page.cells):
        if cell.cell_type == "markdown":
            yield from _formula_faults(cell.source, start)


def rerun_faults(page: NotebookNode) -> Iterator[Fault]:
    """Each cell that gives a new value to a name that cells share, so that order would matter."""
    cells = [(line, names(cell.source)) for line, cell in code_cells(page)]
    shared = {name for _, found in cells for name in found.reads}
    first: dict[str, int] = {}
    for line, found in cells:
        for name in sorted(found.sets & shared):
            if first.setdefault(name, line) != line:
                yield line, f"the cell at line {first[name]} sets `{name}` too: use a new name"


def _formula_faults(prose: str, start: int) -> Iterator[Fault]:
    for line, token in _tokens(prose, start):
        if token.type.startswith("math_"):
            try:
                formulas.mathml(token.content)
            except formulas.FormulaError as error:
                yield line, str(error)


def _tokens(prose: str, line: int) -> Iterator[tuple[int, Token]]:
    """Every token with its line, those inside paragraphs and folded answers too."""
    start = line
    for block in MARKDOWN.parse(prose):
        start = line + block.map[0] if block.map else start
        yield start, block
        if block.type == "colon_fence":
            yield from _tokens(block.content, start + 1)
        breaks = 0
        for child in block.children or []:
            yield start + breaks, child
            breaks += child.type in ("softbreak", "hardbreak")


def _check_header(text: str) -> None:
    def line_of(word: Any) -> int:
        return text[: max(text.find(str(word)), 0)].count("\n") + 2

    header = _mapping(text, 2, "the front matter")
    for key, value in header.items():
        if key not in _HEADER:
            message = f"the front matter has no key `{key}`. It takes: {', '.join(_HEADER)}"
            raise PageError(line_of(f"{key}:"), message)
        if key != "assets" and not isinstance(value, dict):
            raise PageError(line_of(f"{key}:"), f"copy `{key}` from doc/_template.md")
    if "kernelspec" in header and not {"name", "display_name"} <= header["kernelspec"].keys():
        raise PageError(line_of("kernelspec:"), "copy `kernelspec` from doc/_template.md")
    _check_list(header, "assets", tuple(REGISTRY), line_of("assets:"))


def _check_options(cell: Token) -> None:
    line = (cell.map or [0])[0] + 2
    if re.match(rf"({'|'.join(_OPTIONS)}): ", cell.content):
        raise PageError(line, "a cell's option starts with a colon, as in `:tags: [solution]`")
    if long_form := re.match(r"(?s)---\n(.*?)\n---", cell.content):
        options = _mapping(long_form[1], line + 1, "the cell's options")
    else:
        lines = re.findall(r"(?m)^:(.*\n)", re.split(r"(?m)^(?!:)", cell.content)[0])
        options = _mapping("".join(lines), line, "the cell's options")
    for key in options:
        if key not in _OPTIONS:
            raise PageError(line, f"a cell has no option `{key}`. It takes: {', '.join(_OPTIONS)}")
    _check_list(options, "tags", TAGS, line)


def _mapping(text: str, line: int, what: str) -> dict[str, Any]:
    """The keys and values of YAML that starts at `line`."""
    try:
        found = yaml.safe_load(text) or {}
    except yaml.YAMLError as error:
        mark = getattr(error, "context_mark", None) or getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", error)
        raise PageError(line + (mark.line if mark else 0), f"bad YAML in {what}: {cause}") from None
    if not isinstance(found, dict):
        raise PageError(line, f"{what} must have the form `key: value`, with a space after `key:`")
    return found


def _check_list(mapping: dict[str, Any], key: str, known: tuple[str, ...], line: int) -> None:
    items = mapping.get(key, [])
    if not isinstance(items, list):
        raise PageError(line, f"`{key}` must be a list in square brackets, as in [{known[0]}]")
    for item in items:
        if item not in known:
            raise PageError(line, f"`{key}` cannot hold `{item}`. Choose from: {', '.join(known)}")
