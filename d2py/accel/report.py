"""What a partition offloads, what that costs in traffic, and why the rest stayed."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tvm
from tvm import relax

from d2py.graph.checks import check_module
from d2py.graph.ir import Dataflow, bindings, multiply_adds, op_name, operands
from d2py.graph.names import input_names, layer_name, output_names
from d2py.graph.regions import STAYED, regions


class Region(NamedTuple):
    """A function that the accelerator runs. Its weights are not counted in the bytes."""

    name: str
    patterns: Counter[str]
    layers: tuple[str, ...]
    multiply_adds: int
    bytes_in: int
    bytes_out: int


class Stayed(NamedTuple):
    """An operator that the CPU runs."""

    layer: str
    operator: str
    multiply_adds: int
    reason: str


@dataclass(frozen=True)
class Report:
    """Prints as two tables; `d2py.book.partition.draw` draws it.

    Taught in :doc:`/doc/accelerators/partition`.
    """

    regions: list[Region]
    stayed: list[Stayed]
    #: (from, to, bytes) for each tensor. An end is one of the rows above, an input or an output.
    transfers: list[tuple[Region | Stayed | str, Region | Stayed | str, int]]

    @property
    def multiply_adds(self) -> int:
        """Those of all convolutions and matmuls."""
        rows: list[Region | Stayed] = [*self.regions, *self.stayed]
        return sum(row.multiply_adds for row in rows)

    @property
    def share(self) -> float:
        """The part of the multiply-adds that is offloaded, from 0 to 1."""
        return sum(row.multiply_adds for row in self.regions) / max(self.multiply_adds, 1)

    @property
    def bytes_crossing(self) -> int:
        """What all regions take in and hand back in one run."""
        return sum(row.bytes_in + row.bytes_out for row in self.regions)

    def __repr__(self) -> str:
        total = max(self.multiply_adds, 1)
        width = max([len("region"), *(len(row.name) for row in self.regions)])
        lines = [
            f"Offloaded: {self.share:.1%} of {self.multiply_adds:,} multiply-adds. "
            f"Regions: {len(self.regions)}. Bytes that cross: {self.bytes_crossing:,}.",
            f"\n{'region':{width}}  matches    work   bytes in  bytes out",
            *(
                f"{row.name:{width}} {row.patterns.total():8} {row.multiply_adds / total:7.1%}"
                f" {row.bytes_in:10,} {row.bytes_out:10,}"
                for row in self.regions
            ),
            "\nOn the CPU:" if self.stayed else "\nOn the CPU: nothing",
        ]
        counts = Counter((row.operator, row.reason) for row in self.stayed)
        for (operator, reason), count in counts.items():
            lines.append(f"{count:4} {operator:16} {reason}")
        return "\n".join(lines)


def report(mod: tvm.IRModule) -> Report:
    """Describes a partitioned module. Taught in :doc:`/doc/accelerators/partition`."""
    check_module(mod)
    flow, functions = Dataflow(mod["main"]), regions(mod)
    reasons = json.loads(mod.attrs.get(STAYED, "{}"))
    result = Report([], [], [])
    source: dict[relax.Expr, Region | Stayed | str]
    source = dict(zip(mod["main"].params, input_names(mod), strict=True))
    for var, line in flow.values.items():
        if isinstance(line, relax.TupleGetItem):
            source[var] = source[line.tuple_value]
        if not isinstance(line, relax.Call):
            continue
        row: Region | Stayed
        if operator := op_name(line):
            recorded = reasons.get(f"{operator} {layer_name(line)}") or ["no pattern was tried"]
            row = Stayed(layer_name(line), operator, multiply_adds(line), recorded.pop(0))
            result.stayed.append(row)
        else:
            name = str(line.op.name_hint)
            row = _region(name, functions[name])
            result.regions.append(row)
        source[var] = row
        read = (v for v in dict.fromkeys(operands(line)) if v in source)
        result.transfers.extend((source[v], row, _bytes(v.ty)) for v in read)
    for name, var in zip(output_names(mod), flow.outputs, strict=True):
        if var in source:
            result.transfers.append((source[var], name, _bytes(var.ty)))
    return result


def _region(name: str, func: relax.Function) -> Region:
    composites = [value for _, value in bindings(func) if isinstance(value, relax.Function)]
    lines = [line for part in composites or [func] for _, line in bindings(part)]
    return Region(
        name,
        Counter(str(part.attrs["Composite"]).partition(".")[2] for part in composites),
        tuple(dict.fromkeys(filter(None, map(layer_name, lines)))),
        sum(map(multiply_adds, lines)),
        sum(_bytes(param.ty) for param in func.params),
        _bytes(func.ret_ty),
    )


def _bytes(ty: relax.Type) -> int:
    if isinstance(ty, relax.TupleType):
        return sum(map(_bytes, ty.fields))
    return math.prod(map(int, ty.shape.values)) * np.dtype(str(ty.dtype.dtype)).itemsize
