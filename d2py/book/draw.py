"""Pictures for a page: a module's graph, box-and-arrow diagrams, and images side by side."""

import html
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pygraphviz
from IPython.display import display
from tvm import relax

from d2py.book.show import callee
from d2py.graph.ir import Dataflow, operands
from d2py.graph.names import input_names, layer_name, output_names

#: Fills that take black text. They go with Matplotlib's "C0" to "C6" in the book's style.
FILLS = {
    "blue": "#cfe5f5",
    "orange": "#fde6b8",
    "green": "#c9eee0",
    "red": "#f9d3bd",
    "purple": "#f0d7e6",
    "sky": "#e3f3fc",
    "grey": "#eeeeee",
}
Classify = Callable[[relax.Expr], str | None]


def diagram(
    *chains: Sequence[str],
    colours: Mapping[str, str] | None = None,
    labels: Mapping[tuple[str, str], str] | None = None,
    groups: Mapping[str, Iterable[str]] | None = None,
    direction: str = "LR",
) -> None:
    """Draw boxes and arrows. Each chain lists boxes, by their text, in the order of the arrows.

    `colours` gives boxes a name from `FILLS`, `labels` writes on arrows, and `groups` puts titled
    frames around boxes. What follows a "#" in a box's text is hidden: it tells equal boxes apart.
    """
    canvas = _canvas(direction)
    ids = {box: str(n) for n, box in enumerate(dict.fromkeys(b for c in chains for b in c))}
    for box, node in ids.items():
        fill = (colours or {}).get(box, "blue")
        canvas.add_node(node, label=_label(box.partition("#")[0]), fillcolor=FILLS.get(fill, fill))
    for edge in dict.fromkeys(pair for chain in chains for pair in pairwise(chain)):
        canvas.add_edge(ids[edge[0]], ids[edge[1]], label=_label((labels or {}).get(edge, " ")))
    _show(canvas, {title: [ids[box] for box in boxes] for title, boxes in (groups or {}).items()})


def graph(
    mod: Any,
    start: int = 0,
    count: int = 24,
    colour: Classify | None = None,
    group: Classify | None = None,
    names: bool = False,
    direction: str = "TB",
) -> None:
    """Draw `count` calls of a module's `main` or of a function, from call number `start` on.

    `colour(call)` may return a name from `FILLS`, and `group(call)` the title of a frame to draw
    around the call. `names` adds the source's layer names. Constants are left out.
    """
    is_function = isinstance(mod, relax.Function)
    func = mod if is_function else mod["main"]
    flow = Dataflow(func)
    calls = [var for var, value in flow.values.items() if isinstance(value, relax.Call)]
    shown = calls[start : start + count]
    ids = {var: str(n) for n, var in enumerate([*func.params, *calls])}
    inputs = dict(
        zip(func.params, [p.name for p in func.params] if is_function else input_names(mod))
    )
    canvas, frames = _canvas(direction), dict[str, list[str]]()

    def producers(expr: relax.Expr) -> list[relax.Var]:
        """The inputs and calls that `expr` reads, seen through tuples and aliases."""
        found = (
            [v] if v in ids else producers(flow.values[v]) for v in operands(expr) if is_var(v)
        )
        return [var for group in found for var in group]

    def is_var(expr: relax.Expr) -> bool:
        return expr in ids or expr in flow.values

    def connect(expr: relax.Expr, target: str) -> None:
        for source in producers(expr):
            if not canvas.has_node(ids[source]):
                text = inputs.get(source, "...")
                canvas.add_node(ids[source], label=_label(text), fillcolor="white")
            canvas.add_edge(ids[source], target, label=_label(_type(source)))

    for var in shown:
        call = flow.values[var]
        text = "\n".join(filter(None, [callee(call), layer_name(call) if names else ""]))
        heavy = any(word in callee(call) for word in ("conv", "matmul"))
        fill = (colour(call) or "grey") if colour else "blue" if heavy else "grey"
        canvas.add_node(ids[var], label=_label(text), fillcolor=FILLS.get(fill, fill))
        connect(call, ids[var])
        if group and (title := group(call)):
            frames.setdefault(title, []).append(ids[var])
    if rest := len(calls) - start - len(shown):
        canvas.add_node("rest", label=_label(f"{rest} more calls"), fillcolor="white")
        canvas.add_edge(ids[shown[-1]], "rest", style="dashed")
    else:
        titles = ["result"] * len(flow.outputs) if is_function else output_names(mod)
        for index, (output, title) in enumerate(zip(flow.outputs, titles)):
            canvas.add_node(f"output{index}", label=_label(title), fillcolor="white")
            connect(output, f"output{index}")
    _show(canvas, frames)


