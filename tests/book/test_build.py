"""The build, on a small book beside a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from d2py.book import pages
from d2py.book.download import standalone

ROOT = Path(__file__).parents[2]


def page(*cells, assets="", prose=""):
    header = f"---\nfile_format: mystnb\nkernelspec: {{name: python3}}\nassets: [{assets}]\n---\n"
    code = "".join(f"\n```{{code-cell}} python\n{cell}\n```\n" for cell in cells)
    return f"{header}# Title\n{code}\n{prose}\n"


class Book:
    def __init__(self, root):
        self.root = root
        (root / "doc/ops").mkdir(parents=True)
        for folder in ("d2py", "doc/_static"):
            shutil.copytree(ROOT / folder, root / folder)
        for file in ("_config.yml", "pyproject.toml", "doc/_template.md"):
            shutil.copy(ROOT / file, root / file)
        (root / "set_env.py").touch()  # the real one takes seconds to import
        self.write("index", "# Home\n")

    def write(self, name, text):
        (self.root / f"doc/{name}.md").write_text(text)

    def list(self, *names):
        entries = "".join(f"  - file: doc/{name}\n" for name in names)
        (self.root / "_toc.yml").write_text(
            f"format: jb-book\nroot: doc/index\nchapters:\n{entries}"
        )

    def run(self, *arguments, strict=""):
        settings = {
            "STRICT": strict,
            "D2PY_OFFLINE": "1",
            "D2PY_ASSETS": str(self.root),
            "XDG_CACHE_HOME": str(self.root),
            "PYTHONPATH": str(self.root),
        }
        command = [sys.executable, "-m", "d2py.book", *arguments]
        run = subprocess.run(
            command, cwd=self.root, env=os.environ | settings, capture_output=True, text=True
        )
        return run.returncode, run.stdout + run.stderr

    def built(self, file):
        return (self.root / "_build/html" / file).read_text()


@pytest.fixture
def book(tmp_path):
    return Book(tmp_path)


def test_building_with_a_missing_asset_then_strictly_then_after_an_edit(book):
    solution = ":tags: [solution]\nassert 6 * 7 == 42"
    book.write("ops/sum", page("import set_env\nprint(40 + 2)", solution, prose="$x^2$"))
    needy = ["import set_env", "assert 1 + 1 == 2"]
    book.write("ops/needy", page(*needy, assets="vot15_bag", prose="IoU {glue:text}`iou`."))
    book.list("ops/sum", "ops/needy")

    status, log = book.run("build")
    assert status == 0, log
    assert "Not executed: doc/ops/needy" in log
    notice = book.built("doc/ops/needy.html")
    assert all(part in notice for part in ("not executed", "siamese-fc", "D2PY_ASSETS", "IoU ?."))
    site = book.built("doc/ops/sum.html")
    assert all(part in site for part in ("Show the solution", "<math", "ops/sum.ipynb"))
    notebook = nbformat.reads(book.built("_notebooks/doc/ops/sum.ipynb"), as_version=4)
    nbformat.validate(notebook)
    assert notebook.cells[1].outputs[0].text == "42\n"

    status, log = book.run("build", strict="1")
    assert status != 0
    assert "(cached)" in log
    assert "Failed: doc/ops/needy" in log

    (book.root / "d2py/utils/new.py").touch()
    (book.root / "vot15_bag").mkdir()
    book.write("ops/needy", page(*needy, assets="vot15_bag"))
    status, log = book.run("build", strict="1")
    assert status == 0, log
    assert "2 executed" in log
    assert "(cached)" not in log

    assert "Nothing has changed" in book.run("build")[1]
    book.write("index", "# Home\n\n{doc}`nowhere`\n")
    assert book.run("build")[0] != 0


def test_every_fault_fails_the_build_and_again_on_a_rerun(book):
    book.write("ops/fails", page("import set_env", "assert 1 == 2, 'one is not two'"))
    book.write(
        "ops/sloppy", page("import os, warnings; warnings.warn('old')", "print(os.__file__)")
    )
    book.write("ops/stray", "# Stray\n\n{doc}`nowhere`\n")
    book.list("ops/fails", "ops/sloppy")
    for strict in ("", "1"):
        status, log = book.run("build", strict=strict)
        assert status != 0
        for message in [
            "fails.md:12: WARNING: code cell 2 failed",
            "AssertionError: one is not two",
            "must start with `import set_env`",
            "no assertion",
            "prints a warning",
            "prints an absolute path",
            "isn't included in any toctree",
            "unknown document: 'nowhere'",
        ]:
            assert message in log


def test_a_stray_warning_fails_only_a_strict_build(book):
    cause = book.root / ".noisy"
    cause.touch()
    noise = f"if os.path.exists({str(cause)!r}):\n    print('odd CPU', file=sys.stderr)"
    book.write("ops/noisy", page("import set_env, os, sys", noise, "assert 1 + 1 == 2"))
    book.list("ops/noisy")

    status, log = book.run("build")
    assert status == 0, log
    assert "doc/ops/noisy.md:12: the cell prints a warning or a log:\nodd CPU" in log
    assert "doc/index.html" in book.built("index.html")

    status, log = book.run("build", strict="1")
    assert status != 0
    assert "odd CPU" in log

    cause.unlink()
    status, log = book.run("build", strict="1")
    assert status == 0, log


def test_a_new_page_is_listed_is_clean_and_runs(book):
    book.list("ops/index", "yolo/index")
    assert book.run("new", "ops/gelu")[0] == 0
    assert "ops/index\n  - file: doc/ops/gelu\n" in (book.root / "_toc.yml").read_text()
    assert book.run("lint")[0] == 0
    status, log = book.run("page", "ops/gelu")
    assert status == 0, log

    book.write("ops/gelu", page("import set_env", "x=undefined"))
    assert "already exists" in book.run("new", "ops/gelu")[1]
    status, log = book.run("format", "ops/gelu")
    assert status != 0
    assert "Undefined name" in log
    assert (book.root / "doc/ops/gelu.md").read_text() == page("import set_env", "x = undefined")


def test_a_notebook_names_a_linked_page_by_its_title(tmp_path):
    (tmp_path / "doc/ops").mkdir(parents=True)
    (tmp_path / "doc/ops/gelu.md").write_text("---\nassets: []\n---\n# Smooth gates\n")
    text = "{doc}`/doc/ops/gelu`, {doc}`gelu`, {doc}`this <gelu>`"
    page = standalone(pages.read(text, tmp_path), tmp_path, "doc/ops/relu")
    assert page.cells[0].source == "*Smooth gates*, *Smooth gates*, *this*"


def test_a_notebook_holds_the_source_that_its_page_includes(tmp_path):
    (tmp_path / "code.py").write_text("def first():\n    pass\n\n\ndef second():\n    return 2\n")
    text = "```{literalinclude} /code.py\n:pyobject: second\n:dedent: 4\n```\n\n"
    text += "```{warning}\nMind it.\n```"
    assert standalone(pages.read(text, tmp_path), tmp_path, "doc/page").cells[0].source == (
        "From `code.py`:\n\n```python\ndef second():\n    return 2\n```\n\n> **Warning.** Mind it."
    )
