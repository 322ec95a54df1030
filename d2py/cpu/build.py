"""The back end's stages, in order. Taught in :doc:`/doc/kernels/network`."""

import math

import tvm
from tvm import relax

from d2py.cpu import integer
from d2py.cpu.assemble import assemble
from d2py.cpu.codegen import compile_module
from d2py.cpu.decompose import decompose
from d2py.cpu.isa import Target, instruction_set
from d2py.cpu.moves import rejoin_slices
from d2py.cpu.schedule import Schedule, Step
from d2py.errors import UnsupportedError
from d2py.graph import input_names, layer_name, optimize, output_names
from d2py.graph.checks import check_module
from d2py.graph.constants import fold_constant
from d2py.graph.ir import bindings, dtype_of, shape_of
from d2py.graph.regions import inline_regions
from d2py.graph.rewrite import rewrite
from d2py.runtime import Model, TensorSpec
from d2py.runtime.threads import check_threads, usable_cores

MAX_ELEMENTS = 2**30  # in one tensor: tables of offsets are 32-bit, and padding adds to them


def build(mod: tvm.IRModule, target: Target = None, threads: int | None = None) -> Model:
    """Compiles a float or quantized module for a CPU, with no tuning run.

    `target` is a name from `INSTRUCTION_SETS` or an LLVM target, and defaults to this CPU.
    `threads` defaults to all usable cores. Taught in :doc:`/doc/kernels/network`.
    """
    isa = instruction_set(target)
    mod, schedule = _schedule(mod, target, threads)
    kernels, calls = assemble(mod, schedule)
    inputs = zip(input_names(mod), mod["main"].params, strict=True)
    outputs = zip(output_names(mod), schedule.flow.outputs, strict=True)
    specs = ([TensorSpec(n, shape_of(x), dtype_of(x)) for n, x in of] for of in (inputs, outputs))
    return Model(compile_module(kernels, isa), next(specs), next(specs), isa.cpu, threads, calls)


def lower(mod: tvm.IRModule, target: Target = None, threads: int | None = None) -> tvm.IRModule:
    """What `build` compiles: the generated kernels, and a `main` that calls them.

    Taught in :doc:`/doc/kernels/network`.
    """
    return assemble(*_schedule(mod, target, threads))[0]


def plan(mod: tvm.IRModule, target: Target = None, threads: int | None = None) -> list[Step]:
    """The steps that the built model takes, each with its layer, kernel, operators, multiply-adds
    and bytes. Taught in :doc:`/doc/graph/fusion-layout`."""
    return [
        step
        for step in _schedule(mod, target, threads)[1].steps
        if step.operators or step.kernel != "generic"
    ]


def _schedule(
    mod: tvm.IRModule, target: Target, threads: int | None
) -> tuple[tvm.IRModule, Schedule]:
    check_threads(threads)
    check_module(mod)
    _check_sizes(mod)
    mod = rewrite(optimize(inline_regions(mod)), decompose)
    mod = rewrite(mod, integer.sink_dequantize, integer.hoist_quantize, integer.integer_layer)
    mod = rewrite(mod, integer.fold_dequantize, fold_constant, rejoin_slices)
    return mod, Schedule(mod["main"], instruction_set(target), threads or len(usable_cores()))


def _check_sizes(mod: tvm.IRModule) -> None:
    main = mod["main"]
    for var, value in [*zip(main.params, main.params, strict=True), *bindings(main)]:
        if isinstance(var.ty, relax.TensorType) and math.prod(shape_of(var)) > MAX_ELEMENTS:
            raise UnsupportedError(
                f"{layer_name(value) or var.name!r} has shape {shape_of(var)}, which is over the "
                "limit of 2**30 elements in a tensor. Use a smaller batch or input."
            )
