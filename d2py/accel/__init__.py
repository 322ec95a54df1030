"""Partitioning a module for an accelerator, and a simulator to stand in for one."""

from d2py.accel.codegen import compile_region, register, to_simulator
from d2py.accel.partition import partition
from d2py.accel.patterns import INTEGER_PATTERNS, PATTERNS, Pattern
from d2py.accel.policy import POLICY
from d2py.accel.report import Report, report
from d2py.graph.regions import inline_regions, region, regions

__all__ = [
    "INTEGER_PATTERNS",
    "PATTERNS",
    "POLICY",
    "Pattern",
    "Report",
    "compile_region",
    "inline_regions",
    "partition",
    "region",
    "regions",
    "register",
    "report",
    "to_simulator",
]
