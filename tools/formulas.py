"""Formulas become MathML, which browsers draw without a script from another host."""

import re
from typing import Any

from docutils import nodes
from latex2mathml.converter import convert


class FormulaError(Exception):
    """The text is not LaTeX that can be converted."""


def mathml(latex: str, block: bool = False) -> str:
    """The formula as a <math> element."""
    problem = f"cannot read the formula `{latex.strip()}`"
    unescaped = re.sub(r"\\.", "", latex)
    if unescaped.count("{") != unescaped.count("}"):
        raise FormulaError(f"{problem}: its braces do not pair up")
    try:
        markup = convert(latex, display="block" if block else "inline")
    except Exception as error:  # the converter's errors have no common base, and no message
        raise FormulaError(f"{problem}: {type(error).__name__}") from error
    if unknown := re.search(r"\\[A-Za-z]+", markup):  # it passes such a command on as text
        raise FormulaError(f"{problem}: there is no command {unknown[0]}")
    return markup


def write(translator: Any, node: nodes.Element) -> None:
    """Sphinx's visitor for a formula."""
    block = isinstance(node, nodes.math_block)
    try:
        markup = mathml(node.astext(), block)
    except FormulaError:  # reported, with its line, when the page was read
        markup = f"<code>{translator.encode(node.astext())}</code>"
    translator.body.append(f'<div class="formula">{markup}</div>' if block else markup)
    raise nodes.SkipNode
