"""ONNX's node tests for the operators of vision models, and the support table made from them.

`python -m tests.frontend.node_cases` runs them and writes the table of the reference page.
"""

import re
import warnings
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from tvm import relax

import d2py
from d2py.errors import UnsupportedError
from d2py.frontend.converters import CONVERTERS, EXPANDED, FOLDED, stock
from d2py.graph.ir import Dataflow
from d2py.graph.names import with_names
from tests.frontend.models import assert_same, run

TABLE = Path(__file__).parents[2] / "doc/reference/operators.csv"
REFUSED = {"Col2Im", "Compress", "DeformConv", "NonMaxSuppression", "Unique"}
OPERATORS = {*CONVERTERS, *EXPANDED, *FOLDED, *REFUSED}

# The tests feed every input at run time. A real model holds shapes, axes and the like as constants.
SETTINGS = {
    *("axes", "axis", "ends", "k", "max", "min", "pads", "ratio", "repeats", "roi", "scales"),
    *("shape", "size", "sizes", "split", "starts", "steps", "training_mode", "constant_value"),
    *("depth", "output_shape", "values"),
}
ALL_CONSTANT = {"ConstantOfShape", "Range"}


def as_array(value):
    value = np.asarray(value) if isinstance(value, np.generic) else value
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    feeds: dict
    outputs: list


@cache
def cases():
    """The tests that take and give tensors, by operator."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        collected = collect_testcases()
    found = defaultdict(list)
    for case in collected:
        graph, op = case.model.graph, case.model.graph.node[0].op_type
        if len(graph.node) > 1 or "_expanded" in case.name or op not in OPERATORS:
            continue
        inputs, outputs = ([as_array(value) for value in part] for part in case.data_sets[0])
        if not all(isinstance(value, np.ndarray) for value in inputs + outputs):
            continue
        opset = case.model.opset_import[0]
        # A test names the opset in which its operator last changed, which for `Not` is the first.
        if opset.version < 7 and onnx.defs.get_schema(op, 7).since_version <= opset.version:
            opset.version = 7
        formal = onnx.defs.get_schema(op, opset.version).inputs
        roles = {name: role.name.lower() for name, role in zip(graph.node[0].input, formal)}
        feeds = {}
        for value, array in zip(graph.input, inputs, strict=True):
            if op in ALL_CONSTANT or (roles.get(value.name) in SETTINGS and op != "Attention"):
                graph.initializer.append(numpy_helper.from_array(array, value.name))
            else:
                feeds[value.name] = array
        found[op].append(Case(case.name, case.model, feeds, outputs))
    return found


def side_by_side(mods):
    """One module with the inputs and outputs of all of these, since one build is cheaper."""
    builder, results = relax.BlockBuilder(), []
    params = [param for mod in mods for param in mod["main"].params]
    with builder.function("main", params):
        with builder.dataflow():
            for mod in mods:
                flow = Dataflow(mod["main"])
                for var, value in flow.values.items():
                    if isinstance(var, relax.DataflowVar):
                        builder.emit_normalized(relax.VarBinding(var, value))
                results += flow.outputs
            output = builder.emit_output(relax.Tuple(results))
        builder.emit_func_output(output)
    names = [f"x{i}" for i in range(len(params))], [f"y{i}" for i in range(len(results))]
    return with_names(builder.get(), *names)


def table_row(op):
    """Runs an operator's tests, and raises if one is wrong or is refused without naming why."""
    loaded, refused = [], 0
    for case in cases()[op]:
        case.model.graph.node[0].name = "tested"
        try:
            loaded.append((case, d2py.load(case.model)))
        except UnsupportedError as error:
            assert re.search("node 'tested'|has the type|uses opset", str(error)), case.name
            refused += 1
    if loaded:
        inputs = [array for case, _ in loaded for array in case.feeds.values()]
        results = iter(run(side_by_side([mod for _, mod in loaded]), *inputs))
        for case, _ in loaded:
            try:
                assert_same([next(results) for _ in case.outputs], case.outputs)
            except AssertionError as error:
                raise AssertionError(f"{case.name} is wrong") from error
    return [op, route(op), str(len(loaded)), str(refused)]


def route(op):
    if op in CONVERTERS:
        return "TVM" if CONVERTERS[op] is stock else "d2py"
    return "definition" if op in EXPANDED else "constants" if op in FOLDED else "none"


if __name__ == "__main__":
    rows = [["Operator", "Route", "Right", "Refused"], *map(table_row, sorted(OPERATORS))]
    TABLE.write_text("".join(",".join(row) + "\n" for row in rows))
