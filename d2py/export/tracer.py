"""What the rows of the operator table work with: the line at hand, and places for its tensors."""

import keyword
import re
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from tvm import relax

from d2py.errors import UnsupportedError
from d2py.graph.ir import Dataflow, array_of, dtype_of, ints, is_constant, op_name, shape_of
from d2py.graph.names import layer_name
from d2py.graph.patterns import bias_after


class Tracer(fx.proxy.GraphAppendingTracer):
    """Records the PyTorch calls that are made on its proxies, one Relax line at a time."""

    var: relax.Var  # the line being converted is `var = call`
    call: relax.Call

    def __init__(self, main: relax.Function) -> None:
        super().__init__(fx.Graph())
        self.flow = Dataflow(main)
        self.values: dict[relax.Expr, Any] = {}
        self.members: dict[str, torch.Tensor | nn.Module] = {}
        self.layer = ""
        # Names that the generated source or nn.Module itself needs.
        self._taken = {*dir(fx.GraphModule(nn.Module(), fx.Graph())), *keyword.kwlist}
        self._taken |= {"self", "torch", "nn", "F", "inf", "nan", "slice"}

    def start(self, var: relax.Var, call: relax.Call) -> None:
        """Moves on to a line."""
        self.var, self.call = var, call
        self.layer = identifier(layer_name(call) or op_name(call))

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any) -> fx.Node:
        """Notes the layer, after which `finish` names the variable."""
        node = self.graph.create_node(kind, target, args, kwargs)
        node.meta["layer"] = self.layer
        return node

    def finish(self) -> fx.GraphModule:
        """The module that returns the outputs, without the calls that they do not need."""
        outputs = [self.value(output).node for output in self.flow.outputs]
        self.graph.output(outputs[0] if len(outputs) == 1 else tuple(outputs))
        for node in reversed(self.graph.nodes):
            if not node.users and node.op not in ("placeholder", "output"):
                self.graph.erase_node(node)
        for node in self.graph.nodes:
            if "layer" in node.meta:
                node.name = self.unique(node.meta["layer"])
        return fx.GraphModule(self.members, self.graph, "Network").eval()

    def unique(self, name: str) -> str:
        """`name`, numbered if need be."""
        found, number = name, 0
        while found in self._taken:
            number += 1
            found = f"{name}_{number}"
        self._taken.add(found)
        return found

    @property
    def attrs(self) -> Any:
        """The operator's attributes."""
        return self.call.attrs

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the line's result."""
        return shape_of(self.call)

    @property
    def dtype(self) -> torch.dtype:
        """The element type of the line's result."""
        return getattr(torch, dtype_of(self.call))

    def refusal(self, why: str) -> UnsupportedError:
        """The error for this line; `why` completes "Cannot export the operator ..."."""
        layer = f" of layer {name!r}" if (name := layer_name(self.call)) else ""
        return UnsupportedError(
            f"Cannot export the operator {op_name(self.call)}{layer} {why}. Export the part "
            "before it with d2py.extract, or add a row to d2py.export.OPERATORS."
        )

    def require(self, condition: object, why: str) -> None:
        """Refuses the line unless `condition` holds."""
        if not condition:
            raise self.refusal(why)

    def value(self, expr: relax.Expr) -> Any:
        """A proxy for a tensor, a list for a tuple, and plain numbers for the rest."""
        if isinstance(expr, relax.Tuple):
            return [self.value(field) for field in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            return self.value(expr.tuple_value)[expr.index]
        if isinstance(expr, relax.ShapeExpr):
            return ints(expr.values)
        if is_constant(expr):
            return self.member(array_of(expr), "constant")
        return self.values[expr] if isinstance(expr, relax.Var) else expr.value

    def operand(self, index: int) -> Any:
        """An operand of arithmetic, where a scalar can be written out in the source."""
        expr = self.call.args[index]
        if is_constant(expr) and expr.ty.ndim == 0 and dtype_of(expr).startswith("float"):
            return float(str(array_of(expr)))  # the shortest digits that give the same float32
        return self.value(expr)

    def weight(self, index: int, role: str = "weight") -> Any:
        """An operand that training should change, if it is a constant."""
        expr = self.call.args[index]
        if not is_constant(expr):
            return self.value(expr)
        return self.member(array_of(expr), role, trained=True)

    def take_bias(self) -> np.ndarray | None:
        """The bias that follows this convolution or dense layer, which must now add it itself."""
        biased, bias = bias_after(self.flow, self.var)
        self.var = biased
        return bias

    def member(self, array: np.ndarray, role: str, trained: bool = False) -> fx.Proxy:
        """A new buffer or parameter that holds a copy of `array`."""
        name, tensor = self.unique(f"{self.layer}_{role}"), torch.tensor(array)
        self.members[name] = nn.Parameter(tensor, tensor.is_floating_point()) if trained else tensor
        return self.proxy(self.graph.get_attr(name))

    def submodule(self, module: nn.Module, x: Any, **parameters: np.ndarray | None) -> fx.Proxy:
        """The result of a new child module, made on the "meta" device, with these parameters."""
        for role, array in parameters.items():
            setattr(module, role, None if array is None else nn.Parameter(torch.tensor(array)))
        name = self.unique(self.layer)
        self.members[name] = module
        return self.proxy(self.graph.create_node("call_module", name, (x.node,), {}, name))


def identifier(name: str) -> str:
    """A Python name that recalls `name`: "/blocks/blocks.0/Conv" becomes "blocks_0_conv"."""
    scopes = name.lower().split("/")
    kept = (outer for outer, inner in pairwise([*scopes, ""]) if not inner.startswith(f"{outer}."))
    words = "_".join(re.findall("[a-z0-9]+", "/".join(kept)))
    return words if words[:1].isalpha() else f"x{words}"
