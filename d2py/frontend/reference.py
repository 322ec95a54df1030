"""ONNX Runtime as the judge of what an ONNX model means."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnxruntime


def run_onnx(model: onnx.ModelProto, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """The model's outputs, with no node fused or rewritten.

    Taught in :doc:`/doc/frontends/wrong-import`.
    """
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4  # errors are raised, and need not be printed as well
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return session.run(None, dict(inputs))


def summary(error: BaseException) -> str:
    """The line of another library's error that says what went wrong."""
    lines = str(error).strip().splitlines() or [repr(error)]
    return lines[-1 if "TorchScript" in lines[0] else 0].partition(". Please ")[0].rstrip(".")
