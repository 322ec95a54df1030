"""Whole graphs: fusion, placement and the arena must never change a result."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax
from tvm.relax import op

import d2py
from d2py.cpu import instruction_set, plan
from d2py.graph.ir import const
from d2py.lower.arena import plan_arena
from d2py.lower.views import Storage
from tests.cpu.support import assert_close, generators, module, normal, run, targets, threads


def convolve(rng, pick, depthwise=False):
    x, t = pick()
    size, channels = int(rng.choice([1, 3, 5])), t.shape[1]
    groups, width = (channels, channels) if depthwise else (1, int(rng.choice([3, 16, 24])))
    w = normal(rng, width, channels // groups, size, size) / size / (channels // groups) ** 0.5
    y = op.nn.conv2d(x, const(w), padding=size // 2, groups=groups)
    return y, F.conv2d(t, torch.tensor(w), padding=size // 2, groups=groups)


def concat(rng, pick):
    parts = [pick() for _ in range(rng.integers(1, 4))]
    return op.concat([x for x, _ in parts], 1), torch.cat([t for _, t in parts], 1)


def half(rng, pick):
    x, t = pick()
    if t.shape[1] == 1:
        return op.negative(x), -t
    part, middle = int(rng.integers(2)), t.shape[1] // 2
    return op.split(x, [middle], 1)[part], t.tensor_split([middle], 1)[part]


def add(_, pick):
    x, t = pick()
    y, u = pick(t.shape)
    return op.add(x, y), t + u


def shuffle(_, pick):
    x, t = pick()
    n, c, h, w = t.shape
    swapped = op.permute_dims(op.reshape(x, [n, c, h * w]), [0, 2, 1])
    return op.reshape(swapped, list(t.shape)), t.flatten(2).transpose(1, 2).reshape(t.shape)


def stack_rows(_, pick):
    x, t = pick()
    y, u = pick(t.shape)
    rows = op.strided_slice(op.concat([x, y], 2), [2], [1], [999], [2])
    return rows, torch.cat([t, u], 2)[:, :, 1::2]


def unary(ours, theirs):
    def step(_, pick):
        x, t = pick()
        return ours(x), theirs(t)

    return step


STEPS = [
    *[convolve, concat, half, add] * 2,
    lambda rng, pick: convolve(rng, pick, depthwise=True),
    shuffle,
    stack_rows,
    unary(op.nn.silu, F.silu),
    unary(lambda x: op.nn.max_pool2d(x, 3, 1, 1), lambda t: F.max_pool2d(t, 3, 1, 1)),
    unary(lambda x: op.nn.softmax(x, 1), lambda t: t.softmax(1)),
    unary(lambda x: op.flip(x, 3), lambda t: t.flip(3)),
    unary(op.sin, torch.sin),  # TVM's own
    unary(
        lambda x: op.multiply(x, op.sigmoid(op.mean(x, [2, 3], True))),
        lambda t: t * t.mean((2, 3), True).sigmoid(),
    ),
]


def random_graph(rng, length, steps=STEPS):
    """A module, an input for it, and PyTorch's outputs."""
    image, expected = normal(rng, int(rng.integers(1, 3)), 8, 7, 10), []

    def body(x):
        tensors = [(x, torch.tensor(image))]

        def pick(shape=None):
            fitting = [pair for pair in tensors if shape in (None, pair[1].shape)]
            return fitting[-min(int(rng.geometric(0.5)), len(fitting))]

        for _ in range(length):
            ours, theirs = steps[rng.integers(len(steps))](rng, pick)
            tensors.append((relax.BlockBuilder.current().emit(ours), theirs))
        results = [tensors[-1], pick(), pick()]
        expected.extend(theirs for _, theirs in results)
        return [ours for ours, _ in results]

    return module(body, image), image, expected


