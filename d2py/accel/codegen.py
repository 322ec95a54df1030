"""The simulator's code generator, and its hook into TVM.

Taught in :doc:`/doc/accelerators/backend`.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from d2py.accel.patterns import RESCALING, is_integer
from d2py.accel.simulator import Instruction, Program
from d2py.errors import InputError, UnsupportedError
from d2py.graph.ir import (
    Dataflow,
    array_of,
    dtype_of,
    ints,
    is_constant,
    op_name,
    operands,
    shape_of,
)
from d2py.graph.names import layer_name
from d2py.graph.patterns import channel_axis
from d2py.graph.regions import inline_regions, regions
from d2py.graph.sampling import nearest_indices, permutation, slices, split_sizes
from d2py.graph.windows import covering_window, window_of

DRIVER = "d2py.simulator.run"


def to_simulator(mod: tvm.IRModule) -> tvm.IRModule:
    """A copy of a partitioned, integer-only module whose regions run on the simulator.

    This is TVM's `RunCodegen` pass; `d2py.build` takes the result.
    Taught in :doc:`/doc/accelerators/backend`.
    """
    compilers = {func.attrs.get("Codegen") for func in regions(mod).values()} - {None}
    if not compilers:
        raise InputError("The module has no regions for the simulator. Call d2py.partition first.")
    for compiler in compilers:
        if tvm.get_global_func(f"relax.ext.{compiler}", allow_missing=True) is None:
            register(compiler)
    return relax.transform.RunCodegen()(mod)


def register(compiler: str) -> None:
    """Makes the simulator the back end that TVM uses for the regions of `compiler`.

    Taught in :doc:`/doc/accelerators/backend`.
    """

    @tvm.register_global_func(f"relax.ext.{compiler}", override=True)
    def generate(functions: Sequence[relax.Function], options: Any, constant_names: Any) -> Any:
        stubs = {str(func.attrs["global_symbol"]): _stub(func) for func in functions}
        return [tirx.build(tvm.IRModule(stubs), target=options.get("target", "llvm"))]


def _stub(func: relax.Function) -> tirx.PrimFunc:
    """Native code with the region's name, which holds its program and hands it to the driver."""
    program = compile_region(func).dumps()
    results = func.ret_ty.fields if isinstance(func.ret_ty, relax.TupleType) else [func.ret_ty]
    types = [*(param.ty for param in func.params), *results]
    buffers = [tirx.decl_buffer(ints(ty.shape.values), str(ty.dtype.dtype)) for ty in types]
    body = tirx.Evaluate(tirx.call_packed(DRIVER, program, *buffers))
    return tirx.PrimFunc(buffers, body).with_attr("global_symbol", func.attrs["global_symbol"])


_load = lru_cache(maxsize=256)(Program.loads)


@tvm.register_global_func(DRIVER, override=True)
def _drive(text: str, *tensors: tvm.runtime.Tensor) -> None:
    """Runs a program. TVM passes the inputs, then the tensors that it allocated for the results."""
    program = _load(str(text))
    count = len(program.inputs)
    results = program(*(tensor.numpy() for tensor in tensors[:count]))
    for tensor, result in zip(tensors[count:], results, strict=True):
        tensor.copyfrom(result)


def compile_region(func: relax.Function) -> Program:
    """The simulator's program for one function of a partitioned module.

    Taught in :doc:`/doc/accelerators/backend`.
    """
    main = inline_regions(tvm.IRModule({"main": func}))["main"]
    flow, compiler = Dataflow(main), _Compiler()
    for index, param in enumerate(main.params):
        compiler.names[param] = f"x{index}"
        compiler.program.inputs.append(f"x{index}")
    for var, line in flow.values.items():
        if isinstance(line, relax.TupleGetItem):
            compiler.names[var] = compiler.names[line.tuple_value][line.index]
        elif isinstance(line, relax.Call):
            if (result := compiler.translate(line)) is None:
                raise UnsupportedError(
                    f"The simulator cannot run {op_name(line)} (layer {layer_name(line)!r}, in "
                    f"{func.attrs['global_symbol']}). It has integer instructions only: quantize "
                    "with preset='accelerator', and partition with d2py.accel.INTEGER_PATTERNS."
                )
            compiler.names[var] = result
    compiler.program.outputs = [compiler.name(output) for output in flow.outputs]
    return compiler.program


