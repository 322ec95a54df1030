"""The Sphinx extension: executes and checks pages, and offers each as a notebook to download."""

import functools
import hashlib
import os
import re
from pathlib import Path
from typing import Any

import nbformat
from docutils import nodes
from latex2mathml.converter import convert
from nbformat import NotebookNode
from sphinx.application import Sphinx
from sphinx.util import logging

from d2py.book import assets, download, pages
from d2py.errors import InputError
from d2py.utils.file import atomic_write

_LOGGER = logging.getLogger(__name__)
_GENERATED = re.compile(r"\.|_build$|_scratch$|__pycache__$")
_FOLDED = {"code_prompt_show": "Show the solution", "code_prompt_hide": "Hide the solution"}


class Book:
    """One build's handlers, and what they have to report at its end."""

    def __init__(self) -> None:
        self.digest = pages.package_digest()
        self.seconds: dict[str, float] = {}
        self.unexecuted: dict[str, list[str]] = {}
        self.warnings: list[str] = []
        self.failed: list[str] = []

    def read(self, app: Sphinx, name: str, source: list[str]) -> None:
        """Replace a page's Markdown with its executed notebook, for MyST-NB to render."""
        path = Path(app.env.doc2path(name))
        page = pages.read(source[0], path)
        if pages.code_cells(page):
            faults = [*pages.source_faults(page), *self._execute(app, name, page)]
            for line, fault in faults:
                _LOGGER.warning(fault, location=f"{path}:{line}")
            if faults:
                self.failed.append(name)
            if name not in self.seconds:
                download.without_glue(page)
            with atomic_write(Path(app.outdir, "_notebooks", f"{name}.ipynb")) as draft:
                nbformat.write(download.standalone(page, Path(app.srcdir), name), draft)
            for _, cell in pages.code_cells(page):
                if "solution" in cell.metadata.get("tags", []):
                    cell.metadata.update(tags=[*cell.metadata.tags, "hide-cell"], mystnb=_FOLDED)
        source[0] = nbformat.writes(page)

    def _execute(self, app: Sphinx, name: str, page: NotebookNode) -> list[tuple[int, str]]:
        try:
            found = [_locate(asset) for asset in page.metadata.get("assets") or []]
        except InputError as error:
            return [(1, str(error))]
        missing = [message for message in found if isinstance(message, str)]
        if missing:
            self.unexecuted[name] = missing
            _add_notice(page, missing)
            return [(1, message) for message in missing if assets.strict()]
        cache = Path(app.srcdir, "_build", "executed", f"{name}.ipynb")
        if app.config.book_rerun:
            cache.unlink(missing_ok=True)
        context = [self.digest, *(_fingerprint(Path(path)) for path in found)]
        print(f"{name:<40}", end="", flush=True)
        try:
            cached = pages.execute(page, cache, repr(context))
        except pages.PageError as error:
            print("failed", flush=True)
            return [(error.line, str(error))]
        cost = page.metadata.pop("cost")
        self.seconds[name] = cost["seconds"]
        note = "  (cached)" * cached
        print(f"{cost['seconds']:6.1f} s {cost['bytes'] / 1e9:5.1f} GB{note}", flush=True)
        stray = list(pages.output_faults(page))
        if assets.strict():
            return stray
        # What a library prints depends on the machine, and must not cost a reader the site.
        self.warnings += [f"{name}.md:{line}: {fault.rstrip()}" for line, fault in stray]
        return []

    def report(self, app: Sphinx, error: Exception | None) -> None:
        """End the build with the total time, the warnings, and the pages that did not run."""
        print(f"{f'{len(self.seconds)} executed':<40}{sum(self.seconds.values()):6.1f} s")
        if self.warnings:
            print("Warnings, which fail the build only with STRICT=1:", *self.warnings, sep="\n")
        for name, messages in self.unexecuted.items():
            print(f"Not executed: {name}", *messages, sep="\n  ")
        if self.failed:
            print("Failed:", *self.failed)
            app.statuscode = 1


def inputs_digest() -> str | None:
    """Changes with anything that the site is made from. None while an asset is missing."""
    files: list[Path] = []
    for folder, subfolders, names in os.walk("."):
        subfolders[:] = sorted(name for name in subfolders if not _GENERATED.match(name))
        files += [Path(folder, name) for name in sorted(names)]
    sources = (pages.read(path.read_text("utf-8"), path) for path in Path("doc").rglob("*.md"))
    declared = {name for page in sources for name in page.metadata.get("assets") or []}
    found = [_locate(name) for name in sorted(declared & assets.REGISTRY.keys())]
    if any(isinstance(path, str) for path in found):
        return None
    state = [pages.package_digest(), *(_fingerprint(Path(path)) for path in [*files, *found])]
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
    """Say under the page's title why it has no outputs."""
    items = "\n".join(f"- {message}" for message in messages)
    notice = f"\n\n:::{{admonition}} This page was not executed\n:class: warning\n{items}\n:::\n"
    first = page.cells[0]
    first.source = re.sub(r"(?m)^# .*$", lambda title: title[0] + notice, first.source, count=1)


def _write_math(translator: Any, node: nodes.Element) -> None:
    """Formulas become MathML, which browsers draw without a script from another host."""
    block = isinstance(node, nodes.math_block)
    markup = convert(node.astext(), display="block" if block else "inline")
    translator.body.append(f'<div class="formula">{markup}</div>' if block else markup)
    raise nodes.SkipNode


def setup(app: Sphinx) -> dict[str, Any]:
    """Register the extension."""
    book = Book()
    app.add_config_value("book_rerun", False, "")
    app.add_html_math_renderer("mathml", (_write_math, None), (_write_math, None))
    # Read every page on every build: Sphinx repeats no warning for a page that it does not read.
    app.connect("env-get-outdated", lambda app, env, *_: env.found_docs)
    app.connect("source-read", book.read)
    app.connect("html-page-context", download.offer_notebook, priority=600)
    app.connect("build-finished", book.report)
    return {"parallel_read_safe": False}
