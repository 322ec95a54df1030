"""Step one: which layers run in int8, and which tensors are stored in 8 bits."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from numbers import Integral
from typing import Any

import tvm
from tvm import relax

from d2py.errors import InputError
from d2py.graph import optimize
from d2py.graph.checks import check_module
from d2py.graph.ir import Dataflow, dtype_of, is_constant, op_name, operands, shape_of
from d2py.graph.names import input_names, layer_name, layer_names
from d2py.graph.patterns import ACTIVATIONS, CONVOLUTIONS, bias_after, channel_axis
from d2py.graph.regions import inline_regions
from d2py.graph.scales import ARITHMETIC
from d2py.quant import masks
from d2py.quant.options import Options

ELEMENTWISE = ACTIVATIONS | {*ARITHMETIC, "maximum", "minimum", "nn.softplus", "exp", "erf"}
# These copy values and compute none, so they can work on the integers.
MOVES = frozenset(
    {"concat", "split", "strided_slice", "reshape", "permute_dims", "nn.max_pool2d"}
    | {"image.resize2d"}
)
RANKINGS = frozenset({"topk", "argmax", "argmin", "sort", "argsort"})
# Each int8 layer has its own copy of its weights. More copies than this, as for the steps of an
# LSTM, would outweigh the one in float.
MOST_COPIES = 4


def moves(call: relax.Expr) -> bool:
    """Whether each value of the result is a copy of one of the operands' values."""
    op = op_name(call)
    return op in MOVES and (op != "image.resize2d" or call.attrs.method == "nearest_neighbor")


def upstream(
    ends: Iterable[relax.Var], reads: Callable[[relax.Var], list[relax.Var]]
) -> set[relax.Var]:
    """All that `ends` are computed from, where `reads` gives a variable's operands."""
    found: set[relax.Var] = set()
    todo = list(ends)
    while todo:
        new = set(reads(todo.pop())) - found
        found |= new
        todo += new
    return found


