import pytest

from tools import pages

HEADER = (pages.ROOT / "doc/_template.md").read_text().partition("# Title")[0]
GOOD = f"""{HEADER}# Title

```{{code-cell}} ipython3
:tags: [solution]

import set_env
assert set_env
```

:::{{dropdown}} Answer
It is
$\\frac{{a}}{{b}}$.
:::
"""


def faults(text):
    try:
        return list(pages.source_faults(pages.read(text)))
    except pages.PageError as error:
        return [(error.line, str(error))]


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("[solution]", "[solution", "bad YAML"),
        ("[solution]", "[soluton]", "cannot hold `soluton`"),
        ("[solution]", "solution", "square brackets"),
        (":tags:", ":tag:", "no option `tag`"),
        (":tags:", ":tags", "`key: value`"),
        (":tags:", "tags:", "starts with a colon"),
        ("assets: []", "assets: [g++", "bad YAML"),
        ("assets: []", "assets: g++", "square brackets"),
        ("assets: []", "assets: [yolo.pt]", "yolo11n.pt"),
        ("assets: []", "asset: []", "no key `asset`"),
        ("  language: python", "\tlanguage: python", "bad YAML"),
        ("---\nassets", "--\nassets", "two lines of `---`"),
        ("{code-cell}", "{code-cel}", "{code-cell}"),
        ("\\frac", "\\frca", "no command \\frca"),
        ("{b}", "{b", "braces"),
        ("{b}", "{b}^", "cannot read the formula"),
    ],
)
def test_a_typo_has_a_line_and_a_cause(right, wrong, words):
    assert not faults(GOOD)
    line, message = faults(GOOD.replace(right, wrong))[0]
    assert line == GOOD[: GOOD.index(right)].count("\n") + 1
    assert words in message


@pytest.mark.parametrize(
    ("cells", "name"),
    [
        (["x = 1", "x = x + 1"], "x"),
        (["x = 1", "print(x)", "for x in range(3): pass"], "x"),
        (["n = 1\ndef f(): return n", "n = 2", "f()"], "n"),
        (["rows = [1]\nprint(rows)", "rows = [2]\nprint(rows)"], None),
        (["import os", "import os\nos.getcwd()", "os.getpid()"], None),
    ],
)
def test_a_shared_name_is_set_in_one_cell(cells, name):
    page = pages.read("".join(f"```{{code-cell}}\n{cell}\n```\n" for cell in cells))
    found = [message.split("`")[1] for _, message in pages.rerun_faults(page)]
    assert found == ([name] if name else [])
