"""Attention in one kernel: `softmax(queries @ keys.T) @ values`, a block of queries at a time.

A block's scores stay in the core's first cache, with one query in each lane. So the softmax never
has to add up a vector's lanes, and the keys are read where they lie. Long sequences are taken in
runs of keys. Taught in :doc:`/doc/kernels/transformer`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from tvm import tirx
from tvm.tirx import Expr, ForKind

from d2py.cpu.kernels import dense
from d2py.cpu.kernels import vector_math as vm
from d2py.cpu.kernels.builder import (
    Index,
    Kernel,
    bits_as,
    cast,
    index_of,
    like,
    splat,
    tile_start,
    tiles,
)
from d2py.cpu.kernels.formula import Computed, Formula
from d2py.cpu.kernels.product import WORD
from d2py.lower.arena import LINE
from d2py.lower.attention import CENTRES
from d2py.lower.views import View, inverse

VECTORS = 3  # of queries in a block, unless that leaves threads idle
MOST_KEYS = 288  # in a run
WIDEST = 256  # channels of a head, so that a block fits a small stack
ONE = 2**14  # the largest probability as a 16-bit integer; a run's sums then fit 32 bits
LOWEST = float(np.finfo("float32").min)
Step = Callable[[Expr, Index, Index], Expr]  # of a state, a key and a lane


@dataclass(frozen=True)
class Heads:
    """The operands. Each has the same leading axes, and then a row for each query or key.

    Attributes:
        scores: What becomes of a product before the softmax, with a column for each query.
        is_guarded: Whether a query whose softmax is NaN gives 0.
    """

    queries: View
    keys: View
    values: View
    scores: Formula
    epilogue: Formula
    is_guarded: bool


def attention(k: Kernel, heads: Heads) -> None:
    """There must be a vector of queries at least. Narrow queries and keys fill whole words."""
    *batch, count, width = heads.epilogue.shape
    (*_, keys, depth), lanes = heads.keys.shape, k.isa.lanes
    vectors = min(VECTORS, count // lanes, math.prod(batch) * tiles(count, lanes) // k.threads)
    size = max(vectors, 1) * lanes
    cycles = math.prod(batch) * count * keys * (depth + width + 16) / lanes / 2
    # In the order of memory, so that each thread meets the queries that it has just computed.
    extents = [*batch, tiles(count, size)]
    order = [axis for axis in heads.queries.order if axis < len(extents)]
    with k.tasks([extents[axis] for axis in order], cycles) as task:
        *head, i = (task[position] for position in inverse(order))
        block = _Block(k, heads, head, size)
        # The last block has its own code, as a class token often leaves it a single query.
        with k.when(index_of(i) < count // size):
            block.write(i * size, size)
        if count % size:
            with k.when(index_of(i) >= count // size):
                block.write(count - count % size, count % size)


class _Block:
    """One task: its scratch memory, and the work for up to `size` queries of one head."""

    def __init__(self, k: Kernel, heads: Heads, head: list[Index], size: int) -> None:
        self.k, self.heads, self.head = k, heads, head
        *_, keys, depth = heads.keys.shape
        pairs = tiles(keys, 2 * tiles(keys, MOST_KEYS))
        self.length, self.width = 2 * pairs, heads.epilogue.shape[-1]  # of a run, and of a value
        words = depth * heads.queries.storage.itemsize // WORD
        self.queries = k.scratch((words, size), "int32" if heads.queries.is_narrow else "float32")
        self.scores = self.odds = k.scratch((self.length, size), "float32")
        padded = tiles(self.width, k.isa.lanes) * k.isa.lanes
        if heads.values.is_narrow:
            half = "int16" if heads.values.is_integer else heads.values.dtype
            self.odds = k.scratch((pairs, size, 2), half)
            self.values = k.scratch((pairs, padded), "int32")
        self.run, self.sums = (k.scratch((size, padded), "float32") for _ in range(2))
        self.peaks, self.totals, self.factors = (k.scratch((size,), "float32") for _ in range(3))

    def write(self, first: Index, rows: int) -> None:
        k, keys, lanes = self.k, self.heads.keys.shape[-2], self.k.isa.lanes
        # Spare lanes step back to earlier queries, whose results are dropped.
        self.rows, self.spare = rows, -rows % lanes
        self.start, self.columns = first - self.spare, rows + self.spare
        self._pack_queries()
        with self._each_vector() as (_, lane):
            k.store(self.peaks, [lane], splat(tirx.const(LOWEST), lanes))
            k.store(self.totals, [lane], splat(tirx.const(0.0), lanes))
        if keys <= self.length:
            self._weigh(0, keys)
            self._finish(self.run)
            return
        with k.loops([rows, self.run.shape[1] // lanes], "i") as (row, v):
            k.store(self.sums, [row, v * lanes], splat(tirx.const(0.0), lanes))
        runs, rest = divmod(keys, self.length)
        with k.loop(runs, "run") as run:
            self._weigh(run * self.length, self.length)
            self._add_run()
        if rest:
            self._weigh(keys - rest, rest)
            self._add_run()
        self._finish(self.sums)

    def _pack_queries(self) -> None:
        """Lays the block's queries out as the weights of a product, one in each column."""
        k, queries = self.k, self._rows_of(self.heads.queries, self.start, self.columns)
        a_word = WORD // queries.storage.itemsize
        with (
            k.loop(self.queries.shape[0], "word") as i,
            self._each_vector() as (_, first),
            k.loop(k.isa.lanes, "lane", ForKind.UNROLLED) as lane,
        ):
            address = k.address(queries, [first + lane, i * a_word])
            word = k.word(queries, address) if queries.is_narrow else k.read(queries, address)
            if queries.dtype == "uint8":  # flipping the top bit centres a byte
                word = word ^ like(word, -0x7F7F7F80)
            k.store(self.queries, [i, first + lane], word)

    def _pack_values(self, values: View) -> View:
        """Narrow values as the weights of a product: 16 bits each, those of two keys in a word."""
        k, count, lanes = self.k, values.shape[0], min(self.width, self.k.isa.lanes)
        with (
            k.loop(tiles(count, 2), "pair") as pair,
            k.loop(tiles(self.width, lanes), "vector", ForKind.UNROLLED) as v,
        ):
            column = k.let(tile_start(v, lanes, self.width))
            keys = 2 * pair, tirx.min(index_of(2 * pair + 1), count - 1)
            low, high = (k.let(k.load(values, [key, column], lanes)) for key in keys)
            if values.is_integer:
                centre = splat(tirx.const(CENTRES[values.dtype]), lanes)
                low, high = ((cast(x, "int32") - centre) << like(centre, 16) for x in (low, high))
            k.store(self.values, [pair, column], _upper_halves(low, high))
        return self.values.slice(0, 0, tiles(count, 2)).slice(1, 0, max(self.width, k.isa.lanes))

    def _weigh(self, first: Index, count: int) -> None:
        """Adds up the values of `count` keys, each times exp(its score - the highest so far)."""
        k, heads, pairs = self.k, self.heads, tiles(count, 2)
        formula = heads.scores.with_views(
            (count, self.columns),
            lambda view: self._rows_of(view, first, count).slice(1, self.start, self.columns),
        )
        keys, values = (self._rows_of(view, first, count) for view in (heads.keys, heads.values))
        # The next head's usually lie beside them, and another core may have computed those.
        ahead = [replace(view, offset=view.offset + view.shape[1]) for view in (keys, values)]
        keys = keys.reshape((count, self.queries.shape[0], -1))
        _product(k, keys, self.queries.slice(1, 0, self.columns), formula, self.scores)
        self._raise_peaks(count)
        if heads.values.is_narrow:
            if count % 2:  # the odd key out gets a partner that weighs nothing
                with self._each_vector() as (_, lane):
                    k.store(self.scores, [count, lane], splat(tirx.const(-math.inf), k.isa.lanes))
            totals = self._fold(pairs, self.totals, self._add_pair, ahead)
            odds = self.odds.slice(0, 0, pairs)
            values = self._pack_values(values)
        else:
            totals = self._fold(count, self.totals, self._add_one, ahead)
            odds = self.odds.slice(0, 0, count).reshape((count, -1, 1))
        with self._each_vector() as (v, lane):
            k.store(self.totals, [lane], totals[v])
        as_it_is = Formula((self.rows, values.shape[1]), [Computed("float32")], [])
        odds = odds.permute((1, 0, 2)).slice(0, self.spare, self.rows)
        _product(k, odds, values, as_it_is, self.run)

    def _raise_peaks(self, count: int) -> None:
        """Where a peak rises, what was added up under the old one has to fade."""
        k, lanes = self.k, self.k.isa.lanes

        def higher(peak: Expr, key: Index, lane: Index) -> Expr:
            return tirx.Max(k.load(self.scores, [key, lane], lanes), peak)

        peaks = self._fold(count, self.peaks, higher)
        with self._each_vector() as (v, lane):
            fade = k.let(vm.exp(k, k.load(self.peaks, [lane], lanes) - peaks[v]))
            k.store(self.peaks, [lane], peaks[v])
            k.store(self.factors, [lane], fade)
            k.store(self.totals, [lane], k.load(self.totals, [lane], lanes) * fade)

    def _add_one(self, total: Expr, key: Index, lane: Index) -> Expr:
        odds = self.k.let(vm.exp(self.k, self._below_peak(key, lane)))
        self.k.store(self.odds, [key, lane], odds)
        return total + odds

    def _add_pair(self, total: Expr, pair: Index, lane: Index) -> Expr:
        """Values of 8 or 16 bits are coarser than a rough exponential in 16 bits."""
        k, gaps = self.k, [self._below_peak(2 * pair + i, lane) for i in (0, 1)]
        both = [k.let(vm.rough_exp2(k, gap * like(gap, 1 / math.log(2)))) for gap in gaps]
        if self.odds.is_integer:  # adding the rounder leaves an integer in the lower half
            rounded = [bits_as(x * like(x, ONE) + like(x, vm.ROUNDER), "int32") for x in both]
            halves = [x << like(x, 16) for x in rounded]
        else:  # half of a bfloat16's last place, so that dropping the lower half rounds
            halves = [x + like(x, 0x8000) for x in (bits_as(x, "int32") for x in both)]
        k.write_words(self.odds, k.address(self.odds, [pair, lane, 0]), _upper_halves(*halves))
        return total + (both[0] + both[1])

    def _below_peak(self, key: Index, lane: Index) -> Expr:
        k, lanes = self.k, self.k.isa.lanes
        return k.let(k.load(self.scores, [key, lane], lanes) - k.load(self.peaks, [lane], lanes))

    def _add_run(self) -> None:
        k, lanes = self.k, self.k.isa.lanes
        with k.loops([self.rows, self.run.shape[1] // lanes], "i") as (row, v):
            fade = splat(k.load(self.factors, [self.spare + row]), lanes)
            old, new = (k.load(view, [row, v * lanes], lanes) for view in (self.sums, self.run))
            k.store(self.sums, [row, v * lanes], old * fade + new)

    def _finish(self, sums: View) -> None:
        k, lanes = self.k, min(self.k.isa.lanes, self.width)
        with self._each_vector() as (_, lane):
            total = k.load(self.totals, [lane], k.isa.lanes)
            unit = 1 / ONE if self.odds.is_integer else 1
            k.store(self.factors, [lane], like(total, unit) / total)
        with k.loop(tiles(self.width, lanes), "vector") as v, k.loop(self.rows, "row") as row:
            column = k.let(tile_start(v, lanes, self.width))
            share = k.let(splat(k.load(self.factors, [self.spare + row]), lanes))
            result = k.load(sums, [row, column], lanes) * share
            if self.heads.is_guarded:
                result = tirx.Select(share < like(share, math.inf), result, like(share, 0))
            query = self.start + self.spare + row
            self.heads.epilogue.store(k, [*self.head, query, column], k.let(result))

    def _fold(self, count: int, start: View, step: Step, ahead: Sequence[View] = ()) -> tirx.Buffer:
        """Takes a number for each query through `count` steps, and meanwhile prefetches `ahead`."""
        k, lanes = self.k, self.k.isa.lanes
        state = k.registers(self.columns // lanes, "float32", lanes, "state")
        with self._each_vector() as (v, lane):
            k.set(state, v, k.load(start, [lane], lanes))
        with k.loop(count, "key") as key:
            for view in ahead:
                rows, line = tiles(view.shape[0], count), LINE // view.storage.itemsize
                for row, i in np.ndindex(rows, tiles(view.shape[1], line)):
                    k.prefetch(view, [key * rows + row, i * line], level=2)
            with self._each_vector() as (v, lane):
                k.set(state, v, step(state[v], key, lane))
        return state

    @contextmanager
    def _each_vector(self) -> Iterator[tuple[Index, Index]]:
        """Loops over the block's vectors of queries. Yields each one's number and first lane."""
        with self.k.loop(self.columns // self.k.isa.lanes, "v", ForKind.UNROLLED) as v:
            yield v, v * self.k.isa.lanes

    def _rows_of(self, view: View, first: Index, count: int) -> View:
        """Some rows of this head's matrix."""
        offset = self.k.address(view, [*self.head, first, 0])
        return View(view.storage, (count, view.shape[-1]), view.strides[-2:], offset)


def _product(k: Kernel, data: View, words: View, formula: Formula, into: View) -> None:
    """`data` is rows x words x the elements of a word. `words` has a row for each of its words."""
    rows, columns = formula.shape
    weights = words.reshape((-1, 1, columns)).broadcast((*data.shape, columns))
    outputs = [into.slice(0, 0, rows).slice(1, 0, columns)]
    dense.dense(k, data, weights, np.zeros(1), replace(formula, outputs=outputs))


def _upper_halves(first: Expr, second: Expr) -> Expr:
    """In each 32-bit lane, the upper 16 bits of `first`, and above them those of `second`."""
    first, second = bits_as(first, "uint32"), bits_as(second, "uint32")
    return bits_as((first >> like(first, 16)) | (second & like(second, 0xFFFF0000)), "int32")
