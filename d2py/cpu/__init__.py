"""The CPU back end: Relax passes, and TIR kernels generated from Python."""

from d2py.cpu.build import build, lower, plan
from d2py.cpu.isa import INSTRUCTION_SETS, instruction_set

__all__ = ["INSTRUCTION_SETS", "build", "instruction_set", "lower", "plan"]
