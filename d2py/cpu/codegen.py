"""From the module of kernels to machine code, on all cores."""

from concurrent.futures import Future, ThreadPoolExecutor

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


class Compiler:
    """Compiles kernels in batches, side by side, while its caller generates the next ones.

    `suffix` is added to every function's name.
    """

    def __init__(self, isa: InstructionSet, suffix: str = "") -> None:
        install_launcher()
        self.target, self.suffix = isa.target, suffix
        self._runs_here = not host_cpu().lacks(isa.cpu)
        self._pool = ThreadPoolExecutor(default_threads())
        self._batch: dict[str, tirx.PrimFunc] = {}
        self._libraries: list[Future[tvm.runtime.Module]] = []

    def add(self, kernel: tirx.PrimFunc) -> None:
        name = kernel.attrs["global_symbol"] + self.suffix
        self._batch[name] = kernel.with_attr("global_symbol", name)
        if len(self._batch) == KERNELS_A_LIBRARY:
            self._submit()

    def finish(self, mod: tvm.IRModule) -> tuple[tvm.IRModule, list[tvm.runtime.Module]]:
        """Takes the module that calls the added kernels. Returns the rest of it, ready to become
        bytecode, and the libraries that it calls."""
        self._submit()
        with self.target:
            mod = relax.transform.LegalizeOps()(relax.backend.DispatchSortScan()(mod))
        for gv, func in mod.functions_items():
            if SCHEDULED in func.attrs:
                mod[gv] = relax.ExternFunc(gv.name_hint + self.suffix)
            elif isinstance(func, tirx.PrimFunc):
                mod[gv] = generic.prepare(func)
        with self.target:
            mod = relax.get_pipeline("default")(mod)
        if self.suffix:
            mod = _renamed(mod, self.suffix)
        others = {gv: f for gv, f in mod.functions_items() if isinstance(f, tirx.PrimFunc)}
        libraries = [tirx.build(tvm.IRModule(others), self.target)] if others else []
        for gv in others:
            mod[gv] = relax.ExternFunc(gv.name_hint)
        ours = [library.result() for library in self._libraries]
        return mod, [*ours, *libraries, *(mod.attrs.get("external_mods") or [])]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _submit(self) -> None:
        if self._batch:
            self._libraries.append(self._pool.submit(self._compile, self._batch))
            self._batch = {}

    def _compile(self, batch: dict[str, tirx.PrimFunc]) -> tvm.runtime.Module:
        library = tirx.build(tvm.IRModule(batch), self.target, "d2py")
        if self._runs_here:  # LLVM would wait for the first call to emit the code
            library.get_function(next(iter(batch)))
        return library


def _renamed(mod: tvm.IRModule, suffix: str) -> tvm.IRModule:
    renamed = {gv: tvm.ir.GlobalVar(gv.name_hint + suffix) for gv in mod.get_global_vars()}
    functions = {}
    for old, new in renamed.items():
        functions[new] = structural_map(mod[old], (tvm.ir.GlobalVar, renamed.get))
        if not isinstance(mod[old], relax.ExternFunc):
            functions[new] = functions[new].with_attr("global_symbol", new.name_hint)
    return tvm.IRModule(functions, attrs=mod.attrs)
