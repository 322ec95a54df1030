"""Moving matches into functions of their own, in the form that TVM's code generators expect."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from d2py.accel.matching import Group, Matcher
from d2py.accel.patterns import INTEGER_PATTERNS, PATTERNS, Pattern, is_integer
from d2py.errors import InputError
from d2py.graph.checks import check_module
from d2py.graph.ir import bindings, multiply_adds, op_name
from d2py.graph.names import layer_name
from d2py.graph.optimize import optimize
from d2py.graph.regions import PARTITIONED_BY, PARTITIONERS, STAYED, inline_regions
from d2py.graph.rewrite import Block, Rewriter


def partition(
    mod: tvm.IRModule,
    compiler: str = "vta_special",
    patterns: Iterable[Any] | None = None,
    merge: bool = False,
) -> tvm.IRModule:
    """A copy of `mod` in which each match is a function named `{compiler}_{pattern}_{number}`.

    `patterns` is an ordered table, as TVM's `FuseOpsByPattern` takes it, and is matched against the
    optimized module. The default is `PATTERNS`, or `INTEGER_PATTERNS` for an integer-only module.
    A match takes along the conversions from and to 8 bits around it. With `merge`, neighbours are
    joined into functions named `{compiler}_region_{number}`. Another compiler's regions stay, and
    this one's are made anew. Taught in :doc:`/doc/accelerators/partition`.
    """
    check_module(mod)
    if not re.fullmatch(r"[A-Za-z_]\w*", str(compiler), re.ASCII):
        raise InputError(f"The compiler's name {compiler!r} must be letters, digits and '_' only.")
    table = None if patterns is None else [_row(row, compiler) for row in patterns]
    key = _key(compiler, table, merge)
    PARTITIONERS[key] = partial(_partition, key, table, merge)
    return PARTITIONERS[key](mod)


def _key(compiler: str, table: Sequence[Pattern] | None, merge: bool) -> str:
    """Equal arguments give an equal key, so that repeating a call adds nothing to PARTITIONERS."""
    name = "default"
    if table is not None:
        rows = [[row.name, row.pattern, dict(row.annotation_patterns or {})] for row in table]
        checks = [_address(row.check) for row in table]  # unique: PARTITIONERS keeps them alive
        name = hashlib.sha256(f"{tvm.ir.save_json(rows)}{checks}".encode()).hexdigest()[:32]
    return f"{compiler}.{name}.merged" if merge else f"{compiler}.{name}"


def _address(check: Any) -> int:
    """A FusionPattern wraps its check anew whenever it is read. The hash is the C++ address."""
    return hash(check) if isinstance(check, tvm_ffi.Function) else id(check)


def _row(row: Any, compiler: str) -> Pattern:
    if isinstance(row, relax.transform.FusionPattern):
        row = row.name, row.pattern, row.annotation_patterns, row.check
    if not (isinstance(row, tuple) and len(row) > 1 and isinstance(row[1], relax.dpl.DFPattern)):
        raise InputError(f"A row of patterns must be (name, tvm.relax.dpl pattern), not {row!r}.")
    name = re.sub(r"\W", "_", str(row[0]).removeprefix(f"{compiler}."), flags=re.ASCII)
    return Pattern(name or "pattern", *row[1:4])


def _partition(
    key: str, table: Sequence[Pattern] | None, merge: bool, mod: tvm.IRModule
) -> tvm.IRModule:
    compiler = key.partition(".")[0]
    mod = optimize(inline_regions(mod, compiler))
    main = mod["main"]
    if table is None:
        integer_only = any(is_integer(e) and multiply_adds(e) for _, e in bindings(main))
        table = INTEGER_PATTERNS if integer_only else PATTERNS
    matcher, stayed = Matcher(main, table), defaultdict(list)
    with Rewriter(mod).function() as rewriter:
        writer = _Writer(rewriter, compiler)
        for groups in _merged(matcher.groups) if merge else [[g] for g in matcher.groups]:
            if groups[0].is_offloaded:
                writer.call_region(groups, matcher.groups, merge)
            else:
                (var,) = groups[0].lines
                line = matcher.flow.value(var)
                stayed[f"{op_name(line)} {layer_name(line)}"].append(matcher.reason(var))
                writer.copy([var])
        rewriter.returns([rewriter.new(output) for output in matcher.flow.outputs])
    others = [k for k in main.attrs.get(PARTITIONED_BY) or [] if not k.startswith(f"{compiler}.")]
    result = rewriter.mod
    result["main"] = result["main"].with_attr(PARTITIONED_BY, [*others, key])
    return result.with_attr(STAYED, json.dumps(stayed))


def _merged(groups: Sequence[Group]) -> list[list[Group]]:
    """Joins neighbours, unless a path between them leads through the CPU.

    A group's stage is the most times that any path to it enters the accelerator. Joining neighbours
    of one stage can therefore never make a region wait for a result of its own.
    """
    source = {var: group for group in groups for var in group.outputs}
    stage: dict[Group, int] = {}
    region = {group: {group} for group in groups}
    for group in groups:
        before = [source[var] for var in group.inputs if var in source]
        if not group.is_offloaded:
            stage[group] = max((stage[other] for other in before), default=0)
            continue
        stage[group] = max(
            (stage[other] if other.is_offloaded else stage[other] + 1 for other in before),
            default=1,
        )
        for other in before:
            if other.is_offloaded and stage[other] == stage[group]:
                small, large = sorted((region[group], region[other]), key=len)
                large |= small
                region |= dict.fromkeys(small, large)
    members = defaultdict(list)
    for group in sorted(groups, key=lambda group: (stage[group], not group.is_offloaded)):
        members[id(region[group])].append(group)
    return list(members.values())


class _Writer:
    """Emits calls of new functions, each with one local "Composite" function for each match."""

    def __init__(self, rewriter: Rewriter, compiler: str) -> None:
        self.rewriter, self.builder, self.compiler = rewriter, rewriter.builder, compiler
        self.numbers: Counter[str | None] = Counter()

    def copy(self, lines: Sequence[relax.Var]) -> None:
        for var in lines:
            line = self.rewriter.new(self.rewriter.old.value(var))
            self.rewriter.replace(var, self.rewriter.emit(line))

    def call_region(self, groups: list[Group], everything: list[Group], merged: bool) -> None:
        made = [var for group in groups for var in group.outputs]
        inputs = list(dict.fromkeys(v for g in groups for v in g.inputs if v not in made))
        inside = set(groups)
        needed = {var for group in everything if group not in inside for var in group.inputs}
        outputs = [var for var in made if var in needed or var in self.rewriter.old.outputs]
        whole = Group("region" if merged else groups[0].pattern, [], inputs, outputs)
        name = self._name(whole.pattern)

        def call_composites() -> None:
            for group in groups:
                func = self._function(group, partial(self.copy, group.lines), dataflow=True)
                func = func.with_attr("Composite", f"{self.compiler}.{group.pattern}")
                local = self._name(group.pattern) if merged else "composite"
                self._call(self.builder.emit(func, local), group)

        func = self._function(whole, call_composites, dataflow=False)
        func = func.with_attrs({"Codegen": self.compiler, "global_symbol": name})
        self._call(self.builder.add_func(func, name), whole)

    def _name(self, pattern: str | None) -> str:
        self.numbers[pattern] += 1
        return f"{self.compiler}_{pattern}_{self.numbers[pattern] - 1}"

    def _function(self, group: Group, body: Callable[[], None], dataflow: bool) -> relax.Function:
        rewriter, builder = self.rewriter, self.builder
        outside = {var: rewriter.new(var) for var in [*group.inputs, *group.lines]}
        params = [relax.Var(f"x{index}", var.ty) for index, var in enumerate(group.inputs)]
        for var, param in zip(group.inputs, params, strict=True):
            rewriter.replace(var, param)
        builder.begin_scope(params)
        with Block(builder, dataflow) as block:
            body()
            results = [rewriter.new(var) for var in group.outputs]
            result = results[0] if len(results) == 1 else relax.Tuple(results)
            result = builder.emit_output(result) if dataflow else result
        sequence = block.returning(result)
        builder.end_scope()
        for var, meaning in outside.items():
            rewriter.replace(var, meaning)
        return relax.Function(params, sequence)

    def _call(self, function: relax.Expr, group: Group) -> None:
        result = self.builder.emit(relax.Call(function, list(map(self.rewriter.new, group.inputs))))
        for index, var in enumerate(group.outputs):
            part = result if len(group.outputs) == 1 else self.builder.emit(result[index])
            self.rewriter.replace(var, part)
