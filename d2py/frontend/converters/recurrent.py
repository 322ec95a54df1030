"""Recurrent layers. The length is fixed, so each step becomes ordinary operators."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from tvm import relax
from tvm.relax import op

from d2py.frontend.converters.movement import reshape, split, take
from d2py.frontend.converters.table import converts
from d2py.frontend.node import Node
from d2py.graph.ir import const, dtype_of, shape_of

Activation = Callable[[relax.Expr], relax.Expr]
State = Sequence[relax.Expr]  # the hidden state, and for an LSTM the cell's too
WEIGHTS, RECURRENCE, BIAS, LENGTHS, STATE, PEEPHOLES = 1, 2, 3, 4, 5, 7  # positions of inputs


def _affine(x: relax.Expr, alpha: float, beta: float) -> relax.Expr:
    return x * const(alpha, dtype_of(x)) + const(beta, dtype_of(x))


def _elu(x: relax.Expr, alpha: float) -> relax.Expr:
    below = op.exp(op.minimum(x, const(0, dtype_of(x)))) - const(1, dtype_of(x))
    return op.nn.relu(x) + below * const(alpha, dtype_of(x))


def _thresholded(x: relax.Expr, alpha: float) -> relax.Expr:
    return op.where(op.greater(x, const(alpha, dtype_of(x))), x, const(0, dtype_of(x)))


# Each function, and the attributes from which it takes its parameters.
ALPHA, BETA = "activation_alpha", "activation_beta"
ACTIVATIONS: dict[str, tuple[Callable[..., relax.Expr], list[str]]] = {
    "affine": (_affine, [ALPHA, BETA]),
    "elu": (_elu, [ALPHA]),
    "hardsigmoid": (lambda x, a, b: op.clip(_affine(x, a, b), 0.0, 1.0), [ALPHA, BETA]),
    "leakyrelu": (op.nn.leakyrelu, [ALPHA]),
    "relu": (op.nn.relu, []),
    "scaledtanh": (
        lambda x, a, b: op.tanh(x * const(b, dtype_of(x))) * const(a, dtype_of(x)),
        [ALPHA, BETA],
    ),
    "sigmoid": (op.sigmoid, []),
    "softplus": (op.nn.softplus, []),
    "softsign": (lambda x: x / (op.abs(x) + const(1, dtype_of(x))), []),
    "tanh": (op.tanh, []),
    "thresholdedrelu": (_thresholded, [ALPHA]),
}


def _activations(node: Node, usual: Sequence[str], directions: int) -> list[list[Activation]]:
    """The functions of each direction."""
    names = [name.decode().lower() for name in node.attribute("activations") or []]
    names = names or [*usual] * directions
    if len(names) < len(usual) * directions or not set(names) <= set(ACTIVATIONS):
        node.refuse(f"activations={names} is not supported")
    parameters = {key: list(node.attribute(key, [])) for key in (ALPHA, BETA)}

    def bind(name: str) -> Activation:
        function, keys = ACTIVATIONS[name]
        if not all(parameters[key] for key in keys):
            node.refuse(f"runtimes disagree on {name} without {' and '.join(keys)}")
        values = [parameters[key].pop(0) for key in keys]
        return lambda x: node.emit(function(node.emit(x), *values))

    functions = map(bind, names)
    return [[next(functions) for _ in usual] for _ in range(directions)]


class _Cell:
    """The step of a plain RNN in one direction, and what the other cells share with it.

    Whatever does not depend on the step is bound once, so all steps share one copy of the weights.
    """

    USUAL: Sequence[str] = ("tanh",)  # activations
    STATES = 1

    def __init__(self, node: Node, direction: int, activations: Sequence[Activation]) -> None:
        self.node, self.direction, self.activations = node, direction, activations
        self.dtype, self.split = dtype_of(node.tensor(0)), partial(split, node)
        rows = node.shape(RECURRENCE)[1]
        self.recurrence = node.emit(op.permute_dims(self.input(RECURRENCE)))
        biases = const(np.zeros(2 * rows), self.dtype)
        if node.value(BIAS) is not None:
            biases = self.input(BIAS)
        self.input_bias, self.state_bias = self.split(biases, 2)

    def input(self, position: int, axis: int = 0) -> relax.Expr:
        """This direction's part of one of the node's inputs."""
        return self.node.emit(take(self.node.tensor(position), np.array(self.direction), axis))

    def gate(self, function: int, x: relax.Expr) -> relax.Expr:
        """One of the activations, after the node's `clip`."""
        if limit := self.node.attribute("clip"):
            x = op.clip(x, -limit, limit)
        return self.activations[function](x)

    def bias(self) -> relax.Expr:
        """All of the bias that can be added before the steps."""
        return self.input_bias + self.state_bias

    def step(self, projected: relax.Expr, state: State) -> State:
        """The next state. `projected` is this step's input, times the weights, plus the bias."""
        return [self.gate(0, op.matmul(state[0], self.recurrence) + projected)]


