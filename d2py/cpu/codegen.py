"""From the module of kernels to machine code, on all cores."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import tvm
from tvm import relax, s_tir, tirx
from tvm.tirx import compilation_pipeline
from tvm_ffi import structural_map

from d2py.cpu.isa import InstructionSet
from d2py.cpu.kernels.builder import SCHEDULED, element_of
from d2py.cpu.launcher import compile_launcher, install_launcher
from d2py.runtime.host import host_cpu
from d2py.utils.cores import default_threads

KERNELS_A_LIBRARY = 8
DROPPED_PRAGMAS = (
    "pragma_scope",  # TVM's scatter leaves it behind, and its own code generator then warns of it
    # A team may run a loop's tasks one after another, so they cannot wait for each other.
    # Without these two, each parallel loop is launched on its own, which has the same effect.
    "pragma_parallel_launch_point",
    "pragma_parallel_barrier_when_finish",
)


@tirx.transform.prim_func_pass(opt_level=0)
def _hide_floats(func: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
    """TVM works out the integer range of every named value, and fails on some that are floats.
    It does not look inside a `reinterpret`, which here changes nothing."""

    def hidden(bind: tirx.Bind) -> tirx.Bind:
        if "float" not in element_of(bind.value):
            return bind
        return tirx.Bind(bind.var, tirx.call_intrin(bind.value.ty, "tirx.reinterpret", bind.value))

    return func.with_body(structural_map(func.body, (tirx.Bind, hidden)))


def _kernel_pipeline() -> tuple[tvm.transform.Pass, object, object]:
    """Our kernels are flat and vectorized already, so nearly all of TVM's TIR passes can go.
    So can their checks of each argument: `main` checks the inputs, and allocates the rest."""
    transform = tirx.transform
    packing = tvm.transform.Sequential(
        [_hide_floats, transform.MakePackedAPI(), transform.SkipAssert()]
    )

    def finish() -> tvm.transform.Pass:
        # Unrolling comes last, so that the other passes see a tile's body only once.
        lowering = compilation_pipeline.finalize_host_passes()
        return tvm.transform.Sequential([lowering, transform.UnrollLoop()])

    return packing, finish, compilation_pipeline.finalize_device_passes


tirx.register_tir_pipeline("d2py", _kernel_pipeline)


def _without_pragma(statement: tirx.AttrStmt) -> tirx.Stmt:
    return statement.body if statement.attr_key in DROPPED_PRAGMAS else statement


def _without_loop_pragma(loop: tirx.For) -> tirx.For:
    kept = {key: value for key, value in loop.annotations.items() if key not in DROPPED_PRAGMAS}
    bounds = loop.loop_var, loop.min, loop.extent
    return tirx.For(*bounds, loop.kind, loop.body, loop.thread_binding, kept, loop.step)


def _keeping_nan(extreme: tirx.Max | tirx.Min) -> tirx.Expr:
    """Max and Min return their second operand if either is a NaN, and so lose one in the first."""
    if "float" not in element_of(extreme):
        return extreme
    return tirx.Select(tirx.isnan(extreme.a), extreme.a, extreme)


def _threaded(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The generic schedule: threads share the leading loops of each stage that has no sum there."""
    cleaners = [(tirx.AttrStmt, _without_pragma), (tirx.For, _without_loop_pragma)]
    func = func.with_body(structural_map(func.body, cleaners))
    has_stages = isinstance(func.body, s_tir.SBlockRealize) and func.body.block.name_hint == "root"
    if not has_stages or func.attrs.get("tirx.is_scheduled"):
        return func
    schedule = s_tir.Schedule(func)
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        loops, axes = schedule.get_loops(block), schedule.get(block).iter_vars
        spatial = [axis.iter_type == tirx.IterVar.DataPar for axis in axes] + [False]
        count = min(spatial.index(False), len(loops) - 1, 3)
        if count > 0 and all(schedule.get(loop).kind == tirx.ForKind.SERIAL for loop in loops):
            with suppress(s_tir.ScheduleError):  # TVM checks that it is safe; if not, one thread
                schedule.parallel(schedule.fuse(*loops[:count]))
    extremes = [(tirx.Max, _keeping_nan), (tirx.Min, _keeping_nan)]
    return func.with_body(structural_map(schedule.mod["main"].body, extremes))


def _unaligned(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM expects tensors at multiples of 64 bytes, and a caller's array may lie anywhere."""
    loose = {
        old: tirx.decl_buffer(
            old.ty.shape,
            old.ty.dtype,
            old.name,
            strides=old.ty.strides,
            elem_offset=old.ty.elem_offset,
            data_alignment=1,
            layout=old.ty.layout,
        )
        for old in func.params
        if isinstance(old.ty, tirx.BufferType)
    }
    body = structural_map(func.body, (tvm.ir.Var, lambda var: loose.get(var, var)))
    params = [loose.get(param, param) for param in func.params]
    return tirx.PrimFunc(params, body, ret_type=func.ret_type, attrs=func.attrs)


def compile_module(mod: tvm.IRModule, isa: InstructionSet) -> tvm.runtime.Executable:
    """Compiles the kernels in batches, side by side, and links them to the rest of the module."""
    target, runs_here = isa.target, not host_cpu().lacks(isa.cpu)
    install_launcher()

    def compile_kernels(names: list[str]) -> tvm.runtime.Module:
        library = tirx.build(tvm.IRModule({name: mod[name] for name in names}), target, "d2py")
        if runs_here:
            library.get_function(names[0])  # LLVM would wait for the first call to emit the code
        return library

    names = [gv.name_hint for gv, func in mod.functions_items() if SCHEDULED in func.attrs]
    batches = [names[i : i + KERNELS_A_LIBRARY] for i in range(0, len(names), KERNELS_A_LIBRARY)]
    with ThreadPoolExecutor(default_threads()) as pool:
        libraries = list(pool.map(compile_kernels, batches))
    libraries.append(compile_launcher(isa))  # for the process that loads the saved model
    with target:
        rest = relax.transform.LegalizeOps()(relax.backend.DispatchSortScan()(mod))
    for gv, func in rest.functions_items():
        if gv.name_hint in names:
            rest[gv] = relax.ExternFunc(gv.name_hint)
        elif isinstance(func, tirx.PrimFunc):
            rest[gv] = _unaligned(_threaded(func))
    # With no kernel of its own, the executable would get a C stub, and need a C compiler to run.
    rest["nothing"] = tirx.PrimFunc([], tirx.Evaluate(0)).with_attr("global_symbol", "nothing")
    rest = rest.with_attr("external_mods", [*(mod.attrs.get("external_mods") or []), *libraries])
    return tvm.compile(rest, target)
