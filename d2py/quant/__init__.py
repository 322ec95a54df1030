"""Float module to int8 module: annotate, calibrate, choose scales, realize, report."""

from d2py.graph.pairs import Grid
from d2py.graph.policy import Policy
from d2py.quant.calibration import Calibration, calibrate, spare_masks
from d2py.quant.generated import generate_image
from d2py.quant.integer import to_integer
from d2py.quant.options import Options, QuantizationWarning
from d2py.quant.pipeline import assess, quantize
from d2py.quant.plan import Plan, annotate
from d2py.quant.reporting import Report, report
from d2py.quant.rewriting import realize
from d2py.quant.scales import choose_scales, threshold
from d2py.quant.sensitivity import narrow, protect
from d2py.quant.widening import calibrate_without_data, widen

__all__ = [
    "Calibration",
    "Grid",
    "Options",
    "Plan",
    "Policy",
    "QuantizationWarning",
    "Report",
    "annotate",
    "assess",
    "calibrate",
    "calibrate_without_data",
    "choose_scales",
    "generate_image",
    "narrow",
    "protect",
    "quantize",
    "realize",
    "report",
    "spare_masks",
    "threshold",
    "to_integer",
    "widen",
]