class _GruCell(_Cell):
    USUAL = ("sigmoid", "tanh")

    def __init__(self, node: Node, direction: int, activations: Sequence[Activation]) -> None:
        super().__init__(node, direction, activations)
        self.resets_last = node.attribute("linear_before_reset")  # as PyTorch does
        self.cut = [2 * node.shape(RECURRENCE)[2]]  # between the two gates and the candidate
        self.to_gates, self.to_candidate = self.split(self.recurrence, self.cut)

    def bias(self) -> relax.Expr:
        return self.input_bias if self.resets_last else super().bias()

    def step(self, projected: relax.Expr, state: State) -> State:
        (hidden,), (gates, candidate) = state, self.split(projected, self.cut)
        if self.resets_last:
            past = op.matmul(hidden, self.recurrence) + self.state_bias
            past_gates, past_candidate = self.split(past, self.cut)
            update, reset = self.split(self.gate(0, past_gates + gates), 2)
            candidate = self.gate(1, reset * past_candidate + candidate)
        else:
            update, reset = self.split(self.gate(0, op.matmul(hidden, self.to_gates) + gates), 2)
            candidate = self.gate(1, op.matmul(reset * hidden, self.to_candidate) + candidate)
        # (1 - update) * candidate + update * hidden
        return [self.node.emit(candidate + update * (hidden - candidate))]


class _LstmCell(_Cell):
    USUAL = ("sigmoid", "tanh", "tanh")
    STATES = 2

    def __init__(self, node: Node, direction: int, activations: Sequence[Activation]) -> None:
        super().__init__(node, direction, activations)
        self.peepholes = {}
        if node.value(PEEPHOLES) is not None:
            self.peepholes = dict(zip("iof", self.split(self.input(PEEPHOLES), 3), strict=True))

    def step(self, projected: relax.Expr, state: State) -> State:
        hidden, cell = state
        parts = self.split(op.matmul(hidden, self.recurrence) + projected, 4)
        sums = dict(zip("iofc", parts, strict=True))  # input, output, forget, candidate

        def gate(name: str, seen: relax.Expr) -> relax.Expr:
            peephole = self.peepholes.get(name)
            return self.gate(0, sums[name] if peephole is None else sums[name] + peephole * seen)

        admitted = gate("i", cell)
        coupled = self.node.attribute("input_forget")
        kept = const(1, self.dtype) - admitted if coupled else gate("f", cell)
        cell = self.node.emit(kept * cell + admitted * self.gate(1, sums["c"]))
        return [self.node.emit(gate("o", cell) * self.activations[2](cell)), cell]


CELLS = {"RNN": _Cell, "GRU": _GruCell, "LSTM": _LstmCell}
# For each of a node's directions, whether it starts at the last step.
BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _sweep(cell: _Cell, x: relax.Expr, backwards: bool) -> list[relax.Expr]:
    """One direction's hidden states at all steps, then its last state. `x` has the steps first."""
    node, (steps, batch, _) = cell.node, shape_of(x)
    zeros = const(np.zeros((batch, node.shape(RECURRENCE)[2])), cell.dtype)
    state: State = [
        zeros if node.value(index) is None else cell.input(index, node.attribute("layout", 0))
        for index in range(STATE, STATE + cell.STATES)
    ]
    lengths = node.value(LENGTHS)
    is_full = lengths is None or (isinstance(lengths, np.ndarray) and (lengths == steps).all())

    def within(step: int, value: relax.Expr, otherwise: relax.Expr) -> relax.Expr:
        """`value` for the sequences that are long enough to have this step."""
        if is_full:
            return value
        has_step = op.greater(op.reshape(node.tensor(LENGTHS), (batch, 1)), const(step, "int32"))
        return node.emit(op.where(has_step, value, otherwise))

    # The inputs do not depend on the state, so one product serves all steps.
    rows = reshape(x, (steps * batch, shape_of(x)[2]))
    projected = op.matmul(rows, op.permute_dims(cell.input(WEIGHTS))) + cell.bias()
    inputs, hidden = cell.split(projected, steps, axis=0), [zeros] * steps
    for step in reversed(range(steps)) if backwards else range(steps):
        after = cell.step(inputs[step], state)
        hidden[step] = within(step, after[0], zeros)
        state = [within(step, new, old) for new, old in zip(after, state, strict=True)]
    return [op.concat(hidden), *(within(0, last, zeros) for last in state)]


@converts(*CELLS)
def _recurrent(node: Node) -> tuple[relax.Expr, ...]:
    kind, backwards = CELLS[node.proto.op_type], BACKWARDS.get(node.attribute("direction"), [])
    directions, _, width = node.shape(RECURRENCE)
    if len(backwards) != directions or node.attribute("hidden_size", width) != width:
        node.refuse(f"its direction and hidden_size do not fit its weights, {node.shape(WEIGHTS)}")
    batch_first = node.attribute("layout")
    x = node.emit(op.permute_dims(node.tensor(0), [1, 0, 2])) if batch_first else node.tensor(0)
    steps, batch, _ = shape_of(x)
    activations = _activations(node, kind.USUAL, directions)
    sweeps = [_sweep(kind(node, d, activations[d]), x, backwards[d]) for d in range(directions)]

    # Side by side, the directions are in the order that the next layer usually asks for.
    hidden, *last = (op.concat(list(parts), 1) for parts in zip(*sweeps, strict=True))
    hidden = op.reshape(hidden, (steps, batch, directions, width))
    last = [op.reshape(state, (batch, directions, width)) for state in last]
    if batch_first:
        return op.permute_dims(hidden, [1, 0, 2, 3]), *last
    return op.permute_dims(hidden, [0, 2, 1, 3]), *(op.permute_dims(s, [1, 0, 2]) for s in last)
