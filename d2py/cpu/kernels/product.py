"""The inner loop of every dense kernel: sums of products, a tile of registers at a time.

It computes `sum(data[..., taps] * weights[..., taps, n])`. Both operands start with any outer axes,
and then two axes of pixels, which share their weights.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from tvm import tirx
from tvm.tirx import Expr, ForKind

from d2py.cpu import bf16
from d2py.cpu.kernels import tiling
from d2py.cpu.kernels.builder import (
    Index,
    Kernel,
    cast,
    index_of,
    joined,
    lanes_of,
    like,
    pick,
    splat,
    sum_type,
    tile_start,
    tiles,
)
from d2py.cpu.kernels.formula import Formula
from d2py.lower.arena import LINE
from d2py.lower.views import View

WORD = 4  # bytes that one step takes from each pixel: a float32, or several narrower numbers
LONG_SUM, RUN = 2048, 256  # taps: a float sum that is longer is added up in runs


class Corner(NamedTuple):
    """Where a tile lies: its block of output channels, and its first pixel."""

    block: Index
    outer: list[Index]
    top: Index
    left: Index
    turn: tuple[Index, int] | None = None  # which of its block's tiles it is, of how many


class Product:
    """Chooses the tile, packs the weights for it, and writes its loops."""

    def __init__(
        self, k: Kernel, data: View, weights: View, first: View, tile: tiling.Tile | None = None
    ) -> None:
        """`first` has the result's shape, and holds what each sum starts from."""
        self.k, self.data = k, data
        *self.outer, rows, columns, channels = first.shape
        *steps, last = data.shape[len(self.outer) + 2 :]
        self.steps = [*steps, tiles(last, WORD // data.storage.itemsize)]
        registers = k.isa.dot_registers if data.storage.itemsize == 1 else 1
        lanes = k.isa.lanes
        sizes = math.prod(self.steps), math.prod(self.outer), registers
        self.work = tiling.Work(rows, columns, channels, *sizes)
        self.tile = tile or tiling.best_tile(self.work, k.isa, k.threads)
        self.blocks = tiles(channels, self.tile.vectors * lanes)
        pixels = math.prod(data.storage.shape)
        self.by_weights = tiling.splits_weights(weights, pixels + math.prod(first.shape))
        self.prefetches = weights.is_constant and (self.by_weights or weights.size > pixels)
        self.first = _packed(first, self.blocks, self.tile.vectors, lanes)
        self.is_packed, self.weights = weights.is_constant, weights
        if self.is_packed:
            self.weights = _packed(weights, self.blocks, self.tile.vectors, lanes, registers)
        self.lanes = lanes if self.is_packed else min(lanes, channels)

    @contextmanager
    def corners(self, outer: Sequence[int]) -> Iterator[Corner]:
        """Loops over all tiles and these outer axes, on all threads."""
        k, tile, (rows, columns, *_) = self.k, self.tile, self.work
        across = tiles(columns, tile.columns)
        bands = [*outer, tiles(rows, tile.rows)]
        # A task is a run of tiles with the same weights: a row of them, if that leaves enough.
        most = max(math.prod(bands) * across * self.blocks // (3 * k.threads), 1)
        run = tiles(across, tiles(across, most if rows > 1 else min(most, 8)))
        pixels = [*bands, tiles(across, run)]
        # A thread takes a stretch of the outermost loop: a part of the weights, or of the pixels.
        extents, own_weights = [self.blocks, *pixels], [True]
        if self.is_packed:  # a convolution's groups
            own_weights += map(bool, self.weights.strides[1:][: len(self.outer)][-len(outer) :])
        inner = [axis for axis, own in enumerate(own_weights) if own and not self.by_weights]
        order = [axis for axis in range(len(extents)) if axis not in inner] + inner[::-1]
        with k.tasks([extents[a] for a in order], tiling.cycles(tile, self.work, k.isa, 1)) as task:
            block, *index, band, chunk = (task[order.index(axis)] for axis in range(len(order)))
            top = k.let(tile_start(band, tile.rows, rows), "top")
            with k.stretch(chunk, run, across, "tile") as step:
                left = k.let(tile_start(step, tile.columns, columns), "left")
                yield Corner(block, index, top, left)

    def sums(self, at: Corner) -> tirx.Buffer:
        """The registers that hold the tile's sums, once its loop over the taps is through."""
        k = self.k
        sums = k.registers(math.prod(self.tile), self.first.dtype, self.lanes, "sums")
        with self.each() as (r, _, v, slot):
            start = like(sums[0], 0)
            if self.data.is_integer:
                first = [at.block, *at.outer, at.top + r, at.left, v * k.isa.lanes]
                start = k.load(self.first, first, k.isa.lanes)
            k.set(sums, slot, start)
        self.add_to(at, sums)
        return sums

    def add_to(self, at: Corner, sums: tirx.Buffer) -> None:
        """The tile's loop over the taps."""
        k = self.k
        if self.data.dtype == "bfloat16":
            self._add_pairs(at, sums)
        elif self.data.is_integer or math.prod(self.steps) <= LONG_SUM:
            with k.loops(self.steps, "tap") as tap:
                self._add_products(at, tap, sums)
        else:
            self._add_in_runs(at, sums)

    def _add_products(
        self, at: Corner, tap: Sequence[Index], sums: tirx.Buffer, mask: int = -1
    ) -> None:
        k, lanes, parts = self.k, self.k.isa.lanes, self.work.operand_registers
        if self.prefetches:
            self._prefetch(at, tap)
        with self.each() as (r, c, v, slot):
            corner = [*at.outer, at.top + r, at.left]
            if self.is_packed:
                starts = [(v * parts + part) * lanes for part in range(parts)]
                w = [k.load(self.weights, [at.block, *corner, *tap, i], lanes) for i in starts]
            else:
                w = [k.load(self.weights, [*corner, *tap, self.channel(at, v)], self.lanes)]
            pixel = [*at.outer, at.top + r, at.left + c, *tap]
            k.set(sums, slot, _multiply_add(k, sums[slot], self.data, pixel, mask, *w))

    def _prefetch(self, at: Corner, tap: Sequence[Index]) -> None:
        """Weights come from far away, and the first tile that reads them would wait. So each tile
        asks for its share of those that lie next in memory, a little at every step."""
        k, tile, work = self.k, self.tile, self.work
        across = tiles(work.columns, tile.columns)
        readers = tiles(work.rows, tile.rows) * across
        reader = tirx.ceildiv(at.top, tile.rows) * across + tirx.ceildiv(at.left, tile.columns)
        step = sum(index * math.prod(self.steps[axis + 1 :]) for axis, index in enumerate(tap))
        width = self.weights.shape[-1]  # the words that one step reads
        ahead = work.steps * width
        if at.turn:  # the tile takes all of its block's weights, a set for each of its rows
            (reader, readers), width, ahead = at.turn, width * tile.rows, self.weights.strides[0]
        share = tiles(width, readers)
        start = k.address(self.weights, [at.block, *at.outer, 0, 0, *[0] * len(tap), 0])
        start += ahead + (reader * work.steps + step) * share
        words = View(self.weights.storage, (math.prod(self.weights.storage.shape),), (1,))
        for word in range(0, share, LINE // WORD):
            k.prefetch(words, [start + word], level=2)

    def _add_pairs(self, at: Corner, sums: tirx.Buffer) -> None:
        """An odd tap out shares its word with whatever follows it. That may be a NaN, which a
        weight of 0 would not cancel, and so it is masked."""
        k, (pairs, odd) = self.k, divmod(self.data.shape[-1], 2)
        with k.loops(self.steps[:-1], "tap") as outer:
            if pairs:
                with k.loop(pairs, "tap") as pair:
                    self._add_products(at, [*outer, pair], sums)
            if odd:
                self._add_products(at, [*outer, pairs], sums, mask=0xFFFF)

    def _add_in_runs(self, at: Corner, sums: tirx.Buffer) -> None:
        """A long float sum would drift. So each run of taps starts from 0, and joins a total."""
        k, steps = self.k, self.steps
        axis = min(i for i in range(len(steps)) if math.prod(steps[i + 1 :]) <= RUN)
        size = RUN // math.prod(steps[axis + 1 :])
        runs = [*steps[:axis], tiles(steps[axis], size)]
        element = sum_type(math.prod(runs))
        totals = k.registers(math.prod(self.tile), element, self.lanes, "totals")
        with self.each() as (*_, slot):
            k.set(totals, slot, like(totals[0], 0))
        with k.loops(runs, "run") as (*outer, run):
            with (
                k.stretch(run, size, steps[axis], "tap") as tap,
                k.loops(steps[axis + 1 :], "tap") as inner,
            ):
                self._add_products(at, [*outer, tap, *inner], sums)
            with self.each() as (*_, slot):
                k.set(totals, slot, totals[slot] + cast(sums[slot], element))
                k.set(sums, slot, like(sums[0], 0))
        with self.each() as (*_, slot):
            k.set(sums, slot, cast(totals[slot], "float32"))

    @contextmanager
    def each(self) -> Iterator[tuple[Index, Index, Index, Index]]:
        """Unrolled loops over a tile, and the register that each position owns."""
        k, tile = self.k, self.tile
        with (
            k.loop(tile.rows, "r", ForKind.UNROLLED) as r,
            k.loop(tile.columns, "c", ForKind.UNROLLED) as c,
            k.loop(tile.vectors, "v", ForKind.UNROLLED) as v,
        ):
            yield r, c, v, self._slot(r, c, v)

    def finish(self, at: Corner, sums: tirx.Buffer, epilogue: Formula) -> None:
        """Takes a tile's sums through the epilogue, a few registers at a time."""
        k, tile, kind = self.k, self.tile, epilogue.loop_kind
        pixels, vectors = tiling.finished_together(tile, self.work.channels, k.isa.lanes)
        is_even = self.work.channels % (tile.vectors * self.lanes) == 0
        run = vectors if is_even else 1  # of vectors whose channels follow each other
        with (
            k.loop(tile.vectors // vectors, "v", kind) as part,
            k.loop(tile.rows * tile.columns // pixels, "pixel", kind) as group,
        ):
            indices, totals = [], []
            for i, j in np.ndindex(pixels, vectors // run):
                pixel, v = index_of(group * pixels + i), part * vectors + j
                r, c = tirx.truncdiv(pixel, tile.columns), tirx.truncmod(pixel, tile.columns)
                indices.append([*at.outer, at.top + r, at.left + c, self.channel(at, v)])
                first = pixel * tile.vectors + v
                totals.append(joined([self.trimmed(sums[first + n]) for n in range(run)]))
            epilogue.store_all(k, indices, totals)

    def _slot(self, row: Index, column: Index, vector: Index) -> Index:
        return (row * self.tile.columns + column) * self.tile.vectors + vector

    def channel(self, at: Corner, vector: Index) -> Index:
        """The first output channel in one of the tile's vectors."""
        lanes, channels = self.k.isa.lanes, self.work.channels
        start = (at.block * self.tile.vectors + vector) * lanes
        is_even = channels % (self.tile.vectors * lanes) == 0
        return start if is_even else tirx.min(start, max(channels - lanes, 0))

    def trimmed(self, total: Expr) -> Expr:
        """A vector of sums, less the lanes that a layer with few channels leaves empty."""
        return self.k.let(pick([total], range(min(self.lanes, self.work.channels))))


def starting_sums(k: Kernel, data: View, weights: View, zero: np.ndarray, rank: int) -> View:
    """What each sum over the axes from `rank` on starts from.

    As `sum((x - zero) * w) = sum(x * w) - sum(zero * w)`, zero points cost nothing at run time.
    Weights that a kernel has packed into words itself get no such correction.
    """
    first = np.zeros(weights.shape[-1], "int32" if data.is_integer else "float32")
    if data.is_integer and weights.is_constant:
        is_byte = data.storage.itemsize == 1
        flip = np.iinfo(k.isa.dot_pixels).min - np.iinfo(data.dtype).min if is_byte else 0
        products = (zero.astype("int32") + flip)[..., None] * weights.array()
        first = -products.sum(tuple(range(rank, len(data.shape))), "int32")
    return View.of(first).broadcast((*data.shape[:rank], weights.shape[-1]))


def _multiply_add(
    k: Kernel, total: Expr, data: View, index: list[Index], mask: int, *weights: Expr
) -> Expr:
    """One step: a pixel's next word times a vector of weights."""
    lanes, count = lanes_of(total), WORD // data.storage.itemsize
    address = k.address(data, [*index[:-1], index[-1] * count])
    if not data.is_narrow:
        return splat(k.read(data, address), lanes) * weights[0] + total
    pixel = splat(k.word(data, address), lanes)
    if data.dtype == "bfloat16":
        return bf16.dot(total, pixel & like(pixel, mask), *weights)
    if data.dtype == "int16" and k.isa.pairs:
        halves = (tirx.reinterpret(f"int16x{2 * lanes}", words) for words in (pixel, *weights))
        return total + k.isa.pairs(f"int32x{lanes}", *halves)
    if data.dtype != k.isa.dot_pixels:  # flipping the top bit moves a byte's range by 128
        pixel = pixel ^ like(pixel, -0x7F7F7F80)
    return k.isa.dot(total, pixel, *weights)


def _packed(weights: View, blocks: int, vectors: int, lanes: int, registers: int = 1) -> View:
    """Weights in the order in which the kernel reads them: by block of output channels, then by
    tap. Narrow taps share a 32-bit word, or two if the dot product wants them widened."""
    array, channels = weights.array(), weights.shape[-1]
    starts = np.minimum(np.arange(blocks * vectors) * lanes, max(channels - lanes, 0))
    array = array.take((starts[:, None] + np.arange(lanes)).reshape(blocks, -1), -1, mode="clip")
    array, shape = np.moveaxis(array, -2, 0), [blocks, *weights.shape[:-1]]
    if (count := WORD // array.itemsize) > 1:
        array = array.view(f"int{8 * array.itemsize}")
        *outer, taps, _ = array.shape
        shape[-1] = tiles(taps, count)
        array = np.pad(array, [(0, 0)] * len(outer) + [(0, -taps % count), (0, 0)])
        array = array.reshape(-1, count // registers, registers, vectors, lanes)
        array = array.transpose(0, 3, 2, 4, 1).astype(f"int{32 // count * registers}", order="C")
        array = array.view("int32").reshape(*outer, shape[-1], -1)
    return View.of(array).broadcast([*shape, array.shape[-1]])
