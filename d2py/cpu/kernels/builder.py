"""Writing a TIR function from Python: loops, vectors, and loads and stores through views."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tvm import tirx
from tvm.ir import PointerType, PrimType
from tvm.tirx import Expr

from d2py.cpu import bf16
from d2py.cpu.isa import InstructionSet
from d2py.lower.views import Storage, View
from d2py.runtime.team import ROW, STREAM, TASK_COUNT, THREADS

Index = Any  # a Python int or a TIR expression
SCHEDULED = "d2py.scheduled"  # marks a function that is ready for code generation
# Waking the other threads takes about a microsecond, so shorter kernels run on one.
MIN_PARALLEL_CYCLES = 6000
MIN_CLAIMING_CYCLES = 100_000  # a shorter kernel is fastest with just one task for each thread
TASK_CYCLES = 64  # what it costs to begin a task
MOST_TASKS = 1 << 16  # well within the 20 bits in which the launcher counts them
PLANNED_THREADS = 16  # kernels have tasks for this many, whatever machine builds them
# A float32 sum rounds each term to the precision of the total. Where the terms are alike, they
# all round the same way, and the error grows with their number. Longer sums are kept in float64.
SHORT_SUM = 64


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def element_of(value: Expr) -> str:
    return str(value.ty.dtype).split("x")[0]


def vector_type(element: str, lanes: int) -> str:
    """A register's type. bfloat16 is only a way to store a float32: see `read` and `write`."""
    element = element.replace("bfloat16", "float32")
    return element if lanes == 1 else f"{element}x{lanes}"


def splat(value: Expr, lanes: int) -> Expr:
    """A scalar in every lane."""
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def like(vector: Expr, number: float) -> Expr:
    """A constant of `vector`'s type."""
    return splat(tirx.const(number, element_of(vector)), lanes_of(vector))


def cast(value: Expr, element: str) -> Expr:
    if vector_type(element, 1) == element_of(value):
        return value
    if element_of(value) == "bool":  # TVM's simplifier fails on a cast of a vector of conditions
        one, zero = (splat(tirx.const(number, element), lanes_of(value)) for number in (1, 0))
        return tirx.Select(value, one, zero)
    return tirx.Cast(vector_type(element, lanes_of(value)), value)


def bits_as(value: Expr, element: str) -> Expr:
    return tirx.reinterpret(vector_type(element, lanes_of(value)), value)


def pick(vectors: Sequence[Expr], lanes: Sequence[int]) -> Expr:
    """The given lanes of the vectors laid end to end."""
    if len(vectors) == 1 and list(lanes) == list(range(lanes_of(vectors[0]))):
        return vectors[0]
    return tirx.Shuffle(list(vectors), list(lanes))


def joined(vectors: Sequence[Expr]) -> Expr:
    """One long vector. LLVM splits it into registers again, and takes those through each step side
    by side, so that none waits for its own last result."""
    return pick(vectors, range(sum(map(lanes_of, vectors))))


def pieces(vector: Expr, lanes: int) -> list[Expr]:
    """What `joined` made one vector of."""
    return [pick([vector], range(i, i + lanes)) for i in range(0, lanes_of(vector), lanes)]


def index_of(value: Index) -> Expr:
    """Addresses are 64-bit, like pointers: LLVM then folds a tile's offsets into its loads."""
    return tirx.const(0, "int64") + value


def sum_type(terms: int) -> str:
    """The element type that a running sum of this many floats needs."""
    return "float32" if terms <= SHORT_SUM else "float64"


def tile_start(tile: Index, size: int, extent: int) -> Index:
    """Where a tile begins. The last one steps back to fit and computes some results twice, which
    is harmless, and saves a second copy of the kernel for the remainder."""
    return tile * size if extent % size == 0 else tirx.min(tile * size, extent - size)


