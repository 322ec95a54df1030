"""A run of elementwise operators as one expression, that a kernel evaluates on its registers."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax, tirx
from tvm.tirx import Expr

from d2py.cpu.kernels.builder import Index, Kernel, cast, index_of, joined, lanes_of, pieces, splat
from d2py.cpu.kernels.elementwise import FORMULAS, INSTRUCTIONS, Site, pair_operands
from d2py.cpu.kernels.vector_math import clamp
from d2py.graph.ir import along, array_of, dtype_of, is_constant, op_name, operands, shape_of
from d2py.graph.operators import is_lookup, is_selection
from d2py.lower.views import View

LONGEST_UNROLLED, LONGEST_CHAIN = 56, 5  # instructions


@dataclass(frozen=True)
class Load:
    """Reads `inputs[view]`, further on by what each of `inputs[offsets]` holds."""

    view: int
    offsets: tuple[int, ...] = ()


@dataclass(frozen=True)
class Apply:
    """Applies a Relax operator to earlier terms. A `take` looks its operand up in `table`."""

    call: relax.Call
    terms: tuple[int, ...]
    table: View | None = None


@dataclass(frozen=True)
class Computed:
    """Stands for what the kernel itself computes: a convolution's sum, for one."""

    dtype: str


@dataclass(frozen=True)
class Held:
    """A vector that is in a register already."""

    value: Expr


Term = Load | Apply | Computed | Held | np.generic


@dataclass(frozen=True)
class Formula:
    """Terms, each made of earlier ones, of which the last is the result.

    All its views have its shape, so a kernel can reorder or join axes for all of them at once.
    """

    shape: tuple[int, ...]
    terms: Sequence[Term]
    inputs: Sequence[View]
    outputs: Sequence[View] = ()  # where the result goes, unless a kernel consumes it
    rough: bool = False
    unrolls: bool = True

    @staticmethod
    def copy(source: View, destination: View) -> "Formula":
        return Formula(source.shape, [Load(0)], [source], [destination])

    @property
    def views(self) -> list[View]:
        return [*self.outputs, *self.inputs]

    @property
    def main_input(self) -> View:
        """The input whose layout matters most: the largest that is computed at run time."""
        return max(self.inputs or self.outputs, key=lambda v: (not v.is_constant, v.size))

    @property
    def widest(self) -> int:
        """The bytes of the largest element that it computes with."""
        dtypes = [dtype_of(term.call) for term in self.terms if isinstance(term, Apply)]
        return max(np.dtype(dtype).itemsize for dtype in (*dtypes, *(v.dtype for v in self.views)))

    @property
    def loop_kind(self) -> int:
        """How to loop over a tile's results. A short formula is unrolled, which leaves the tile
        in registers. A long one would gain nothing, and LLVM takes minutes over such code."""
        length = sum(_instructions(term) for term in self.terms if isinstance(term, Apply))
        return (
            tirx.ForKind.UNROLLED
            if self.unrolls and length <= LONGEST_UNROLLED
            else tirx.ForKind.SERIAL
        )

    def with_views(self, shape: Sequence[int], change: Callable[[View], View]) -> "Formula":
        inputs, outputs = ([change(view) for view in of] for of in (self.inputs, self.outputs))
        return replace(self, shape=tuple(shape), inputs=inputs, outputs=outputs)

    def permute(self, axes: Sequence[int]) -> "Formula":
        """Reorders the axes, and lays the constants out anew in that order."""

        def permute(view: View) -> View:
            view = view.permute(axes)
            return View.of(view.array()).broadcast(view.shape) if view.is_constant else view

        return self.with_views([self.shape[axis] for axis in axes], permute)

    def reshape(self, shape: Sequence[int]) -> "Formula":
        return self.with_views(shape, lambda view: view.reshape(shape))

    def at(
        self, k: Kernel, index: Sequence[Index], lanes: int, computed: Expr | None = None
    ) -> Expr:
        """The results from `index` on, along the last axis."""
        return self._at_all(k, [index], lanes, computed)

    def _at_all(
        self, k: Kernel, indices: Sequence[Sequence[Index]], lanes: int, computed: Expr | None
    ) -> Expr:
        """The results from each of the `indices` on, joined into one vector."""
        reads = Counter(i for term in self.terms if isinstance(term, Apply) for i in term.terms)
        values: list[Expr] = []
        length = 0  # of the chain that TVM can see
        for position, term in enumerate(self.terms):
            if isinstance(term, Load):
                value = joined([self._load(k, term, index, lanes) for index in indices])
            elif isinstance(term, Apply):
                value = self._apply(k, term, [values[i] for i in term.terms])
                length += _instructions(term)
                if length >= LONGEST_CHAIN and reads[position]:
                    value, length = k.fresh(value), 0
            elif isinstance(term, Held):
                value = joined([term.value] * len(indices))
            elif isinstance(term, Computed):
                value = cast(computed, term.dtype)
            else:
                value = splat(tirx.const(term.item(), str(term.dtype)), lanes * len(indices))
            values.append(k.let(value) if reads[position] > 1 else value)
        return values[-1]

    def holding(self, k: Kernel, start: Index, lanes: int) -> "Formula":
        """The formula for vectors that all begin at `start` on the last axis. What depends on
        that axis alone, such as a bias, is loaded here and once. LLVM would load it again after
        every store, since it cannot tell that the store leaves it alone."""
        index = [*[0] * (len(self.shape) - 1), start]

        def held(term: Term) -> Term:
            if not isinstance(term, Load) or term.offsets:
                return term
            varies = any(self.inputs[term.view].strides[:-1])
            return term if varies else Held(k.let(self._load(k, term, index, lanes)))

        return replace(self, terms=[held(term) for term in self.terms])

    def store(self, k: Kernel, index: Sequence[Index], computed: Expr) -> None:
        """Finishes a vector that a kernel has `computed`, and writes it out."""
        self.store_all(k, [index], [computed])

    def store_all(
        self, k: Kernel, indices: Sequence[Sequence[Index]], computed: Sequence[Expr]
    ) -> None:
        """The same for several vectors side by side, which is faster than one after another."""
        lanes = lanes_of(computed[0])
        results = k.let(self._at_all(k, indices, lanes, k.let(joined(computed))))
        for index, result in zip(indices, pieces(results, lanes), strict=True):
            k.store(self.outputs[0], index, result)

    def _load(self, k: Kernel, term: Load, index: Sequence[Index], lanes: int) -> Expr:
        view = self.inputs[term.view]
        address, offsets = k.address(view, index), [self.inputs[i] for i in term.offsets]
        if lanes == 1 or not any(offset.strides[-1] for offset in offsets):
            address += sum(k.load(offset, index) for offset in offsets)
            return k.read(view, address, lanes, view.strides[-1])
        addresses = tirx.Ramp(index_of(address), view.strides[-1], lanes)
        return k.read(
            view, sum((cast(k.load(o, index, lanes), "int64") for o in offsets), addresses)
        )

    def _apply(self, k: Kernel, term: Apply, values: list[Expr]) -> Expr:
        if term.table is not None:
            return k.read(term.table, clamp(cast(values[0], "int32"), 0, term.table.size - 1))
        op = op_name(term.call)
        if op not in ("add", "subtract"):  # TVM makes one instruction of a * b + c if it sees both
            values = [k.let(value) for value in values]
        return FORMULAS[op](Site(k, term.call, self.rough), *values)


