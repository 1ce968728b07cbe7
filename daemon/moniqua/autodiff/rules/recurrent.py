"""LSTM, GRU and RNN as two Scans: one runs forward and keeps its gates, and one runs back through time.

Inside a Scan, values are shaped (features, batch). In that order the runtime does not repack the weights at
every time step, and each gate is contiguous. A time step does one product, of [W R b] with [x; h; 1].
"""

from collections.abc import Sequence
from typing import Protocol

from moniqua.autodiff.builder import Builder, Unsupported
from moniqua.autodiff.node import Node
from moniqua.autodiff.table import Gradients, lowering

Names = Sequence[str]

_MOST_COLUMNS_A_SAMPLE = 4


class Cell(Protocol):
    """One step's arithmetic. `states` is (h,) or (h, c)."""

    w: str  # the weights of x
    weights: list[str]  # each multiplies one stack of [x; h; 1]

    def forward(self, x: str, states: Names, one: str) -> tuple[Names, Names, Names]:
        """The next states, the stack that each of `weights` multiplied, and what `backward` needs."""

    def backward(self, grads: Names, kept: Names) -> tuple[Names, Names]:
        """From the next states' gradients, those of the states and of each product."""


class _Parts:
    """One direction's weights, and steps that the cells share."""

    def __init__(self, b: Builder, node: Node, direction: int) -> None:
        self.b = b
        rows = b.sizes(node.inputs[1])[1]
        self.hidden = b.sizes(node.inputs[2])[2]
        self.w, self.r = (b.op("Gather", name, direction) for name in node.inputs[1:3])
        biases = b.op("Gather", node.input(3), direction) if node.input(3) else b.constant([0.0] * 2 * rows)
        self.w_bias, self.r_bias = b.ops(2, "Split", b.reshape(biases, [-1, 1]), [rows, rows])
        self.joined = b.op("Concat", self.w, self.r, b.add(self.w_bias, self.r_bias), axis=1)

    def stack(self, *parts: str) -> str:
        return self.b.concat(parts, 0)

    def cut(self, x: str, *sizes: int) -> list[str]:
        return self.b.ops(len(sizes), "Split", x, sizes)

    def through_tanh(self, grad: str, y: str) -> str:
        return self.b.sub(grad, self.b.mul(self.b.mul(grad, y), y))

    def through_sigmoid(self, grad: str, y: str) -> str:
        scaled = self.b.mul(grad, y)
        return self.b.sub(scaled, self.b.mul(scaled, y))


class _Rnn(_Parts):
    def __init__(self, b: Builder, node: Node, direction: int) -> None:
        super().__init__(b, node, direction)
        self.activation = node.get("activations", [b"Tanh"] * 2)[direction].decode()
        self.weights, self.back = [self.joined], b.transpose(self.r, 1, 0)

    def forward(self, x: str, states: Names, one: str) -> tuple[Names, Names, Names]:
        stacked = self.stack(x, states[0], one)
        h = self.b.op(self.activation, self.b.op("MatMul", self.joined, stacked))
        return [h], [stacked], [h]

    def backward(self, grads: Names, kept: Names) -> tuple[Names, Names]:
        b, [grad], [h] = self.b, grads, kept
        to_sum = self.through_tanh(grad, h) if self.activation == "Tanh" else b.mul(grad, b.op("Sign", h))
        return [b.op("MatMul", self.back, to_sum)], [to_sum]


class _Lstm(_Parts):
    """The rows are in ONNX's order: the input, output and forget gates, then the candidate."""

    def __init__(self, b: Builder, node: Node, direction: int) -> None:
        super().__init__(b, node, direction)
        self.weights, self.back = [self.joined], b.transpose(self.r, 1, 0)

    def forward(self, x: str, states: Names, one: str) -> tuple[Names, Names, Names]:
        b, (h, c) = self.b, states
        stacked = self.stack(x, h, one)
        *sums, last = self.cut(b.op("MatMul", self.joined, stacked), *[self.hidden] * 4)
        enter, leave, keep = (b.op("Sigmoid", part) for part in sums)
        candidate = b.op("Tanh", last)
        remembered = b.mul(keep, c)
        c = b.add(remembered, b.mul(enter, candidate))
        squashed = b.op("Tanh", c)
        return [b.mul(leave, squashed), c], [stacked], [enter, leave, keep, candidate, remembered, squashed]

    def backward(self, grads: Names, kept: Names) -> tuple[Names, Names]:
        b, (to_h, to_c), (enter, leave, keep, candidate, remembered, squashed) = self.b, grads, kept

        def gated_tanh(grad: str, gate: str, y: str) -> tuple[str, str]:
            """The gradients of a and z in sigmoid(a) * tanh(z), given the two factors."""
            passed = b.mul(grad, gate)
            product = b.mul(passed, y)
            return b.sub(product, b.mul(product, gate)), b.sub(passed, b.mul(product, y))

        to_leave, through_h = gated_tanh(to_h, leave, squashed)
        to_c = b.add(to_c, through_h)
        to_enter, to_candidate = gated_tanh(to_c, enter, candidate)
        to_old_c = b.mul(to_c, keep)
        to_sums = self.stack(to_enter, to_leave, b.mul(b.sub(to_c, to_old_c), remembered), to_candidate)
        return [b.op("MatMul", self.back, to_sums), to_old_c], [to_sums]