class Plan:
    """What to quantize in `mod`, as variables of its `main`. `annotate` makes one.

    Taught in :doc:`/doc/quantization/writing-the-pass`.

    Attributes:
        layers: Each convolution and matmul, with the reason why it stays in float, or "".
        rounded: The tensors that are rounded to 8 bits, each once, for all their readers.
        moved: The tensors that are copies of 8-bit values, with the tensors that they copy from.
        seven_bit: The layers that give up a bit of their input, to run on a faster kernel.
        narrowed: The rounded tensors that those layers read.
        results: For each layer, where the elementwise operators that follow it end.
        heads: The results of the last layers, where the model's noise is judged.
        outputs: The float outputs. For one that follows a ranking, what was ranked stands in.
    """

    def __init__(
        self,
        mod: tvm.IRModule,
        options: Options,
        keep: Mapping[relax.Var, str] | None = None,
        seven_bit: Collection[relax.Var] = (),
    ) -> None:
        """`keep` holds further layers and tensors to leave in float, with a reason for each."""
        self.mod, self.options = mod, options
        self.flow = flow = Dataflow(mod["main"])
        self.keep = {**dict.fromkeys(masks.masked_tensors(flow), masks.REASON), **(keep or {})}
        self.order = [*mod["main"].params, *flow.values]
        layers = [v for v in flow.values if self.op(v) in CONVOLUTIONS or self.op(v) == "matmul"]
        self.layers = dict.fromkeys(layers, "")
        self._readers = Counter(flow.value(layer).args[1] for layer in layers)
        decoding = {layer for layer in layers if self._decodes(layer)}
        skipped = self._skipped()
        self.layers = {layer: self._reason(layer, skipped, decoding) for layer in layers}

        anchors = self._anchors()
        self.results = {anchor: var for var, anchor in anchors.items() if anchor in self.layers}
        inner = upstream(self.layers.keys() - decoding, self.data)
        self.heads = [self.results[v] for v in layers if v not in inner and v not in decoding]
        self.outputs = self._outputs()

        wanted = [data for layer in self.int8_layers for data in self.data(layer)]
        wanted += self._shared(anchors)
        roots = {root for var in wanted for root in self.roots(var)} - self.keep.keys()
        self.rounded = [var for var in self.order if var in roots]
        self.seven_bit = [layer for layer in self.int8_layers if layer in seven_bit]
        self.narrowed = self.read_by(self.seven_bit)
        self.moved: dict[relax.Var, list[relax.Var]] = {}
        for var in flow.values:
            sources = self.sources(var)
            if sources and all(source in roots or source in self.moved for source in sources):
                self.moved[var] = sources

    @property
    def int8_layers(self) -> list[relax.Var]:
        """The layers that run on integers."""
        return [layer for layer, reason in self.layers.items() if not reason]

    def op(self, var: relax.Var) -> str:
        """The operator that computes `var`."""
        return op_name(self.flow.value(var))

    def name(self, var: relax.Var) -> str:
        """The source's name for the input or the layer behind `var`."""
        inputs = dict(zip(self.mod["main"].params, input_names(self.mod)))
        return inputs.get(var) or layer_name(self.flow.value(var)) or str(var.name)

    def data(self, var: relax.Var) -> list[relax.Var]:
        """The operands of a line that are not constant."""
        value = self.flow.values.get(var)
        return [] if value is None else [x for x in operands(value) if not is_constant(x)]

    def read_by(self, layers: Iterable[relax.Var]) -> set[relax.Var]:
        """The tensors whose integers these layers take as their input."""
        return {root for layer in layers for root in self.roots(self.data(layer)[0])}

    def axis(self, var: relax.Var) -> int:
        """A tensor's channel axis: the last where a matmul sums over that, and otherwise 1."""
        dense = any(self.op(user) == "matmul" for user in self.flow.users[var])
        return var.ty.ndim - 1 if dense or var.ty.ndim < 2 else 1

    def sources(self, var: relax.Var) -> list[relax.Var]:
        """The tensors whose integers `var` can copy, scales and all; none if it needs its own."""
        value = self.flow.value(var)
        call = (
            self.flow.value(value.tuple_value) if isinstance(value, relax.TupleGetItem) else value
        )
        if not moves(call) or isinstance(var.ty, relax.TupleType):
            return []
        op, sources = op_name(call), operands(call)
        if self.options.accelerator:
            return [] if op == "concat" else sources
        if any(is_constant(x) or self.axis(x) != 1 for x in (var, *sources)):
            return []
        keeps_channels = {
            "concat": lambda: call.attrs.axis % var.ty.ndim == 1,
            "reshape": lambda: shape_of(var)[:2] == shape_of(sources[0])[:2],
            "permute_dims": lambda: False,
        }
        return sources if keeps_channels.get(op, lambda: True)() else []

    def roots(self, var: relax.Var) -> set[relax.Var]:
        """The tensors that have to be rounded for `var` to be in 8 bits."""
        copies = upstream([var], self.sources) | {var}
        return {copy for copy in copies if not self.sources(copy)}

    def equalizes(self, var: relax.Var) -> bool:
        """Whether all readers of a rounded tensor can cope with a scale for each channel."""
        users = self.flow.users[var]
        ops = {self.op(user) for user in users}
        if any(len(self.data(user)) > 1 for user in users if user in self.int8_layers):
            return False
        rescales = ELEMENTWISE | {"nn.conv2d", "matmul", "mean"}
        if self.options.accelerator and not (ops <= rescales and self.op(var)):
            return False
        return self.options.equalize and (self.axis(var) == 1 or "nn.conv2d" not in ops)

    def _reason(self, layer: relax.Var, skipped: set[relax.Var], decoding: set[relax.Var]) -> str:
        call, options = self.flow.value(layer), self.options
        op, weighted = op_name(call), is_constant(call.args[1])
        if layer in skipped:
            return "listed in skip_conv_layers"
        if op == "matmul" and weighted and options.skip_dense_layer:
            return "skip_dense_layer is set"
        if op == "matmul" and weighted and self._readers[call.args[1]] > MOST_COPIES:
            return "shares its weights with other steps"
        if op == "matmul" and len(self.data(layer)) == 2 and dtype_of(call) == "float32":
            return "" if options.accelerator else "multiplies two activations"
        if op not in ("nn.conv2d", "matmul") or not weighted or channel_axis(call) is None:
            return f"this form of {op} has no int8 kernel"
        if dtype_of(call) != "float32":
            return f"computes in {dtype_of(call)}"
        if layer in decoding and options.protects:
            return "decodes boxes from a softmax"
        causes = {layer, *self.roots(call.args[0])}
        return next((reason for var, reason in self.keep.items() if var in causes), "")

    def _decodes(self, layer: relax.Var) -> bool:
        """Whether a layer weighs probabilities, as YOLO's last does to find a box's edges."""
        *others, var = self.data(layer)
        while moves(self.flow.value(var)):
            var = self.data(var)[0]
        return not others and self.op(var) == "nn.softmax"

    def _outputs(self) -> list[relax.Var]:
        """The least noise reorders a ranking's near ties, so nothing after one can be compared."""
        computed, found = set(self.layers), list(self.flow.outputs)
        ranked: set[relax.Var] = set()
        for var in self.flow.values:
            data = self.data(var)
            if not ranked.isdisjoint(data):
                ranked.add(var)
            elif not computed.isdisjoint(data):
                computed.add(var)
                if self.op(var) in RANKINGS:
                    ranked.add(var)
                    found += data
        return [
            var
            for var in dict.fromkeys(found)
            if var in computed and var not in ranked and dtype_of(var) == "float32" and var.ty.ndim
        ]

    def _skipped(self) -> set[relax.Var]:
        convolutions = [layer for layer in self.layers if self.op(layer) != "matmul"]
        by_name = {
            name: layer
            for layer in self.layers
            for var in (layer, bias_after(self.flow, layer)[0])
            for name in layer_names(self.flow.value(var))
        }
        skipped = set()
        for key in self.options.skip_conv_layers:
            if isinstance(key, Integral) and -len(convolutions) <= int(key) < len(convolutions):
                skipped.add(convolutions[key])
            elif isinstance(key, str) and key in by_name:
                skipped.add(by_name[key])
            else:
                raise InputError(
                    f"skip_conv_layers holds {key!r}, which is neither the index of one of the "
                    f"{len(convolutions)} convolutions nor the name of a convolution or dense "
                    f"layer. The nearest names are {get_close_matches(str(key), by_name, 3, 0)}."
                )
        return skipped

    def _anchors(self) -> dict[relax.Var, relax.Var]:
        """For each line, the first line of the kernel that will compute it."""
        position = {var: index for index, var in enumerate(self.order)}
        anchors: dict[relax.Var, relax.Var] = {}
        for var in self.order:
            anchors[var] = var
            if self.op(var) in ELEMENTWISE:
                latest = max((anchors[x] for x in self.data(var)), key=position.__getitem__)
                anchors[var] = latest if shape_of(latest) == shape_of(var) else var
        return anchors

    def _shared(self, anchors: dict[relax.Var, relax.Var]) -> list[relax.Var]:
        """Tensors that would cross from kernel to kernel in float, as a shortcut's result would."""
        shared, int8 = [], set(self.int8_layers)
        after_int8: set[relax.Var] = set()
        for var in self.order:
            if var in int8 or not after_int8.isdisjoint(self.data(var)):
                after_int8.add(var)
        for var in upstream(int8, self.data) - self.layers.keys():
            for x in self.data(var):
                if anchors[x] == anchors[var] or isinstance(x.ty, relax.TupleType):
                    continue
                if self.options.accelerator:
                    worthwhile = x in after_int8 and dtype_of(x) == "float32"
                elif self.op(var) in ELEMENTWISE:
                    worthwhile = anchors[x] in int8 and shape_of(x) == shape_of(var)
                else:
                    spatial = self.op(var) in ("split", "nn.avg_pool2d", "image.resize2d")
                    worthwhile = anchors[x] in int8 and (spatial or bool(self.sources(var)))
                shared += [x] * worthwhile
        return shared


def annotate(mod: tvm.IRModule, **options: Any) -> Plan:
    """Optimizes `mod`, and decides from its graph alone what to quantize.

    The options are those of `quantize`. Taught in :doc:`/doc/quantization/writing-the-pass`.
    """
    parsed = Options.parse(options)
    check_module(mod)
    mod = optimize(inline_regions(mod))
    if any(op_name(value) == "dequantize" for value in Dataflow(mod["main"]).values.values()):
        raise InputError("The module is quantized already. d2py.build runs it as it is.")
    return Plan(mod, parsed)
