"""Which operator is imported how. One that is in none of these tables is refused."""

from collections.abc import Callable
from typing import Any

from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from d2py.frontend.node import Converter, Node


def _names(text: str) -> set[str]:
    return set(text.split())


# TVM's converter for each of these is right, and yields operators that passes can read.
STOCK = _names("""
    Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh BitwiseAnd BitwiseNot
    BitwiseOr BitwiseXor Ceil Cos Cosh DepthToSpace Div Elu Erf Exp Floor Gelu GlobalAveragePool
    GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample HardSigmoid HardSwish Hardmax
    IsNaN LeakyRelu Less LessOrEqual Log LogSoftmax MatMul MatMulInteger Mish Mul Neg Not Or PRelu
    Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Sub Tan
    Tanh ThresholdedRelu Transpose Trilu Where Xor
""")

# Computed by ONNX's reference implementation when all their inputs are known at import.
FOLDED = _names("""
    Abs Add And Cast CastLike Ceil Clip Concat Constant ConstantOfShape Cos CumSum Div Equal Exp
    Expand EyeLike Floor Gather GatherElements GatherND Greater GreaterOrEqual Less LessOrEqual
    Log Max Min Mod Mul Neg NonZero Not OneHot Or Pow QuantizeLinear Range Reciprocal ReduceL1
    ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMin ReduceProd ReduceSum ReduceSumSquare
    Round ScatterND Sign Sin Sqrt Sub Tile Transpose Trilu Where Xor
""")

# Imported as the simpler operators by which ONNX's specification defines them.
EXPANDED = _names("""
    Attention Celu CenterCropPad DynamicQuantizeLinear MeanVarianceNormalization RMSNormalization
    Swish
""")

# What to do about the operators that users meet most often among those refused.
_QDQ = "quantize in the QDQ format instead"
_DATA_DEPENDENT = "the shape of its result depends on the data; do that step after the model"
ADVICE = {
    **dict.fromkeys(("ConvInteger", "QLinearConv", "QLinearMatMul"), _QDQ),
    **dict.fromkeys(("Compress", "NonMaxSuppression", "NonZero", "Unique"), _DATA_DEPENDENT),
    "Loop": "export by tracing, which unrolls loops",
}

# Here ONNX's shape inference differs from the runtimes in corners, so it cannot check the result.
OWN_SHAPE = {"AveragePool", "ConvTranspose", "LpPool", "MaxPool", "Resize", "Slice", "Upsample"}


class _Attributes(dict):
    """A node's attributes in the form that TVM's converters take, which notes those they read."""

    def __init__(self, node: Node) -> None:
        super().__init__(onnx_frontend.ONNXGraphImporter({}, {})._parse_attr(node.proto.attribute))
        self.node = node

    def __getitem__(self, name: str) -> Any:
        self.node.ignore(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def stock(node: Node) -> relax.Expr:
    """Converts a node with TVM's own converter. Taught in :doc:`/doc/frontends/wrong-import`."""
    convert = onnx_frontend._get_convert_map()[node.proto.op_type].get_converter(node.opset)
    inputs = onnx_frontend.onnx_input(node.tensors())
    return convert(node.builder, inputs, _Attributes(node), [{}, {}])


CONVERTERS: dict[str, Converter] = dict.fromkeys(STOCK, stock)


def converts(*operators: str) -> Callable[[Converter], Converter]:
    """Registers a converter of our own for these ONNX operators."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register
