import nbformat
import pytest

from tools import download, pages
from tools.source import Source

PATH = pages.ROOT / "doc/ops/page.md"


def cells(prose, source=None, values=None):
    notebook = download.standalone(pages.read(prose), PATH, values or {}, source or Source())
    nbformat.validate(notebook)
    return notebook.cells


@pytest.mark.parametrize(
    ("source", "link"),
    [
        (Source(), "*batch norm*"),
        (Source("https://code.example.org/book"), "*batch norm*"),
        (
            Source("https://github.com/a/b"),
            "[batch norm](https://github.com/a/b/blob/main/doc/graph/inference.md#2-norm)",
        ),
        (
            Source(site="https://example.org/book"),
            "[batch norm](https://example.org/book/doc/graph/inference.html#norm)",
        ),
    ],
)
def test_a_link_leads_to_a_public_address_or_becomes_text(source, link):
    note, prose = cells("[batch norm](../graph/inference.md#2-norm), [TVM](https://t.org)", source)
    assert prose.source == f"{link}, [TVM](https://t.org)"
    assert (source.repository or "d2py-tvm.tar.gz") in note.source


def test_a_paragraph_with_a_number_is_computed_again_by_the_reader():
    text = 'It\'s "$\\frac{a}{b}$",\nor {eval}`ms` ms.'
    _, before, paragraph, after = cells(f"Before.\n\n{text}\n\nAfter.", values={"ms": "12"})
    assert (before.source, after.source) == ("Before.", "After.")
    assert paragraph.outputs[0].data["text/markdown"] == text.replace("{eval}`ms`", "12")
    shown = []
    exec(paragraph.source, {"ms": 3.5, "display": lambda bundle, raw: shown.append(bundle)})
    assert shown == [{"text/markdown": text.replace("{eval}`ms`", "3.5")}]


def test_warnings_and_answers_need_no_extension():
    _, prose = cells(":::{warning}\nMind\nit.\n:::\n\n:::{dropdown} Answer\nTwo.\n:::")
    assert prose.source == (
        "> **Warning.** Mind\n> it.\n\n<details><summary>Answer</summary>\n\nTwo.\n\n</details>"
    )
