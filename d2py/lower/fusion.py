"""Which operators share a kernel. Taught in :doc:`/doc/graph/fusion-layout`."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from tvm import relax

from d2py.graph.ir import HALVES, Dataflow, dtype_of, shape_of
from d2py.graph.operators import is_selection
from d2py.graph.pairs import BYTES
from d2py.lower.integer import is_widening
from d2py.lower.views import Halo

MOST_OPERATORS = 64  # in one kernel; the time to compile it grows faster than its length


@dataclass(frozen=True)
class Role:
    """How a back end computes one line.

    Attributes:
        family: Its kind of kernel. Every back end has "pointwise", "move", "concat" and "generic".
        reads: The line's operands, but behind any steps that the kernel takes itself.
        halo: If the first of those is an image, the border that the kernel wants around it.
        widens: Whether the kernel can turn bytes into wider numbers as it reads them.
    """

    family: str
    reads: list[relax.Expr]
    halo: Halo | None = None
    widens: bool = False


@dataclass(eq=False)
class Group:
    """One kernel's work: at most one operator that needs loops of its own, the anchor, and
    elementwise operators around it. Only `result` is written to memory."""

    result: relax.Var
    role: Role  # the anchor's, if there is one
    anchor: relax.Var | None = None
    calls: dict[relax.Var, relax.Expr] = field(default_factory=dict)  # the last line first

    @property
    def head(self) -> relax.Var:
        """The line that the kernel is named after."""
        return self.result if self.anchor is None else self.anchor


def fuse(flow: Dataflow, role_of: Callable[[relax.Expr], Role], enabled: bool) -> list[Group]:
    """Groups the lines of a function, in an order in which they can run.

    Going backwards, a line joins its readers' group if they are all in that one group, and take
    it element by element.
    """
    groups: list[Group] = []
    readers: dict[relax.Expr, list[Group]] = defaultdict(list)  # that could compute it on the fly
    in_memory = set(flow.outputs)
    for var, call in reversed(flow.values.items()):
        role, hosts = role_of(call), list(dict.fromkeys(readers[var]))
        is_shared = role.family == "pointwise" and (is_widening(call) or is_selection(call))
        if not is_shared and hosts and (len(hosts) > 1 or not _can_join(hosts[0], var, role)):
            in_memory.add(var)
        if var in in_memory:
            groups.append(Group(var, role))
            hosts = [*hosts, groups[-1]] if is_widening(call) else groups[-1:]
        for group in hosts:
            group.calls[var] = call
            if role.family != "pointwise":
                group.role, group.anchor = role, var
            for operand in role.reads:
                if enabled and _takes_on_the_fly(call, role, flow.value(operand)):
                    readers[operand].append(group)
                else:
                    in_memory.add(operand)
    return groups[::-1]


def _can_join(group: Group, var: relax.Var, role: Role) -> bool:
    if role.family in ("move", "concat", "generic") or shape_of(var) != shape_of(group.result):
        return False
    if group.anchor is not None and dtype_of(var) in BYTES:
        return False  # another kernel's result: it had better store these bytes than its wide sums
    if role.family == "pointwise":
        return len(group.calls) < MOST_OPERATORS
    return group.anchor is None


def _takes_on_the_fly(call: relax.Expr, role: Role, source: relax.Expr) -> bool:
    """Whether `call`'s kernel can compute the operand `source` as it goes."""
    if role.family != "pointwise":
        return role.widens and is_widening(source)
    if is_widening(call) and dtype_of(call.args[0]) in HALVES:
        return False  # a kernel rounds to 16 bits only as it stores
    return is_selection(source) or not is_selection(call)
