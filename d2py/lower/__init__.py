"""The steps from a module to kernel calls that hold for any target.

Taught in :doc:`/doc/kernels/network`.
"""

import tvm

from d2py.graph.constants import fold_constant
from d2py.graph.rewrite import Rule, rewrite
from d2py.lower import integer
from d2py.lower.attention import plain_attention
from d2py.lower.decompose import decompose
from d2py.lower.hoisting import hoist_elementwise
from d2py.lower.moves import rejoin_slices
from d2py.lower.pruning import prune_rows
from d2py.lower.rescaling import fold_rescaling
from d2py.lower.transposed import shuffle_phases


def simplify(mod: tvm.IRModule, *more: Rule) -> tvm.IRModule:
    """An optimized module in the few operators that have kernels, with real integer layers.

    `more` are a back end's own rules, which come last.
    """
    mod = rewrite(mod, decompose)
    mod = rewrite(mod, *integer.RULES, plain_attention)
    rules = integer.fold_dequantize, fold_constant, shuffle_phases, rejoin_slices, fold_rescaling
    return prune_rows(rewrite(mod, *rules, hoist_elementwise, *more))