class _Gru(_Parts):
    """The rows are the update and reset gates, then the candidate, whose terms in x and h stay apart."""

    def __init__(self, b: Builder, node: Node, direction: int) -> None:
        super().__init__(b, node, direction)
        self.reset_last = bool(node.get("linear_before_reset"))
        gates = 2 * self.hidden
        halves = (b.op("Concat", *half, axis=1) for half in ((self.w, self.w_bias), (self.r, self.r_bias)))
        self.weights = [b.slice(self.joined, 0, 0, gates), *(b.slice(half, 0, gates) for half in halves)]
        self.back = [b.transpose(b.slice(self.r, 0, *rows), 1, 0) for rows in ((0, gates), (gates,))]

    def forward(self, x: str, states: Names, one: str) -> tuple[Names, Names, Names]:
        b, [h] = self.b, states
        stacks = [self.stack(x, h, one), self.stack(x, one)]
        gates = b.op("Sigmoid", b.op("MatMul", self.weights[0], stacks[0]))
        update, reset = self.cut(gates, self.hidden, self.hidden)
        stacks.append(self.stack(h if self.reset_last else b.mul(reset, h), one))
        fed, recalled = (b.op("MatMul", self.weights[index], stacks[index]) for index in (1, 2))
        candidate = b.op("Tanh", b.add(fed, b.mul(reset, recalled) if self.reset_last else recalled))
        gap = b.sub(h, candidate)
        gated = recalled if self.reset_last else h
        return [b.add(candidate, b.mul(update, gap))], stacks, [update, reset, candidate, gap, gated]

    def backward(self, grads: Names, kept: Names) -> tuple[Names, Names]:
        b, [grad], (update, reset, candidate, gap, gated) = self.b, grads, kept
        carried = b.mul(grad, update)
        to_fed = self.through_tanh(b.sub(grad, carried), candidate)
        to_recalled = b.mul(to_fed, reset) if self.reset_last else to_fed
        to_h = b.op("MatMul", self.back[1], to_recalled)
        to_reset = b.mul(to_fed if self.reset_last else to_h, gated)
        to_h = to_h if self.reset_last else b.mul(to_h, reset)
        to_gates = self.stack(
            self.through_sigmoid(b.mul(grad, gap), update), self.through_sigmoid(to_reset, reset)
        )
        to_h = b.add(b.add(carried, to_h), b.op("MatMul", self.back[0], to_gates))
        return [to_h], [to_gates, to_fed, to_recalled]


_CELLS: dict[str, type[_Rnn | _Lstm | _Gru]] = {"RNN": _Rnn, "LSTM": _Lstm, "GRU": _Gru}
_ACTIVATIONS = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"]}


def _scan(b: Builder, body: object, states: Names, series: Names, outputs: int, reverse: bool) -> list[str]:
    """Each output series lines up with the input series, whichever way time runs."""
    return b.ops(
        len(states) + outputs,
        "Scan",
        *states,
        *series,
        body=body,
        num_scan_inputs=len(series),
        scan_input_directions=[int(reverse)] * len(series),
        scan_output_directions=[int(reverse)] * outputs or None,
    )


