"""The Sphinx extension: executes and checks each page, and hands it to MyST-NB to render."""

import functools
import hashlib
import os
import re
from pathlib import Path
from typing import Any

import nbformat
from docutils import nodes
from nbformat import NotebookNode
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.util import logging
from sphinx.util.docutils import SphinxRole

from d2py.book import assets
from tools import download, execution, formulas, links, pages, source
from tools.pages import Fault, PageError

_LOGGER = logging.getLogger(__name__)
_GENERATED = re.compile(r"\.|_build$|_scratch$|__pycache__$")
_FOLDED = {"code_prompt_show": "Show the solution", "code_prompt_hide": "Hide the solution"}


class Book:
    """One build's handlers, and what they have to report at its end."""

    def __init__(self) -> None:
        self.digest = execution.package_digest()
        self.source = source.Source.find()
        self.runs: dict[str, execution.Run] = {}
        self.missing: dict[str, list[str]] = {}
        self.warnings: list[str] = []
        self.failed: list[str] = []

    def read(self, app: Sphinx, name: str, text: list[str]) -> None:
        """Replace a page's Markdown with its executed notebook."""
        faults: list[Fault] = []
        page = pages.read(f"# {name}")  # stands in for a page that cannot be read
        try:
            page = pages.read(text[0])
            faults += pages.source_faults(page)
            if pages.code_cells(page) or any(pages.expressions(c.source) for c in page.cells):
                faults += self._execute(app, name, page)
                download.write_notebook(app, name, page, self.runs[name].values, self.source)
        except PageError as error:
            faults.append((error.line, str(error)))
        for line, fault in faults:
            _LOGGER.warning(fault, location=f"{app.env.doc2path(name)}:{line}")
        if faults:
            self.failed.append(name)
        if name in self.missing:
            _add_notice(page, self.missing[name])
        download.write_script(Path(app.outdir, "_sources", f"{name}.md"), text[0])
        for cell in page.cells:
            cell.source = cell.source.replace(source.MARKER, self.source.commands(name))
        text[0] = _for_myst_nb(page)

    def configure(self, app: Sphinx, config: Config) -> None:
        """Give the theme the repository, for its buttons."""
        known = bool(self.source.provider)
        config.html_theme_options.update(
            repository_url=self.source.repository if known else "",
            repository_branch=self.source.branch,
            repository_provider=self.source.provider,
            use_repository_button=known,
            use_edit_page_button=known,
            use_issues_button=known,
        )

    def add_buttons(self, app: Sphinx, name: str, template: str, context: Any, tree: Any) -> None:
        """Add the notebook and the book's source to the buttons at the top of a page."""
        download.add_buttons(app, name, context, self.source)

    def _execute(self, app: Sphinx, name: str, page: NotebookNode) -> list[Fault]:
        found = [_locate(asset) for asset in page.metadata.get("assets", [])]
        if missing := [message for message in found if isinstance(message, str)]:
            self.missing[name] = missing
            if assets.strict():
                raise PageError(1, "\n".join(missing))
        cache = Path(app.srcdir, "_build", "executed", f"{name}.json")
        if app.config.book_rerun:
            cache.unlink(missing_ok=True)
        context = [self.digest, *(isinstance(path, Path) and _fingerprint(path) for path in found)]
        print(f"{name:<40}", end="", flush=True)
        try:
            run, cached = execution.execute(page, cache, repr(context), partly=bool(missing))
        except PageError:
            print("failed", flush=True)
            raise
        self.runs[name] = run
        note = "  (cached)" if cached else ""
        print(f"{run.seconds:6.1f} s {run.peak_bytes / 1e9:5.1f} GB{note}", flush=True)
        stray = list(execution.output_faults(page))
        if assets.strict():
            return stray
        # What a library prints depends on the machine, and must not cost a reader the site.
        self.warnings += [f"{name}.md:{line}: {fault.rstrip()}" for line, fault in stray]
        return []

    def report(self, app: Sphinx, error: Exception | None) -> None:
        """End the build with the total time, the warnings, and the pages that lack an asset."""
        if not error and not self.source.repository:
            source.write_archive(Path(app.outdir))
        seconds = sum(run.seconds for run in self.runs.values())
        print(f"{f'{len(self.runs)} executed':<40}{seconds:6.1f} s")
        if self.warnings:
            print("Warnings, which fail the build only with STRICT=1:", *self.warnings, sep="\n")
        for name, messages in self.missing.items():
            if name in self.runs:
                outputs = self.runs[name].outputs
                count = f"{outputs.count(None)} of {len(outputs)} cells"
                print(f"Not executed: {name}, {count}", *messages, sep="\n  ")
        if self.failed:
            print("Failed:", *self.failed)
            app.statuscode = 1


