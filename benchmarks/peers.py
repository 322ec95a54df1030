"""ONNX Runtime and OpenVINO at their best settings for latency, and their quantizers.

Each function imports its engine itself, so that a measured process holds one engine only.
"""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

Dataset = Iterable[Mapping[str, np.ndarray]]
Network = Callable[..., tuple[np.ndarray, ...]]


def onnxruntime_model(path: os.PathLike[str], threads: int = 0) -> Network:
    """An ONNX file as a function from its inputs to its outputs. 0 threads means all cores."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [tensor.name for tensor in session.get_inputs()]
    return lambda *inputs: tuple(session.run(None, dict(zip(names, inputs, strict=True))))


def openvino_model(
    path: os.PathLike[str], threads: int = 0, precision: str = "f32", share_outputs: bool = False
) -> Network:
    """An ONNX or OpenVINO file as a function. `precision`, "f32" or "bf16", is for float layers.

    `share_outputs` saves a copy, but the next call then overwrites the outputs.
    """
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,
    }
    request = openvino.Core().compile_model(str(path), "CPU", settings).create_infer_request()
    return lambda *inputs: request.infer(
        inputs, share_inputs=True, share_outputs=share_outputs
    ).to_tuple()


def openvino_has_bf16() -> bool:
    """Whether OpenVINO computes in bf16 on this CPU."""
    import openvino

    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def quantize_with_onnxruntime(
    source: os.PathLike[str],
    destination: os.PathLike[str],
    dataset: Dataset,
    float_decoding: bool = True,
) -> None:
    """Write a QDQ file with uint8 activations and int8 weights scaled per channel."""
    import onnx
    from onnxruntime import quantization

    samples = iter(dataset)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Mapping[str, np.ndarray] | None:
            return next(samples, None)

    with TemporaryDirectory() as folder:
        named, ready = Path(folder, "named.onnx"), Path(folder, "ready.onnx")
        onnx.save(_with_names(source), named)
        quantization.quant_pre_process(named, ready, skip_symbolic_shape=True)
        quantization.quantize_static(
            ready,
            destination,
            Reader(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            nodes_to_exclude=decoding_nodes(onnx.load(ready)) if float_decoding else [],
        )


def quantize_dynamically(source: os.PathLike[str], destination: os.PathLike[str]) -> None:
    """ONNX Runtime's way for transformers: matrix products in int8, scaled anew in each call."""
    from onnxruntime import quantization

    kinds = ["MatMul", "Gemm"]
    quantization.quantize_dynamic(source, destination, kinds, per_channel=True)


def quantize_with_nncf(
    source: os.PathLike[str],
    destination: os.PathLike[str],
    dataset: Dataset,
    float_decoding: bool = True,
    **options: Any,
) -> None:
    """Write an OpenVINO int8 model: the .xml file `destination`, and a .bin beside it."""
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    model, samples = _with_names(source), [dict(sample) for sample in dataset]
    in_float = decoding_nodes(model) if float_decoding else []
    quantized = nncf.quantize(
        openvino.Core().read_model(model.SerializeToString()),
        nncf.Dataset(samples),
        subset_size=len(samples),
        ignored_scope=nncf.IgnoredScope(names=in_float, validate=False),
        **options,
    )
    openvino.save_model(quantized, str(destination), compress_to_fp16=False)


def decoding_nodes(model: Any) -> list[str]:
    """The nodes of an ONNX model that follow its last learned layers: in a YOLO, box decoding."""
    producers = {output: node for node in model.graph.node for output in node.output}

    def follows_softmax(node: Any) -> bool:
        before = producers.get(node.input[0])
        if before is not None and before.op_type in ("Transpose", "Reshape"):
            return follows_softmax(before)
        return before is not None and before.op_type == "Softmax"

    found: dict[str, None] = {}
    pending = [output.name for output in model.graph.output]
    while pending:
        node = producers.get(pending.pop())
        if node is None or node.name in found or node.op_type == "Shape":
            continue
        # A convolution of probabilities learns nothing: it takes the mean of a box side's bins.
        if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or (
            node.op_type == "Conv" and follows_softmax(node)
        ):
            found[node.name] = None
            pending += node.input
    return list(found)


def _with_names(source: os.PathLike[str]) -> Any:
    """The ONNX model with a name on every node, since both quantizers pick nodes by name."""
    import onnx

    model = onnx.load(source)
    for index, node in enumerate(model.graph.node):
        node.name = node.name or f"unnamed_{index}"
    return model
