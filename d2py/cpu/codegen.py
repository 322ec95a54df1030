"""From the module of kernels to machine code, on all cores."""

from concurrent.futures import ThreadPoolExecutor

import tvm
from tvm import relax, tirx
from tvm.tirx import compilation_pipeline
from tvm_ffi import structural_map

from d2py.cpu import generic
from d2py.cpu.isa import InstructionSet
from d2py.cpu.kernels.builder import SCHEDULED, element_of
from d2py.cpu.launcher import install_launcher
from d2py.runtime.host import host_cpu
from d2py.utils.cores import default_threads

KERNELS_A_LIBRARY = 8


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


def compile_module(
    mod: tvm.IRModule, isa: InstructionSet, suffix: str = ""
) -> tuple[tvm.IRModule, list[tvm.runtime.Module]]:
    """Compiles the kernels in batches, side by side. `suffix` is added to every function's name.

    Returns the rest of the module, ready to become bytecode, and the libraries that it calls.
    """
    target, runs_here = isa.target, not host_cpu().lacks(isa.cpu)
    install_launcher()
    with target:
        mod = relax.transform.LegalizeOps()(relax.backend.DispatchSortScan()(mod))
    ours = {}
    for gv, func in mod.functions_items():
        if SCHEDULED in func.attrs:
            ours[gv.name_hint + suffix] = func.with_attr("global_symbol", gv.name_hint + suffix)
            mod[gv] = relax.ExternFunc(gv.name_hint + suffix)
        elif isinstance(func, tirx.PrimFunc):
            mod[gv] = generic.prepare(func)

    def compile_kernels(names: list[str]) -> tvm.runtime.Module:
        library = tirx.build(tvm.IRModule({name: ours[name] for name in names}), target, "d2py")
        if runs_here:
            library.get_function(names[0])  # LLVM would wait for the first call to emit the code
        return library

    names = list(ours)
    batches = [names[i : i + KERNELS_A_LIBRARY] for i in range(0, len(names), KERNELS_A_LIBRARY)]
    with ThreadPoolExecutor(default_threads()) as pool:
        libraries = list(pool.map(compile_kernels, batches))
    with target:
        mod = relax.get_pipeline("default")(mod)
    if suffix:
        mod = _renamed(mod, suffix)
    if others := {gv: f for gv, f in mod.functions_items() if isinstance(f, tirx.PrimFunc)}:
        libraries.append(tirx.build(tvm.IRModule(others), target))
    for gv in others:
        mod[gv] = relax.ExternFunc(gv.name_hint)
    return mod, [*libraries, *(mod.attrs.get("external_mods") or [])]


def _renamed(mod: tvm.IRModule, suffix: str) -> tvm.IRModule:
    renamed = {gv: tvm.ir.GlobalVar(gv.name_hint + suffix) for gv in mod.get_global_vars()}
    functions = {}
    for old, new in renamed.items():
        functions[new] = structural_map(mod[old], (tvm.ir.GlobalVar, renamed.get))
        if not isinstance(mod[old], relax.ExternFunc):
            functions[new] = functions[new].with_attr("global_symbol", new.name_hint)
    return tvm.IRModule(functions, attrs=mod.attrs)
