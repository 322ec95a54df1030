"""The build, on a small book beside a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parents[2]
HEADER = (ROOT / "doc/_template.md").read_text().partition("# Title")[0]


def page(*cells, assets="", prose=""):
    header = HEADER.replace("assets: []", f"assets: [{assets}]")
    code = "".join(f"\n```{{code-cell}} ipython3\n{cell}\n```\n" for cell in cells)
    return f"{header}# Title\n{code}\n{prose}".rstrip() + "\n"


def line_of(text, part):
    return text[: text.index(part)].count("\n") + 1


class Book:
    def __init__(self, root):
        self.root = root
        (root / "doc/ops").mkdir(parents=True)
        for folder in ("d2py", "tools", "doc/_static"):
            shutil.copytree(ROOT / folder, root / folder)
        for file in ("_config.yml", "pyproject.toml", "doc/_template.md"):
            shutil.copy(ROOT / file, root / file)
        # The real one takes seconds to import.
        (root / "set_env.py").write_text(
            "import warnings; warnings.filterwarnings('ignore', 'IProgress')"
        )
        self.write("index", page())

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
        command = [sys.executable, "-m", "tools", *arguments]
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
    prose = "$x^2$ is {eval}`total`."
    book.write("ops/sum", page("import set_env\nprint(total := 40 + 2)", solution, prose=prose))
    needy = [
        "import set_env\nfrom d2py.book import assets\niou = 'stale'",
        "import math\nfolder = assets.asset('vot15_bag')\niou = 0.5",
        "print('IoU', 'of', iou)",
        "assert math.isqrt(49) == 7\nprint('free', 'cell')",
    ]
    book.write("ops/needy", page(*needy, assets="vot15_bag", prose="IoU {eval}`iou`."))
    book.list("ops/sum", "ops/needy")

    status, log = book.run("build")
    assert status == 0, log
    assert "Not executed: doc/ops/needy, 2 of 4 cells" in log
    notice = book.built("doc/ops/needy.html")
    assert all(
        part in notice for part in ("not executed", "siamese-fc", "D2PY_ASSETS", ">?</span>")
    )
    assert "free cell" in notice
    assert "IoU of" not in notice
    site = book.built("doc/ops/sum.html")
    assert all(
        part in site for part in ("Show the solution", "<math", ">42</span>", "ops/sum.ipynb")
    )
    notebook = nbformat.reads(book.built("_notebooks/doc/ops/sum.ipynb"), as_version=4)
    nbformat.validate(notebook)
    assert notebook.cells[2].outputs[0].text == "42\n"
    assert notebook.cells[-1].outputs[0].data["text/markdown"] == "$x^2$ is 42."

    status, log = book.run("build", strict="1")
    assert status != 0
    assert "(cached)" in log
    assert "Failed: doc/ops/needy" in log

    (book.root / "d2py/utils/new.py").touch()
    (book.root / "vot15_bag").mkdir()
    status, log = book.run("build", strict="1")
    assert status == 0, log
    assert "2 executed" in log
    assert "IoU of 0.5" in book.built("doc/ops/needy.html")
    assert "(cached)" not in log

    assert "Nothing has changed" in book.run("build")[1]
    book.write("index", "# Home\n\n[Lost](nowhere.md)\n")
    assert book.run("build")[0] != 0


def test_every_fault_fails_the_build_and_again_on_a_rerun(book):
    book.write("ops/fails", page("import set_env", "assert 1 == 2, 'one is not two'"))
    book.write(
        "ops/sloppy", page("import os, warnings; warnings.warn('old')", "print(os.__file__)")
    )
    figure = "display({'image/png': 'AA=='}, raw=True)"
    book.write("ops/blind", page("import set_env", figure, "assert 1 + 1 == 2"))
    book.write("ops/stray", "# Stray\n\n[Lost](nowhere.md)\n")
    book.list("ops/fails", "ops/sloppy", "ops/blind")
    for strict in ("", "1"):
        status, log = book.run("build", strict=strict)
        assert status != 0
        for message in [
            "fails.md:19: WARNING: code cell 2 failed",
            "AssertionError: one is not two",
            "must start with `import set_env`",
            "no assertion",
            "prints a warning",
            "describe the cell's figure",
            "prints an absolute path",
            "isn't included in any toctree",
            "stray.md:3: WARNING: 'myst' cross-reference target not found: 'nowhere.md'",
        ]:
            assert message in log


def test_a_stray_warning_fails_only_a_strict_build(book):
    cause = book.root / ".noisy"
    cause.touch()
    noise = f"if os.path.exists({str(cause)!r}):\n    print('odd CPU', file=sys.stderr)"
    harmless = "print('Warning: more than two frequencies detected!', file=sys.stderr)\nassert sys"
    book.write("ops/noisy", page("import set_env, os, sys", noise, harmless))
    book.list("ops/noisy")

    status, log = book.run("build")
    assert status == 0, log
    assert "doc/ops/noisy.md:19: the cell prints a warning or a log:\nodd CPU" in log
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
    assert "doc/ops/gelu.md:20: F821 Undefined name" in log
    assert (book.root / "doc/ops/gelu.md").read_text() == page("import set_env", "x = undefined")


def test_a_typo_is_reported_with_its_page_and_line(book):
    good = page("import set_env", ":tags: [solution]\n\nassert 2 > 1", prose="Text,\nand $x^2$.")
    typos = {
        "tags": ("[solution]", "[solution"),
        "header": ("assets: []", "assets: [g++"),
        "formula": ("x^2", r"\frac{x"),
        "value": ("$x^2$", "{eval}`absent`"),
    }
    for name, (right, wrong) in typos.items():
        book.write(f"ops/{name}", good.replace(right, wrong))
    book.list(*(f"ops/{name}" for name in typos))
    status, log = book.run("build")
    assert status != 0
    assert "Traceback" not in log
    for name, (right, _) in typos.items():
        assert f"doc/ops/{name}.md:{line_of(good, right)}: WARNING" in log

    for command in ("page", "format"):
        status, log = book.run(command, "ops/tags")
        assert status != 0
        assert f"doc/ops/tags.md:{line_of(good, '[solution]')}:" in log
        assert "file://" not in log


@pytest.mark.parametrize(
    ("address", "button"),
    [
        ("https://github.com/someone/book", "https://github.com/someone/book/edit/main/doc/start"),
        ("https://code.example.org/book", 'href="https://code.example.org/book"'),
    ],
)
def test_a_site_with_a_repository_links_to_it_and_has_no_archive(book, address, button):
    config = book.root / "_config.yml"
    config.write_text(config.read_text().replace('  url: ""', f"  url: {address}.git"))
    book.write("start", page(prose="<!-- the book's address -->"))
    book.list("start")
    status, log = book.run("build")
    assert status == 0, log
    assert button in book.built("doc/start.html")
    assert f"{address}<span" in book.built("doc/start.html")  # in the command that clones it
    assert not list(book.root.glob("_build/html/*.tar.gz"))
