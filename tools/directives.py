"""The directives that only Sphinx knows, written out as Markdown for a notebook's reader."""

import csv
import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tools import pages

_DIRECTIVE = re.compile(r"(?ms)^```\{(include|csv-table|eval-rst)\} ?(.*?)\n(.*?)^```$")
_AUTODOC = re.compile(r"(?m)^\.\. (\w+):: (\S+)\n((?: +:.*\n)*)")


def written_out(prose: str, page: Path) -> dict[str, str]:
    """Each such directive in a page's prose, and the Markdown that it stands for."""
    up = "../" * (len(page.relative_to(pages.ROOT).parts) - 1)
    found = {}
    for match in _DIRECTIVE.finditer(prose):
        kind, argument, body = match.groups()
        options = _options(body)
        if kind == "include":
            text = _include(pages.ROOT / argument.lstrip("/"), options)
        elif kind == "csv-table":
            text = _table(page.parent / options["file"])
        else:
            text = "\n\n".join(_entry(name, item) for name, item in api_entries(body))
        found[match[0]] = text.strip().replace("](/", f"]({up}")
    return found


def api_entries(text: str) -> Iterator[tuple[str, Any]]:
    """The name and object of each function and class that the autodoc directives in `text` list."""
    module = ""
    for kind, name, lines in _AUTODOC.findall(text):
        if kind == "currentmodule":
            module = name
        elif kind != "automodule":
            full = name if "." in name else f"{module}.{name}"
            yield full, pkgutil.resolve_name(full)
        else:
            home, options = pkgutil.resolve_name(f"{name}:"), _options(lines)
            own = [n for n, v in vars(home).items() if getattr(v, "__module__", "") == name]
            listed = re.findall(r"\w+", options["members"]) or getattr(home, "__all__", own)
            excluded = re.findall(r"\w+", options.get("exclude-members", ""))
            for member in listed:
                item = getattr(home, member)
                if member not in excluded and _is_documented(member, item):
                    yield f"{name}.{member}", item


def _is_documented(name: str, item: Any) -> bool:
    is_code = inspect.isfunction(inspect.unwrap(item)) or inspect.isclass(item)
    return is_code and bool(item.__doc__) and not name.startswith("_")


def _entry(name: str, item: Any) -> str:
    """A function or class with its methods, as a heading and a docstring each."""
    is_error = inspect.isclass(item) and issubclass(item, Exception)
    parameters = [] if is_error else list(inspect.signature(item).parameters.values())
    shown = [str(p.replace(annotation=p.empty)) for p in parameters if p.name != "self"]
    text = re.sub(r"(?m)^    (\w+):", r"- `\1`:", inspect.getdoc(item) or "")
    text = re.sub(r":doc:`(.+?)`", lambda to: _link(f"{to[1]}.md"), text)
    text = re.sub(r":\w+:`~?", "`", text)
    parts = [f"**`{name}({', '.join(shown)})`**", text]
    for member in vars(item) if inspect.isclass(item) else []:
        method = getattr(item, member, None)
        method = getattr(method, "__func__", method)
        if callable(method) and _is_documented(member, method):
            parts.append(_entry(f"{name}.{member}", getattr(item, member)))
    return "\n\n".join(parts)


def _link(path: str) -> str:
    return f"[{pages.title(pages.ROOT / path.lstrip('/'))}]({path})"


def _options(lines: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^ *:([\w-]+): ?(.*)$", lines))


def _include(file: Path, options: dict[str, str]) -> str:
    text = file.read_text("utf-8")
    if start := options.get("start-after"):
        text = text.partition(start)[2]
    if end := options.get("end-before"):
        text = text.partition(end)[0]
    return re.sub(r"<!--.*?-->", "", text)


def _table(file: Path) -> str:
    header, *rows = csv.reader(file.read_text("utf-8").splitlines())
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
