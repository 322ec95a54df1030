"""The CPU back end: TIR kernels generated from Python."""

from dataclasses import replace

import tvm

from d2py.cpu.build import build, build_optimized, lower, plan
from d2py.cpu.isa import INSTRUCTION_SETS, instruction_set
from d2py.cpu.kernels.winograd_int8 import NARROWING
from d2py.graph.ir import bindings, op_name
from d2py.graph.operators import is_elementwise
from d2py.graph.policy import Policy
from d2py.runtime import Model

# The quantizer runs a float model on a hundred samples, and a quantized one on a few.
FLOAT_REGISTERS, INTEGER_REGISTERS = 12, 4


def _build_draft(mod: tvm.IRModule) -> Model:
    """Small tiles and loops that stay loops run slower, but compile in half the time."""
    is_quantized = any(op_name(value) == "quantize" for _, value in bindings(mod["main"]))
    registers = INTEGER_REGISTERS if is_quantized else FLOAT_REGISTERS
    isa = replace(instruction_set(), registers=registers)
    return build_optimized(mod, isa, without=["unrolling"])


POLICY = Policy(
    _build_draft,
    fuses=is_elementwise,
    zero_points=True,
    channel_scales=True,
    has_floats=True,
    narrowing=NARROWING,
    attention=True,
)

__all__ = ["INSTRUCTION_SETS", "POLICY", "build", "instruction_set", "lower", "plan"]
