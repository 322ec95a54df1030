"""Choosing the register tile of a dense kernel from a model of its cost, with no tuning run."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from d2py.cpu.isa import InstructionSet
from d2py.cpu.kernels.builder import busiest, tiles

# What the cores of the last ten years have in common, near enough to rank tiles.
MULTIPLIES_A_CYCLE = LOADS_A_CYCLE = 2
LATENCY = 4  # cycles until an accumulator can take its next product
CACHES = ((24 << 10, 128), (512 << 10, 32), (float("inf"), 16))  # usable bytes, bytes a cycle
TILE_OVERHEAD = 25  # cycles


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


def candidates(work: Work, isa: InstructionSet) -> Iterator[Tile]:
    """Every tile that leaves registers for its weights, a pixel and a product."""
    for vectors in range(1, min(tiles(work.channels, isa.lanes), 8) + 1):
        spare = (vectors + 1) * work.operand_registers + 1
        pixels = min((isa.registers - spare) // vectors, 16)
        if vectors == 1:  # there is always one tile, even if it has to spill
            pixels = max(pixels, 1)
        for rows in range(1, min(work.rows, 4) + 1):
            for columns in range(1, min(work.columns, pixels // rows) + 1):
                yield Tile(rows, columns, vectors)


def cycles(tile: Tile, work: Work, isa: InstructionSet, threads: int) -> float:
    """How long the busiest thread takes. Tiles that overhang count in full."""
    pixels, weight_bytes = (
        tile.rows * tile.columns,
        tile.vectors * work.operand_registers * isa.lanes * 4,
    )
    bandwidth = next(speed for size, speed in CACHES if weight_bytes * work.steps <= size)
    multiply = pixels * tile.vectors * work.operand_registers / MULTIPLIES_A_CYCLE
    load = (pixels + tile.vectors) * work.operand_registers / LOADS_A_CYCLE
    # Loads overlap with arithmetic, though never perfectly.
    step = max(multiply, load, weight_bytes / bandwidth, LATENCY) + load / 8
    one_tile = work.steps * step + pixels * tile.vectors * 3 + TILE_OVERHEAD
    blocks = tiles(work.channels, tile.vectors * isa.lanes)
    places = tiles(work.rows, tile.rows) * tiles(work.columns, tile.columns)
    return busiest(work.repeats * blocks * places, threads) * one_tile


@cache
def best_tile(work: Work, isa: InstructionSet, threads: int) -> Tile:
    return min(candidates(work, isa), key=lambda tile: cycles(tile, work, isa, threads))
