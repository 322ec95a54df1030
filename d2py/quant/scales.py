"""Step three: a scale and a zero point for each 8-bit tensor."""

from dataclasses import replace

import numpy as np
from tvm import relax

from d2py.errors import InputError
from d2py.graph.ir import op_name, shape_of
from d2py.graph.pairs import Grid, largest
from d2py.graph.windows import window_of
from d2py.quant.attention import balance
from d2py.quant.calibration import Calibration
from d2py.quant.options import Options
from d2py.quant.plan import Plan
from d2py.quant.statistics import Statistics

NARROWEST = 1 / 256  # a channel's range, against the widest: a dead channel needs some range too
# An unseen sample may overshoot its range by this factor, in this share of the channels.
OVERSHOOT, OVERSHOOTING = 1.2, 0.01
# At the greatest doubt, a range is this many times what was seen, and equalized this strongly.
HEADROOM, DOUBTFUL_STRENGTH = 2.0, 0.8
WORTH_ALIGNING = 0.25  # of the usual rounding noise, step**2 / 12, in a tenth of the channels


def choose_scales(plan: Plan, calibration: Calibration | None = None) -> dict[relax.Var, Grid]:
    """A grid for each tensor that `plan` stores in 8 bits.

    Taught in :doc:`/doc/quantization/calibration`.
    """
    options, grids = plan.options, {}
    for var in plan.rounded:
        if not options.calibrated:
            grids[var] = _symmetric(np.array([options.global_scale / 128]), options)
        elif calibration is None:
            raise InputError(
                "Quantizing needs calibration data: 8 bits must be spread over the range that each "
                "tensor takes, and only inputs show that range. Pass some, such as "
                "InputSpec(...).batches(folder, count=100). If you have no photos, pass the "
                "InputSpec itself, and generated images stand in for them."
            )
        elif calibration.statistics[var].masked:
            raise InputError(
                f"{plan.name(var)!r} holds a mask, which no grid can. Pass the plan through "
                "d2py.quant.spare_masks first."
            )
        else:
            grids[var] = tensor_grid(plan, var, calibration.statistics[var])
    for attention in plan.attentions:
        balance(attention, grids)
    return with_copies(plan, grids)


def with_copies(plan: Plan, rounded: dict[relax.Var, Grid]) -> dict[relax.Var, Grid]:
    """The grids of the tensors that `plan` rounds, and those that follow for their copies."""
    grids = {var: rounded[var] for var in plan.rounded}
    for var, sources in plan.moved.items():
        grids[var] = _moved(plan, var, [grids[source] for source in sources])
    return {var: replace(grid, axis=plan.axis(var)) for var, grid in grids.items()}


def threshold(values: np.ndarray, method: str, percentile: float = 99.99) -> float:
    """The magnitude at which "min_max", "percentile" or "kl_divergence" clips these values.

    Taught in :doc:`/doc/quantization/calibration`.
    """
    Options(calibrate_mode=method, percentile=percentile)
    magnitudes = np.abs(values[values != 0])  # zero is exact on any grid
    if method == "min_max" or not magnitudes.size:
        return float(magnitudes.max(initial=0))
    if method == "percentile":
        return float(np.percentile(magnitudes, percentile))
    counts, edges = np.histogram(magnitudes, 2048, (0, magnitudes.max()))
    return float(edges[min(range(2048, 127, -16), key=lambda end: _divergence(counts, end))])


def _divergence(counts: np.ndarray, end: int, levels: int = 128) -> float:
    """What a histogram loses when it is clipped at bin `end` and merged into `levels` bins."""
    clipped = counts[:end].astype("float64")
    clipped[-1] += counts[end:].sum()
    level, used = np.arange(end) * levels // end, clipped > 0
    merged = np.bincount(level, counts[:end]) / np.bincount(level, used).clip(1)
    p, q = clipped[used], merged[level][used].clip(1e-3)
    return float(p @ np.log(p / q) / p.sum())


def tensor_grid(plan: Plan, var: relax.Var, seen: Statistics) -> Grid:
    """The grid for one of the tensors that `plan` rounds."""
    options, equalize = plan.options, plan.equalizes(var)
    # Neighbouring outputs of a transposed convolution have other taps, so no bias undoes a shift.
    shifts = equalize and options.align and var not in plan.upsampled
    # Only axis 1 can have a zero point for each channel.
    symmetric = not plan.policy.zero_points or (equalize and plan.axis(var) != 1)
    symmetric = symmetric or var in plan.projections
    readers = [plan.flow.value(user) for user in plan.flow.users[var]]
    padded = any(op_name(c) == "nn.conv2d" and any(window_of(c).padding) for c in readers)
    if symmetric and shifts and not padded:
        # Where no padding needs a 0, an offset centres each channel, and the biases undo it.
        free = calibrated_grid(seen, options, equalize, symmetric=False)
        offset = (128 - free.zero_point.astype("float32")) * free.scale
        grid = replace(_symmetric(free.scale, options), offset=offset)
    else:
        narrowing = plan.policy.narrowing
        bits = narrowing.bits if narrowing and var in plan.narrowed else 8
        grid = calibrated_grid(seen, options, equalize, symmetric, largest(bits))
    return aligned(grid, seen) if shifts else grid


