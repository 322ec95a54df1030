"""Finding the few tensors and layers that 8 bits would ruin, and those that can do with 7."""

from collections.abc import Callable
from functools import partial

import numpy as np
from tvm import relax

from d2py import agreement
from d2py.graph.ir import is_constant, multiply_adds
from d2py.graph.pairs import Grid
from d2py.quant.calibration import Calibration
from d2py.quant.masks import unmasked
from d2py.quant.plan import Plan
from d2py.quant.probe import NO_ROUNDING, from_rows
from d2py.quant.scales import choose_scales
from d2py.quant.weights import Weights

Trial = Callable[..., float]
Grids = dict[relax.Var, Grid]
Variances = dict[relax.Var, np.ndarray]  # for each channel

# Noise is measured against the signal's variance, and at the last layers unless it says otherwise.
GOOD_ENOUGH = 10**-2.1  # 21 dB
SUSPECT = 0.02  # of all the noise, from one tensor alone
PRICE_OF_TENSOR, PRICE_OF_WORK = 0.25, 40.0  # dB that float must win: a tensor, all multiply-adds
WEIGHT_NOISE = 1e-2  # 20 dB, at the layer's own output
MOST_IN_FLOAT = 0.15  # of the multiply-adds
PRICE_OF_A_BIT = 4.0  # dB that seven bits may lose, in inputs and weights, were all layers to gain
SMALLEST_GROUP = 0.04  # of the multiply-adds: a trial costs more time than splitting it could win


class Noise:
    """Sums up, sample by sample, how far a tensor lies from its float reference."""

    def __init__(self) -> None:
        self.count, self.total, self.squares, self.error = 0, 0.0, 0.0, 0.0

    def add(self, reference: np.ndarray, actual: np.ndarray) -> None:
        actual, reference = unmasked(actual, reference)
        self.count += reference.size
        self.total += float(reference.sum(dtype="float64"))
        self.squares += float(np.square(reference).sum(dtype="float64"))
        self.error += float(np.square(actual - reference).sum(dtype="float64"))

    @property
    def ratio(self) -> float:
        """The error's power against the reference's variance, or its power if it is constant."""
        variance = self.squares - self.total**2 / self.count
        signal = variance if variance > 1e-6 * self.squares else self.squares
        return self.error / signal if signal else 0.0


def decibels(noise: float) -> float:
    """A noise ratio as signal to noise. Each 6 dB are worth one bit."""
    return agreement.decibels(1, max(noise, 1e-15))


def protect(plan: Plan, calibration: Calibration) -> Plan:
    """`plan`, with what is most sensitive to rounding left in float.

    Taught in :doc:`/doc/quantization/mobilenet`.
    """
    grids = choose_scales(plan, calibration)
    work = {layer: multiply_adds(plan.flow.value(layer)) for layer in plan.int8_layers}

    def without(var: relax.Var, reason: str) -> Plan:
        return Plan(plan.mod, plan.options, {**plan.keep, var: reason})

    def in_float(other: Plan) -> float:
        return sum(work[v] for v in work.keys() - other.int8_layers) / max(sum(work.values()), 1)

    for layer in work:
        call = plan.flow.value(layer)
        if is_constant(call.args[1]) and plan.equalizes(data := call.args[0]):
            noise = Weights(call, grids[data], plan.options).noise(calibration.statistics[data])
            if noise > WEIGHT_NOISE:
                tried = without(layer, f"its int8 weights give only {decibels(noise):.0f} dB")
                plan = tried if in_float(tried) <= MOST_IN_FLOAT else plan

    noise_of = partial(_trial(plan, calibration), grids)
    noise = noise_of(plan.rounded)
    if noise <= GOOD_ENOUGH:
        return plan
    # Suspects go cumulatively: sparing one tensor may win nothing until the next is spared too.
    best, best_score = plan, decibels(noise) - PRICE_OF_WORK * in_float(plan)
    suspects = sorted(_search(plan.rounded, noise_of, SUSPECT * noise), key=lambda s: -s[0])
    for count, (alone, var) in enumerate(suspects, 1):
        tried = without(var, f"rounding {plan.name(var)} alone gives {decibels(alone):.0f} dB")
        if in_float(tried) <= MOST_IN_FLOAT:
            plan, noise = tried, noise_of(tried.rounded)
            score = decibels(noise) - PRICE_OF_WORK * in_float(plan) - PRICE_OF_TENSOR * count
            if score > best_score:
                best, best_score = plan, score
    return best


