"""From groups of operators to a list of kernel calls."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tvm import relax, tirx

from d2py.cpu.decompose import sliding
from d2py.cpu.families import Family, layer_data, reads
from d2py.cpu.fusion import Group, fuse
from d2py.cpu.integer import BYTES
from d2py.cpu.isa import InstructionSet
from d2py.cpu.kernels import dense, winograd, winograd_int8
from d2py.cpu.kernels.builder import Kernel
from d2py.cpu.kernels.formula import Formula, formula
from d2py.cpu.kernels.pointwise import pointwise
from d2py.cpu.kernels.rows import REDUCTIONS, row_axes, rowwise
from d2py.cpu.kernels.window import window
from d2py.cpu.moves import concat_parts, moved
from d2py.cpu.placement import Placement
from d2py.cpu.views import CHANNELS_LAST, NO_HALO, Halo, Storage, View
from d2py.graph.ir import (
    Dataflow,
    array_of,
    dtype_of,
    ints,
    is_constant,
    multiply_adds,
    op_name,
    operands,
    shape_of,
)
from d2py.graph.names import layer_name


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


class Schedule:
    """Walks the groups in order, gives each tensor a view, and generates the kernels."""

    def __init__(
        self, main: relax.Function, isa: InstructionSet, threads: int, without: Collection[str]
    ) -> None:
        self.flow, self.isa, self.threads = Dataflow(main), isa, threads
        self.steps: list[Step] = []
        self.tensors: dict[relax.Expr, Storage] = {}  # variables that are a whole tensor to TVM
        self._borrowed: set[Storage] = set()  # the storages of inputs and of generic results
        self.group: Any = None  # the one being scheduled
        self.views = {param: View.whole(self._tensor(param)) for param in main.params}
        groups = fuse(self.flow, isa, without)
        self._rough_lines: set[relax.Var] = set()
        if "fusion" in without:  # a line computes the same, whether or not it shares a kernel
            fused = fuse(self.flow, isa, set(without) - {"fusion"})
            self._rough_lines = {var for group in fused if _is_rough(group) for var in group.calls}
        self.placement = Placement(self.flow, groups, "placement" not in without)
        self.outputs: dict[int, Storage] = {}
        generators: dict[Family, Callable[[relax.Call], None]] = {
            "dense": self._dense,
            "winograd": self._winograd,
            "seven_bit": self._seven_bit,
            "window": self._window,
            "matmul": self._matmul,
            "rows": self._rows,
            "expectation": self._expectation,
            "pointwise": self._pointwise,
            "move": self._move,
            "concat": self._concat,
        }
        for self.group in groups:
            result = self.group.result
            if self.group.family == "generic":
                self._generic(result)
            elif math.prod(shape_of(result)):
                generators[self.group.family](self.flow.value(self.group.head))
            else:
                self.views[result] = View.whole(Storage(shape_of(result), dtype_of(result)))
            self._hand_out(result)
        for output in self.flow.outputs:
            self._hand_out(output)

    def view(self, expr: relax.Expr) -> View:
        return View.of(array_of(expr)) if is_constant(expr) else self.views[expr]

    def _dense(self, call: relax.Call) -> None:
        data, zero = layer_data(call, self.flow)
        slide, integer = sliding(call), dtype_of(data) in BYTES
        image, weights = self.view(data), self._weights(call.args[1], (2, 3, 1, 0))
        if integer or any(slide.padding) or image.size > 1 << 16:
            image = self._arranged(image, CHANNELS_LAST, slide.padding, in_arena=integer)
        with self._kernel("conv", image, weights, epilogue := self._epilogue(CHANNELS_LAST)) as k:
            dense.convolution(k, image, weights, zero, slide, epilogue)

    def _winograd(self, call: relax.Call) -> None:
        (data, zero), padding = layer_data(call, self.flow), sliding(call).padding
        image = self._arranged(self.view(data), CHANNELS_LAST, padding, dtype_of(data) in BYTES)
        weights, epilogue = self.view(call.args[1]), self._epilogue(CHANNELS_LAST)
        with self._kernel("winograd", image, weights, epilogue) as k:
            winograd.convolution(k, image, weights, zero, padding, epilogue)

    def _seven_bit(self, call: relax.Call) -> None:
        image, weights = map(self.view, reads(call, "seven_bit", self.flow))
        image, zero = self._arranged(image, CHANNELS_LAST), layer_data(call, self.flow)[1]
        epilogue = self._epilogue(CHANNELS_LAST)
        with self._kernel("winograd", image, weights, epilogue) as k:
            winograd_int8.convolution(k, image, weights, zero, sliding(call).padding, epilogue)

    def _window(self, call: relax.Call) -> None:
        data, zero = layer_data(call, self.flow)
        image = self._arranged(self.view(data), CHANNELS_LAST)
        weights: View | tuple[int, ...]
        if op_name(call) == "nn.conv2d":
            name, weights = "depthwise", self._weights(call.args[1], (2, 3, 1, 0))
        else:
            name, weights = "max_pool", ints(call.attrs.pool_size)
        with self._kernel(name, image, epilogue := self._epilogue(CHANNELS_LAST)) as k:
            window(k, image, weights, zero, sliding(call), epilogue)

    def _matmul(self, call: relax.Call) -> None:
        data, zero = layer_data(call, self.flow)
        left, right = self.view(data), self.view(call.args[1])
        order = list(range(len(shape_of(call))))
        # Vectors run along the right operand's columns. (AB)' = B'A' offers the left one's rows.
        if left.dtype in BYTES:
            left = self._arranged(left, range(len(left.shape)), in_arena=True)
        elif _packing_cost(_transposed(left)) < _packing_cost(right):
            left, right, order[-2:] = _transposed(right), _transposed(left), order[:-3:-1]
        if not right.is_constant:
            right = self._arranged(right, range(len(right.shape)))
        with self._kernel("matmul", left, right, epilogue := self._epilogue(order)) as k:
            dense.matmul(k, left, right, zero, epilogue.permute(order))

    def _rows(self, call: relax.Call) -> None:
        source = formula(call.args[0], self.group.calls, self.view)
        order = list(source.main_input.order)
        if op_name(call) in REDUCTIONS and not call.attrs.keepdims:
            kept = [axis for axis in range(len(order)) if axis not in row_axes(call)]
            order = [kept.index(axis) for axis in order if axis in kept]
        name = op_name(call).removeprefix("nn.")
        with self._kernel(name, source, epilogue := self._epilogue(order)) as k:
            rowwise(k, call, source, epilogue)

    def _expectation(self, call: relax.Call) -> None:
        softmax, weights = self.flow.value(call.args[0]), View.of(array_of(call.args[1]).ravel())
        source = formula(softmax.args[0], {}, self.view)
        epilogue = self._epilogue(range(4))
        with self._kernel("expectation", source, epilogue) as k:
            rowwise(k, softmax, source, epilogue, weights)

    def _pointwise(self, _: relax.Call) -> None:
        with self._kernel("pointwise", epilogue := self._epilogue(None)) as k:
            pointwise(k, epilogue)

    def _move(self, call: relax.Call) -> None:
        source, result = self.view(call.args[0]), self.group.result
        view = moved(call, source)
        if view is None:
            row_major = range(len(shape_of(result)))
            view = self.placement.home(result, row_major)
            if view.try_reshape(source.shape) is None:
                view = View.allocate(view.shape, view.dtype, row_major)
            self._copy(source, view.reshape(source.shape))
        self.views[result] = view

    def _concat(self, call: relax.Call) -> None:
        axis, parts = concat_parts(call)
        largest = max((self.view(part) for part, _ in parts), key=lambda view: view.size)
        whole = self.views[self.group.result] = self.placement.home(
            self.group.result, largest.order
        )
        for part, start in parts:
            self._copy(self.view(part), whole.slice(axis, start, shape_of(part)[axis]))

    def _generic(self, var: relax.Var) -> None:
        """Any other operator gets whole row-major tensors, and TVM's own implementation."""
        call = self.flow.value(var)
        reads = [x for x in operands(call) if x in self.views]
        for operand in reads:
            if operand not in self.tensors:
                self.tensors[operand] = self._whole(self.views[operand])
        storages = [self.tensors[operand] for operand in reads]
        if isinstance(var.ty, relax.TensorType):
            self.views[var] = View.whole(self._tensor(var))
            storages.append(self.tensors[var])
        size = sum(storage.bytes for storage in storages)
        operators = (op_name(call),) if op_name(call) else ()
        work = multiply_adds(call)
        self.steps.append(Step(layer_name(call), "generic", operators, work, size, storages, var))

    def _epilogue(self, order: Sequence[int] | None) -> Formula:
        """The group's elementwise work, bound for the group's place in memory."""
        group = self.group
        rough = _is_rough(group) or group.result in self._rough_lines
        made = formula(group.result, group.calls, self.view, group.anchor, rough)
        if order is None:
            order, vector_axis = (
                made.main_input.order if made.inputs else range(len(made.shape)),
                None,
            )
        else:
            vector_axis = order[-1] if order else None
        home = self.views[group.result] = self.placement.home(group.result, order, vector_axis)
        return replace(made, outputs=[home])

    def _weights(self, expr: relax.Expr, order: Sequence[int]) -> View:
        view = self.view(expr)
        return view if view.is_constant else self._arranged(view, order)

    def _arranged(
        self, view: View, order: Sequence[int], halo: Halo = NO_HALO, in_arena: bool = False
    ) -> View:
        """`view` if the last axis of `order` is contiguous and it has the halo, or else a copy."""
        is_placed = view.storage.in_arena or not in_arena
        if view.is_contiguous(order[-1]) and view.holds(halo) and is_placed:
            return view
        return self._copy(view, View.allocate(view.shape, view.dtype, order, halo))

    def _whole(self, view: View) -> Storage:
        """The view's elements as a tensor of their own."""
        storage = view.storage
        if view == View.whole(storage) and not storage.in_arena and not view.is_constant:
            return storage
        return self._copy(view, View.whole(Storage(view.shape, view.dtype))).storage

    def _hand_out(self, expr: relax.Expr) -> None:
        """Gives each output that is `expr` a tensor that nothing else shares."""
        for position, output in enumerate(self.flow.outputs):
            if output.same_as(expr) and position not in self.outputs:
                view = self.view(expr)
                storage = self._whole(view)
                # A generic operator may return its operand, and that may be the caller's array.
                if storage in self.outputs.values() or storage in self._borrowed:
                    storage = self._copy(view, View.whole(Storage(view.shape, view.dtype))).storage
                self.outputs[position] = storage

    def _tensor(self, var: relax.Var) -> Storage:
        storage = self.tensors[var] = Storage(shape_of(var), dtype_of(var))
        self._borrowed.add(storage)
        return storage

    def _copy(self, source: View, destination: View) -> View:
        is_there = replace(source, halo=NO_HALO) == replace(destination, halo=NO_HALO)
        if math.prod(source.shape) and not is_there:
            with self._kernel("copy", copy := Formula.copy(source, destination)) as k:
                pointwise(k, copy)
        return destination

    @contextmanager
    def _kernel(self, name: str, *touched: View | Formula) -> Iterator[Kernel]:
        kernel = Kernel(self.isa, self.threads)
        yield kernel
        group = self.group
        calls = [] if name == "copy" or group is None else list(group.calls.values())[::-1]
        named = [self.flow.value(group.head)] if group else []
        layer = next(filter(None, map(layer_name, named + calls)), "")
        views = [v for of in touched for v in (of.views if isinstance(of, Formula) else [of])]
        size = sum(view.size * view.storage.itemsize for view in views)
        work, operators = sum(map(multiply_adds, calls)), tuple(map(op_name, calls))
        name += "_int8" if work and views[0].dtype in BYTES else ""
        storages = list(kernel.params)
        self.steps.append(Step(layer, name, operators, work, size, storages, kernel.finish()))


def _transposed(view: View) -> View:
    *outer, rows, columns = range(len(view.shape))
    return view.permute([*outer, columns, rows])


def _packing_cost(view: View) -> tuple[bool, int]:
    """Ranks a matmul's operands as the one to read in vectors: full vectors, then no copy."""
    return view.shape[-1] < 4, 0 if view.is_constant or view.is_contiguous(-1) else view.size


def _is_rough(group: Group) -> bool:
    """Whether a kernel may use fast approximations, because its result is rounded to 8 bits.

    Only after an integer layer: a float layer's result may be asked to round exactly.
    """
    return dtype_of(group.result) in BYTES and dtype_of(group.head) == "int32"
