"""Text for a page's outputs: IR excerpts, source, diffs, tables and numbers for the prose."""

import difflib
import html
import inspect
import numbers
import pkgutil
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from IPython.display import display
from tvm import relax

from d2py.errors import InputError
from d2py.graph.ir import bindings, op_name


def code(text: str, language: str = "python") -> None:
    """Show text as a highlighted block that follows the site's theme."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    display({"text/markdown": f"{fence}{language}\n{text}\n{fence}", "text/plain": text}, raw=True)


def ir(item: Any, start: str = "", lines: int = 30, language: str = "python") -> None:
    """Show `lines` lines of a module, a function or a text, from the first that holds `start`."""
    text = _script(item)
    first = next((index for index, line in enumerate(text) if start in line), None)
    if first is None:
        raise InputError(f"No line holds {start!r}.")
    before = [f"# ... {first} lines"] if first else []
    code("\n".join(before + _head(text[first:], lines)), language)


def source(name: str, start: str = "", end: str = "") -> None:
    """Show the source of "module:function", or of a module from the text `start` up to `end`."""
    module = name.partition(":")[0]
    text = inspect.getsource(pkgutil.resolve_name(name if ":" in name else f"{name}:"))
    for marker in (start, end):
        if marker not in text:
            raise InputError(f"The source of {name} does not hold {marker!r}.")
    text = text[text.index(start) : text.index(end) if end else None]
    code(f"# From {module.replace('.', '/')}.py\n{textwrap.dedent(text).rstrip()}")


def diff(before: Any, after: Any, context: int = 2, lines: int = 40) -> None:
    """Show what changed between two modules, functions or texts."""
    changes = list(difflib.unified_diff(_script(before), _script(after), n=context, lineterm=""))
    body = ["  ..." if line.startswith("@@") else line for line in changes[3:]]
    code("\n".join(_head(body, lines)) or "  (no change)", "diff")


def count_ops(mod: Any) -> Counter[str]:
    """How often `main` calls each operator. A call of a function counts under that one's name."""
    calls = (value for _, value in bindings(mod["main"]) if isinstance(value, relax.Call))
    return Counter(callee(call) for call in calls)


def ops(*mod: Any, **mods: Any) -> None:
    """Show operator counts, a column for each module: `ops(mod)` or `ops(before=a, after=b)`."""
    counts = {name: count_ops(m) for name, m in ({"calls": mod[0]} if mod else mods).items()}
    names = [name for name, _ in sum(counts.values(), Counter[str]()).most_common()]
    rows = [[name, *(count[name] for count in counts.values())] for name in names]
    table([*rows, ["total", *(count.total() for count in counts.values())]], ["operator", *counts])


def table(rows: Iterable[Sequence[Any]], header: Sequence[str]) -> None:
    """Show rows as a table. Cells stay text; a float gets three significant digits or more."""
    cells = [[number(cell) for cell in row] for row in rows]
    numeric = [
        all(re.match(r"[-+−]?\.?\d|$", row[column]) for row in cells)
        for column in range(len(header))
    ]

    def line(tag: str, row: Sequence[str]) -> str:
        sides = ("right" if right else "left" for right in numeric)
        # A layer's name may break at a slash, rather than push a column off a phone's screen.
        breakable = (re.sub(r"(?<=\w)/", "<wbr>/", html.escape(cell)) for cell in row)
        parts = (
            f'<{tag} style="text-align:{side}">{cell}</{tag}>'
            for cell, side in zip(breakable, sides, strict=True)
        )
        return f"<tr>{''.join(parts)}</tr>"

    body = "".join(line("td", row) for row in cells)
    markup = f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
    plain = "\n".join("\t".join(row) for row in [header, *cells])
    display({"text/html": markup, "text/plain": plain}, raw=True)


def number(value: Any) -> str:
    """A number as text, with three significant digits or more. Anything else as `str` has it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return str(value)
    real = float(value)
    whole = isinstance(value, numbers.Integral) or abs(real) >= 100
    return f"{real:,.0f}" if whole else f"{real:.3g}"


def callee(call: relax.Call) -> str:
    """The operator, kernel or function that a call runs."""
    operator = op_name(call)
    target = call.args[0] if operator.startswith("call_") else call.op
    names = (getattr(target, key, None) for key in ("name_hint", "global_symbol", "name"))
    return str(next(filter(None, names), operator)).removeprefix("relax.")


def _script(item: Any) -> list[str]:
    """The lines of TVMScript, less imports and blanks, and with `T.int64(8)` shortened to `8`."""
    text = item if isinstance(item, str) else re.sub(r"T\.int64\((\d+)\)", r"\1", item.script())
    boilerplate = re.compile(r"\s*$|# (from tvm|from __future__|import |Metadata omitted)")
    return [line for line in text.splitlines() if not boilerplate.match(line)]


def _head(lines: list[str], count: int) -> list[str]:
    rest = len(lines) - count
    return [*lines[:count], f"# ... {rest} more lines"] if rest > 1 else lines
