"""Loading a file at other shapes than those that it was exported for.

An exporter writes the sizes that it saw into the graph, as the targets of `Reshape` and as tables
such as YOLO's anchors. Most of them no longer fit, and the import fails. This finds those that
still fit, but mean something else. Taught in :doc:`/doc/frontends/onnx`.
"""

import json
from collections.abc import Mapping

import onnx

from d2py.errors import InputError

Shape = tuple[int, ...]
EXPORTED = "d2py.exported_shape"
REMEDY = (
    "Export the model again, at the shape that you want or with open sizes "
    "(for Ultralytics: export(format='onnx', dynamic=True))."
)


def note_exported(value: onnx.ValueInfoProto, shape: list[int]) -> None:
    """Records on an input the shape that the file had fixed, unless one is on record."""
    if all(entry.key != EXPORTED for entry in value.metadata_props):
        value.metadata_props.add(key=EXPORTED, value=json.dumps(shape))


def exported_shapes(graph: onnx.GraphProto) -> dict[str, Shape]:
    """The shape in the file, for each input that has been given another."""
    entries = ((value.name, entry) for value in graph.input for entry in value.metadata_props)
    return {name: tuple(json.loads(e.value)) for name, e in entries if e.key == EXPORTED}


def check_reshapes(
    graph: onnx.GraphProto, exported: Mapping[str, Shape], given: Mapping[str, Shape]
) -> None:
    """Compares each tensor's shape as exported with its shape under the given inputs."""
    known = exported.keys() & given.keys()
    for node in graph.node:
        if node.op_type != "Reshape" or node.output[0] not in known:
            continue
        old_x, old_y = exported[node.input[0]], exported[node.output[0]]
        x, y = given[node.input[0]], given[node.output[0]]
        hides_the_change = x != old_x and y == old_y
        mixes_samples = old_x[:1] == old_y[:1] and x[:1] != y[:1]
        if hides_the_change or mixes_samples:
            raise InputError(
                f"The file was exported for {exported_shapes(graph)}, and would give wrong results "
                f"at other shapes: the node {node.name!r}, which reshaped {old_x} to {old_y}, "
                f"would reshape {x} to {y}. {REMEDY}"
            )
