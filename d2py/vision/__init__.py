"""From tensors to boxes and tracks: decoding, drawing, tracking and scoring."""

from d2py.vision.boxes import Detections, box_iou
from d2py.vision.detector import Detector
from d2py.vision.drawing import draw
from d2py.vision.evaluation import evaluate
from d2py.vision.layouts import output_layout
from d2py.vision.metrics import mean_average_precision
from d2py.vision.results import save_drawings, to_record
from d2py.vision.rotated import rotated_corners, rotated_iou
from d2py.vision.scores import ClassScore, Evaluation, Score
from d2py.vision.suppression import suppress
from d2py.vision.tracker import NanoTracker
from d2py.vision.yolo import decode

__all__ = [
    "ClassScore",
    "Detections",
    "Detector",
    "Evaluation",
    "NanoTracker",
    "Score",
    "box_iou",
    "decode",
    "draw",
    "evaluate",
    "mean_average_precision",
    "output_layout",
    "rotated_corners",
    "rotated_iou",
    "save_drawings",
    "suppress",
    "to_record",
]
