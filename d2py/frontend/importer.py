"""One walk over an ONNX graph. A node whose inputs are known is computed, any other converted.

Shapes are static, so `Shape` is known, and all the arithmetic behind it folds away on the spot.
"""

import math
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np
import onnx
import tvm
from onnx import helper, numpy_helper
from onnx.inliner import inline_selected_functions
from onnx.reference import ReferenceEvaluator
from tvm import relax

from d2py.errors import Error, InputError, UnsupportedError
from d2py.frontend.converters import ADVICE, CONVERTERS, EXPANDED, FOLDED, OWN_SHAPE
from d2py.frontend.node import DTYPES, Converter, Node, Value, as_tensor, computed_as
from d2py.frontend.reference import summary
from d2py.frontend.resizing import REMEDY, Shape, check_reshapes, exported_shapes
from d2py.frontend.sources import opset_of
from d2py.frontend.tidy import ONNX_DOMAINS, reads
from d2py.graph.ir import MAX_ELEMENTS, dtype_of, shape_of
from d2py.graph.names import named, with_names
from d2py.graph.rewrite import Block


def import_graph(model: onnx.ModelProto, converters: Mapping[str, Converter]) -> tvm.IRModule:
    """The module for a model that `read_onnx` has tidied."""
    graph = model.graph
    importer = _Importer(model, converters)
    params = [importer.add_input(value) for value in graph.input]
    if exported_shapes(graph):
        _add_resized(importer, model)
    else:
        importer.add_graph(graph)
    results = [importer.output(value.name) for value in graph.output]

    result = results[0] if len(results) == 1 else relax.Tuple(results)
    output = relax.Var("output", importer.builder.normalize(result).ty)
    lines = [
        relax.VarBinding(var, named(value, *names) if isinstance(value, relax.Call) else value)
        for var, (value, names) in importer.lines.items()
    ]
    block = relax.DataflowBlock([*lines, relax.VarBinding(output, result)])
    body = importer.builder.normalize(relax.SeqExpr([block], output))
    mod = importer.builder.get()  # with the kernels, if a converter of the user's made any
    mod["main"] = relax.Function(params, body).with_attr("global_symbol", "main")
    mod = relax.transform.DeadCodeElimination()(mod)
    return with_names(mod, [value.name for value in graph.input], [v.name for v in graph.output])


def _add_resized(importer: "_Importer", model: onnx.ModelProto) -> None:
    """Imports a graph whose inputs had other shapes in the file, unless it depends on those."""
    graph, original = model.graph, _Importer(model, importer.own)
    exported = exported_shapes(graph)
    for value in graph.input:
        original.add_input(value, exported.get(value.name))
    with suppress(UnsupportedError):  # a file need not work at the shapes that it declares
        original.add_graph(graph)
        importer.advice = f"The file was exported for {exported}. {REMEDY}"
    importer.add_graph(graph)
    check_reshapes(graph, original.shapes(), importer.shapes())


