"""What the Makefile runs, from the book's root: build, page, new, lint and format."""

import argparse
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from jupyter_book.sphinx import build_sphinx

from d2py.book import assets
from d2py.utils.file import atomic_write
from tools import pages
from tools.extension import inputs_digest
from tools.lint import lint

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
    rendered = site / f"{name}.html"
    succeeded = _sphinx(site, use_external_toc=False, **settings)
    if succeeded:
        print(f"The page is at {rendered.resolve().as_uri()}")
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
    parser = argparse.ArgumentParser(prog="python -m tools", description=__doc__)
    parser.add_argument("action", choices=["build", "page", "new", "lint", "format"])
    parser.add_argument("page", nargs="?", default="", help="such as ops/hardswish")
    args = parser.parse_args()
    if args.action == "build":
        return build()
    if args.action in ("lint", "format") and not args.page:
        return lint(pages.every_page(), fix=args.action == "format")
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
