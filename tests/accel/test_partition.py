from collections import Counter

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from hypothesis import given
from hypothesis import strategies as st
from tvm import relax
from tvm.relax import op
from tvm.relax.dpl import is_op, wildcard

import d2py
from d2py import accel
from d2py.graph import layers
from d2py.graph.regions import PARTITIONERS, partition_like
from tests.export.toys import SAMPLES, SHAPE, Blocks, module_of, random, weights

QUICK = {"protect": False, "check": False, "progress": False}
COVERED = {"conv2d", "dense", "pool", "add", "squeeze_excite", "concat", "split", "resize"}


@pytest.fixture(scope="module")
def mod():
    return d2py.load(Blocks(), {"x": SHAPE})


def matches(mod):
    return sum((region.patterns for region in accel.report(mod).regions), Counter())


def test_each_match_is_a_function_that_builds_alone(mod):
    before = tvm.ir.save_json(mod)
    parts = d2py.partition(mod, compiler="npu")
    assert tvm.ir.save_json(mod) == before
    assert relax.analysis.check_well_formed(parts)
    assert set(matches(parts)) == COVERED
    assert "npu.conv2d" in parts["npu_conv2d_3"].script()
    x = SAMPLES[0]["x"]
    expected = torch.nn.functional.hardswish(Blocks().stem(4 * torch.tensor(x))).detach()
    (found,) = d2py.build(accel.region(parts, "npu_conv2d_0"))(x)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    with pytest.raises(d2py.Error, match="npu_conv2d_0"):
        accel.region(parts, "conv2d_0")


def test_a_merged_module_runs_and_keeps_its_names(mod):
    parts = d2py.optimize(d2py.partition(mod, merge=True))
    assert list(accel.regions(parts)) == ["vta_special_region_0"]
    assert layers(accel.inline_regions(parts)).keys() == layers(d2py.optimize(mod)).keys()
    expected = Blocks()(torch.tensor(SAMPLES[0]["x"]))
    for found, wanted in zip(d2py.build(parts)(**SAMPLES[0]), expected, strict=True):
        np.testing.assert_allclose(found, wanted.detach(), atol=1e-5)


@pytest.mark.parametrize("preset", ["cpu", "accelerator"])
def test_partition_and_quantize_commute(mod, preset):
    first = d2py.quantize(d2py.partition(mod, merge=True), SAMPLES, preset=preset, **QUICK)
    last = d2py.partition(d2py.quantize(mod, SAMPLES, preset=preset, **QUICK), merge=True)
    assert tvm_ffi.structural_equal(first["main"].body.ty, last["main"].body.ty)
    assert tvm_ffi.structural_equal(*(accel.inline_regions(m)["main"] for m in (first, last)))
    assert accel.report(first) == accel.report(last)
    (region,) = accel.report(last).regions
    assert set(region.patterns) >= {"conv2d", "dense", "pool", "concat", "split", "resize"}
    assert accel.report(last).share == 1


def test_the_report_counts_work_and_bytes_and_gives_reasons():
    def layers(x):
        shared = op.nn.conv2d(x, weights(4, 2, 1, 1))
        shared = relax.BlockBuilder.current().emit(shared)
        return [op.nn.relu(shared), op.nn.conv2d(op.exp(shared), weights(2, 4, 3, 3))]

    conv = is_op("relax.nn.conv2d")(wildcard(), wildcard())

    def pointwise(match):
        return match.annotated_expr["conv"].args[1].ty.shape[2] == 1

    table = [
        ("npu.conv_relu", is_op("relax.nn.relu")(conv)),
        relax.transform.FusionPattern("conv", conv, {"conv": conv}, pointwise),
    ]
    found = accel.report(d2py.partition(module_of(layers, (1, 2, 5, 5)), "npu", table))
    assert [(r.name, r.bytes_in, r.bytes_out) for r in found.regions] == [("npu_conv_0", 200, 400)]
    assert found.share == 200 / (200 + 18 * 36)
    assert {row.operator: row.reason for row in found.stayed} == {
        "nn.relu": "matches conv_relu, but a value from inside the match is also read outside it",
        "exp": "no pattern has this operator",
        "nn.conv2d": "matches conv, but fails its check",
    }


def test_two_compilers_share_a_module_and_one_can_start_over(mod):
    softmax = [("softmax", is_op("relax.nn.softmax")(wildcard()))]
    parts = d2py.partition(d2py.partition(d2py.partition(mod), "dsp", softmax), merge=True)
    assert set(accel.regions(parts)) == {"dsp_softmax_0", "vta_special_region_0"}
    assert not accel.report(parts).stayed


def test_a_table_is_remembered_once_and_not_confused_with_another():
    mod = module_of(lambda x: [op.sin(op.exp(x))], (4,))

    def partition(name, check=None):
        return d2py.partition(mod, "dsp", [("unit", is_op(name)(wildcard()), None, check)])

    parts = [
        partition("relax.sin"),
        partition("relax.exp"),
        partition("relax.sin", lambda _: False),
    ]
    checked = [relax.transform.FusionPattern("unit", is_op("relax.sin")(wildcard()), {}, bool)]
    d2py.partition(mod, "dsp", checked)
    count = len(PARTITIONERS)
    partition("relax.sin")
    d2py.partition(mod, "dsp", checked)
    assert len(PARTITIONERS) == count
    stayed = [[row.operator for row in accel.report(partition_like(mod, p)).stayed] for p in parts]
    assert stayed == [["exp"], ["sin"], ["exp", "sin"]]


@pytest.mark.parametrize("options", [{"compiler": "a.b"}, {"patterns": ["conv2d"]}])
def test_bad_arguments_are_refused(mod, options):
    with pytest.raises(d2py.Error, match="must be"):
        d2py.partition(mod, **options)


STEPS = {
    "add": (op.add, np.add),
    "multiply": (op.multiply, np.multiply),
    "relu": (lambda a, b: op.nn.relu(a), lambda a, b: np.maximum(a, 0)),
    "sin": (lambda a, b: op.sin(a), lambda a, b: np.sin(a)),
    "subtract": (op.subtract, np.subtract),
    "shuffle": (
        lambda a, b: op.concat([op.split(a, 2)[1], op.split(b, 2)[0]]),
        lambda a, b: np.concatenate([a[2:], b[:2]]),
    ),
}
STEP = st.tuples(st.sampled_from(list(STEPS)), st.integers(1, 4), st.integers(1, 4))


@given(st.lists(STEP, min_size=4, max_size=14), st.booleans())
def test_any_graph_keeps_its_answer(steps, merge):
    def run(x, column, bind):
        values = [x] * 4
        for name, a, b in steps:
            values.append(bind(STEPS[name][column](values[-a], values[-b])))
        return values[-3:]

    mod = module_of(lambda x: run(x, 0, relax.BlockBuilder.current().emit), (4,))
    parts = d2py.partition(mod, merge=merge)
    assert relax.analysis.check_well_formed(parts)
    assert {row.operator for row in accel.report(parts).stayed} <= {"sin", "subtract"}
    found = d2py.to_torch(parts)(torch.tensor(random(4)))
    np.testing.assert_allclose(np.stack(found), run(random(4), 1, np.asarray), 1e-4, 1e-6)
