from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from tvm import relax

import d2py
from d2py.book import show


def test_an_excerpt_starts_where_asked_and_counts_what_it_leaves_out(shown):
    show.ir("\n".join(f"line {n}" for n in range(10)), start="line 3", lines=2)
    assert shown[0]["text/plain"] == "# ... 3 lines\nline 3\nline 4\n# ... 5 more lines"
    with pytest.raises(d2py.Error, match="absent"):
        show.ir("text", start="absent")


def test_text_cannot_leave_its_code_block(shown):
    show.code("a\n```\n<script>")
    (block,) = MarkdownIt().parse(shown[0]["text/markdown"])
    assert block.content == "a\n```\n<script>\n"


def test_a_diff_shows_both_sides(shown, toy):
    show.diff(toy, relax.transform.LegalizeOps()(toy), lines=200)
    show.diff(toy, toy)
    lines = shown[0]["text/plain"].splitlines()
    assert any(line.startswith("-") and "R.add(" in line for line in lines)
    assert any(line.startswith("+") and "R.call_tir(cls.add" in line for line in lines)
    assert "no change" in shown[1]["text/plain"]


def test_operators_and_kernels_are_counted(shown, toy):
    lowered = relax.transform.LegalizeOps()(toy)
    assert show.count_ops(toy) == {"nn.relu": 2, "split": 1, "add": 1}
    assert set(show.count_ops(lowered)) == {"relu", "relu1", "split", "add"}
    show.ops(before=toy, after=lowered)
    assert "nn.relu\t2\t0" in shown[0]["text/plain"]
    assert shown[0]["text/plain"].endswith("total\t4\t4")


def test_table_cells_stay_text_and_numbers_are_rounded(shown):
    show.table([["<i>a</i>", np.float32(0.123456), 1234.5678, np.int64(7), True]], list("abcde"))
    cells = [cell.text for cell in ElementTree.fromstring(shown[0]["text/html"]).iter("td")]
    assert cells == ["<i>a</i>", "0.123", "1,235", "7", "True"]
