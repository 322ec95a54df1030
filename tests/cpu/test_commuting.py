import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm.relax import op

from d2py.cpu import plan
from d2py.graph.ir import const
from tests.cpu.support import assert_close, generators, module, normal, run, targets

channels = st.integers(1, 40)


@settings(max_examples=8)
@given(st.tuples(*[channels] * 4), st.integers(0, 2), st.integers(8, 13), targets, generators)
def test_a_part_of_a_concat_is_convolved_before_it_is_enlarged(sizes, place, size, target, rng):
    small, w = normal(rng, 2, sizes[0], 4, 5), normal(rng, sizes[3], sum(sizes[:3]), 1, 1)
    others = [normal(rng, 2, depth, size, 10) for depth in sizes[1:3]]

    def body(small, *others):
        large = op.image.resize2d(
            small, (size, 10), None, "NCHW", "nearest_neighbor", "asymmetric", "floor"
        )
        parts = [*others[:place], large, *others[place:]]
        return op.nn.relu(op.nn.conv2d(op.concat(parts, 1), const(w)))

    parts = [torch.tensor(other) for other in others]
    parts.insert(place, F.interpolate(torch.tensor(small), (size, 10)))
    expected = F.conv2d(torch.cat(parts, 1), torch.tensor(w)).relu()
    assert_close(run(body, small, *others, target=target), expected)
    work = sum(step.multiply_adds for step in plan(module(body, small, *others), target))
    assert work == len(w) * sum(x.size for x in (small, *others))


@settings(max_examples=8)
@given(st.integers(1, 2), st.integers(2, 40), channels, st.booleans(), targets, generators)
def test_a_gate_scales_the_weights_and_not_the_image(n, depth, width, gate_first, target, rng):
    x, gate = normal(rng, n, depth, 15, 17), normal(rng, n, depth, 1, 1)
    w = normal(rng, width, depth, 1, 1)

    def body(x, gate):
        return op.nn.conv2d(gate * x if gate_first else x * gate, const(w))

    assert_close(run(body, x, gate, target=target), F.conv2d(*map(torch.tensor, (x * gate, w))))
    steps = plan(module(body, x, gate), target)
    (scaling,) = (step for step in steps if "multiply" in step.operators)
    assert (scaling.bytes < x.nbytes) == (n == 1)  # each image of a batch has its own gate
