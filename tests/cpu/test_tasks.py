"""Kernels have work for sixteen threads, whatever machine builds them."""

import numpy as np
import pytest
import timm
import torch
from tvm_ffi import structural_equal

import d2py
from d2py import cpu
from d2py.cpu.kernels.builder import tiles
from tests.cpu.support import assert_close, normal

HEAVY = 20_000_000  # multiply-adds
NETWORKS = {
    "resnet10t": {},
    "mobilenetv2_100": {},
    "vit_tiny_patch16_224": {"depth": 1},
}


@pytest.mark.parametrize(
    ("name", "target"), list(zip(NETWORKS, ["avx512-vnni", "neon", "avx2"], strict=True))
)
def test_heavy_kernels_have_tasks_for_sixteen_threads(name, target):
    net = timm.create_model(name, **NETWORKS[name]).eval()
    steps = cpu.plan(d2py.load(net, shapes={"images": (1, 3, 224, 224)}), target, threads=2)
    steps = [step for step in steps if step.multiply_adds]
    heavy = [step for step in steps if step.multiply_adds > HEAVY]
    assert heavy and not [(step.layer, step.tasks) for step in heavy if step.tasks < 28]
    busiest = sum(step.multiply_adds / step.tasks * tiles(step.tasks, 16) for step in steps)
    assert sum(step.multiply_adds for step in steps) / busiest > 13


def test_the_code_does_not_depend_on_the_builders_threads(monkeypatch):
    block = timm.models.resnet.BasicBlock(64, 64).eval()
    mod, lowered = d2py.load(block, shapes={"x": (1, 64, 20, 20)}), []
    for default, threads in [("1", None), ("2", None), ("1", 16)]:
        monkeypatch.setenv("TVM_NUM_THREADS", default)
        lowered.append(cpu.lower(mod, threads=threads))
    assert all(structural_equal(lowered[0], other) for other in lowered[1:])


def test_results_do_not_depend_on_who_does_which_task():
    block = timm.models.resnet.BasicBlock(48, 48).eval()
    x = normal(np.random.default_rng(0), 1, 48, 61, 59)
    model = d2py.build(d2py.load(block, shapes={"x": x.shape}), threads=1)
    (alone,) = model(x)
    assert_close(alone, block(torch.from_numpy(x)).detach(), 1e-4)
    model.threads = 2
    for _ in range(20):
        np.testing.assert_array_equal(model(x)[0], alone)