def narrow(plan: Plan, calibration: Calibration) -> Plan:
    """`plan`, with seven-bit inputs for the layers that gain more speed by it than they add noise.

    Taught in :doc:`/doc/kernels/network`.
    """
    work = {layer: multiply_adds(plan.flow.value(layer)) for layer in plan.int8_layers}
    suited = plan.narrowable
    if not suited or not plan.options.calibrated:
        return plan
    trial, eight = _trial(plan, calibration), choose_scales(plan, calibration)
    all_seven = Plan(plan.mod, plan.options, plan.keep, suited)
    seven = choose_scales(all_seven, calibration)
    exact, coarse = _weight_errors(plan, calibration, eight, seven)

    def snr_with(layers: list[relax.Var]) -> float:
        grids = eight | {var: seven[var] for var in plan.read_by(layers) & seven.keys()}
        errors = exact | {layer: coarse[layer] for layer in layers}
        return decibels(trial(grids, plan.rounded, errors))

    # All the layers are tried at once, and a group that costs too much is tried again in halves.
    snr, groups, chosen = snr_with([]), [suited], plan.seven_bit
    while groups:
        group = groups.pop()
        share = sum(work[layer] for layer in group) / sum(work.values())
        lower = snr_with(chosen + group)
        if snr - lower <= PRICE_OF_A_BIT * share:
            chosen, snr = chosen + group, lower
        elif len(group) > 1 and share > SMALLEST_GROUP:
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
    return Plan(plan.mod, plan.options, plan.keep, chosen)


def _weight_errors(
    plan: Plan, calibration: Calibration, eight: Grids, seven: Grids
) -> tuple[Variances, Variances]:
    """The variance that each layer's rounded weights add to its output: on eight bits, on seven.

    The seven-bit kernel adds up three weights in a byte, so a bar of equal ones loses 1.6 bits.
    """
    found = calibration.probe(calibration.samples[0])
    exact, coarse = {}, {}
    for layer in plan.narrowable:
        call = plan.flow.value(layer)
        data = call.args[0]
        image = from_rows(found[data], data, plan.axis(data)).transpose(0, 2, 3, 1)
        exact[layer] = Weights(call, eight[data], plan.options).error_variance(image)
        narrowed = Weights(call, seven[data], plan.options, seven_bit=True)
        coarse[layer] = narrowed.error_variance(image)
    return exact, coarse


def _trial(plan: Plan, calibration: Calibration) -> Trial:
    """A function that measures the noise at the last layers with only some tensors rounded.

    Real and generated samples count apart, so that strong signals do not hide noise in faint ones.
    """
    probe, real, stand_ins = calibration.probe, calibration.samples, calibration.stand_ins
    kept = max(len(real) - len(stand_ins), len(stand_ins))  # stand-ins replace up to half
    groups = [real[:kept], stand_ins] if stand_ins else [real]

    def noise_of(grids: Grids, group: list[relax.Var], errors: Variances | None = None) -> float:
        roundings = {var: (grids[var].scale, grids[var].offset) for var in group if var in grids}
        for layer, variance in (errors or {}).items():
            # Rounding adds a variance of step**2 / 12, so it can stand in for any other error.
            step, offset = roundings.get(layer, (np.float32(NO_ROUNDING), np.zeros(1, "float32")))
            step = np.hypot(np.resize(step, variance.shape), np.sqrt(12 * variance))
            roundings[layer] = step.astype("float32"), offset
        ratios = []
        for samples in groups:
            noises = [Noise() for _ in plan.heads]
            for sample in samples:
                reference, found = probe.reference(sample), probe(sample, roundings)
                for noise, head in zip(noises, plan.heads):
                    noise.add(reference[head], found[head])
            ratios += [noise.ratio for noise in noises]
        return sum(ratios) / max(len(ratios), 1)

    return noise_of


def _search(group: list[relax.Var], noise_of: Trial, limit: float) -> list[tuple[float, relax.Var]]:
    """Each tensor whose noise is over `limit`. Noise adds up, so a quiet group holds none."""
    if not group or (noise := noise_of(group)) <= limit:
        return []
    if len(group) == 1:
        return [(noise, group[0])]
    middle = len(group) // 2
    return _search(group[:middle], noise_of, limit) + _search(group[middle:], noise_of, limit)
