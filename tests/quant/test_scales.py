import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from d2py import quant
from d2py.quant.scales import aligned, calibrated_grid
from d2py.quant.statistics import Statistics


def observed(tensors):
    seen = Statistics(tensors[0].shape[1])
    for tensor in tensors:
        seen.add(tensor)
    return seen


@given(st.integers(0, 999), st.integers(1, 9), st.integers(1, 70), st.integers(1, 5), st.data())
def test_a_grid_covers_what_calibration_saw(seed, channels, positions, count, data):
    random = np.random.default_rng(seed)
    spreads = random.choice([0, 1e-3, 1, 100], channels)
    centres = random.choice([0, 0, -5, 5], channels)
    tensors = random.normal(centres, spreads, (count, positions, channels)).astype("float32")
    equalize, symmetric = data.draw(st.booleans()), data.draw(st.booleans())
    grid = calibrated_grid(observed(tensors), quant.Options(), equalize, symmetric)
    rows = tensors.reshape(-1, channels)
    assert np.all(np.abs(grid.snap(rows) - rows) <= 0.501 * grid.scale)
    assert not grid.snap(np.zeros_like(rows)).any()
    assert grid.scale.max() <= max(np.abs(rows).max() * 4.1 / 254, 1e-9)


def test_pixels_lose_nothing():
    pixels = np.random.default_rng(0).integers(0, 256, (4, 4000, 3)).astype("float32") / 255
    grid = calibrated_grid(observed(pixels), quant.Options(), equalize=True, symmetric=False)
    np.testing.assert_allclose(grid.snap(pixels[0]), pixels[0], atol=1e-6)


def test_channels_that_fire_rarely_get_room():
    """Each channel is large for one sample in 30, so 30 samples miss a third of the channels."""
    random = np.random.default_rng(0)
    tensors = random.random((60, 4, 300)) * np.where(random.random((60, 1, 300)) < 1 / 30, 20, 1)
    grid = calibrated_grid(observed(tensors[:30]), quant.Options(), equalize=True, symmetric=False)
    unseen = tensors[30:].reshape(-1, 300)
    assert np.abs(grid.snap(unseen) - unseen).max() < 6 < np.max(unseen - tensors[:30].max((0, 1)))


def test_alignment_makes_a_flat_background_exact():
    random = np.random.default_rng(0)
    tensors = random.exponential(10, (20, 4000, 2)).astype("float32")
    tensors[:, :3000] = [-0.14, 2.3]
    seen = observed(tensors)
    grid = calibrated_grid(seen, quant.Options(), equalize=True, symmetric=False)
    background = tensors[0, :1]
    assert np.abs(grid.snap(background) - background).max() > 0.1
    np.testing.assert_allclose(aligned(grid, seen).snap(background), background, atol=0.01)
    assert aligned(grid, observed(tensors[:, 3000:].repeat(4, axis=1))) is grid


def test_the_kept_rows_stand_for_all_samples():
    seen = observed([np.full((50, 2), index, "float32") for index in range(100)])
    assert seen.rows.mean() == pytest.approx(49.5, abs=1)
    np.testing.assert_array_equal(seen.high[:, 0], [99, 98])
    np.testing.assert_array_equal(seen.low[:, 0], [0, 1])


def test_thresholds():
    values = np.append(np.random.default_rng(0).normal(size=200_000), 40)
    assert quant.threshold(values, "min_max") == 40
    assert quant.threshold(values, "percentile", 99.73) == pytest.approx(3, abs=0.05)
    assert 3 < quant.threshold(values, "kl_divergence") < 8
    assert quant.threshold(np.linspace(0, 1, 50_000), "kl_divergence") > 0.98
    assert quant.threshold(np.zeros(5), "kl_divergence") == 0