def tiles(extent: int, size: int) -> int:
    return -(-extent // size)


def _stored_as(dtype: str) -> str:
    return {"bool": "uint8", "bfloat16": "uint16"}.get(dtype, dtype)


def busiest(tasks: int, threads: int) -> float:
    """How many of the tasks the busiest thread does, for a cost model. One file serves machines
    of all sizes, so this is its share on two threads, and something for its share on all."""
    if threads == 1:
        return tasks
    return tiles(tasks, 2) + tiles(max(tasks, 2 * threads), threads)


class Kernel:
    """A TIR function being written. It takes the arena and the block of weights, and then each
    storage that it touches: as an offset into one of those two, or as a tensor."""

    def __init__(self, isa: InstructionSet) -> None:
        self.isa, self.threads = isa, PLANNED_THREADS
        self.params: dict[Storage, tirx.Var] = {}
        self._arena, self._weights = (
            tirx.decl_buffer((tirx.Var("size", "int64"),), "uint8", name, layout=None)
            for name in ("arena", "weights")
        )
        self.heaviest = 0.0, 1  # the cycles and the tasks of its longest loop
        self._flat: dict[Storage, tirx.Buffer] = {}
        self._bf16_bits: dict[Expr, Expr] = {}  # what each widened value was read as
        self._in_task = False
        self._declarations: list[tirx.Stmt] = []
        self._blocks: list[list[tirx.Stmt]] = [[]]

    def finish(self) -> tirx.PrimFunc:
        body = tirx.stmt_seq(*self._declarations, *self._blocks[0])
        if self.isa.bf16:
            body = bf16.with_shims(body)
        params = [self._arena, self._weights, *self.params.values()]
        return tirx.PrimFunc(params, body).with_attr(SCHEDULED, True)

    def emit(self, statement: tirx.Stmt) -> None:
        self._blocks[-1].append(statement)

    def let(self, value: Index, name: str = "t") -> Index:
        """Names a value, so that it is computed once."""
        if isinstance(value, int | tirx.Var | tirx.IntImm | tirx.FloatImm):
            return value
        if element_of(value) == "bool":  # TVM cannot select by a named vector of conditions
            return value
        if isinstance(value, tirx.Shuffle) and len(value.vectors) > 1:  # each may lead back to one
            return self.fresh(value)
        variable = tirx.Var(name, value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    def fresh(self, value: Expr) -> Expr:
        """Names a value, and hides from TVM how it was computed.

        TVM analyses each named value with all the earlier names written out. Where every step of
        a chain reads the last one twice, that doubles at each step. It does not look through
        memory, and LLVM removes the detour.
        """
        if element_of(value) == "bool":
            return value
        cell = self.registers(1, element_of(value), lanes_of(value), "fresh")
        self.set(cell, 0, value)
        return self.let(cell[0])

    def registers(self, count: int, element: str, lanes: int, name: str) -> tirx.Buffer:
        """Mutable vectors. LLVM keeps them in registers as long as constants index them."""
        return self._on_the_stack(count, vector_type(element, lanes), name)

    def scratch(self, shape: tuple[int, ...], dtype: str) -> View:
        """A tensor that belongs to one task."""
        storage = Storage(shape, dtype)
        # TVM aligns an array of scalars to 16 bytes, which would split vectors over cache lines.
        lines = self.registers(tiles(storage.bytes, 64), "int32", 16, "lines")
        element, common = _stored_as(dtype), {"data_alignment": storage.itemsize, "layout": None}
        flat = tirx.decl_buffer((math.prod(shape),), element, "scratch", **common)
        start = tirx.reinterpret(PointerType(PrimType(element), "global"), lines.data)
        self.emit(tirx.DeclBuffer(flat, data=start))
        self._flat[storage] = flat
        return View.whole(storage)

    def _on_the_stack(self, count: int, dtype: str, name: str) -> tirx.Buffer:
        buffer = tirx.decl_buffer((count,), dtype, name, scope="local", layout=None)
        not_from_the_heap = {"disable_lower_builtin": tirx.const(True)}
        self.emit(tirx.AllocBuffer(buffer, annotations=not_from_the_heap))
        return buffer

    def set(self, registers: tirx.Buffer, slot: Index, value: Expr) -> None:
        self.emit(tirx.BufferStore(registers, value, [slot]))

    @contextmanager
    def loop(self, extent: Index, name: str, kind: int = tirx.ForKind.SERIAL) -> Iterator[Index]:
        if isinstance(extent, int) and extent == 1:
            yield 0
            return
        variable = tirx.Var(name, "int64")
        self._blocks.append([])
        yield variable
        body = tirx.stmt_seq(*self._blocks.pop())
        self.emit(tirx.For(variable, index_of(0), index_of(extent), kind, body))

    @contextmanager
    def loops(self, extents: Sequence[int], name: str) -> Iterator[list[Index]]:
        with ExitStack() as nest:
            yield [nest.enter_context(self.loop(extent, name)) for extent in extents]

    @contextmanager
    def tasks(self, extents: Sequence[int], cycles: float) -> Iterator[list[Index]]:
        """A loop nest that the threads share. Pass every loop whose iterations are independent:
        the leading ones make the tasks, and those that are not needed for that stay inside."""
        # Each task has a cost, and so has waiting for the last: their sum is least at this number.
        wanted = min(max(math.isqrt(int(cycles) // TASK_CYCLES), 1), MOST_TASKS)
        threads, shared = self.threads, 0
        if cycles > MIN_PARALLEL_CYCLES and not self._in_task:
            while shared < len(extents) and math.prod(extents[:shared]) < 2 * wanted:
                shared += 1
        count = math.prod(extents[:shared])
        is_short = cycles < MIN_CLAIMING_CYCLES
        tasks = count if is_short else tiles(count, max(count // wanted, 1))
        if not self._in_task:
            self.heaviest = max(self.heaviest, (cycles, tasks))
        if count > 1:
            self._tell_launcher(1 if is_short else tasks)
            self._in_task, self.threads = True, 1  # loops inside a task have its one thread
        with self.loop(count, "task", tirx.ForKind.PARALLEL) as task:
            index = []
            for axis, extent in enumerate(extents[:shared]):
                position = tirx.truncdiv(task, math.prod(extents[axis + 1 : shared]))
                index.append(0 if extent == 1 else self.let(tirx.truncmod(position, extent), "i"))
            with self.loops(extents[shared:], "i") as inner:
                yield index + inner
        if count > 1:
            self._in_task, self.threads = False, threads

    def team_size(self) -> Expr:
        """How many threads share this call's loops; 1 if they are TVM's own, which do not say."""
        board = tirx.call_extern("handle", "TVMFFIEnvGetStream", *STREAM)
        header = tirx.decl_buffer((ROW,), "int64", "header", data_alignment=8, layout=None)
        words = tirx.reinterpret(PointerType(PrimType("int64"), "global"), board)
        self.emit(tirx.DeclBuffer(header, data=words))
        return tirx.if_then_else(tirx.isnullptr(board), index_of(1), header[THREADS])

    def _tell_launcher(self, tasks: int) -> None:
        """TVM does not pass a loop's length on. Ours makes at least one task for each thread,
        and any other launcher ignores the number."""
        stated, nothing = (tirx.reinterpret("handle", index_of(n)) for n in (tasks, 0))
        call = tirx.call_extern("int32", "TVMFFIEnvSetStream", *TASK_COUNT, stated, nothing)
        self.emit(tirx.Evaluate(call))

    @contextmanager
    def stretch(self, chunk: Index, size: int, extent: int, name: str) -> Iterator[Index]:
        """A loop over the `chunk`th run of `size` out of `extent` iterations."""
        count = size if extent % size == 0 else tirx.min(size, extent - chunk * size)
        with self.loop(count, name) as step:
            yield chunk * size + step

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = tirx.stmt_seq(*self._blocks.pop())
        self.emit(tirx.IfThenElse(condition, body, None))

    def address(self, view: View, index: Sequence[Index]) -> Index:
        steps = zip(index, view.strides, strict=True)
        return sum((at * stride for at, stride in steps if stride), view.offset)

    def read(self, view: View, address: Index, lanes: int = 1, stride: int = 1) -> Expr:
        """A vector of `lanes` elements, `stride` apart. A vector of addresses gathers."""
        if lanes > 1 and stride:
            address = tirx.Ramp(address, stride, lanes)
        stored = tirx.BufferLoad(self._buffer(view.storage), [address])
        if view.dtype == "bfloat16":
            value = bf16.widened(stored)
            self._bf16_bits[value] = stored
        else:
            value = cast(stored, view.dtype)
        return value if stride else splat(value, lanes)

    def word(self, view: View, address: Index) -> Expr:
        """The 32 bits that begin at an element of a narrow type."""
        elements = tirx.Ramp(address, 1, 4 // view.storage.itemsize)
        return tirx.reinterpret("int32", tirx.BufferLoad(self._buffer(view.storage), [elements]))

    def write_words(self, view: View, address: Index, words: Expr) -> None:
        """Stores 32-bit lanes as they are, over the elements of a narrow type."""
        buffer, lanes = self._buffer(view.storage), lanes_of(words) * 4 // view.storage.itemsize
        elements = tirx.reinterpret(vector_type(str(buffer.dtype), lanes), words)
        self.emit(tirx.BufferStore(buffer, elements, [tirx.Ramp(address, 1, lanes)]))

    def write(self, view: View, address: Index, value: Expr, stride: int = 1) -> None:
        buffer, lanes = self._buffer(view.storage), lanes_of(value)
        address = address if lanes == 1 else tirx.Ramp(address, stride, lanes)
        if view.dtype == "bfloat16" and value in self._bf16_bits:  # a plain copy
            value = self._bf16_bits[value]
        elif view.dtype == "bfloat16":
            value = bf16.rounded(self.let(cast(value, "float32")), self.isa.bf16)
        self.emit(tirx.BufferStore(buffer, cast(value, str(buffer.dtype)), [address]))

    def load(self, view: View, index: Sequence[Index], lanes: int = 1) -> Expr:
        """The vector that starts at `index` and runs along the last axis."""
        return self.read(view, self.address(view, index), lanes, view.strides[-1])

    def store(self, view: View, index: Sequence[Index], value: Expr) -> None:
        self.write(view, self.address(view, index), value, view.strides[-1])

    def prefetch(self, view: View, index: Sequence[Index], level: int = 1) -> None:
        """Asks a level of the cache for an element that will soon be needed. It need not exist."""
        element = tirx.BufferLoad(self._buffer(view.storage), [index_of(self.address(view, index))])
        hint = tirx.call_intrin("void", "tirx.prefetch", tirx.address_of(element), 0, 4 - level, 1)
        self.emit(tirx.Evaluate(hint))

    def _buffer(self, storage: Storage) -> tirx.Buffer:
        if storage not in self._flat:
            name = f"{'x' if storage.data is None else 'w'}{len(self.params)}"
            element = _stored_as(storage.dtype)
            # A caller's array is aligned to its elements and no further.
            common = {"data_alignment": storage.itemsize, "layout": None}
            if storage.in_arena or storage.data is not None:
                block = self._arena if storage.in_arena else self._weights
                param = tirx.Var(f"{name}_offset", "int64")
                start = tirx.handle_add_byte_offset(block.data, param)
                data = tirx.reinterpret(PointerType(PrimType(element), "global"), start)
            else:
                shape = [tirx.IntImm("int64", size) for size in storage.shape]
                dtype = storage.dtype.replace("bfloat16", "uint16")
                param = tirx.decl_buffer(shape, dtype, f"{name}_tensor", **common)
                data = param.data
            flat = tirx.decl_buffer((math.prod(storage.shape),), element, name, **common)
            self.params[storage], self._flat[storage] = param, flat
            self._declarations.append(tirx.DeclBuffer(flat, data=data))
        return self._flat[storage]
