"""Preparing a module for inference: a table of rules, applied until nothing changes."""

import math
from collections.abc import Hashable, Sequence
from functools import partial

import tvm
import tvm_ffi
from tvm import relax

from d2py.graph import activations, canonical, constants, scales
from d2py.graph.checks import check_module
from d2py.graph.ir import is_constant, op_name, shape_of, with_operands
from d2py.graph.operators import RESHAPES, Kind, named_for
from d2py.graph.rewrite import Rewriter, Rule, rewrite

Table = Sequence[tuple[Sequence[str], Rule]]

# Which operators each rule looks at. A rule's docstring is the identity that justifies it.
RULES: Table = [
    (["nn.batch_norm"], canonical.batch_norm),
    (["nn.dropout"], canonical.dropout),
    (["astype", "broadcast_to", "concat"], canonical.unchanged),
    (RESHAPES, canonical.one_reshape),
    (["permute_dims"], constants.permute_integers),
    (["permute_dims"], canonical.one_permutation),
    (["nn.adaptive_avg_pool2d", "nn.avg_pool2d", "mean"], canonical.global_pool),
    (["take"], canonical.one_position),
    (["divide"], canonical.layer_norm),
    (["nn.conv2d"], canonical.merge_padding),
    (["add", "multiply", "minimum", "maximum"], canonical.constant_last),
    ([*activations.LIMITERS], activations.one_clip),
    (["multiply", "divide"], activations.gated),
    ([*scales.AFFINE, "clip"], activations.hard_sigmoid),
    (scales.AFFINE, partial(scales.fold_after, scales=False)),
]
# Only with `fold_scales`.
SCALE_RULES: Table = [
    (scales.AFFINE, scales.fold_after),
    (named_for(Kind.LAYER), scales.fold_before),
]


def optimize(mod: tvm.IRModule, fold_scales: bool = True) -> tvm.IRModule:
    """A copy of `mod` that computes the same with less work, and spells equal things one way.

    Batch norm and dropout go, constants are folded, repeated calls are merged, and each activation
    gets one form. With `fold_scales`, constant factors next to a convolution or dense layer move
    into its weights. Layer names, quantize/dequantize pairs and partitioned regions stay, and a
    second call changes nothing. Taught in :doc:`/doc/graph/inference`.
    """
    check_module(mod)
    table = [*RULES, *(SCALE_RULES if fold_scales else [])]
    while True:
        # Rules ask who else reads a tensor, which changes once a round's dead lines are gone.
        before, mod = mod, rewrite(mod, _Round(table))
        if tvm_ffi.structural_equal(before["main"], mod["main"]):
            return mod


class _Round:
    """One rule made of a whole table. It also runs the table on each replacement."""

    def __init__(self, table: Table) -> None:
        self.rules: dict[str, list[Rule]] = {}
        for ops, rule in table:
            for op in ops:
                self.rules.setdefault(op, []).append(rule)
        self.seen: dict[Hashable, relax.Expr] = {}

    def __call__(self, call: relax.Call, graph: Rewriter) -> relax.Expr | None:
        if not op_name(call):
            return None
        for rule in (constants.fold_constant, *self.rules.get(op_name(call), ())):
            found = rule(call, graph)
            if found is not None and not _spells(found, call, graph):
                return self.settle(found, graph)
        key = _key(call)  # a repeated call gets the first one's variable
        if key not in self.seen:
            self.seen[key] = graph.emit(call)
        return self.seen[key]

    def settle(self, expr: relax.Expr, graph: Rewriter) -> relax.Expr:
        """Binds a nested replacement, innermost call first, once no rule changes it any more."""
        if isinstance(expr, relax.Tuple):
            return relax.Tuple([self.settle(field, graph) for field in expr.fields])
        if not isinstance(expr, relax.Call):
            return expr
        call = with_operands(expr, *(self.settle(arg, graph) for arg in expr.args))
        return self(graph.builder.normalize(call), graph)


def _key(expr: relax.Expr) -> Hashable:
    """Equal for two expressions that must have the same value."""
    if isinstance(expr, relax.Call):
        return expr.op, tvm_ffi.StructuralKey([expr.attrs, expr.ty_args]), *map(_key, expr.args)
    if isinstance(expr, relax.Tuple):
        return tuple(map(_key, expr.fields))
    # Variables go by identity; so do weights, which would take long to compare.
    if isinstance(expr, relax.Var) or (is_constant(expr) and math.prod(shape_of(expr)) > 4096):
        return expr.__chandle__()
    return tvm_ffi.StructuralKey(expr)


def _spells(proposal: relax.Expr, expr: relax.Expr, graph: Rewriter) -> bool:
    """Whether a rule's nested proposal merely repeats the lines that compute `expr`."""
    if not isinstance(proposal, relax.Call):
        return tvm_ffi.structural_equal(proposal, expr)
    call = graph.value(expr)
    return (
        op_name(call) == op_name(proposal)
        and tvm_ffi.structural_equal(call.attrs, proposal.attrs)
        and all(_spells(new, old, graph) for new, old in zip(proposal.args, call.args, strict=True))
    )
