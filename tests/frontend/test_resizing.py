import json

import numpy as np
import pytest
import torch

import d2py
from d2py.frontend import read_onnx
from tests.frontend.models import Function, check, graph_model, normal

X = normal(1, 2, 4, 6)
ANCHORED = graph_model(
    "flat = Reshape(x, to) y = Add(flat, anchors)",
    {"x": X},
    {"to": [1, 2, -1], "anchors": np.arange(24, dtype="float32")},
)
FLATTENED = graph_model("y = Reshape(x, to)", {"x": X}, {"to": [1, 2, -1]})
ROWS = graph_model("y = Reshape(x, to)", {"x": X}, {"to": [-1, 48]})


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (ANCHORED, (1, 2, 6, 4)),
        (ANCHORED, (4, 2, 2, 3)),
        (ANCHORED, (1, 2, 8, 8)),
        (FLATTENED, (4, 2, 4, 6)),
        (ROWS, (1, 2, 8, 6)),
    ],
)
def test_sizes_that_the_export_has_fixed_are_refused(model, shape):
    for source, shapes in ((model, {"x": shape}), (read_onnx(model, {"x": shape}), None)):
        with pytest.raises(d2py.Error, match=r"exported for .*\(1, 2, 4, 6\).*dynamic=True"):
            d2py.load(source, shapes)


@pytest.mark.parametrize(("model", "shape"), [(FLATTENED, (1, 2, 5, 7)), (ROWS, (3, 2, 4, 6))])
def test_a_reshape_that_follows_the_input_is_accepted(model, shape):
    check(read_onnx(model, {"x": shape}), x=normal(*shape))


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_with_the_anchors_of_another_size_is_refused(tmp_path):
    traced = torch.jit.trace(Function(lambda x: x.flatten(2) + torch.arange(24)), torch.tensor(X))
    notes = {"author": "Ultralytics", "task": "detect", "imgsz": [4, 6], "args": {"dynamic": False}}
    traced.save(tmp_path / "net.torchscript", _extra_files={"config.txt": json.dumps(notes)})
    d2py.load(tmp_path / "net.torchscript", {"x": (2, 2, 4, 6)})
    with pytest.raises(d2py.Error, match=r"anchors of a \[4, 6\] input.*dynamic=True"):
        d2py.load(tmp_path / "net.torchscript", {"x": (1, 2, 6, 4)})
