"""What the pages on kernels share: a probe of the CPU's peak speed, and figures made of cells."""

from collections.abc import Iterable, Sequence
from typing import Any, no_type_check

import matplotlib.pyplot as plt
import numpy as np
import tvm
from matplotlib.patches import Rectangle
from tvm.script import tirx as T

from d2py.book.draw import FILLS
from d2py.cpu.isa import InstructionSet
from d2py.runtime.threads import use_threads

_COLOURS = {name[0]: fill for name, fill in FILLS.items() if name != "grey"}
_COLOURS |= {".": FILLS["grey"], "w": "white"}


@no_type_check  # TVMScript's annotations are not Python's
def peak(isa: InstructionSet, threads: int, sums: int | None = None) -> float:
    """GFLOP/s of a loop that only multiplies and adds, into `sums` registers on each thread."""
    lanes, steps, count = isa.lanes, 200_000, sums or isa.registers - 4
    vector = f"float32x{lanes}"

    @T.prim_func(s_tir=True)
    def main(y: T.Buffer((threads, count * lanes), "float32"), a: T.float32, b: T.float32) -> None:
        for thread in T.parallel(threads):
            total = T.alloc_buffer((count,), vector, scope="local")
            for i in T.unroll(count):
                total[i] = y[thread, T.ramp(i * lanes, 1, lanes)]
            for _ in range(steps):
                for i in T.unroll(count):
                    total[i] = total[i] * T.broadcast(a, lanes) + T.broadcast(b, lanes)
            for i in T.unroll(count):
                y[thread, T.ramp(i * lanes, 1, lanes)] = total[i]

    use_threads(threads)
    kernel = tvm.compile(main, isa.target).jit()
    y = tvm.runtime.tensor(np.zeros((threads, count * lanes), "float32"))
    kernel["main"](y, 1.0, 1.0)
    assert (y.numpy() == steps).all()  # every step really ran
    seconds = kernel.time_evaluator("main", tvm.cpu(), number=1, repeat=40)(y, 1.0, 1.0).min
    return 2 * threads * count * lanes * steps / seconds / 1e9


def sketch(width: float, height: float) -> Any:
    """Blank axes as wide as the page, `width` by `height` units, counted from the top left."""
    _, axes = plt.subplots(figsize=(6.4, 6.4 * height / width))
    axes.set(xlim=(0, width), ylim=(height, 0), aspect="equal")
    axes.set_axis_off()
    return axes


def cells(
    axes: Any,
    corner: tuple[float, float],
    rows: Sequence[str],
    title: str = "",
    texts: Iterable[object] = (),
    size: tuple[float, float] = (1, 1),
) -> None:
    """Draw a grid, with a letter for each cell: a fill's initial, "." for grey or "w" for white."""
    (left, top), (width, height), labels = corner, size, iter(texts)
    for row, column in np.ndindex(len(rows), len(rows[0])):
        x, y, fill = left + column * width, top + row * height, _COLOURS[rows[row][column]]
        axes.add_patch(Rectangle((x, y), width, height, fc=fill, ec="#777777", lw=0.5))
        label = str(next(labels, ""))
        axes.text(x + width / 2, y + height / 2, label, ha="center", va="center", size=8)
    axes.text(left + width * len(rows[0]) / 2, top - 0.3, title, ha="center", va="bottom")


def arrow(axes: Any, start: tuple[float, float], end: tuple[float, float], text: str = "") -> None:
    """Draw an arrow, with `text` above its middle."""
    axes.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": "#555555"})
    x, y = np.add(start, end) / 2
    axes.text(x, y - 0.2, text, ha="center", va="bottom", size=8)
