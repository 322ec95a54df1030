"""Reading four rows of an image's bytes at a time, with its padding, for a kernel to combine."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
from tvm import tirx
from tvm.tirx import Expr

from d2py.cpu.kernels.builder import Index, Kernel, index_of, tile_start, tiles
from d2py.lower.views import View


def four_rows(
    k: Kernel,
    image: View,
    zero: np.ndarray,
    corner: Sequence[Index],
    columns: int,
    depth: int,
    use: Callable[[Index, Index, list[Expr]], None],
) -> None:
    """Walks so many columns and channels from `corner` on, in a channels-last image. `use` gets
    the distances from the corner, and a vector of each row. Outside the image those are `zero`."""
    (_, height, width, _), (i, top, left, first) = image.shape, corner
    lanes, zeros = min(4 * k.isa.lanes, depth), View.of(zero.astype(image.dtype))

    def is_inside(y: Index, x: Index) -> Expr:
        return tirx.all(index_of(y) >= 0, index_of(y) < height, x >= 0, x < width)

    def read(column: Index, x: Index, masks: bool) -> None:
        with k.loop(tiles(depth, lanes), "vector") as vector:
            channel = k.let(tile_start(vector, lanes, depth))
            rows = k.registers(4, image.dtype, lanes, "rows")
            for r in range(4):
                k.set(rows, r, k.load(zeros, [first + channel], lanes))
                with k.when(is_inside(top + r, x)) if masks else nullcontext():
                    k.set(rows, r, k.load(image, [i, top + r, x, first + channel], lanes))
            use(column, channel, [k.let(rows[r]) for r in range(4)])

    with k.loop(columns, "column") as column:
        x = k.let(index_of(left + column), "x")
        is_whole = tirx.all(is_inside(top, x), is_inside(top + 3, x))
        with k.when(is_whole):
            read(column, x, masks=False)
        with k.when(tirx.Not(is_whole)):
            read(column, x, masks=True)
