"""What the Makefile runs, from the book's root: build, page, new, lint and format."""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
from jupyter_book.sphinx import build_sphinx

from d2py.book import assets, pages
from d2py.book.extension import inputs_digest
from d2py.utils.file import atomic_write

TOC = Path("_toc.yml")


def build() -> bool:
    """Build the whole site afresh, unless nothing has changed since a build that succeeded."""
    site, digest = Path("_build/html"), inputs_digest()
    stamp = site / ".inputs"
    # A strict success serves any later build. A lenient one may have let warnings pass.
    passed = [f"{digest} strict"] if assets.strict() else [f"{digest} lenient", f"{digest} strict"]
    if digest and stamp.exists() and stamp.read_text() in passed:
        print("Nothing has changed.")
    else:
        shutil.rmtree(site, ignore_errors=True)
        if not _sphinx(site):
            return False
        redirect = '<!doctype html><meta http-equiv="refresh" content="0; url=doc/index.html">\n'
        (site / "index.html").write_text(redirect)
        stamp.write_text(passed[0])
    print(f"The book is at {(site / 'index.html').resolve().as_uri()}")
    return True


def page(path: Path) -> bool:
    """Execute one page, and render it without the others."""
    name = path.with_suffix("").as_posix()
    site = Path("_build/pages", name, "html")
    settings = {
        "master_doc": name,
        "include_patterns": [path.as_posix()],
        "book_rerun": True,
        "suppress_warnings": ["myst.domains", "myst.xref_missing", "ref", "toc"],
    }
    succeeded = _sphinx(site, use_external_toc=False, **settings)
    print(f"The page is at {(site / f'{name}.html').resolve().as_uri()}")
    return succeeded


def new(path: Path) -> bool:
    """Copy the template to `path`, and list it last in its chapter."""
    lines = TOC.read_text("utf-8").splitlines()
    chapter = [n for n, line in enumerate(lines) if f"file: {path.parent.as_posix()}/" in line]
    if path.exists():
        sys.exit(f"{path} already exists.")
    if len(path.parts) != 3 or not chapter:
        chapters = sorted(index.parent.name for index in Path("doc").glob("*/index.md"))
        sys.exit(f"PAGE must be CHAPTER/NAME, with one of these chapters: {', '.join(chapters)}.")
    entry = f"file: {path.with_suffix('').as_posix()}"
    if not any(line.endswith(entry) for line in lines):
        # A folder's pages may go on in a later chapter. The first run of sections is its own.
        end = next(n for n in chapter[1:] or chapter if n + 1 not in chapter)
        lines.insert(end + 1, lines[end][: lines[end].index("file:")] + entry)
    title = path.stem.replace("-", " ").capitalize()
    text = Path("doc/_template.md").read_text("utf-8").replace("# Title", f"# {title}", 1)
    _write(path, text)
    _write(TOC, "\n".join(lines) + "\n")
    print(f"Wrote {path}. Run it with: make page PAGE={path.parent.name}/{path.stem}")
    return True


def lint(paths: list[Path], fix: bool) -> bool:
    """Run ruff on the pages' cells, which it can read only as notebooks."""
    ruff = [sys.executable, "-m", "ruff", "--config", str(Path("pyproject.toml").resolve())]
    steps = [["check", "--fix"], ["format"]] if fix else [["check"], ["format", "--diff"]]
    with TemporaryDirectory() as folder:
        copies = {path: Path(folder, path).with_suffix(".ipynb") for path in paths}
        for path, copy in copies.items():
            notebook = pages.read(path.read_text("utf-8"), path)
            notebook.cells = [cell for _, cell in pages.code_cells(notebook)]
            _write(copy, nbformat.writes(notebook))
        if fix:  # format first, or lines that it would wrap are reported as too long
            subprocess.run([*ruff, "format", "--quiet"], cwd=folder, check=False)
        codes = [subprocess.run([*ruff, *step], cwd=folder).returncode for step in steps]
        for path, copy in copies.items() if fix else ():
            _put_back(path, nbformat.read(copy, as_version=4))
    return not any(codes)


def _put_back(path: Path, mended: nbformat.NotebookNode) -> None:
    text = path.read_text("utf-8")
    lines = text.splitlines(keepends=True)
    cells = zip(pages.code_cells(pages.read(text, path)), mended.cells)
    for (line, old), cell in reversed(list(cells)):
        lines[line - 1 :] = ["".join(lines[line - 1 :]).replace(old.source, cell.source, 1)]
    if "".join(lines) != text:
        _write(path, "".join(lines))


def _write(path: Path, text: str) -> None:
    with atomic_write(path) as draft:
        draft.write_text(text, "utf-8")


def _sphinx(site: Path, use_external_toc: bool = True, **settings: Any) -> bool:
    os.environ["D2PY_SCRATCH"] = str(Path(os.environ.get("D2PY_SCRATCH") or "_scratch").resolve())
    options = {
        "use_external_toc": use_external_toc,
        "confoverrides": {"latex_individualpages": False, **settings},
    }
    strict = {"warningiserror": True, "keep_going": True, "freshenv": True}
    config = {"path_config": "_config.yml", "noconfig": True, "quiet": True}
    return build_sphinx(Path.cwd(), site, **strict, **config, **options) == 0


def _main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m d2py.book", description=__doc__)
    parser.add_argument("action", choices=["build", "page", "new", "lint", "format"])
    parser.add_argument("page", nargs="?", default="", help="such as ops/hardswish")
    args = parser.parse_args()
    if args.action == "build":
        return build()
    if args.action in ("lint", "format") and not args.page:
        return lint(sorted(Path("doc").rglob("*.md")), fix=args.action == "format")
    name = args.page.removeprefix("doc/").removesuffix(".md")
    if not re.fullmatch(r"[\w-]+(/[\w-]+)?", name):
        sys.exit("Name a page in letters, digits and hyphens, as in PAGE=ops/hardswish.")
    path = Path("doc", f"{name}.md")
    if args.action == "new":
        return new(path)
    if not path.exists():
        sys.exit(f"There is no page {path}. Start it with: make new PAGE={name}")
    return page(path) if args.action == "page" else lint([path], fix=args.action == "format")


if __name__ == "__main__":
    sys.exit(0 if _main() else 1)
