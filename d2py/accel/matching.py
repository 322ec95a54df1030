"""Finding which lines of `main` each pattern claims, and why the others stay."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import tvm
from tvm import relax

from d2py.accel.patterns import RESCALING, Pattern, is_integer
from d2py.graph.ir import Dataflow, dtype_of, op_name, operands


@dataclass(eq=False)
class Group:
    """Lines that run together: a match of `pattern`, or one line that stays, with no pattern."""

    pattern: str | None
    lines: list[relax.Var]  # in order, with copies of the `dequantize` lines that feed them
    inputs: list[relax.Var]
    outputs: list[relax.Var]

    @property
    def is_offloaded(self) -> bool:
        """Whether the accelerator runs these lines."""
        return self.pattern is not None


class Matcher:
    """Tries a table's rows in order. `groups` is the outcome, in an order in which it can run."""

    def __init__(self, main: relax.Function, table: Sequence[Pattern]) -> None:
        self.flow = Dataflow(main)
        values = self.flow.values
        self._position = {var: index for index, var in enumerate([*main.params, *values])}
        self._variables = {value: var for var, value in values.items()}
        # Weights in 8 bits match `is_const()`, as they did in float, and also `dequantize(...)`.
        weights = {
            var: value.args[0]
            for var, value in values.items()
            if op_name(value) == "dequantize" and not self._reads([var])
        }
        self._views = [tvm.runtime.convert(values | weights), tvm.runtime.convert(values)]
        self._free = {
            v for v, e in values.items() if isinstance(e, relax.Call | relax.TupleGetItem)
        }
        self._refusals: dict[relax.Var, str] = {}
        self._known = {row.name: _operators(row.pattern) for row in table}
        found = []
        for row in table:
            # From the back, so that a layer's activation is met before its convolution.
            for var in reversed(values):
                is_open = var in self._free and not self._narrows(var)
                if is_open and (lines := self._match(row, var)):
                    self._free -= lines
                    found.append(self._group(row.name, lines))
        found += [self._group(None, {var}) for var in self._free]
        found.sort(key=lambda group: min(self._position[var] for var in group.outputs))
        self.groups = _live(found, self.flow.outputs)

    def reason(self, var: relax.Var) -> str:
        """Why a line stays on the CPU."""
        op = op_name(self.flow.value(var))
        if var in self._refusals:
            return self._refusals[var]
        if op in ("quantize", "dequantize") or self._narrows(var):
            return "converts an input, an output or a tensor of the CPU's"
        if rows := [name for name, known in self._known.items() if op in known]:
            return f"its operands, attributes or neighbours do not fit {' or '.join(rows)}"
        return "no pattern has this operator"

    def _match(self, row: Pattern, root: relax.Var) -> set[relax.Var]:
        """The lines that `row` may claim, ending at `root`."""
        value = self.flow.value(root)
        attempts = (row.pattern.extract_matched_expr(value, view) for view in self._views)
        if not (matched := next(filter(None, attempts), None)):
            return set()
        parts = relax.dpl.CallPattern | relax.dpl.TupleGetItemPattern
        lines = {self._variables[e] for part, e in matched.items() if isinstance(part, parts)}
        # A dequantize at the edge is copied, not claimed, so that other readers can have it too.
        edge = [var for var in lines - {root} if lines.isdisjoint(self._reads([var]))]
        lines -= {var for var in edge if self._is(var, "dequantize")}
        lines.add(root)
        context = SimpleNamespace(  # TVM's PatternCheckContext, which Python cannot make
            matched_expr=value,
            annotated_expr={
                name: matched[part]
                for name, part in (row.annotation_patterns or {}).items()
                if part in matched
            },
            matched_bindings={var: self.flow.value(var) for var in lines},
            var_usages=self.flow.users,
            value_to_bound_var=self._variables,
        )
        if row.check and not row.check(context):
            problem = f"fails its check {getattr(row.check, '__name__', '')}".strip()
        elif not lines <= self._free:
            problem = "an earlier match took a part of it"
        elif self._leaving(lines - {root}, lines):
            problem = "a value from inside the match is also read outside it"
        else:
            return self._with_conversions(lines)
        for var in lines:
            self._refusals.setdefault(var, f"matches {row.name}, but {problem}")
        return set()

    def _with_conversions(self, lines: set[relax.Var]) -> set[relax.Var]:
        """Adds what brings the match's results back to 8 bits, in either quantized form."""
        flow = self.flow
        lines |= {v for v in self._readers(lines) if isinstance(flow.value(v), relax.TupleGetItem)}
        quantizers = (var for var in self._readers(lines) if self._is(var, "quantize"))
        lines |= {var for var in quantizers if len(self._reads([var])) == 1}
        grown, latest = set(lines), lines
        while latest:  # integer arithmetic, as far as the values are wider than 8 bits
            near = self._readers(var for var in latest if _is_wide(var))
            near |= {var for var in self._reads(latest) if _is_wide(var)}
            latest = {
                var
                for var in (near & self._free) - grown
                if self._is(var, *RESCALING.split())
                and all(map(is_integer, [var, *self._reads([var])]))
            }
            grown |= latest
        # A function can only run if it has all of its inputs before any of its results is needed.
        last_input = max(
            (self._position[v] for v in self._reads(grown) if v not in grown), default=0
        )
        runs = all(self._position[var] > last_input for var in self._leaving(grown, grown))
        return grown if runs else lines

    def _group(self, pattern: str | None, lines: set[relax.Var]) -> Group:
        copies = set()
        if pattern is not None:
            copies = {var for var in self._reads(lines) if self._is(var, "dequantize")}
            copies |= set(filter(self._narrows, self._reads(copies)))
        ordered = sorted(lines | copies, key=self._position.__getitem__)
        inputs = [var for var in self._reads(ordered) if var not in ordered]
        outputs = sorted(self._leaving(lines, lines), key=self._position.__getitem__)
        return Group(pattern, ordered, inputs, outputs)

    def _narrows(self, var: relax.Var) -> bool:
        """Whether a line only clips quantized values to fewer bits, and so belongs to the pair."""
        return self._is(var, "clip") and self._is(self.flow.value(var).args[0], "quantize")

    def _is(self, var: relax.Var, *ops: str) -> bool:
        return op_name(self.flow.value(var)) in ops

    def _reads(self, lines: Iterable[relax.Var]) -> list[relax.Var]:
        read = (leaf for var in lines for leaf in operands(self.flow.value(var)))
        return list(dict.fromkeys(leaf for leaf in read if isinstance(leaf, relax.Var)))

    def _readers(self, lines: Iterable[relax.Var]) -> set[relax.Var]:
        return {user for var in lines for user in self.flow.users[var]} & self._free

    def _leaving(self, some: set[relax.Var], lines: set[relax.Var]) -> list[relax.Var]:
        return [
            v for v in some if v in self.flow.outputs or not lines.issuperset(self.flow.users[v])
        ]


def _live(groups: Sequence[Group], results: Iterable[relax.Expr]) -> list[Group]:
    """The groups that `results` depend on, each with only the outputs that are needed."""
    needed, kept = set(results), []
    for group in reversed(groups):
        if outputs := [var for var in group.outputs if var in needed]:
            needed.update(group.inputs)
            kept.append(Group(group.pattern, group.lines, group.inputs, outputs))
    return kept[::-1]


def _is_wide(var: relax.Var) -> bool:
    return is_integer(var) and dtype_of(var) not in ("int8", "uint8")


def _operators(pattern: relax.dpl.DFPattern) -> set[str]:
    """Every operator that a pattern names."""
    names, seen, pending = set(), set(), [pattern]
    while pending:
        if (part := pending.pop()) not in seen:
            seen.add(part)
            if isinstance(expr := getattr(part, "expr", None), tvm.ir.Op):
                names.add(str(expr.name).removeprefix("relax."))
            children = (getattr(part, field, None) for field in ("op", "left", "right", "pattern"))
            pending += [child for child in children if child is not None]
            pending.extend(getattr(part, "args", ()))
    return names
