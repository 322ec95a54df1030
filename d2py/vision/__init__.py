"""From tensors to boxes and tracks: decoding, drawing, tracking and scoring."""

from d2py.vision.boxes import Detections, box_iou, suppress
from d2py.vision.drawing import draw
from d2py.vision.metrics import mean_average_precision
from d2py.vision.tracker import NanoTracker
from d2py.vision.yolo import Detector, decode, output_layout

__all__ = [
    "Detections",
    "Detector",
    "NanoTracker",
    "box_iou",
    "decode",
    "draw",
    "mean_average_precision",
    "output_layout",
    "suppress",
]
