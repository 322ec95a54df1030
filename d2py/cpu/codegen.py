"""From the module of kernels to machine code, on all cores."""

from concurrent.futures import ThreadPoolExecutor

import tvm
from tvm import relax, tirx
from tvm.tirx import compilation_pipeline
from tvm_ffi import structural_map

from d2py.cpu import generic
from d2py.cpu.isa import InstructionSet
from d2py.cpu.kernels.builder import SCHEDULED, element_of
from d2py.cpu.launcher import compile_launcher, install_launcher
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
            rest[gv] = generic.prepare(func)
    # With no kernel of its own, the executable would get a C stub, and need a C compiler to run.
    rest["nothing"] = tirx.PrimFunc([], tirx.Evaluate(0)).with_attr("global_symbol", "nothing")
    rest = rest.with_attr("external_mods", [*(mod.attrs.get("external_mods") or []), *libraries])
    return tvm.compile(rest, target)