class Value(SphinxRole):
    """{eval}: the value that an expression had when the page ran. A translation keeps the role."""

    def __init__(self, book: Book) -> None:
        self.book = book

    def run(self) -> tuple[list[nodes.Node], list[nodes.system_message]]:
        values = self.book.runs.get(self.env.docname, execution.Run()).values
        return [nodes.inline(self.rawtext, values.get(self.text, "?"), classes=["value"])], []


def inputs_digest() -> str | None:
    """Changes with anything that the site is made from. None while something is amiss."""
    files: list[Path] = []
    for folder, subfolders, names in os.walk("."):
        subfolders[:] = sorted(name for name in subfolders if not _GENERATED.match(name))
        files += [Path(folder, name) for name in sorted(names)]
    try:
        sources = [pages.read(path.read_text("utf-8")) for path in pages.every_page()]
    except PageError:
        return None
    declared = {name for page in sources for name in page.metadata.get("assets", [])}
    found = [_locate(name) for name in sorted(declared)]
    if any(isinstance(path, str) for path in found):
        return None
    state = [execution.package_digest(), *(_fingerprint(Path(path)) for path in [*files, *found])]
    state.append(repr(source.Source.find()))
    return hashlib.sha256(repr(state).encode()).hexdigest()


@functools.cache
def _locate(asset: str) -> Path | str:
    """An asset's path, or why it is missing. A download that fails is tried once a build."""
    try:
        return assets.asset(asset)
    except assets.MissingAssetError as error:
        return str(error)


def _fingerprint(path: Path) -> str:
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    stats = {str(file): file.stat() for file in files if file.exists()}  # a link may dangle
    return repr([(name, stat.st_size, stat.st_mtime) for name, stat in stats.items()])


def _add_notice(page: NotebookNode, messages: list[str]) -> None:
    """Say under the page's title why some cells have no output."""
    lines = [
        ":::{admonition} Some cells of this page were not executed",
        ":class: warning",
        "Their outputs are absent, and a question mark stands for each of their numbers.\n",
        *(f"- {message}" for message in messages),
        ":::",
    ]
    notice = "\n\n" + "\n".join(lines) + "\n"
    first = page.cells[0]
    first.source = re.sub(r"(?m)^# .*$", lambda title: title[0] + notice, first.source, count=1)


def _for_myst_nb(page: NotebookNode) -> str:
    """The notebook, with the book's cell options in MyST-NB's own terms."""
    for _, cell in pages.code_cells(page):
        cell.metadata.mystnb = {"image": {"alt": execution.description(cell)}}
        if "solution" in cell.metadata.get("tags", []):
            cell.metadata.tags.append("hide-cell")
            cell.metadata.mystnb.update(_FOLDED)
    # MyST-NB adds two to each line that it reports.
    page.metadata.source_map = [line - 2 for line in page.metadata.source_map]
    return str(nbformat.writes(page))


def setup(app: Sphinx) -> dict[str, Any]:
    """Register the extension."""
    book = Book()
    app.add_config_value("book_rerun", False, "")
    app.add_role("eval", Value(book), override=True)
    app.add_html_math_renderer("mathml", (formulas.write, None), (formulas.write, None))
    # Read every page on every build: Sphinx repeats no warning for a page that it does not read.
    app.connect("env-get-outdated", lambda app, env, *_: env.found_docs)
    app.connect("source-read", book.read)
    app.connect("config-inited", book.configure)
    app.connect("autodoc-process-docstring", links.link_names)
    app.connect("doctree-read", links.mark_messages)
    app.connect("doctree-resolved", links.aim_api_links)
    app.connect("html-page-context", book.add_buttons, priority=600)
    app.connect("html-page-context", links.give_search_the_messages)
    app.connect("build-finished", book.report)
    return {"parallel_read_safe": False}
