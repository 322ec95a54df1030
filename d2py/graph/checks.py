"""Refusing, with a reason, what the passes cannot work on."""

import math

import tvm
from tvm import relax

from d2py.errors import InputError, UnsupportedError
from d2py.graph.ir import MAX_ELEMENTS, bindings, shape_of
from d2py.graph.names import layer_name


def check_module(mod: tvm.IRModule) -> None:
    """Raises an error unless `mod` has a `main` with static shapes, and no branches or effects.

    No tensor may have more than `MAX_ELEMENTS` elements.
    """
    if not isinstance(mod, tvm.IRModule) or "main" not in mod:
        raise InputError(
            f"Expected an IRModule with a function `main`, but got a {type(mod).__name__}. "
            "d2py.load makes one from a model."
        )
    main = mod["main"]
    lines = [*zip(main.params, main.params, strict=True), *bindings(main)]
    if not main.is_pure or any(isinstance(value, relax.If) for _, value in lines):
        raise UnsupportedError(
            "`main` has a branch or a side effect, and d2py needs plain dataflow. "
            "Export each branch as a model of its own, without run-time assertions."
        )
    for var, value in lines:
        if not isinstance(var.ty, relax.TensorType):
            continue
        sizes = getattr(var.ty.shape, "values", [None])
        if not all(isinstance(size, tvm.tirx.IntImm) for size in sizes):
            raise UnsupportedError(
                f"The shape of {layer_name(value) or var.name!r} is only known at run time. Fix "
                "the inputs' shapes with d2py.load(..., shapes=...), or cut the model before it "
                "with d2py.extract."
            )
        if math.prod(shape_of(var)) > MAX_ELEMENTS:
            raise UnsupportedError(
                f"{layer_name(value) or var.name!r} has shape {shape_of(var)}, which is over the "
                "limit of 2**30 elements in a tensor. Use a smaller batch or input."
            )