class _Importer:
    def __init__(self, model: onnx.ModelProto, converters: Mapping[str, Converter]) -> None:
        self.own, self.opset = converters, opset_of(model)
        self.advice = (
            "Check `shapes`, export the model without this node, or pass a converter for it in "
            "`converters`."
        )
        self.builder = relax.BlockBuilder()
        self.values: ChainMap[str, Value] = ChainMap()
        self.types: ChainMap[str, onnx.TypeProto] = ChainMap()
        self.lines: dict[relax.Var, tuple[relax.Expr, list[str]]] = {}  # with their layers' names

    def shapes(self) -> dict[str, Shape]:
        """The shape of each tensor so far."""
        return {name: _shape(declared) or () for name, declared in self.types.items()}

    def add_input(self, value: onnx.ValueInfoProto, shape: Shape | None = None) -> relax.Var:
        dtype, shape = self._interface_dtype(value.name, value.type), shape or _shape(value.type)
        name = re.sub(r"\W|^(?=\d)", "_", value.name, flags=re.ASCII)
        param = relax.Var(name, relax.TensorType(shape, dtype.name))
        self._define(value.name, self._cast(param, computed_as(dtype)), dtype)
        return param

    def output(self, name: str) -> relax.Expr:
        if not isinstance(self.values.get(name), np.ndarray | relax.Expr):
            raise UnsupportedError(f"The output {name!r} is not a tensor that the model computes.")
        dtype = self._interface_dtype(name, self.types[name])
        return self._cast(as_tensor(self.values[name]), dtype.name)

    def _interface_dtype(self, name: str, declared: onnx.TypeProto) -> np.dtype:
        dtype = _dtype(declared)
        if dtype.name not in {*DTYPES, "float16"}:
            raise UnsupportedError(f"{name!r} has the type {dtype.name}. Export it as float32.")
        return dtype

    def _cast(self, tensor: relax.Expr, dtype: str) -> relax.Expr:
        """Converts between the type of an input or output and the one that is computed in."""
        with self._layer():
            if 0 in shape_of(tensor):  # TVM cannot store an empty constant
                return self.builder.emit(relax.op.zeros(shape_of(tensor), dtype))
            if dtype_of(tensor) == dtype:
                return tensor
            return self.builder.emit(relax.op.astype(tensor, dtype))

    def add_graph(self, graph: onnx.GraphProto, layer: str | None = None) -> None:
        """Imports the nodes of the model, or those of a branch as parts of one `layer`."""
        for tensor in graph.initializer:
            try:
                array = numpy_helper.to_array(tensor)
            except (ValueError, TypeError) as error:
                message = f"The weights {tensor.name!r} are damaged ({error}). Export them again."
                raise InputError(message) from None
            self._define(tensor.name, array, array.dtype)
        needed = {name for node in graph.node for name in reads(node)}
        needed.update(value.name for value in graph.output)
        for proto in graph.node:
            try:
                self._add_node(proto, layer or proto.name, needed)
            except Exception as error:
                # Whatever ONNX's checks or TVM's raise, the caller needs to know the node.
                where = f"{proto.name!r} ({proto.op_type}, opset {self.opset})"
                message = f"Cannot import the node {where}: {summary(error)}. {self.advice}"
                raise UnsupportedError(message) from (None if isinstance(error, Error) else error)

    def _add_node(self, proto: onnx.NodeProto, layer: str, needed: set[str]) -> None:
        if missing := [name for name in proto.input if name and name not in self.values]:
            raise UnsupportedError(f"nothing computes its input {missing[0]!r}")
        inputs = [self.values[name] if name else None for name in proto.input]
        node = Node(proto, self.opset, inputs, self.builder)
        op = proto.op_type if proto.domain in ONNX_DOMAINS else f"{proto.domain}.{proto.op_type}"
        own = self.own.get(op) or self.own.get(proto.op_type)
        if op == "If":
            taken = "then_branch" if np.all(node.setting("condition", 0)) else "else_branch"
            return self._add_inner(node.attribute(taken), proto, layer)
        if op in EXPANDED and not own:
            # A mask may hide a whole row, and TVM's maximum of infinities is finite.
            if op == "Attention" and any(isinstance(value, relax.Expr) for value in inputs[3:]):
                node.refuse("a mask or a cache that depends on the input is not supported")
            return self._add_inner(self._definition(proto), proto, layer)
        known = all(value is None or isinstance(value, np.ndarray) for value in inputs)
        folds = known and op in FOLDED and not own
        converter = own or CONVERTERS.get(op)
        if not (folds or converter):
            case = " on values that depend on the input" if op in FOLDED else ""
            advice = f": {ADVICE[op]}" if op in ADVICE else ""
            node.refuse(f"{op} is not supported{case}{advice}")
        types = self._infer(node) if onnx.defs.has(op, self.opset) else {}
        shapes = [_shape(types[name]) if name in types else None for name in proto.output]
        if op in OWN_SHAPE:
            shapes = [None] * len(shapes)
        if any(shape and math.prod(shape) > MAX_ELEMENTS for shape in shapes):
            node.refuse(f"its result has more than {MAX_ELEMENTS:,} elements")

        if all(shape and 0 in shape for shape in shapes):
            results: list[Value] = [np.zeros(shape or (), node.output_dtype) for shape in shapes]
        elif folds or not converter:
            results = self._fold(node)
        else:
            with self._layer(layer):
                results = self._convert(node, converter)

        for index, name in enumerate(proto.output):
            if name not in needed:
                continue
            if index >= len(results):
                node.refuse(f"its output {name!r} is not supported")
            self._define_result(name, results[index], types.get(name), shapes[index])
        # A layer that changes nothing, such as a dropout, lends its name to the one before it.
        if isinstance(results[0], relax.Var) and results[0] in self.lines:
            self.lines[results[0]][1].append(layer)

    def _add_inner(self, graph: onnx.GraphProto, proto: onnx.NodeProto, layer: str) -> None:
        """Imports a graph in a node's place. Its tensors' names stay its own."""
        values, types = self.values, self.types
        self.values, self.types = values.new_child(), types.new_child()
        self.add_graph(graph, layer)
        for name, inner in zip(filter(None, proto.output), graph.output, strict=True):
            values[name], types[name] = self.values[inner.name], self.types[inner.name]
        self.values, self.types = values, types

    def _definition(self, proto: onnx.NodeProto) -> onnx.GraphProto:
        """The graph of simpler operators that the specification gives for this node."""
        names = dict.fromkeys(filter(None, proto.input))
        inputs = [helper.make_value_info(name, self.types[name]) for name in names]
        outputs = [onnx.ValueInfoProto(name=name) for name in proto.output if name]
        graph = helper.make_graph([proto], proto.name, inputs, outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)])
        selected = [("", proto.op_type)]
        graph = inline_selected_functions(model, selected, inline_schema_functions=True).graph
        if any(inner.op_type == proto.op_type for inner in graph.node):
            raise UnsupportedError("ONNX has no definition of it with these attributes")
        return graph

    def _infer(self, node: Node) -> dict[str, onnx.TypeProto]:
        """Has ONNX check the node against its specification and predict the outputs' types."""
        proto = node.proto
        proto.domain = ""
        node.schema = onnx.defs.get_schema(proto.op_type, self.opset)
        settings = {
            name: numpy_helper.from_array(value, name)
            for name, value in zip(proto.input, node.inputs, strict=True)
            if isinstance(value, np.ndarray) and value.ndim <= 1
        }
        known = {name: self.types[name] if name else onnx.TypeProto() for name in proto.input}
        opsets = [helper.make_opsetid("", self.opset)]
        types = onnx.shape_inference.infer_node_outputs(
            node.schema, proto, known, settings, opset_imports=opsets
        )
        if (first := types.get(proto.output[0])) and first.tensor_type.elem_type:
            node.output_dtype, node.output_shape = _dtype(first), _shape(first)
        return types

    def _fold(self, node: Node) -> list[Value]:
        """The node's results by ONNX's reference implementation."""
        feeds = {n: value for n, value in zip(node.proto.input, node.inputs, strict=True) if n}
        # In a graph, because for a bare node the evaluator takes the newest opset.
        outputs = [onnx.ValueInfoProto(name=name) for name in node.proto.output]
        graph = helper.make_graph([node.proto], "fold", [], outputs)
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": self.opset}).run(None, feeds)
        return [np.asarray(result) for result in results]

    def _convert(self, node: Node, converter: Converter) -> list[Value]:
        result = converter(node)
        node.check_all_read()
        if isinstance(result, relax.Expr):
            result = node.emit(result)
            if isinstance(result, relax.Tuple):
                result = tuple(result.fields)
            elif isinstance(result.ty, relax.TupleType):
                result = tuple(result[index] for index in range(len(result.ty.fields)))
        results = list(result) if isinstance(result, tuple) else [result]
        # Backwards, because a layer's last call stands for the layer.
        return [node.emit(r) if isinstance(r, relax.Expr) else r for r in results[::-1]][::-1]

    @contextmanager
    def _layer(self, *names: str) -> Iterator[None]:
        """Collects what is emitted, by whichever converter, as the lines of one layer."""
        with Block(self.builder) as block:
            yield
        for binding in block.lines.bindings:
            self.lines[binding.var] = (binding.value, list(names))

    def _define_result(
        self, name: str, value: Value, expected: onnx.TypeProto | None, shape: tuple | None
    ) -> None:
        """Records a result, unless its type is not the one that ONNX predicts."""
        if isinstance(value, list):
            self.values[name], self.types[name] = value, expected or onnx.TypeProto()
            return
        known = isinstance(value, np.ndarray)
        actual = value.shape if known else shape_of(value)
        dtype = value.dtype if known else np.dtype(dtype_of(value))
        wanted = _dtype(expected) if expected and expected.tensor_type.elem_type else dtype
        if shape not in (None, actual) or not (known or computed_as(wanted) == dtype.name):
            raise UnsupportedError(f"it gives {dtype}{actual} where ONNX has {wanted}{shape}")
        self._define(name, value.astype(wanted, copy=False) if known else value, wanted)

    def _define(self, name: str, value: Value, dtype: np.dtype) -> None:
        shape = value.shape if isinstance(value, np.ndarray) else shape_of(value)
        self.values[name] = np.zeros(shape, dtype) if 0 in shape else value
        element = helper.np_dtype_to_tensor_dtype(dtype)
        self.types[name] = helper.make_tensor_type_proto(element, shape)


def _dtype(declared: onnx.TypeProto) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type)


def _shape(declared: onnx.TypeProto) -> tuple[int, ...] | None:
    """The shape of a tensor type, or None unless it is fully known."""
    tensor = declared.tensor_type
    if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim):
        return tuple(dim.dim_value for dim in tensor.shape.dim)
    return None