def _unroll(b: Builder, cell: Cell, x: str, starts: Names, live: Names, reverse: bool) -> list[str]:
    """Returns h at every step, then the last states. `live` may hold a mask that is 0 past a sample's end."""
    count, products = len(starts), len(cell.weights)
    one = b.op("Expand", 1.0, b.vector([1, b.dim(x, 2)]))

    def forward(*names: str) -> list[str]:
        old, (step, *mask) = names[:count], names[count:]
        states, stacks, kept = cell.forward(step, old, one)
        shown = states[0]
        if mask:
            shown = b.mul(shown, mask[0])
            states = [
                b.add(was, b.mul(b.sub(now, was), mask[0])) for was, now in zip(old, states, strict=True)
            ]
        return [*states, shown, *stacks, *kept]

    body = b.subgraph(forward, [2] * (count + 1 + len(live)))
    results = _scan(b, body, starts, [x, *live], len(body.output) - count, reverse)
    ends, (shown, *rest) = results[:count], results[count:]
    stacks, kept = rest[:products], rest[products:]
    b.declare(shown, [(x, 0), (starts[0], 0), (x, 2)])
    for end in ends:
        b.same_shape(end, starts[0])

    # Adding to the weights' gradients at each time step saves storing and transposing a series. That pays
    # unless the weights are much larger than one time step's values.
    running = products if b.sizes(cell.weights[0])[1] <= _MOST_COLUMNS_A_SAMPLE * b.forms.batch_size else 0
    w_back = b.transpose(cell.w, 1, 0)

    def backward(*names: str) -> list[str]:
        carried, totals, rest = names[:count], names[count : count + running], names[count + running :]
        inputs, (to_shown, *saved) = rest[:running], rest[running:]
        grads = [b.add(carried[0], to_shown), *carried[1:]]
        if live:
            mask = saved.pop()
            grads = [b.mul(grad, mask) for grad in grads]
        to_old, to_products = cell.backward(grads, saved)
        if live:
            to_old = [
                b.add(new, b.sub(was, b.mul(was, mask))) for new, was in zip(to_old, carried, strict=True)
            ]
        if not running:
            return [*to_old, *to_products]
        sums = [b.op("Gemm", *three, transB=1) for three in zip(to_products, inputs, totals, strict=True)]
        to_x = b.op("MatMul", w_back, b.concat(to_products[:2], 0))
        return [*to_old, *sums, *([to_x] if x in b.varying else [])]

    def pullback(*grads: str | None) -> Gradients:
        to_shown, *to_ends = (g or b.zeros_like(y) for g, y in zip(grads, [shown, *ends], strict=True))
        states = [*to_ends, *map(b.zeros_like, cell.weights[:running])]
        series = [*stacks[:running], to_shown, *kept, *live]
        body = b.subgraph(backward, [2] * (len(states) + len(series)))
        found = _scan(b, body, states, series, len(body.output) - len(states), not reverse)
        if running:
            return [*found[:count], found[-1] if x in b.varying else None, *found[count : len(states)]]
        to_products = [b.op("Flatten", b.transpose(part, 1, 0, 2)) for part in found[count:]]
        to_weights = [  # The product is quicker with its narrow operand on the left.
            b.transpose(b.op("Gemm", b.op("Flatten", b.transpose(stack, 1, 0, 2)), part, transB=1), 1, 0)
            for part, stack in zip(to_products, stacks, strict=True)
        ]
        fed = b.concat(to_products[:2], 0)  # a GRU's third product does not read x
        to_x = b.reshape(b.op("Gemm", cell.w, fed, transA=1), [b.dim(x, axis) for axis in (1, 0, 2)])
        return [*found[:count], b.transpose(to_x, 1, 0, 2), *to_weights]

    return b.with_gradients([shown, *ends], [*starts, x, *cell.weights], pullback)


def _check(node: Node, directions: int) -> None:
    if node.get("clip") or node.get("input_forget") or node.input(7):
        raise Unsupported("has clipping, coupled gates or peepholes")
    names = node.get("activations", [])
    usual = (
        set(names) <= {b"Tanh", b"Relu"} if node.op == "RNN" else names == _ACTIVATIONS[node.op] * directions
    )
    if names and not usual:
        raise Unsupported("has unusual activations")


@lowering(*_CELLS)
def recurrent(b: Builder, node: Node) -> list[str]:
    reverses = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    directions, batch_first = reverses[node.get("direction", "forward")], node.get("layout", 0)
    _check(node, len(directions))
    x = b.transpose(node.inputs[0], *((1, 2, 0) if batch_first else (0, 2, 1)))
    live = []
    if node.input(4):
        steps = b.op("CumSum", b.op("Expand", 1.0, b.vector([b.dim(x, 0), 1, 1])), 0)
        live = [b.to_float(b.op("LessOrEqual", steps, b.to_float(node.input(4))))]
    zeros = b.op("ConstantOfShape", b.vector([b.sizes(node.inputs[2])[2], b.dim(x, 2)]))
    runs = []
    for direction, reverse in enumerate(directions):
        starts = [
            b.transpose(b.op("Gather", given, direction, axis=batch_first), 1, 0) if given else zeros
            for given in map(node.input, (5, 6) if node.op == "LSTM" else (5,))
        ]
        runs.append(_unroll(b, _CELLS[node.op](b, node, direction), x, starts, live, reverse))
    shown, *ends = (
        b.concat([b.op("Unsqueeze", part, [-3]) for part in parts], -3) for parts in zip(*runs, strict=True)
    )
    return [
        b.transpose(shown, *((3, 0, 1, 2) if batch_first else (0, 1, 3, 2))),
        *(b.transpose(end, *((2, 0, 1) if batch_first else (0, 2, 1))) for end in ends),
    ]
