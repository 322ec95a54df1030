"""Translations to ONNX, for the operators that PyTorch's exporters lack or get wrong."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

OPSET = 20
aten = torch.ops.aten


@contextmanager
def for_tracer() -> Iterator[None]:
    """Replaces the tracer's faulty translations, for one export."""
    # Here, so that a PyTorch without the deprecated tracer still has the other exporter.
    from torch.onnx import symbolic_helper, symbolic_opset10

    def floor_divide(graph: Any, a: Any, b: Any) -> Any:  # the tracer's own rounds towards zero
        return symbolic_opset10.div(graph, a, b, "floor")

    def log_sigmoid(graph: Any, x: Any) -> Any:  # the tracer's own is infinite below -100
        return graph.op("Neg", graph.op("Softplus", graph.op("Neg", x)))

    def average_pool(rank: int) -> Callable[..., Any]:
        parsed = symbolic_helper.parse_args("v", "is", "is", "is", "i", "i", "v")
        return symbolic_helper.quantized_args(True)(parsed(_average_pool(rank)))

    mends = {
        "aten::avg_pool2d": average_pool(2),
        "aten::avg_pool3d": average_pool(3),
        "aten::floor_divide": floor_divide,
        "aten::floordiv": floor_divide,
        "aten::log_sigmoid": log_sigmoid,
    }
    for name, symbolic in mends.items():
        torch.onnx.register_custom_op_symbolic(name, symbolic, OPSET)
    try:
        yield
    finally:
        for name in mends:
            torch.onnx.unregister_custom_op_symbolic(name, OPSET)


def _average_pool(rank: int) -> Callable[..., Any]:
    """Both exporters drop `divisor_override`."""

    def symbolic(
        graph: Any,
        x: Any,
        kernel: list,
        strides: list,
        pads: list,
        ceil: int,
        whole: int,
        divisor: Any,
    ) -> Any:
        is_plain = divisor.node().mustBeNone()
        mean = graph.op(
            "AveragePool",
            x,
            kernel_shape_i=_each_axis(kernel, rank),
            strides_i=_each_axis(strides or kernel, rank),
            pads_i=_each_axis(pads, rank) * 2,
            ceil_mode_i=ceil,
            count_include_pad_i=whole if is_plain else 1,
        )
        if is_plain:
            return mean
        factor = math.prod(_each_axis(kernel, rank)) / divisor.node().t("value")
        return graph.op("Mul", mean, graph.op("Constant", value_t=factor))

    return symbolic


def _each_axis(sizes: list[int], rank: int) -> list[int]:
    return sizes * rank if len(sizes) == 1 else sizes


def for_capture() -> dict[Any, Callable[..., Any]]:
    """The table of translations for the exporter that goes through `torch.export`."""
    from onnxscript import opset20  # which takes a second to import
    from onnxscript.function_libs.torch_lib.ops import nn as stock

    op: Any = opset20  # its annotations leave out the plain numbers that it takes

    def copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
        """The exporter's own does not broadcast, as `x[:, 0] = value` does."""
        return op.Expand(op.CastLike(source, target), op.Shape(target))

    def average_pool(pool: Callable[..., Any], rank: int) -> Callable[..., Any]:
        def translation(
            x: Any,
            kernel_size: list[int],
            stride: Sequence[int] = (),
            padding: Sequence[int] = (0,),
            ceil_mode: bool = False,
            count_include_pad: bool = True,
            divisor_override: int | None = None,
        ) -> Any:
            window = kernel_size, stride, padding, ceil_mode
            if divisor_override is None:
                return pool(x, *window, count_include_pad)
            factor = math.prod(_each_axis(kernel_size, rank)) / divisor_override
            return op.Mul(pool(x, *window, True), op.CastLike(factor, x))

        return translation

    def log_sigmoid(x: Any) -> Any:
        return op.Neg(op.Softplus(op.Neg(x)))

    def gathered(x: Any, axis: int, windows: np.ndarray) -> Any:
        indices = op.Reshape(op.Constant(value_ints=windows.ravel().tolist()), [len(windows), -1])
        return op.Gather(x, indices, axis=axis)

    def adaptive_max_pool(x: Any, sizes: list[int]) -> tuple[Any, Any]:
        shape = x.shape
        for axis, count in enumerate(sizes, len(shape) - len(sizes)):
            x = op.ReduceMax(
                gathered(x, axis, _windows(shape[axis], count)), [axis + 1], keepdims=0
            )
        # The indices are zeros, and the check refuses a model that reads them.
        return x, op.ConstantOfShape(op.Shape(x))

    def adaptive_average_pool(x: Any, sizes: list[int]) -> Any:
        """The exporter's own writes one addition for each pixel of an uneven window."""
        shape = list(x.shape)
        kernel, left_over = np.divmod(shape[-len(sizes) :], sizes)
        if len(shape) == len(sizes) + 2 and not left_over.any():
            return op.AveragePool(x, kernel_shape=kernel.tolist(), strides=kernel.tolist())
        for axis, count in enumerate(sizes, len(shape) - len(sizes)):
            windows = _windows(shape[axis], count)
            is_new = np.diff(windows, prepend=-1) > 0
            shares = op.Constant(value_floats=(is_new / is_new.sum(1)[:, None]).ravel().tolist())
            shares = op.Reshape(shares, [*windows.shape] + [1] * (len(shape) - 1 - axis))
            weighted = op.Mul(gathered(x, axis, windows), op.CastLike(shares, x))
            x = op.ReduceSum(weighted, [axis + 1], keepdims=0)
        return x

    return {
        aten._adaptive_avg_pool2d.default: adaptive_average_pool,
        aten._adaptive_avg_pool3d.default: adaptive_average_pool,
        aten.adaptive_max_pool2d.default: adaptive_max_pool,
        aten.adaptive_max_pool3d.default: adaptive_max_pool,
        aten.avg_pool2d.default: average_pool(stock.aten_avg_pool2d, 2),
        aten.avg_pool3d.default: average_pool(stock.aten_avg_pool3d, 3),
        aten.copy.default: copy,
        aten.log_sigmoid.default: log_sigmoid,
    }


def _windows(length: int, count: int) -> np.ndarray:
    """A row of indices for each window of an adaptive pool. A short one repeats its last."""
    starts = np.arange(count) * length // count
    ends = -(-np.arange(1, count + 1) * length // count)
    return np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)
