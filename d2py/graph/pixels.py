"""Making a module take a photo's pixels as they are."""

from dataclasses import replace

import tvm
from tvm import relax

from d2py.data import InputSpec
from d2py.errors import InputError
from d2py.graph.checks import check_module
from d2py.graph.describe import card_of, image_index, with_card
from d2py.graph.ir import const, dtype_of, shape_of
from d2py.graph.names import input_names
from d2py.graph.rewrite import Rewriter


def fold_input(mod: tvm.IRModule, spec: InputSpec | None = None) -> tvm.IRModule:
    """A copy of `mod` that takes `spec.pixels(photo)` where `mod` took `spec.preprocess(photo)`.

    The new input is uint8, of shape (batch, height, width, channels). Normalizing and reordering
    it become part of the module, where `d2py.build` fuses them. `spec.name` says which of several
    inputs is the image. The spec goes on the module's card, and by default is the one that is
    there. Taught in :doc:`/doc/yolo/preprocessing`.
    """
    check_module(mod)
    names, params = input_names(mod), list(mod["main"].params)
    spec = spec or card_of(mod).spec
    if spec is None:
        raise InputError("The module's card has no input spec. Pass the InputSpec to fold.")
    index = image_index(mod, spec)
    image, dtype = params[index], dtype_of(params[index])
    if not dtype.startswith("float"):
        raise InputError(
            f"Input {names[index]!r} is {dtype}, so it takes pixels already. "
            "Fold a spec only once, into a module whose input is float."
        )
    if shape_of(image)[1:] != spec.shape[1:]:
        raise InputError(
            f"Input {names[index]!r} has shape {shape_of(image)}, but the spec makes {spec.shape}. "
            "Give the spec the model's height, width and mode, or load the model at the spec's."
        )
    batch, channels, height, width = shape_of(image)
    params[index] = relax.Var(
        image.name, relax.TensorType((batch, height, width, channels), "uint8")
    )
    x = relax.op.astype(relax.op.permute_dims(params[index], [0, 3, 1, 2]), "float32")
    if spec.offset.any():
        x = relax.op.subtract(x, const(spec.offset.reshape(1, -1, 1, 1)))
    x = relax.op.multiply(x, const(spec.scale.reshape(1, -1, 1, 1)))
    if dtype != "float32":
        x = relax.op.astype(x, dtype)
    with Rewriter(mod).function(params) as rewriter:
        rewriter.replace(image, rewriter.emit(x, names[index]))
        rewriter.copy()
    return with_card(rewriter.mod, replace(card_of(mod), spec=replace(spec, name=names[index])))