def _instructions(term: Apply) -> int:
    return INSTRUCTIONS.get(op_name(term.call), 1)


def formula(
    result: relax.Expr,
    calls: Mapping[relax.Var, relax.Call],
    view_of: Callable[[relax.Expr], View],
    computed: relax.Var | None = None,
    rough: bool = False,
) -> Formula:
    """The formula for `result` in terms of `calls`. The variable `computed` is the kernel's own
    value, and any other operand is read from memory."""
    shape = shape_of(result)
    terms: list[Term] = []
    inputs: list[View] = []
    known: dict[relax.Expr, int] = {}

    def add(term: Term) -> int:
        terms.append(term)
        return len(terms) - 1

    def place(view: View) -> int:
        inputs.append(view.broadcast(shape))
        return len(inputs) - 1

    def selected(var: relax.Expr) -> tuple[View, list[np.ndarray]]:
        """A `take` of fixed positions is its operand's view, plus a table of offsets."""
        if var not in calls or not is_selection(calls[var]):
            return view_of(var), []
        call = calls[var]
        view, offsets = selected(call.args[0])
        axis, positions = call.attrs.axis % len(view.shape), array_of(call.args[1])
        if view.is_constant:
            return View.of(np.broadcast_to(view.array(), view.shape).take(positions, axis)), []
        offsets = [o.take(positions, axis) if o.shape[axis] > 1 else o for o in offsets]
        steps = (positions * view.strides[axis]).astype("int32")
        return view.slice(axis, 0, 1), [*offsets, steps.reshape(along(axis, len(view.shape)))]

    def new_term(var: relax.Expr) -> Term:
        call = calls.get(var, var)
        if var.same_as(computed) or (op_name(call) == "astype" and call.args[0].same_as(computed)):
            return Computed(dtype_of(var))
        if is_constant(var) and array_of(var).size == 1 and np.isfinite(array_of(var)).all():
            return array_of(var).flat[0]
        if var not in calls or is_selection(call):
            view, offsets = selected(var)
            return Load(place(view), tuple(place(View.of(offset)) for offset in offsets))
        if is_lookup(call):
            return Apply(call, (term(call.args[1]),), view_of(call.args[0]))
        if op_name(call) in ("quantize", "dequantize"):
            vectors = [View.of(vector) for vector in pair_operands(call, rough)]
            return Apply(call, (term(call.args[0]), *(add(Load(place(v))) for v in vectors)))
        return Apply(call, tuple(term(operand) for operand in operands(call)))

    def term(var: relax.Expr) -> int:
        if var not in known:
            known[var] = add(new_term(var))
        return known[var]

    term(result)
    return Formula(shape, terms, inputs, rough=rough)
