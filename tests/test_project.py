"""Rules that span the repository: who imports whom, what is declared, and what is in the book."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

import d2py
from tools import directives, pages

ROOT = Path(__file__).parents[1]
# A part of d2py imports only from those before it.
ORDER = [
    "errors",
    "utils",
    "agreement",
    "data",
    "runtime",
    "vision",
    "graph",
    "frontend",
    "lower",
    "cpu",
    "quant",
    "accel",
    "export",
    "book",
    "taps",
    "comparison",
    "cli",
]
SOURCES = sorted(set(ROOT.glob("d2py/**/*.py")) - {ROOT / "d2py/__init__.py"})
TOOLS = sorted(ROOT.glob("tools/*.py"))
PAGES = sorted(ROOT.glob("doc/**/[!_]*.md"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def imports(source, package=""):
    """The dotted names that a source imports, and the attributes of `d2py` that it uses."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            yield from (".".join(filter(None, [base, node.module, a.name])) for a in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "d2py":
            yield f"d2py.{node.attr}"


def upward_imports(source, part):
    names = (name.split(".") for name in imports(source, f"d2py.{part}"))
    used = {d2py._HOMES.get(name[1], name[1]) for name in names if name[0] == "d2py" and name[1:]}
    return used & set(ORDER[ORDER.index(part) + 1 :])


def read_page(path):
    return pages.read(path.read_text("utf-8"))


def declared(*extras):
    lines = [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    requirements = map(Requirement, [*PROJECT["dependencies"], *lines])
    return {canonicalize_name(r.name) for r in requirements if not r.marker or r.marker.evaluate()}


def test_imports_point_one_way():
    found = {
        str(path): upward_imports(path.read_text(), path.relative_to(ROOT).with_suffix("").parts[1])
        for path in SOURCES
    }
    assert not {path: parts for path, parts in found.items() if parts}


@pytest.mark.parametrize("part", ["quant", "lower"])
def test_the_quantizer_and_the_shared_steps_import_no_back_end(part):
    names = [name for path in ROOT.glob(f"d2py/{part}/*.py") for name in imports(path.read_text())]
    assert names and not [name for name in names if name.startswith(("d2py.cpu", "d2py.build"))]


@pytest.mark.parametrize(
    "source",
    [
        "import d2py.cpu.build",
        "from d2py import build",
        "from ..cpu import lower",
        "def f():\n    from d2py.cpu import plan",
        "import d2py\nd2py.build(mod)",
    ],
)
def test_an_upward_import_is_found_in_any_spelling(source):
    assert upward_imports(source, "graph") == {"cpu"}
    assert not upward_imports(source, "quant")


def test_importing_d2py_loads_no_framework():
    program = "import sys, d2py; print({'torch', 'ultralytics', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_the_table_of_contents_lists_every_page():
    listed = re.findall(r"(?:file|root): (\S+)", (ROOT / "_toc.yml").read_text())
    assert sorted(ROOT / f"{name}.md" for name in listed) == PAGES


def test_every_page_with_code_starts_with_set_env_and_asserts_something():
    faults = {str(path): list(pages.source_faults(read_page(path))) for path in PAGES}
    assert not {path: found for path, found in faults.items() if found}


def test_pages_and_benchmarks_take_the_imagenet_photos_from_one_place():
    files = [*PAGES, *ROOT.glob("benchmarks/*.py")]
    assert not [path for path in files if 'asset("imagenet-sample-images")' in path.read_text()]


def test_the_notebooks_extra_has_all_that_a_page_imports():
    from IPython.core.inputtransformer2 import TransformerManager

    sources = [path.read_text() for path in SOURCES]
    cells = [cell for path in PAGES for _, cell in pages.code_cells(read_page(path))]
    sources += [TransformerManager().transform_cell(cell.source) for cell in cells]
    modules = {name.split(".")[0] for source in sources for name in imports(source)}
    owners, available = metadata.packages_distributions(), declared("notebooks", "torch")
    undeclared = {
        module
        for module in (modules & set(owners)) - {"d2py", "set_env"}
        if not available & {canonicalize_name(owner) for owner in owners[module]}
    }
    assert not undeclared


def test_every_direct_dependency_is_pinned():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pinned = {canonicalize_name(Requirement(line).name) for line in lines if "==" in line}
    assert not declared(*PROJECT["optional-dependencies"]) - pinned - {PROJECT["name"]}


@pytest.mark.parametrize(("minor", "allowed"), [(10, False), (11, True), (14, True), (15, False)])
def test_make_and_pip_allow_the_same_pythons(minor, allowed):
    (check,) = re.findall(r"\$\(PYTHON\) -c '(.*)'", (ROOT / "Makefile").read_text())
    program = f"import sys; sys.version_info = (3, {minor}, 2); {check}"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (run.returncode == 0) == allowed
    assert allowed or f"3.11 to 3.14, not 3.{minor}" in run.stderr
    assert (f"3.{minor}.2" in SpecifierSet(PROJECT["requires-python"])) == allowed


def test_every_entry_of_the_api_page_links_to_the_page_that_teaches_it():
    names = re.findall(
        r"automodule:: (d2py\.\w+)$", (ROOT / "doc/reference/api.md").read_text(), re.M
    )
    modules = [importlib.import_module(name) for name in names]
    entries = [getattr(m, name) for m in [d2py, *modules] for name in getattr(m, "__all__", [])]
    assert len(entries) > len(d2py.__all__)
    documented = [e for e in entries if inspect.isfunction(e) or inspect.isclass(e)]
    assert not {e.__name__ for e in documented if ":doc:" not in (e.__doc__ or "")} - {"Error"}


def code_on(page):
    """The page's cells, and what its prose sets in backticks."""
    return "\n".join(re.findall(r"(?s)```.*?```|`.*?`", (ROOT / f"{page}.md").read_text()))


def test_the_page_that_an_api_entry_links_to_names_it():
    entries = dict(directives.api_entries((ROOT / "doc/reference/api.md").read_text()))
    assert {"d2py.load", "d2py.vision.draw", "d2py.book.show.table"} <= entries.keys()
    strangers = [
        (name, page)
        for name, entry in entries.items()
        for page in re.findall(r":doc:`/(.+?)`", entry.__doc__)
        if not re.search(rf"\b{name.split('.')[-1]}\b", code_on(page))
    ]
    assert not strangers


def test_troubleshooting_quotes_messages_that_exist():
    trees = [ast.parse(path.read_text()) for path in [*SOURCES, *TOOLS, ROOT / "set_env.py"]]
    constants = (
        node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)
    )
    texts = "\n".join(str(node.value) for node in constants)
    quotes = re.findall(
        r"(?m)^\| `(.+?)` \|", (ROOT / "doc/reference/troubleshooting.md").read_text()
    )
    assert quotes
    assert not [quote for quote in quotes if any(p.strip() not in texts for p in quote.split("…"))]


