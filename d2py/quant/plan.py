"""Step one: which layers run in int8, and which tensors are stored in 8 bits."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from numbers import Integral
from typing import Any

import numpy as np
import tvm
from tvm import relax

from d2py.errors import InputError
from d2py.graph import optimize
from d2py.graph.checks import check_module
from d2py.graph.ir import Dataflow, dtype_of, is_constant, op_name, operands, reachable, shape_of
from d2py.graph.names import input_names, layer_name, layer_names
from d2py.graph.operators import CONVOLUTIONS, Kind, only_copies, row_of
from d2py.graph.patterns import bias_after, channel_axis, decodes, is_transposed
from d2py.graph.regions import inline_regions
from d2py.graph.sampling import split_sizes
from d2py.quant import masks
from d2py.quant.attention import IntegerAttention, integer_attentions
from d2py.quant.options import Options

# Each int8 layer has its own copy of its weights. More copies than this, as for the steps of an
# LSTM, would outweigh the one in float.
MOST_COPIES = 4
LAYERS = ("nn.conv2d", "nn.conv2d_transpose", "matmul")  # these have integer kernels
RESCALING = (*LAYERS, "mean")  # these can take over a scale for each channel


class Plan:
    """What to quantize in `mod`, as variables of its `main`. `annotate` makes one.

    Taught in :doc:`/doc/quantization/writing-the-pass`.

    Attributes:
        layers: Each convolution and matmul, with what the report says of why it stays in float.
        int8_layers: Those of them that run on integers. The report has nothing to say of these.
        attentions: Where both products of an attention run on integers too.
        projections: The dense layers' results that those read.
        rounded: The tensors that are rounded to 8 bits, each once, for all their readers.
        moved: The tensors that are copies of 8-bit values, with the tensors that they copy from.
        seven_bit: The layers that give up a bit of their input, to run on a faster kernel.
        narrowed: The rounded tensors that those layers read.
        upsampled: The rounded tensors that transposed convolutions read.
        results: For each layer, where the elementwise operators that follow it end.
        heads: The results of the last layers, where the model's noise is judged.
        pinned: The rankings that layers follow. In a comparison, they rank the float values.
        outputs: The float outputs, and what is ranked. Any other ranking hides what follows it.
    """

    def __init__(
        self,
        mod: tvm.IRModule,
        options: Options,
        keep: Mapping[relax.Var, str] | None = None,
        seven_bit: Collection[relax.Var] = (),
    ) -> None:
        """`keep` holds further layers and tensors to leave in float, with a reason for each."""
        self.mod, self.options, self.policy = mod, options, options.policy
        self.flow = flow = Dataflow(mod["main"])
        self.data = flow.data
        self.keep = {**dict.fromkeys(masks.masked_tensors(flow), masks.REASON), **(keep or {})}
        self.order = [*mod["main"].params, *flow.values]
        layers = [v for v, x in flow.values.items() if row_of(x).kind == Kind.LAYER]
        self._readers = Counter(flow.value(layer).args[1] for layer in layers)
        self.projections: set[relax.Var] = set()  # known once the layers are chosen
        decoding = {layer for layer in layers if decodes(layer, flow)}
        skipped = self._skipped(layers)
        reasons = {layer: self._why_float(layer, skipped, decoding) for layer in layers}
        self.layers = {layer: reason or "" for layer, reason in reasons.items()}
        self.int8_layers = [layer for layer in layers if reasons[layer] is None]

        anchors = self._anchors()
        self.results = {anchor: var for var, anchor in anchors.items() if anchor in reasons}
        inner = reachable(set(layers) - decoding, self.data)
        self.heads = [self.results[v] for v in layers if v not in inner and v not in decoding]
        self.pinned, self.outputs = self._comparable()

        wanted = [data for layer in self.int8_layers for data in self.data(layer)]
        self.attentions = self._attentions()
        self.projections = {var for found in self.attentions for var in found.results}
        self.layers |= {layer: "" for found in self.attentions for layer in found.products}
        wanted += [*self.projections, *self._shared(anchors)]
        roots = {root for var in wanted for root in self.roots(var)} - self.keep.keys()
        self.rounded = [var for var in self.order if var in roots]
        self.seven_bit = [layer for layer in self.int8_layers if layer in seven_bit]
        self.narrowed = self.read_by(self.seven_bit)
        self.upsampled = self.read_by(v for v in self.int8_layers if is_transposed(flow.value(v)))
        self.moved: dict[relax.Var, list[relax.Var]] = {}
        for var in flow.values:
            sources = self.sources(var)
            if sources and all(source in roots or source in self.moved for source in sources):
                self.moved[var] = sources

    @property
    def narrowable(self) -> list[relax.Var]:
        """The int8 layers for which the back end has a faster kernel on fewer bits."""
        narrowing = self.policy.narrowing
        return [v for v in self.int8_layers if narrowing and narrowing.suits(self.flow.value(v))]

    def op(self, var: relax.Var) -> str:
        """The operator that computes `var`."""
        return op_name(self.flow.value(var))

    def name(self, var: relax.Var) -> str:
        """The source's name for the input or the layer behind `var`."""
        inputs = dict(zip(self.mod["main"].params, input_names(self.mod)))
        return inputs.get(var) or layer_name(self.flow.value(var)) or str(var.name)

    def read_by(self, layers: Iterable[relax.Var]) -> set[relax.Var]:
        """The tensors whose integers these layers take as their input."""
        return {root for layer in layers for root in self.roots(self.data(layer)[0])}

    def axis(self, var: relax.Var) -> int:
        """A tensor's channel axis: the last where a matmul sums over that, and otherwise 1."""
        dense = any(self.op(user) == "matmul" for user in self.flow.users[var])
        return var.ty.ndim - 1 if dense or var.ty.ndim < 2 or var in self.projections else 1

    def sources(self, var: relax.Var) -> list[relax.Var]:
        """The tensors whose integers `var` can copy, scales and all; none if it needs its own."""
        value = self.flow.value(var)
        is_part = isinstance(value, relax.TupleGetItem)
        call = self.flow.value(value.tuple_value) if is_part else value
        sources, is_concat = operands(call), op_name(call) == "concat"
        if not only_copies(call) or isinstance(var.ty, relax.TupleType):
            return []
        if any(map(is_constant, sources)):
            return []
        if not self.policy.channel_scales:
            return [] if is_concat else sources
        if any(self.axis(x) != 1 for x in (var, *sources)):
            return []
        if is_concat:
            return sources if call.attrs.axis % var.ty.ndim == 1 else []
        return sources if self.channels(var) is not None else []

    def channels(self, var: relax.Var) -> np.ndarray | slice | None:
        """Which of its sources' channels a copy has, or None if they are no longer on axis 1."""
        value = self.flow.value(var)
        if isinstance(value, relax.TupleGetItem):
            split = self.flow.value(value.tuple_value)
            if split.attrs.axis % var.ty.ndim == 1:
                start = sum(split_sizes(split)[: value.index])
                return slice(start, start + shape_of(var)[1])
        if follow := row_of(value).follow:
            destination = follow(value, 1)
            return destination[1] if destination and destination[0] == 1 else None
        return slice(None)

    def roots(self, var: relax.Var) -> set[relax.Var]:
        """The tensors that have to be rounded for `var` to be in 8 bits."""
        copies = reachable([var], self.sources) | {var}
        return {copy for copy in copies if not self.sources(copy)}

    def equalizes(self, var: relax.Var) -> bool:
        """Whether all readers of a rounded tensor can cope with a scale for each channel."""
        users = self.flow.users[var]
        ops = {self.op(user) for user in users}
        if any(len(self.data(user)) > 1 for user in users if user in self.int8_layers):
            return False
        # Without a scale for each channel, the producer's kernel and the readers' must rescale.
        is_computed = self.op(var) != ""
        rescale = all(self._fuses(user) or self.op(user) in RESCALING for user in users)
        if not self.policy.channel_scales and not (is_computed and rescale):
            return False
        return self.options.equalize and (self.axis(var) == 1 or ops.isdisjoint(CONVOLUTIONS))

    def _fuses(self, var: relax.Var) -> bool:
        """Whether a float line runs inside the kernel of one of its operands."""
        value = self.flow.value(var)
        return self.policy.fuses(value) and dtype_of(value) == "float32" and not only_copies(value)

    def _why_float(
        self, layer: relax.Var, skipped: set[relax.Var], decoding: set[relax.Var]
    ) -> str | None:
        call, options = self.flow.value(layer), self.options
        op, weighted = op_name(call), is_constant(call.args[1])
        if layer in skipped:
            return "listed in skip_conv_layers"
        if op == "matmul" and weighted and options.skip_dense_layer:
            return "skip_dense_layer is set"
        if op == "matmul" and weighted and self._readers[call.args[1]] > MOST_COPIES:
            return "shares its weights with other steps"
        if op == "matmul" and len(self.data(layer)) == 2 and dtype_of(call) == "float32":
            return "multiplies two activations" if self.policy.has_floats else None
        has_kernel = op in ("nn.conv2d", "matmul") or is_transposed(call)
        if not has_kernel or not weighted or channel_axis(call) is None:
            return f"this form of {op} has no int8 kernel"
        if is_transposed(call) and call.attrs.groups == shape_of(call)[1] > 1:
            return "all its channels would share one scale for their weights"
        if dtype_of(call) != "float32":
            return f"computes in {dtype_of(call)}"
        if layer in decoding and options.protects:
            return "decodes boxes from a softmax"
        causes = {layer, *self.roots(call.args[0])}
        return next((reason for var, reason in self.keep.items() if var in causes), None)

    def _attentions(self) -> list[IntegerAttention]:
        if not (self.policy.attention and self.options.calibrated and self.options.equalize):
            return []
        dense = [layer for layer in self.int8_layers if self.op(layer) == "matmul"]
        return integer_attentions(self.flow, {self.results[v] for v in dense} - self.keep.keys())

    def _comparable(self) -> tuple[list[relax.Var], list[relax.Var]]:
        """The least noise reorders a ranking's near ties, and with them all the rows after it."""
        computed = self._downstream(self.layers)
        choices = [v for v, x in self.flow.values.items() if row_of(x).kind == Kind.CHOICE]
        inner = reachable(self.layers, self.data) & computed
        pinned = [v for v in choices if v in inner and dtype_of(self.data(v)[0]) == "float32"]
        comparable = computed - self._downstream(computed.intersection(choices) - set(pinned))
        found = [*self.flow.outputs, *(x for choice in choices for x in self.data(choice))]
        return pinned, [
            var
            for var in dict.fromkeys(found)
            if var in comparable and dtype_of(var) == "float32" and var.ty.ndim
        ]

    def _downstream(self, starts: Collection[relax.Var]) -> set[relax.Var]:
        """These variables, and all that is computed from them."""
        return set(starts) | reachable(starts, lambda var: self.flow.users[var])

    def _skipped(self, layers: list[relax.Var]) -> set[relax.Var]:
        convolutions = [layer for layer in layers if self.op(layer) != "matmul"]
        by_name = {
            name: layer
            for layer in layers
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
            if self._fuses(var) and self.data(var):
                latest = max((anchors[x] for x in self.data(var)), key=position.__getitem__)
                anchors[var] = latest if shape_of(latest) == shape_of(var) else var
        return anchors

    def _shared(self, anchors: dict[relax.Var, relax.Var]) -> list[relax.Var]:
        """Tensors that would cross from kernel to kernel in float, as a shortcut's result would."""
        shared, int8 = [], set(self.int8_layers)
        after_int8 = self._downstream(int8)
        for var in reachable(int8, self.data) - set(self.layers):
            for x in self.data(var):
                if anchors[x] == anchors[var] or isinstance(x.ty, relax.TupleType):
                    continue
                if not self.policy.has_floats:
                    worthwhile = x in after_int8 and dtype_of(x) == "float32"
                elif "nn.layer_norm" in map(self.op, self.flow.users[x]):
                    worthwhile = False  # a transformer's shortcut: a few of its values are huge
                elif self._fuses(var):
                    worthwhile = anchors[x] in int8 and shape_of(x) == shape_of(var)
                else:
                    spatial = self.op(var) in ("split", "nn.avg_pool2d", "image.resize2d")
                    worthwhile = anchors[x] in int8 and (spatial or bool(self.sources(var)))
                if worthwhile:
                    shared.append(x)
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