def images(pictures: Mapping[str, Any], columns: int | None = None, **options: Any) -> None:
    """Show arrays or PIL images in a grid, under their titles. `options` go to `imshow`."""
    import matplotlib.pyplot as plt

    columns = columns or len(pictures)
    rows = -(-len(pictures) // columns)
    aspect = max(np.shape(p)[0] / np.shape(p)[1] for p in pictures.values())
    height = min(6.4 / columns * aspect, 4) + 0.3
    _, grid = plt.subplots(rows, columns, figsize=(6.4, rows * height), squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, (title, picture) in zip(grid.flat, pictures.items()):
        axes.imshow(picture, **options)
        axes.set_title(title, parse_math=False)
    plt.show()


def _canvas(direction: str) -> pygraphviz.AGraph:
    canvas = pygraphviz.AGraph(directed=True, rankdir=direction, bgcolor="white", pad=0.1)
    font = {"fontname": "Helvetica,Arial,sans-serif", "color": "#555555"}
    canvas.graph_attr.update(ranksep=0.15, nodesep=0.2, fontsize=10, **font)
    canvas.node_attr.update(shape="box", style="rounded,filled", height=0.3, fontsize=11, **font)
    canvas.edge_attr.update(arrowsize=0.6, fontsize=9, fontcolor="#444444", **font)
    return canvas


def _show(canvas: pygraphviz.AGraph, frames: Mapping[str, list[str]]) -> None:
    for index, (title, nodes) in enumerate(frames.items()):
        frame = {"label": _label(title), "labeljust": "l", "style": "rounded,dashed"}
        canvas.add_subgraph(nodes, f"cluster{index}", **frame)
    stderr = os.dup(2)
    try:
        # The wheel's old Fontconfig complains, from C, about any newer system's settings.
        with open(os.devnull, "w") as sink:
            os.dup2(sink.fileno(), 2)
        svg = canvas.draw(format="svg", prog="dot").decode()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    display({"image/svg+xml": svg, "text/plain": _in_words(canvas)}, raw=True)


def _in_words(canvas: pygraphviz.AGraph) -> str:
    """The boxes, as chains along the arrows: what a reader gets who cannot see the picture."""

    def text(node: pygraphviz.Node) -> str:
        label = node.attr["label"].replace("<br/>", " ").strip("<>").replace("\\\\", "\\")
        return html.unescape(label)

    chains = [[node] for node in canvas.nodes() if not canvas.degree(node)]
    for tail, head in canvas.edges():
        if chains and chains[-1][-1] == tail:
            chains[-1].append(head)
        else:
            chains.append([tail, head])
    return "; ".join(" → ".join(map(text, chain)) for chain in chains)


def _label(text: str) -> str:
    """Text as a label in Graphviz's HTML form, where escaping leaves nothing with a meaning."""
    lines = html.escape(text or " ").replace("\\", "\\\\").split("\n")
    return f"<{'<br/>'.join(lines)}>"


def _type(var: relax.Var) -> str:
    if not isinstance(var.ty, relax.TensorType):
        return " "
    shape = "×".join(str(getattr(n, "value", n)) for n in getattr(var.ty.shape, "values", "?"))
    dtype = str(getattr(var.ty.dtype, "dtype", ""))
    return f" {shape}" if dtype == "float32" else f" {shape} {dtype}"
