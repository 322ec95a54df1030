"""From groups of operators to a list of kernel calls, and the memory that each one touches."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tvm import relax, tirx
from tvm_ffi import StructuralKey

from d2py.cpu.isa import InstructionSet
from d2py.cpu.kernels.builder import Kernel
from d2py.cpu.kernels.formula import Formula, formula
from d2py.cpu.kernels.pointwise import pointwise
from d2py.graph.ir import (
    Dataflow,
    array_of,
    dtype_of,
    is_constant,
    multiply_adds,
    op_name,
    shape_of,
)
from d2py.graph.names import layer_name
from d2py.graph.pairs import BYTES
from d2py.lower.fusion import Group
from d2py.lower.placement import Placement
from d2py.lower.views import NO_HALO, Halo, Storage, View

SUFFIXES = {**dict.fromkeys(BYTES, "_int8"), "bfloat16": "_bf16"}  # of a kernel, by what it reads
OnKernel = Callable[[tirx.PrimFunc], None]  # is given each new kernel as soon as it is written


@dataclass
class Step:
    """One call that the compiled model makes."""

    layer: str
    kernel: str  # the family that it comes from
    operators: tuple[str, ...]
    multiply_adds: int
    bytes: int  # of the tensors that it reads and writes
    storages: list[Storage]
    code: tirx.PrimFunc | relax.Var  # or, for a generic step, the line to hand to TVM
    tasks: int | None = None  # how many threads its longest loop can occupy; unknown if generic


class Schedule:
    """The steps so far, and the view of each tensor. `d2py.cpu.generators` fills it."""

    def __init__(
        self, flow: Dataflow, placement: Placement, isa: InstructionSet, on_kernel: OnKernel
    ) -> None:
        self.flow, self.placement, self.isa, self.on_kernel = flow, placement, isa, on_kernel
        self.unrolls = True  # whether epilogues may be unrolled
        self.steps: list[Step] = []
        self.views: dict[relax.Expr, View] = {}
        self.tensors: dict[relax.Expr, Storage] = {}  # variables that are a whole tensor to TVM
        self.outputs: dict[int, Storage] = {}
        self.rough: set[relax.Var] = set()  # results that may come from fast approximations
        self._borrowed: set[Storage] = set()
        self._kernels: dict[StructuralKey, tirx.PrimFunc] = {}

    def view(self, expr: relax.Expr) -> View:
        return View.of(array_of(expr)) if is_constant(expr) else self.views[expr]

    def borrow(self, var: relax.Var) -> Storage:
        """Registers a tensor that no kernel of ours writes: an input, or a generic result."""
        storage = self.tensors[var] = Storage(shape_of(var), dtype_of(var))
        self.views[var] = View.whole(storage)
        self._borrowed.add(storage)
        return storage

    def epilogue(self, group: Group, order: Sequence[int] | None) -> Formula:
        """The group's elementwise work, bound for the group's place in memory."""
        rough = group.result in self.rough
        made = formula(group.result, group.calls, self.view, group.anchor, rough)
        vector_axis = order[-1] if order else None
        if order is None:
            order = made.main_input.order if made.inputs else range(len(made.shape))
            whole = [view for view in made.inputs if view.size == math.prod(made.shape)]
            if whole and all(view.is_constant for view in whole):  # the others only scale it
                order = whole[0].order
        home = self.views[group.result] = self.placement.home(group.result, order, vector_axis)
        return replace(made, outputs=[home], unrolls=self.unrolls)

    def arranged(
        self,
        group: Group,
        view: View,
        order: Sequence[int],
        halo: Halo = NO_HALO,
        in_arena: bool = False,
    ) -> View:
        """`view` if the last axis of `order` is contiguous and it has the halo, or else a copy."""
        is_placed = view.storage.in_arena or not in_arena
        if view.is_contiguous(order[-1]) and view.holds(halo) and is_placed:
            return view
        return self.copy(group, view, View.allocate(view.shape, view.dtype, order, halo))

    def whole(self, group: Group | None, view: View, fresh: bool = False) -> Storage:
        """The view's elements as a tensor of their own, which is a new one if `fresh`."""
        storage = view.storage
        if view == View.whole(storage) and not (storage.in_arena or view.is_constant or fresh):
            return storage
        return self.copy(group, view, View.whole(Storage(view.shape, view.dtype))).storage

    def hand_out(self, group: Group | None, expr: relax.Expr) -> None:
        """Gives each output that is `expr` a tensor that nothing else shares."""
        for position, output in enumerate(self.flow.outputs):
            if output.same_as(expr) and position not in self.outputs:
                view = self.view(expr)
                # A generic operator may return its operand, and that may be the caller's array.
                is_taken = view.storage in self._borrowed or view.storage in self.outputs.values()
                self.outputs[position] = self.whole(group, view, fresh=is_taken)

    def copy(self, group: Group | None, source: View, destination: View) -> View:
        is_there = replace(source, halo=NO_HALO) == replace(destination, halo=NO_HALO)
        if all(source.shape) and not is_there:
            copy = Formula.copy(source, destination)
            with self.kernel(group, "copy", copy) as k:
                pointwise(k, copy)
        return destination

    @contextmanager
    def kernel(self, group: Group | None, name: str, *touched: View | Formula) -> Iterator[Kernel]:
        """Yields a kernel to write, and then records it as a step."""
        kernel = Kernel(self.isa)
        yield kernel
        calls = list(reversed(group.calls.values())) if group and name != "copy" else []
        head = [self.flow.value(group.head)] if group else []
        layer = next(filter(None, map(layer_name, head + calls)), "")
        views = [v for of in touched for v in (of.views if isinstance(of, Formula) else [of])]
        size = sum(view.size * view.storage.itemsize for view in views)
        work, operators = sum(map(multiply_adds, calls)), tuple(map(op_name, calls))
        if work:
            name += SUFFIXES.get(views[0].dtype, "")
        storages, (_, tasks) = list(kernel.params), kernel.heaviest
        code = self._shared(kernel.finish(), name)
        self.steps.append(Step(layer, name, operators, work, size, storages, code, tasks))

    def _shared(self, code: tirx.PrimFunc, family: str) -> tirx.PrimFunc:
        """The code with its name. Layers that differ only in weights share both."""
        key = StructuralKey(code)
        if key not in self._kernels:
            self._kernels[key] = code.with_attr("global_symbol", f"{family}_{len(self._kernels)}")
            self.on_kernel(self._kernels[key])
        return self._kernels[key]