class _Compiler:
    """Turns operators into instructions, and leaves to the simulator only what is simple."""

    def __init__(self) -> None:
        self.program = Program()
        self.names: dict[relax.Expr, Any] = {}

    def name(self, tensor: relax.Expr) -> str:
        return self.constant(array_of(tensor)) if is_constant(tensor) else self.names[tensor]

    def constant(self, array: np.ndarray) -> str:
        name = f"c{len(self.program.constants)}"
        self.program.constants[name] = array.copy()
        return name

    def emit(self, dtype: str, opcode: str, *sources: str, **options: Any) -> str:
        target = f"t{len(self.program.instructions)}"
        self.program.instructions.append(Instruction(target, dtype, opcode, sources, options))
        return target

    def pad(self, x: relax.Expr, sides: Sequence[int], value: int) -> str:
        top, left, bottom, right = sides
        if not any(sides):
            return self.name(x)
        widths = [(0, 0), (0, 0), (top, bottom), (left, right)]
        return self.emit(dtype_of(x), "pad", self.name(x), widths=widths, value=value)

    def translate(self, call: relax.Call) -> str | list[str] | None:
        """The name of the call's result, or None if the simulator cannot compute it."""
        op, attrs, tensors = op_name(call), call.attrs, operands(call)
        if not all(map(is_integer, tensors if op == "split" else [*tensors, call])):
            return None
        x = tensors[0] if tensors else call
        dtype = dtype_of(x if op == "split" else call)

        def emit(opcode: str, **options: Any) -> str:
            return self.emit(dtype, opcode, *map(self.name, tensors), **options)

        match op:
            case "nn.conv2d" if channel_axis(call) == 1:
                window = window_of(call)
                sources = self.pad(x, window.padding, 0), self.name(tensors[1])
                steps = {"strides": window.strides, "dilation": window.dilation}
                return self.emit(dtype, "conv", *sources, **steps, groups=attrs.groups)
            case "nn.max_pool2d" if attrs.layout == "NCHW":
                window = covering_window(call)
                padded = self.pad(x, window.padding, int(np.iinfo(dtype).min))
                steps = {"strides": window.strides, "dilation": window.dilation}
                return self.emit(dtype, "max_pool", padded, size=window.size, **steps)
            case "image.resize2d" if (attrs.method, attrs.layout) == ("nearest_neighbor", "NCHW"):
                rows, columns = map(self.constant, nearest_indices(call))
                taller = self.emit(dtype, "take", self.name(x), rows, axis=2)
                return self.emit(dtype, "take", taller, columns, axis=3)
            case "split":
                ends = np.cumsum([0, *split_sizes(call)]).tolist()
                whole_axes = [[None]] * (attrs.axis % x.ty.ndim)
                return [emit("slice", cuts=[*whole_axes, cut]) for cut in pairwise(ends)]
            case "strided_slice":
                return emit("slice", cuts=[(c.start, c.stop, c.step) for c in slices(call)])
            case "nn.pad" if attrs.pad_mode == "constant" and min(ints(attrs.pad_width)) >= 0:
                widths = np.reshape(ints(attrs.pad_width), (-1, 2)).tolist()
                return emit("pad", widths=widths, value=int(attrs.pad_value))
            case "sum" | "max":
                axes = ints(range(x.ty.ndim) if attrs.axis is None else attrs.axis)
                return emit(op, axes=axes, keepdims=bool(attrs.keepdims))
            case "clip":
                return emit(op, low=int(call.args[1].value), high=int(call.args[2].value))
            case "take":
                return emit(op, axis=attrs.axis, mode="clip" if attrs.mode == "clip" else "wrap")
            case "concat":
                return emit(op, axis=attrs.axis)
            case "reshape":
                return emit(op, shape=shape_of(call))
            case "permute_dims":
                return emit(op, axes=permutation(call))
        return emit(op) if op in ("matmul", *RESCALING.split()) else None


register("vta_special")
# An error that passes through TVM's C++ keeps its type only if that type is registered.
tvm_ffi.register_error("UnsupportedError", UnsupportedError)
