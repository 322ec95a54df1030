"""The back end's stages, in order. Taught in :doc:`/doc/kernels/network`."""

from collections.abc import Collection, Sequence
from contextlib import closing
from itertools import product
from typing import Any

import tvm
from tvm import relax

from d2py.cpu.assemble import assemble
from d2py.cpu.codegen import Compiler
from d2py.cpu.generators import generate
from d2py.cpu.isa import Target, instruction_set, instruction_sets
from d2py.cpu.program import Program
from d2py.cpu.schedule import OnKernel, Schedule, Step
from d2py.cpu.weights import Weights, with_weights
from d2py.errors import InputError
from d2py.graph import input_names, optimize, output_names
from d2py.graph.checks import check_module
from d2py.graph.ir import Dataflow, dtype_of, shape_of
from d2py.graph.names import metadata_of
from d2py.graph.regions import inline_regions
from d2py.lower import simplify
from d2py.lower.commuting import convolve_before_enlarging, scale_weights
from d2py.lower.precision import to_half
from d2py.runtime import Model, Signature, TensorSpec
from d2py.runtime.threads import check_threads
from d2py.runtime.variants import Variant

Names = Collection[str]
OPTIONAL = ("fusion", "placement", "unrolling", "winograd")
PRECISIONS = ("fp32", "bf16")


def build(
    mod: tvm.IRModule | Sequence[tvm.IRModule],
    target: Target | Sequence[Target] = None,
    threads: int | None = None,
    without: Names = (),
    precision: str = "fp32",
) -> Model:
    """Compiles a float or quantized module for a CPU, with no tuning run.

    `target` is a name from `INSTRUCTION_SETS` or an LLVM target, and defaults to this CPU.
    `threads` defaults to `TVM_NUM_THREADS` or `OMP_NUM_THREADS`, or else to the physical cores
    within the CPU quota. `without` switches off any of "fusion", "placement", "unrolling" and
    "winograd", to measure what they gain. Taught in :doc:`/doc/kernels/network`.

    With `precision="bf16"`, float layers multiply 16-bit numbers on a target that has instructions
    for that, and stay in fp32 on any other. Taught in :doc:`/doc/quantization/bf16`.

    Given a list of modules that differ in their input shapes, the model takes all those shapes.
    Given a list of targets, it runs the best that the CPU has. Taught in
    :doc:`/doc/deploy/variants`.
    """
    return build_optimized(
        [_optimized(m) for m in _listed(mod)], target, threads, without, precision
    )


def build_optimized(
    mod: tvm.IRModule | Sequence[tvm.IRModule],
    target: Target | Sequence[Target] = None,
    threads: int | None = None,
    without: Names = (),
    precision: str = "fp32",
) -> Model:
    """The rest of `build`, for modules that `optimize` has been over."""
    mods, isas = _listed(mod), instruction_sets(_listed(target), precision == "bf16")
    _check_shapes(mods)
    weights, parts, variants = Weights(), [], []
    for index, (isa, source) in enumerate(product(isas, mods)):
        suffix = f"_v{index}" if index else ""  # TVM's own loaders expect a `main`
        with closing(Compiler(isa, suffix)) as compiler:
            simple, schedule = _schedule(source, isa, threads, without, precision, compiler.add)
            kernels, calls = assemble(simple, schedule, weights)
            parts.append(compiler.finish(kernels))
        names = tuple((layer, kernel + suffix) for layer, kernel in calls)
        variants.append(Variant("main" + suffix, signature_of(simple), isa.name, isa.cpu, names))
    program = Program(parts, weights.block(), isas[0])
    return Model(program, variants, threads, metadata_of(mods[0]))


def lower(
    mod: tvm.IRModule,
    target: Target = None,
    threads: int | None = None,
    without: Names = (),
    precision: str = "fp32",
) -> tvm.IRModule:
    """What `build` compiles: the generated kernels, and a `main` that calls them.

    Taught in :doc:`/doc/kernels/network`.
    """
    weights = Weights()
    kernels, _ = assemble(*_schedule(_optimized(mod), target, threads, without, precision), weights)
    return with_weights(kernels, weights.block())


def plan(
    mod: tvm.IRModule,
    target: Target = None,
    threads: int | None = None,
    without: Names = (),
    precision: str = "fp32",
) -> list[Step]:
    """The steps that the built model takes, each with its layer, kernel, operators, multiply-adds,
    bytes and tasks. They are the same for any `threads`.

    Taught in :doc:`/doc/graph/fusion-layout`.
    """
    steps = _schedule(_optimized(mod), target, threads, without, precision)[1].steps
    return [step for step in steps if step.operators or step.kernel != "generic"]


def _optimized(mod: tvm.IRModule) -> tvm.IRModule:
    check_module(mod)
    return optimize(inline_regions(mod))


def _schedule(
    mod: tvm.IRModule,
    target: Target,
    threads: int | None,
    without: Names,
    precision: str,
    on_kernel: OnKernel = lambda _: None,
) -> tuple[tvm.IRModule, Schedule]:
    isa = instruction_set(target, precision == "bf16")
    check_threads(threads)
    if not set(without) <= set(OPTIONAL):
        raise InputError(f"`without` is {without!r}. Pass a list of names from {OPTIONAL}.")
    if precision not in PRECISIONS:
        raise InputError(
            f"`precision` is {precision!r}, and a CPU has {PRECISIONS}. For int8, pass the module "
            "that d2py.quantize returns."
        )
    if precision == "bf16" and isa.bf16:  # its kernels take only constant weights
        mod = to_half(simplify(mod, convolve_before_enlarging), "bfloat16")
    else:
        mod = simplify(mod, convolve_before_enlarging, scale_weights)
    return mod, generate(mod["main"], isa, without, on_kernel)


def _listed(given: Any) -> list:
    return list(given) if isinstance(given, list | tuple) else [given]


def _check_shapes(mods: Sequence[tvm.IRModule]) -> None:
    """A call picks its module by the shapes of its inputs, so these must be all that differs."""
    if not mods:
        raise InputError("The list of modules is empty. Pass one for each set of input shapes.")
    signatures = [signature_of(mod) for mod in mods]
    kinds = {tuple((t.name, t.dtype) for t in (*s.inputs, *s.outputs)) for s in signatures}
    if len(kinds) > 1:
        raise InputError(
            f"The modules' inputs and outputs differ in name or dtype: {sorted(kinds)}. "
            "Pass one network, loaded once for each set of input shapes."
        )
    if len({signature.inputs for signature in signatures}) < len(mods):
        raise InputError("Two of the modules take the same input shapes. Pass each only once.")


def signature_of(mod: tvm.IRModule) -> Signature:
    """The inputs and outputs of the model that is built from `mod`."""

    def specs(names: Sequence[str], tensors: Sequence[relax.Expr]) -> tuple[TensorSpec, ...]:
        pairs = zip(names, tensors, strict=True)
        return tuple(TensorSpec(name, shape_of(x), dtype_of(x)) for name, x in pairs)

    main = mod["main"]
    outputs = specs(output_names(mod), Dataflow(main).outputs)
    return Signature(specs(input_names(mod), main.params), outputs)
