"""Which of Winograd's algorithms a convolution gets, if any, from a model of their cost."""

import itertools
import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from tvm import relax

from d2py.cpu.isa import InstructionSet
from d2py.cpu.kernels import tiling
from d2py.cpu.kernels.builder import tiles
from d2py.cpu.kernels.dense import groups_to_join
from d2py.cpu.kernels.product import WORD
from d2py.cpu.kernels.toom_cook import Algorithm, algorithm
from d2py.graph.ir import dtype_of, is_constant, shape_of
from d2py.graph.windows import Window, window_of

LOCAL_BYTES = 384 << 10  # of scratch on a thread's stack
ENOUGH_TASKS, LARGEST_TASK = 28, 700_000  # for 16 threads; multiply-adds that are worth a task
EXACT_TAPS = 2**31 // (4 * 255 * 128)  # products of bytes whose fourfold sum fits 32 bits
TRANSFORM_CYCLES = 4.5  # for each vector that goes into the matmuls, or comes out
MEMORY_SPEED, CACHE_SPEED = 8, 16  # bytes of weights a cycle: the first time, and again


class Layer(NamedTuple):
    """What the choice of an algorithm depends on."""

    images: int
    extent: tuple[int, ...]  # of the result
    groups: int
    depth: int  # input channels of a group
    channels: int  # its output channels
    window: Window
    is_narrow: bool  # two factors share a word, and have no bits to spare for multiplying


class Method(NamedTuple):
    """An algorithm for each axis, and what a task does."""

    down: Algorithm
    across: Algorithm
    tile: tiling.Tile  # of the matmuls; its columns are the task's patches
    blocks: int  # of output channels, each as wide as the tile
    cycles: float


def method_for(call: relax.Call, isa: InstructionSet) -> Method | None:
    """The fastest method for a convolution, or None if the plain sum is faster."""
    window, (n, channels, *extent) = window_of(call), shape_of(call)
    depth, is_integer = shape_of(call.args[1])[1], dtype_of(call) == "int32"
    if not is_constant(call.args[1]) or max(window.dilation) > 1 or max(window.size) == 1:
        return None
    widens = isa.pairs and isa.dot_registers > 1  # 16-bit products cost no more than 8-bit ones
    if is_integer and not (widens and depth * math.prod(window.size) <= EXACT_TAPS):
        return None
    joined = groups_to_join(call.attrs.groups, channels, isa)
    groups = call.attrs.groups // joined
    is_narrow = dtype_of(call.args[1]) != "float32"
    layer = Layer(n, tuple(extent), groups, depth * joined, channels // groups, window, is_narrow)
    return _best_method(layer, isa)


@cache
def _best_method(layer: Layer, isa: InstructionSet) -> Method | None:
    axes = []
    for taps, stride in zip(layer.window.size, layer.window.strides, strict=True):
        known = filter(None, (algorithm(outputs, taps, stride) for outputs in (2, 3, 4)))
        axes.append([each for each in known if each.is_whole or not layer.is_narrow])
    pairs = itertools.product(*axes)
    methods = [method for down, across in pairs for method in _methods(layer, down, across, isa)]
    steps = tiles(math.prod(layer.window.size) * layer.depth, 2 if layer.is_narrow else 1)
    rows, columns = layer.extent
    work = tiling.Work(rows, columns, layer.channels, steps, layer.images * layer.groups, 1)
    plain = tiling.cycles(tiling.best_tile(work, isa, 1), work, isa, 1)
    plain += layer.groups * steps * layer.channels * WORD / MEMORY_SPEED
    faster = [method for method in methods if method.cycles < plain]
    return min(faster, key=lambda method: method.cycles, default=None)


def _methods(
    layer: Layer, down: Algorithm, across: Algorithm, isa: InstructionSet
) -> Iterator[Method]:
    """Larger patches save multiplications, but their transformed weights take longer to read."""
    rows, columns = layer.extent
    patches = layer.images * tiles(rows, down.outputs) * tiles(columns, across.outputs)
    positions, vector_bytes = down.products * across.products, isa.lanes * WORD
    matrices = layer.groups * down.matrices * across.matrices
    steps = tiles(layer.depth, 2 if layer.is_narrow else 1)
    work = layer.images * rows * columns * layer.groups * layer.channels * layer.depth
    least_tasks = min(work * math.prod(layer.window.size) // LARGEST_TASK, ENOUGH_TASKS)
    for tile in tiling.candidates(tiling.Work(1, patches, layer.channels, steps, 1, 1), isa):
        sums, loads = tile.columns * tile.vectors, tile.columns + tile.vectors
        if positions * (tile.columns * steps * WORD + sums * vector_bytes) > LOCAL_BYTES:
            continue
        weight_bytes = tile.vectors * vector_bytes
        step = max(sums / tiling.MULTIPLIES_A_CYCLE, weight_bytes / CACHE_SPEED, tiling.LATENCY)
        block = steps * (step + loads / 8) + tiling.TILE_OVERHEAD + sums * TRANSFORM_CYCLES
        transform = tile.columns * tiles(layer.depth, isa.lanes) * TRANSFORM_CYCLES
        all_blocks = tiles(layer.channels, tile.vectors * isa.lanes)
        fetching = matrices * all_blocks * steps * weight_bytes / MEMORY_SPEED
        batches = layer.groups * tiles(patches, tile.columns)
        if batches * all_blocks < least_tasks:
            continue
        # Tasks that share patches each transform them: that is faster than asking another core.
        for blocks in {tiles(all_blocks, shares) for shares in (1, 2, 4, 8)}:
            rounds = tiles(batches * tiles(all_blocks, blocks), 2) + 1 / 4  # on two threads
            cycles = 2 * rounds * positions * (transform + blocks * block) + fetching
            yield Method(down, across, tile, blocks, cycles)
