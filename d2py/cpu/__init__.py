"""The CPU back end: TIR kernels generated from Python."""

from functools import partial

from d2py.cpu.build import build, build_optimized, lower, plan
from d2py.cpu.isa import INSTRUCTION_SETS, instruction_set
from d2py.cpu.kernels.winograd_int8 import NARROWING
from d2py.graph.operators import is_elementwise
from d2py.graph.policy import Policy

POLICY = Policy(
    # The quantizer runs its models only briefly. These compile sooner, and compute the same.
    partial(build_optimized, without=["unrolling"]),
    fuses=is_elementwise,
    zero_points=True,
    channel_scales=True,
    has_floats=True,
    narrowing=NARROWING,
    attention=True,
)

__all__ = ["INSTRUCTION_SETS", "POLICY", "build", "instruction_set", "lower", "plan"]