@settings(max_examples=40)
@given(
    st.integers(4, 16),
    targets,
    threads,
    st.sampled_from([(), (), (), ["fusion"], ["placement"], ["unrolling"]]),
    generators,
)
def test_random_graphs(length, target, threads, without, rng):
    mod, image, expected = random_graph(rng, length)
    model = d2py.build(mod, target, threads, without)
    model(image + 5)
    outputs = model(image)
    for position, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
        assert_close(actual, wanted)
        assert not any(np.shares_memory(actual, other) for other in (image, *outputs[:position]))


def test_split_concat_and_padding_cost_no_copy():
    rng = np.random.default_rng(0)

    def conv(x, inputs, outputs, size):
        weights = const(normal(rng, outputs, inputs, size, size))
        return op.nn.silu(op.nn.conv2d(x, weights, padding=size // 2))

    def body(x):
        halves = op.split(conv(x, 16, 32, 1), 2, 1)
        deeper = op.add(halves[1], conv(conv(halves[1], 16, 16, 3), 16, 16, 3))
        return op.mean(conv(op.concat([halves[0], halves[1], deeper], 1), 48, 16, 3), [2, 3])

    steps = plan(module(body, normal(rng, 1, 16, 6, 6)))
    assert [step.kernel for step in steps] == ["conv"] * 4 + ["mean"]


def test_other_operators_run_on_the_generic_schedule():
    x = normal(np.random.default_rng(0), 5, 33)

    def body(x):
        best = op.topk(op.nn.relu(x), 3)
        return op.add(best[0], best[0]), op.cumsum(x, 1), op.argmax(op.permute_dims(x), 0)

    best, sums, largest = run(body, x, generic=True)
    assert_close(best, -2 * np.sort(-x)[:, :3])
    assert_close(sums, x.cumsum(1))
    np.testing.assert_array_equal(largest, x.argmax(1))


@given(st.lists(st.tuples(st.integers(1, 999), st.integers(0, 9), st.integers(0, 9)), max_size=20))
def test_tensors_that_live_together_never_overlap(tensors):
    lives = {Storage((size,), "uint8", in_arena=True): sorted(ends) for size, *ends in tensors}
    offsets, size = plan_arena([[s for s in lives if time in lives[s]] for time in range(10)])
    for time in range(10):
        claims = np.zeros(size, int)
        for storage in (s for s, (birth, death) in lives.items() if birth <= time <= death):
            assert offsets[storage] + storage.bytes <= size
            claims[offsets[storage] : offsets[storage] + storage.bytes] += 1
        assert claims.max() <= 1


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a72"}, "neon"),
        ({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a76"}, "neon-dot"),
        ({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}, "avx2"),
        ({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "alderlake"}, "avx-vnni"),
        ({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"}, "avx512"),
        ({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "nehalem"}, "generic"),
    ],
)
def test_a_target_finds_its_instruction_set(target, name):
    assert instruction_set(target).name == name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "avx3"}, "avx3"),
        ({"target": "cuda"}, "cuda"),
        ({"target": {"kind": "llvm", "mcpu": "pentium-9"}}, "pentium-9"),
        ({"threads": 0}, "threads"),
        ({"without": "fusion"}, "list of names"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(d2py.Error, match=message):
        d2py.build(module(op.nn.relu, np.zeros(3, "float32")), **options)


def test_a_huge_tensor_is_refused():
    huge = np.broadcast_to(np.float32(0), (2**16, 2**16))
    with pytest.raises(d2py.Error, match="limit"):
        d2py.build(module(op.nn.relu, huge))


def test_scatter_builds_quietly(capfd):
    x, rows = normal(np.random.default_rng(0), 4, 3), np.array([[2], [0]])
    actual = run(lambda x, y: op.scatter_nd(x, const(rows), y, "add"), x, x[:2], generic=True)
    assert_close(actual, x + np.stack([x[1], 0 * x[0], x[0], 0 * x[0]]))
    assert capfd.readouterr().err == ""