def calibrated_grid(
    seen: Statistics, options: Options, equalize: bool, symmetric: bool, top: int = 255
) -> Grid:
    """The grid for a tensor with these statistics. It always holds 0, which padding needs.

    Unless it is symmetric, it spreads the range over the integers from 0 to `top`.
    """
    low, high = np.minimum(seen.low, 0), np.maximum(seen.high, 0)
    if seen.samples == 1:
        low[1], high[1] = low[0] / 2, high[0] / 2
    if symmetric:
        high = np.maximum(high, -low)
        low = -high
    if not (high - low).any():
        tiny = np.array([1e-10], "float32")
        return _symmetric(tiny, options) if symmetric else Grid(tiny, np.array([128], "uint8"))
    low, high = _equalized(low, high, seen) if equalize else (low.min(), high.max())
    if options.calibrate_mode != "min_max":
        reach = np.maximum(high, -low)
        reach = reach * (
            threshold(seen.rows / reach, options.calibrate_mode, options.percentile) or 1
        )
        low, high = np.maximum(low, -reach), np.minimum(high, reach)
    low, high = np.atleast_1d(low, high)
    if symmetric:
        return _symmetric(high / 127, options)
    # Rounding up keeps a short negative side, as SiLU's and HardSwish's are, from being clipped.
    exact = top * low / (low - high)
    is_short = exact < (top + 1) / 8
    zero = np.where(is_short, np.ceil(exact - 1e-3), np.rint(exact))
    scale = np.where(is_short, high / (top - zero).clip(1), (high - low) / top)
    return Grid(scale.astype("float32"), zero.astype("uint8"))


def aligned(grid: Grid, seen: Statistics) -> Grid:
    """`grid`, shifted by less than half a step to where each channel's values crowd.

    Flat parts of a photo give a channel one value over and over. Its rounding error is then the
    same everywhere, and later layers add that up where they would average noise away.
    """
    steps = seen.rows / grid.scale
    angles = (steps - np.floor(steps)) * (2 * np.pi)
    offset = np.arctan2(np.sin(angles).sum(0), np.cos(angles).sum(0)) / (2 * np.pi) * grid.scale
    offset += grid.offset
    before, after = (
        np.mean(((g.snap(seen.rows) - seen.rows) / grid.scale) ** 2, 0)
        for g in (grid, replace(grid, offset=offset))
    )
    helps = before - after > WORTH_ALIGNING / 12
    if seen.positions < len(seen.rows) or helps.mean() < 0.1:
        return grid
    return replace(grid, offset=np.where(after < before, offset, grid.offset).astype("float32"))


def _equalized(
    low: np.ndarray, high: np.ndarray, seen: Statistics
) -> tuple[np.ndarray, np.ndarray]:
    """A range for each channel, between its own (the finest) and the tensor's (the safest).

    The range is `widest * (own / widest) ** strength`. Leaving out each channel's most extreme
    sample shows the greatest strength at which that sample would still have fitted.
    """
    widest = (high - low).max()
    own, without = np.maximum((high - low) / widest, NARROWEST)
    strengths = np.linspace(0, 1, 21)
    missed = (own > OVERSHOOT * without ** strengths[:, None]).mean(axis=1)
    strength = strengths[missed <= OVERSHOOTING].max()
    strength = min(strength, np.interp(seen.doubt, [0, 1], [1, DOUBTFUL_STRENGTH]))
    extra = widest * own**strength - (high[0] - low[0])
    above, below = high.max() - high[0], low[0] - low.min()
    upward = above / np.maximum(above + below, 1e-30)
    # Few samples, or small ones, understate an extreme, unless two agree on it, as for ReLU6.
    margin = min(1 + 4 / seen.samples + 20 / np.sqrt(seen.positions), 2)
    margin += (HEADROOM - 1) * seen.doubt
    return (
        (low[0] - extra * (1 - upward)) * np.where(low[0] == low[1], 1, margin),
        (high[0] + extra * upward) * np.where(high[0] == high[1], 1, margin),
    )


def _symmetric(scale: np.ndarray, options: Options) -> Grid:
    zero = np.array([128], "uint8") if options.policy.zero_points else np.array([0], "int8")
    return Grid(scale.astype("float32"), zero)


def _moved(plan: Plan, var: relax.Var, grids: list[Grid]) -> Grid:
    """The grid under which each channel of a copy keeps the meaning that it had in its source."""
    vectors = [(grid.scale, grid.zero_point, grid.offset) for grid in grids]
    if len(grids) == 1 and all(vector.size == 1 for vector in vectors[0]):
        return grids[0]
    sizes = [shape_of(source)[1] for source in plan.moved[var]]
    scale, zero_point, offset = (
        np.concatenate([np.resize(part, size) for part, size in zip(parts, sizes, strict=True)])
        for parts in zip(*vectors, strict=True)
    )
    channels = plan.channels(var)
    return Grid(scale, zero_point, offset).select(slice(None) if channels is None else channels)
