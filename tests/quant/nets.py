"""Small Relax networks, and TVM's own compiler as the reference that runs them."""

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op

from d2py.graph.ir import Dataflow, array_of, const, op_name, shape_of
from d2py.graph.names import named, with_names

SHAPE = (1, 4, 12, 12)


class Net:
    """Builds a module line by line, with seeded weights and the layers conv0, conv1..."""

    def __init__(self, seed):
        self.random, self.builder, self.count = np.random.default_rng(seed), relax.BlockBuilder(), 0

    def __call__(self, expr):
        return self.builder.emit(expr)

    def conv(self, x, channels, kernel=1, groups=1, stride=1, gains=1, weights=None, bias=None):
        """A convolution and its bias. `gains` scales each output channel."""
        x, gains = self(x), np.resize(gains, channels).reshape(-1, 1, 1, 1)
        shape = (channels, shape_of(x)[1] // groups, kernel, kernel)
        if weights is None:
            weights = self.random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        bias = self.random.normal(0, 0.3, channels) if bias is None else np.array(bias)
        call = op.nn.conv2d(x, const(weights * gains, "float32"), stride, kernel // 2, 1, groups)
        name, self.count = f"conv{self.count}", self.count + 1
        bias = const((bias * gains.ravel()).reshape(1, -1, 1, 1), "float32")
        return self(named(op.add(self(named(call, name)), bias), name))

    def dense(self, x, features):
        x = self(x)
        terms = shape_of(x)[-1]
        weights = const(self.random.normal(0, terms**-0.5, (terms, features)), "float32")
        return self(named(op.matmul(x, weights), "dense"))


def module(forward, shape=SHAPE, seed=0):
    net, x = Net(seed), relax.Var("x", relax.TensorType(shape, "float32"))
    with net.builder.function("main", [x]):
        with net.builder.dataflow():
            y = net.builder.emit_output(forward(net, x))
        net.builder.emit_func_output(y)
    return with_names(net.builder.get(), ["x"], ["y"])


def hard_sigmoid(x):
    return op.clip(x * const(1 / 6, "float32") + const(0.5, "float32"), 0, 1)


def plain(net, x):
    x = op.nn.relu(net.conv(x, 8, 3))
    return net.dense(op.mean(op.nn.relu(net.conv(x, 16, 3, stride=2)), [2, 3]), 10)


def branching(net, x):
    """Split, residual add, pooling, upsampling and concat, as in a YOLO."""
    halves = net(op.split(op.nn.silu(net.conv(x, 16, 3, gains=[1, 3, 0.5])), [6], axis=1))
    a, b = net(halves[0]), net(halves[1])
    c = net(b + op.nn.silu(net.conv(b, 10, 3)))
    small = op.nn.max_pool2d(c, 2, 2)
    large = op.image.resize2d(
        small, (12, 12), method="nearest_neighbor", coordinate_transformation_mode="asymmetric"
    )
    return net.conv(op.concat([a, c, large], axis=1), 8)


def mobile(net, x):
    """HardSwish, a depthwise convolution and squeeze-excite, as in a MobileNetV3."""
    x = net.conv(x, 16, gains=[1, 4])
    x = net(op.nn.relu(net.conv(x * hard_sigmoid(x), 16, 3, groups=16)))
    squeezed = op.nn.relu(net.conv(op.mean(x, [2, 3], keepdims=True), 8))
    return net.conv(x * hard_sigmoid(net.conv(squeezed, 16)), 8)


def attention(net, x):
    tokens = net(op.permute_dims(op.reshape(net.conv(x, 8, 3, stride=3), (1, 8, 16)), [0, 2, 1]))
    scores = op.matmul(net.dense(tokens, 8), op.permute_dims(tokens, [0, 2, 1]))
    mixed = op.matmul(op.nn.softmax(scores * const(0.3, "float32")), tokens)
    return net.dense(op.nn.gelu(net.dense(mixed, 12)), 5)


def grouped(net, x):
    """Groups, a shortcut with a layer of its own, and the remaining activations."""
    x = net(op.nn.leakyrelu(net.conv(x, 12, 3, groups=2, gains=[1, 5]), 0.1))
    x = net.conv(op.clip(net.conv(x, 6, 3, groups=3), 0, 6), 8) - net.conv(x, 8)
    return net.conv(op.sigmoid(net.conv(op.tanh(x), 8)), 4)


def decoding(net, x):
    """The expected value of a softmax over bins, as at the end of a YOLO."""
    bins = op.nn.softmax(net.conv(op.nn.relu(net.conv(x, 8, 3)), 16), axis=1)
    return net.conv(bins, 1, weights=np.arange(16).reshape(1, 16, 1, 1), bias=[0])


def samples(count=16, seed=0, shape=SHAPE):
    """Noise with a level of its own in each channel, so that pooled features vary too."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        noise = random.normal(random.normal(0, 0.7, (*shape[:2], 1, 1)), 1, shape)
        yield {"x": noise.astype("float32")}


def stock(mod):
    """`mod` compiled without any of d2py's passes or kernels."""
    machine = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())
    return lambda x: (machine["main"](tvm.runtime.tensor(x)).numpy(),)


def outputs(model, count=8):
    """A model's results on samples that calibration did not see."""
    return np.array([model(sample["x"])[0] for sample in samples(count, seed=99)])


def snr(actual, expected):
    return 10 * np.log10(expected.var() / max(np.mean((actual - expected) ** 2), 1e-20))


def calls(mod, *ops):
    return [call for call in Dataflow(mod["main"]).values.values() if op_name(call) in ops]


def weight_scales(mod):
    flow = Dataflow(mod["main"])
    return [array_of(flow.value(c.args[1]).args[1]) for c in calls(mod, "nn.conv2d", "matmul")]
