"""Stating what a module is for, so that the file that is built from it needs no instructions."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace

import tvm

from d2py.data import Card, InputSpec
from d2py.errors import InputError
from d2py.graph.checks import check_module
from d2py.graph.ir import Dataflow, dtype_of, shape_of
from d2py.graph.names import input_names, metadata_of, with_metadata


def card_of(mod: tvm.IRModule) -> Card:
    """What is known about the module. Taught in :doc:`/doc/yolo/detection`."""
    return Card.from_dict(metadata_of(mod))


def describe(
    mod: tvm.IRModule,
    *,
    task: str | None = None,
    names: Sequence[str] | Mapping[int, str] | None = None,
    spec: InputSpec | None = None,
    layout: str | None = None,
    keypoint_shape: Sequence[int] | None = None,
) -> tvm.IRModule:
    """A copy of `mod` whose `Card` has these entries, and keeps its others.

    The spec takes its height and width from the module's input. A new task drops the old one's
    layout and keypoint shape. What cannot fit the module's input or outputs is an error.

    Taught in :doc:`/doc/yolo/detection`.
    """
    check_module(mod)
    card = card_of(mod).updated(
        task=task, names=names, spec=spec, layout=layout, keypoint_shape=keypoint_shape
    )
    if card.spec:
        index = image_index(mod, card.spec)
        name, image = input_names(mod)[index], mod["main"].params[index]
        card = replace(card, spec=card.spec.sized_for(name, shape_of(image), dtype_of(image)))
    if card.task or card.layout:
        card.layouts([shape_of(output) for output in Dataflow(mod["main"]).outputs])
    return with_card(mod, card)


def with_card(mod: tvm.IRModule, card: Card) -> tvm.IRModule:
    """A copy of `mod` with this card in place of its own, and its other metadata."""
    keys = {field.name for field in fields(Card)}
    others = {key: value for key, value in metadata_of(mod).items() if key not in keys}
    return with_metadata(mod, others | card.to_dict())


def image_index(mod: tvm.IRModule, spec: InputSpec) -> int:
    """Which input is the image: the only one, or the one that the spec names."""
    names = input_names(mod)
    if len(names) != 1 and spec.name not in names:
        raise InputError(f"The module has no input {spec.name!r}. Give the spec one of {names}.")
    return names.index(spec.name) if len(names) > 1 else 0
