"""Float module to int8 module: annotate, calibrate, choose scales, realize, report."""

from d2py.quant.calibration import Calibration, calibrate
from d2py.quant.integer import to_integer
from d2py.quant.options import Options, QuantizationWarning
from d2py.quant.pipeline import assess, quantize
from d2py.quant.plan import Plan, annotate
from d2py.quant.reporting import Report, report
from d2py.quant.rewriting import realize
from d2py.quant.scales import Grid, choose_scales, threshold
from d2py.quant.sensitivity import narrow, protect

__all__ = [
    "Calibration",
    "Grid",
    "Options",
    "Plan",
    "QuantizationWarning",
    "Report",
    "annotate",
    "assess",
    "calibrate",
    "choose_scales",
    "narrow",
    "protect",
    "quantize",
    "realize",
    "report",
    "threshold",
    "to_integer",
]
