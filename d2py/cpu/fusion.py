"""Which operators share a kernel. Taught in :doc:`/doc/graph/fusion-layout`."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from tvm import relax

from d2py.cpu.families import Family, family_of, is_widening, reads
from d2py.cpu.isa import InstructionSet
from d2py.cpu.kernels.elementwise import is_selection
from d2py.graph.ir import Dataflow, shape_of

MOST_OPERATORS = 64  # in one kernel; the time to compile it grows faster than its length


@dataclass(eq=False)
class Group:
    """One kernel's work: at most one operator that needs loops of its own, the anchor, and
    elementwise operators around it. Only `result` is written to memory."""

    result: relax.Var
    family: Family = "pointwise"
    anchor: relax.Var | None = None
    calls: dict[relax.Var, relax.Expr] = field(default_factory=dict)  # the last line first

    @property
    def head(self) -> relax.Var:
        """The line that the kernel is named after."""
        return self.result if self.anchor is None else self.anchor


def fuse(flow: Dataflow, isa: InstructionSet, without: Collection[str]) -> list[Group]:
    """Groups the lines of a function, in an order in which they can run.

    Going backwards, a line joins its readers' group if they are all in that one group, and take
    it element by element.
    """
    groups: list[Group] = []
    readers: dict[relax.Expr, list[Group]] = defaultdict(list)  # that could compute it on the fly
    in_memory = set(flow.outputs)
    for var, call in reversed(flow.values.items()):
        family, hosts = family_of(call, flow, isa, without), list(dict.fromkeys(readers[var]))
        is_shared = family == "pointwise" and (is_widening(call) or is_selection(call))
        if not is_shared and hosts and (len(hosts) > 1 or not _can_join(hosts[0], var, family)):
            in_memory.add(var)
        if var in in_memory:
            groups.append(Group(var))
            hosts = [*hosts, groups[-1]] if is_widening(call) else groups[-1:]
        for group in hosts:
            group.calls[var] = call
            if family != "pointwise":
                group.family, group.anchor = family, var
            for operand in reads(call, family, flow):
                if "fusion" not in without and _takes_on_the_fly(call, family, flow.value(operand)):
                    readers[operand].append(group)
                else:
                    in_memory.add(operand)
    return groups[::-1]


def _can_join(group: Group, var: relax.Var, family: Family) -> bool:
    if family in ("move", "concat", "generic") or shape_of(var) != shape_of(group.result):
        return False
    if family == "pointwise":
        return len(group.calls) < MOST_OPERATORS
    return group.anchor is None


def _takes_on_the_fly(call: relax.Expr, family: Family, source: relax.Expr) -> bool:
    """Whether `call`'s kernel can compute the operand `source` as it goes."""
    if family != "pointwise":
        return family == "rows" and is_widening(source)
    return is_selection(source) or not is_selection(call)
