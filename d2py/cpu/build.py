"""The back end's stages, in order. Taught in :doc:`/doc/kernels/network`."""

from collections.abc import Collection, Sequence

import tvm
from tvm import relax

from d2py.cpu.assemble import assemble
from d2py.cpu.codegen import compile_module
from d2py.cpu.generators import generate
from d2py.cpu.isa import Target, instruction_set
from d2py.cpu.schedule import Schedule, Step
from d2py.errors import InputError
from d2py.graph import input_names, optimize, output_names
from d2py.graph.checks import check_module
from d2py.graph.ir import dtype_of, shape_of
from d2py.graph.regions import inline_regions
from d2py.lower import simplify
from d2py.runtime import Model, TensorSpec
from d2py.runtime.threads import check_threads
from d2py.utils.cores import default_threads

Names = Collection[str]
OPTIONAL = ("fusion", "placement", "winograd")


def build(
    mod: tvm.IRModule, target: Target = None, threads: int | None = None, without: Names = ()
) -> Model:
    """Compiles a float or quantized module for a CPU, with no tuning run.

    `target` is a name from `INSTRUCTION_SETS` or an LLVM target, and defaults to this CPU.
    `threads` defaults to `TVM_NUM_THREADS` or `OMP_NUM_THREADS`, or else to the physical cores
    within the CPU quota. `without` switches off any of "fusion", "placement" and "winograd", to
    measure what they gain. Taught in :doc:`/doc/kernels/network`.
    """
    return build_optimized(_optimized(mod), target, threads, without)


def build_optimized(
    mod: tvm.IRModule, target: Target = None, threads: int | None = None, without: Names = ()
) -> Model:
    """The rest of `build`, for a module that `optimize` has been over."""
    mod, schedule = _schedule(mod, target, threads, without)
    kernels, calls = assemble(mod, schedule)
    inputs = _specs(input_names(mod), mod["main"].params)
    outputs = _specs(output_names(mod), schedule.flow.outputs)
    executable = compile_module(kernels, schedule.isa)
    return Model(executable, inputs, outputs, schedule.isa.cpu, threads, calls)


def lower(
    mod: tvm.IRModule, target: Target = None, threads: int | None = None, without: Names = ()
) -> tvm.IRModule:
    """What `build` compiles: the generated kernels, and a `main` that calls them.

    Taught in :doc:`/doc/kernels/network`.
    """
    return assemble(*_schedule(_optimized(mod), target, threads, without))[0]


def plan(
    mod: tvm.IRModule, target: Target = None, threads: int | None = None, without: Names = ()
) -> list[Step]:
    """The steps that the built model takes, each with its layer, kernel, operators, multiply-adds
    and bytes. Taught in :doc:`/doc/graph/fusion-layout`."""
    steps = _schedule(_optimized(mod), target, threads, without)[1].steps
    return [step for step in steps if step.operators or step.kernel != "generic"]


def _optimized(mod: tvm.IRModule) -> tvm.IRModule:
    check_module(mod)
    return optimize(inline_regions(mod))


def _schedule(
    mod: tvm.IRModule, target: Target, threads: int | None, without: Names
) -> tuple[tvm.IRModule, Schedule]:
    isa = instruction_set(target)
    check_threads(threads)
    if not set(without) <= set(OPTIONAL):
        raise InputError(f"`without` is {without!r}. Pass a list of names from {OPTIONAL}.")
    mod = simplify(mod)
    return mod, generate(mod["main"], isa, threads or default_threads(), without)


def _specs(names: Sequence[str], tensors: Sequence[relax.Expr]) -> list[TensorSpec]:
    pairs = zip(names, tensors, strict=True)
    return [TensorSpec(name, shape_of(tensor), dtype_of(tensor)) for name, tensor in pairs]
