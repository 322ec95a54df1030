"""A drawing of a partitioned module."""

import textwrap
from collections import Counter
from itertools import count

import tvm

from d2py.accel.report import Region, Stayed, report
from d2py.book.draw import diagram


def draw(mod: tvm.IRModule, direction: str = "TB") -> None:
    """Draw each region with its share of the work, the CPU's operators, and the bytes between."""
    found, numbers = report(mod), count()
    boxes: dict[int, str] = {}
    colours: dict[str, str] = {}

    def box(end: Region | Stayed | str) -> str:
        if id(end) not in boxes:
            if isinstance(end, Region):
                share = end.multiply_adds / max(found.multiply_adds, 1)
                text, fill = f"{end.name}\n{share:.1%} of the work", "orange"
            elif isinstance(end, Stayed):
                text, fill = f"{end.operator}\n{textwrap.fill(end.reason, 28)}", "grey"
            else:
                text, fill = end.replace("#", " "), "white"
            boxes[id(end)] = f"{text}#{next(numbers)}"
            colours[boxes[id(end)]] = fill
        return boxes[id(end)]

    traffic: Counter[tuple[str, str]] = Counter()
    for source, target, size in found.transfers:
        crosses = isinstance(source, Region) or isinstance(target, Region)
        traffic[box(source), box(target)] += size if crosses else 0
    labels = {edge: f" {size:,} bytes" for edge, size in traffic.items() if size}
    diagram(*traffic, colours=colours, labels=labels, direction=direction)
