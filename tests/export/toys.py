"""Small modules for the tests of export and of partitioning."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from tvm import relax

from d2py.graph.ir import const


def module_of(function, *shapes):
    params = [relax.Var(f"x{i}", relax.TensorType(s, "float32")) for i, s in enumerate(shapes)]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            result = function(*params)
            result = builder.emit_output(tuple(result) if isinstance(result, list) else result)
        builder.emit_func_output(result)
    return builder.get()


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def weights(*shape):
    return const(random(*shape))


class Blocks(nn.Module):
    """One of each thing that the default patterns cover, and a softmax that they do not."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.depthwise = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(4, 4, 3, 1, 1, groups=4)
        self.excite, self.mix, self.dense = nn.Conv2d(4, 4, 1), nn.Conv2d(8, 8, 1), nn.Linear(8, 5)
        self.eval()

    def forward(self, x):
        kept, x = F.hardswish(self.stem(4 * x)).chunk(2, 1)
        y = F.silu(self.depthwise(x))
        y = x + y * F.hardsigmoid(self.excite(y.mean((2, 3), keepdim=True)))
        y = F.interpolate(F.max_pool2d(y, 2), scale_factor=2)
        features = self.mix(torch.cat([kept, y], 1)).relu()
        return features, self.dense(features.mean((2, 3))).softmax(1)


SHAPE = (1, 3, 16, 16)
SAMPLES = [{"x": x} for x in random(8, *SHAPE)]