def is_condition(node):
    is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    is_predicate = isinstance(node, ast.Call) and re.fullmatch(
        r"bool|any|all|isinstance|(.*\.)?_?(is|has)_\w+", ast.unparse(node.func)
    )
    return isinstance(node, ast.Compare) or is_negation or bool(is_predicate)


def is_wording(node):
    """Text with words in it, which is multiplied only to keep it or drop it."""
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return is_text and re.search("[a-z]{2}", node.value) is not None


def is_riddle(node):
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        return any(is_condition(side) or is_wording(side) for side in (node.left, node.right))
    if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Mult):
        return is_condition(node.value)
    if isinstance(node, ast.For | ast.comprehension):
        return any(isinstance(part, ast.Attribute) for part in ast.walk(node.target))
    return isinstance(node, ast.Slice) and isinstance(node.step, ast.IfExp)


def riddles(source):
    nodes = filter(is_riddle, ast.walk(ast.parse(source)))
    return [ast.unparse(node).splitlines()[0].strip() for node in nodes]


def test_no_code_multiplies_by_a_condition_or_loops_into_an_attribute():
    files = [*SOURCES, *ROOT.glob("benchmarks/*.py")]
    found = {str(path.relative_to(ROOT)): riddles(path.read_text()) for path in files}
    assert not {path: lines for path, lines in found.items() if lines}


@pytest.mark.parametrize(
    ("riddle", "plain"),
    [
        ("[x] * (a > b)", "[x] * (a - b)"),
        ("(not a) * x", "-a * x"),
        ("x *= is_wide(a)", "x *= width(a)"),
        ("'.merged' * merge", "'-' * width"),
        ("for self.group in groups: pass", "for group in self.groups: pass"),
        ("pair[:: 1 if a else -1]", "pair if a else pair[::-1]"),
    ],
)
def test_a_riddle_is_told_from_plain_code(riddle, plain):
    assert riddles(riddle) and not riddles(plain)


def test_compiling_an_onnx_file_imports_no_torch():
    program = (
        "import sys, d2py; d2py.load, d2py.quantize, d2py.build; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
