"""Choosing the register tile of a dense kernel from a model of its cost, with no tuning run."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from d2py.cpu.isa import InstructionSet
from d2py.cpu.kernels.builder import busiest, tiles
from d2py.lower.views import View

# What the cores of the last ten years have in common, near enough to rank tiles.
MULTIPLIES_A_CYCLE = LOADS_A_CYCLE = 2
LATENCY = 4  # cycles until an accumulator can take its next product
CACHES = ((24 << 10, 128), (512 << 10, 32), (float("inf"), 16))  # usable bytes, bytes a cycle
TILE_OVERHEAD, SPILL = 25, 4  # cycles
EPILOGUE_REGISTERS = 14  # for its constants and its steps; sums that leave fewer are spilled
SIDE_BY_SIDE = 4  # registers of results: they hide each other's latency, and make one of bytes


class Tile(NamedTuple):
    """The outputs that stay in registers: rows x columns of pixels, by vectors of channels."""

    rows: int
    columns: int
    vectors: int


class Work(NamedTuple):
    """A dense layer's size."""

    rows: int
    columns: int
    channels: int
    steps: int  # multiply-add instructions that each output vector needs
    repeats: int  # groups, images of a batch
    operand_registers: int
    by_row: bool = False  # whether each row has weights of its own; a tile then takes all rows


def finished_together(tile: Tile, channels: int, lanes: int) -> tuple[int, int]:
    """How many of a tile's pixels, and of each one's vectors, go through the epilogue at once."""

    def share(count: int, most: int) -> int:
        return max(part for part in range(1, max(most, 1) + 1) if count % part == 0)

    vectors = share(tile.vectors, SIDE_BY_SIDE + 1)
    pixels = share(tile.rows * tile.columns, SIDE_BY_SIDE * lanes // min(vectors * lanes, channels))
    return pixels, vectors


def splits_weights(weights: View, activations: int) -> bool:
    """Whether the threads share out a layer's weights, and not its pixels. A thread that keeps to
    its part of the image finds it in its own cache, layer after layer, which is worth reading some
    weights twice, as long as they fit that cache too."""
    fits = weights.size * weights.storage.itemsize <= CACHES[1][0]
    return weights.size > activations * (1.5 if fits else 0.25)


def candidates(work: Work, isa: InstructionSet) -> Iterator[Tile]:
    """Every tile that leaves registers for its weights, a pixel and a product."""
    for vectors in range(1, min(tiles(work.channels, isa.lanes), 8) + 1):
        spare = (vectors + 1) * work.operand_registers + 1
        pixels = min((isa.registers - spare) // vectors, 16)
        if vectors == 1:  # there is always one tile, even if it has to spill
            pixels = max(pixels, work.rows if work.by_row else 1)
        for rows in [work.rows] if work.by_row else range(1, min(work.rows, 4) + 1):
            for columns in range(1, min(work.columns, pixels // rows) + 1):
                yield Tile(rows, columns, vectors)


def cycles(tile: Tile, work: Work, isa: InstructionSet, threads: int) -> float:
    """How long the busiest thread takes. Tiles that overhang count in full."""
    pixels, sums = tile.rows * tile.columns, math.prod(tile)
    weights = tile.vectors * (tile.rows if work.by_row else 1)
    weight_bytes = weights * work.operand_registers * isa.lanes * 4
    bandwidth = next(speed for size, speed in CACHES if weight_bytes * work.steps <= size)
    multiply = sums * work.operand_registers / MULTIPLIES_A_CYCLE
    load = (pixels + weights) * work.operand_registers / LOADS_A_CYCLE
    fetch = weight_bytes / bandwidth
    # Loads overlap with arithmetic, though never perfectly.
    step = max(multiply, load, fetch, LATENCY) + (load + fetch) / 8
    together = min(math.prod(finished_together(tile, work.channels, isa.lanes)), SIDE_BY_SIDE)
    spilled = max(sums + EPILOGUE_REGISTERS - isa.registers, 0)
    epilogue = sums * (2 + 4 / together) + SPILL * spilled
    one_tile = work.steps * step + epilogue + TILE_OVERHEAD
    blocks = tiles(work.channels, tile.vectors * isa.lanes)
    places = tiles(work.rows, tile.rows) * tiles(work.columns, tile.columns)
    return busiest(work.repeats * blocks * places, threads) * one_tile


@cache
def best_tile(work: Work, isa: InstructionSet, threads: int) -> Tile:
    return min(candidates(work, isa), key=lambda tile: cycles(tile, work, isa, threads))
