"""Links that land on their answer: from the API to a section, and from a search to a message."""

import json
import posixpath
import re
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

_TROUBLESHOOTING = "doc/reference/troubleshooting"


def aim_api_links(app: Sphinx, tree: nodes.document, name: str) -> None:
    """Let an API entry's link to a page lead to the first section there that names the entry."""
    for link in tree.findall(nodes.reference):
        entry = _enclosing(link, addnodes.desc)
        address = link.get("refuri", "")
        page = posixpath.normpath(posixpath.join(posixpath.dirname(name), address))
        page = page.removesuffix(".html")
        if entry is not None and page in app.env.all_docs:
            word = entry.next_node(addnodes.desc_name).astext()
            if section := _first_to_name(app.env.get_doctree(page), word):
                link["refuri"] = f"{address}#{section['ids'][0]}"


def _first_to_name(page: nodes.document, word: str) -> Any:
    """The section whose prose names `word`, or else whose cells do. None for the introduction."""
    named = re.compile(rf"(?m)^(?!from |import ).*\b{re.escape(word)}\b")
    texts = page.findall(lambda node: isinstance(node, nodes.literal | nodes.literal_block))
    in_prose, in_cells = [], []
    for text in (text for text in texts if named.search(text.astext())):
        section = _enclosing(text, nodes.section)
        is_introduction = section is None or section.parent is page
        if _enclosing(text, nodes.container) is None:
            in_prose.append(None if is_introduction else section)
        elif not is_introduction:
            in_cells.append(section)
    return next(iter(in_prose + in_cells), None)


def link_names(app: Sphinx, what: str, name: str, item: Any, _: Any, lines: list[str]) -> None:
    """Make each full name in a docstring, such as `d2py.quant.Options`, a link to its entry."""
    lines[:] = [re.sub(r"(?<![:`])`d2py\.[\w.]+`", r":py:obj:\g<0>", line) for line in lines]


def _enclosing(node: Any, kind: type) -> Any:
    while node is not None and not isinstance(node, kind):
        node = node.parent
    return node


def mark_messages(app: Sphinx, tree: nodes.document) -> None:
    """Give each row of the troubleshooting tables an anchor."""
    if app.env.docname == _TROUBLESHOOTING:
        for row, message in _messages(tree):
            row["ids"].append(nodes.make_id(f"message {message}"))


def give_search_the_messages(app: Sphinx, name: str, *_: Any) -> None:
    """Hand the search page those messages, which doc/_static/book.js looks for in a query."""
    if name == "search" and _TROUBLESHOOTING in app.env.all_docs:
        found = [
            {"message": message, "anchor": row["ids"][0], "remedy": row[1].astext()}
            for row, message in _messages(app.env.get_doctree(_TROUBLESHOOTING))
        ]
        data = json.dumps({"page": _TROUBLESHOOTING, "rows": found}).replace("<", r"\u003c")
        app.add_js_file(None, body=f"const TROUBLESHOOTING = {data};")


def _messages(tree: nodes.document) -> list[tuple[Any, str]]:
    """The rows whose first cell quotes a message, each with that message."""
    quotes = ((row, row.children[0].next_node(nodes.literal)) for row in tree.findall(nodes.row))
    return [(row, quote.astext()) for row, quote in quotes if quote is not None]
