"""Joining the compiled variants of a model, and their weights, into one executable."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tvm
from tvm import relax, tirx

from d2py.cpu.isa import INSTRUCTION_SETS, InstructionSet
from d2py.cpu.launcher import compile_launcher
from d2py.cpu.weights import with_weights
from d2py.graph.ir import array_of

Compiled = tuple[tvm.IRModule, list[tvm.runtime.Module]]  # what `Compiler.finish` returns


class Program:
    """Machine code, and the functions that call it. It is `d2py.runtime.library.Code`."""

    def __init__(self, parts: Sequence[Compiled], block: relax.Expr, isa: InstructionSet) -> None:
        # What the variants share must run on any CPU that one of them runs on.
        plain = replace(
            INSTRUCTION_SETS["generic"], architecture=isa.architecture, triple=isa.triple
        )
        self.target, self.block = plain.target, block
        libraries = [library for _, own in parts for library in own]
        libraries.append(compile_launcher(plain))  # for the process that loads the saved model
        self.mod = parts[0][0].with_attr("external_mods", list(dict.fromkeys(libraries)))
        for mod, _ in parts[1:]:
            self.mod.update(mod)
        # With no kernel of its own, the executable would get a C stub, and need a compiler to run.
        nothing = tirx.PrimFunc([], tirx.Evaluate(0))
        self.mod["nothing"] = nothing.with_attr("global_symbol", "nothing")

    def whole(self) -> tvm.runtime.Executable:
        return tvm.compile(with_weights(self.mod, self.block), self.target, relax_pipeline=None)

    def apart(self) -> tuple[tvm.runtime.Executable, np.ndarray]:
        executable = tvm.compile(self.mod, self.target, relax_pipeline=None)
        return executable, array_of(self.block)
