"""Decompositions of RNN, GRU and LSTM layers and cells.

`WHOLE` records each layer, and the gates of each cell, as one op with its own kernel. `UNROLLED` records
plain arithmetic for every time step.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from meshwright.decompositions.emitter import defined_by, differentiable_gradients
from meshwright.kernels.recurrent import (
    gru_gates,
    gru_gates_backward,
    lstm_gates,
    lstm_gates_backward,
    recurrent_layer,
    recurrent_layer_backward,
)
from meshwright.torch_internals import OpOverload

aten = torch.ops.aten

State = Sequence[Tensor]  # The hidden state, and an LSTM's cell state.
# Takes the kind, the inputs, and each direction's first state and weights. Returns outputs and last states.
Layer = Callable[[str, Tensor, Sequence[State], Sequence[Sequence[Tensor]]], tuple[Tensor, list[State]]]


class _LayerWeights(NamedTuple):
    """The weights of one direction of one layer."""

    of_input: Tensor
    of_hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None

    @classmethod
    def of(cls, listed: Sequence[Tensor]) -> "_LayerWeights":
        return cls(listed[0], listed[1], projection=listed[2]) if len(listed) == 3 else cls(*listed)


# The unrolled forms record the same ops as PyTorch does on a CPU, so that a plan made there suits a GPU too.


def _lstm_step(gates: Tensor, cell: Tensor) -> State:
    write, forget, candidate, read = gates.unsafe_chunk(4, 1)
    write, forget, candidate, read = write.sigmoid_(), forget.sigmoid_(), candidate.tanh_(), read.sigmoid_()
    cell = (forget * cell).add_(write * candidate)
    return read * cell.tanh(), cell


def _gru_step(of_input: Sequence[Tensor], of_hidden: Sequence[Tensor], hidden: Tensor) -> Tensor:
    reset, keep = (of_hidden[gate].add_(of_input[gate]).sigmoid_() for gate in (0, 1))
    candidate = of_input[2].add(of_hidden[2].mul_(reset)).tanh_()
    return (hidden - candidate).mul_(keep).add_(candidate)


def _step(kind: str, input_gates: Tensor, state: State, weights: _LayerWeights) -> State:
    """Returns the state after one time step. `input_gates` is that step's input, already projected."""
    of_input = input_gates.unsafe_chunk(3, 1) if kind == "gru" else ()
    hidden_gates = linear(state[0], weights.of_hidden, weights.hidden_bias)
    if kind == "gru":
        return (_gru_step(of_input, hidden_gates.unsafe_chunk(3, 1), state[0]),)
    gates = hidden_gates.add_(input_gates)
    if kind != "lstm":
        return (gates.tanh() if kind == "rnn_tanh" else gates.relu(),)
    hidden, cell = _lstm_step(gates, state[1])
    return hidden if weights.projection is None else hidden @ weights.projection.t(), cell


def _unrolled_layer(
    kind: str,
    x: Tensor,
    states: Sequence[State],
    listed: Sequence[Sequence[Tensor]],
    lengths: Tensor | None = None,
) -> tuple[Tensor, list[State]]:
    outputs, last = [], []
    for order, state, weights in zip((1, -1), states, map(_LayerWeights.of, listed)):
        steps = []
        for time, input_gates in [*enumerate(linear(x, weights.of_input, weights.input_bias).unbind(0))][
            ::order
        ]:
            old, state = state, _step(kind, input_gates, state, weights)
            output = state[0]
            if lengths is not None:
                is_real = (lengths > time).unsqueeze(1)
                output, state = output * is_real, [torch.where(is_real, *pair) for pair in zip(state, old)]
            steps.append(output)
        outputs.append(torch.stack(steps[::order]))
        last.append(state)
    return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0], last


def _unrolled_cell(
    kind: str, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any
) -> Any:
    if kind == "gru":
        return _step(kind, linear(input, w_ih, b_ih), (hx,), _LayerWeights(w_ih, w_hh, b_ih, b_hh))[0]
    return _lstm_step(linear(hx[0], w_hh, b_hh).add_(linear(input, w_ih, b_ih)), hx[1])


def _split_evenly(tensors: Sequence[Tensor], parts: int) -> list[Sequence[Tensor]]:
    size = len(tensors) // parts
    return [tensors[start : start + size] for start in range(0, len(tensors), size)]


def _by_direction(stacked: Sequence[Tensor]) -> list[State]:
    """Converts states that are stacked on dim 0 to one `State` for each direction of each layer."""
    return list(zip(*(x.unbind(0) for x in stacked)))


def _stacked(states: Sequence[State]) -> list[Tensor]:
    """Undoes `_by_direction`. It stacks the cell states before the hidden ones, because PyTorch does."""
    cell_first = [torch.stack(parts) for parts in reversed(list(zip(*states)))]
    return cell_first[::-1]


def stack_of_layers(
    layer: Layer,
    kind: str,
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    num_layers: int,
    dropout: float,
    train: bool,
    batch_first: bool,
    dropped: Callable[[Tensor, float], Tensor] = torch.nn.functional.dropout,
    **_: Any,
) -> tuple[Tensor, ...]:
    """Computes `torch.lstm`, `gru`, `rnn_tanh` or `rnn_relu`, by calling `layer` for each of its layers."""
    x = input.transpose(0, 1) if batch_first else input
    first = _by_direction(hx if kind == "lstm" else [hx])
    weights, directions = _split_evenly(params, len(first)), len(first) // num_layers
    last: list[State] = []
    for start in range(0, len(first), directions):
        if start and dropout and train:
            x = dropped(x, dropout)
        x, states = layer(kind, x, first[start : start + directions], weights[start : start + directions])
        last += states
    final = _stacked(last)
    return x.transpose(0, 1) if batch_first else x, *final


class _FusedLayer(torch.autograd.Function):
    """Records a layer as one op. It takes the input, the states stacked by direction, and the weights.

    `lengths` are those of the rows of a packed sequence, or None.
    """

    @staticmethod
    def forward(ctx: Any, kind: str, lengths: Tensor | None, x: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        ctx.kind, ctx.packing = kind, {} if lengths is None else {"lengths": lengths}
        ctx.save_for_backward(x, *rest)
        operands = _FusedLayer.operands(kind, x, *rest)
        directions, _, features = rest[0].shape
        outputs = x.new_empty(*x.shape[:2], directions * features)
        results = (outputs, *(state.new_empty(state.shape) for state in operands["states"]))
        return defined_by(recurrent_layer, results, kind=kind, **operands, **ctx.packing)

    @staticmethod
    def operands(kind: str, x: Tensor, *rest: Tensor) -> dict[str, Any]:
        count = 2 if kind == "lstm" else 1
        return {"x": x, "states": rest[:count], "weights": rest[count:]}

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        kind, saved = ctx.kind, ctx.saved_tensors

        def unrolled(*tensors: Tensor) -> list[Tensor]:
            x, stacked, weights = _FusedLayer.operands(kind, *tensors).values()
            states = _by_direction(stacked)
            outputs, last = _unrolled_layer(
                kind, x, states, _split_evenly(weights, len(states)), **ctx.packing
            )
            return [outputs, *_stacked(last)]

        if torch.is_grad_enabled():
            return None, None, *differentiable_gradients(unrolled, saved, grads)
        found = {i: x.new_empty(x.shape) for i, x in enumerate(saved) if ctx.needs_input_grad[2 + i]}
        operands = {
            "kind": kind,
            "grads": grads,
            **_FusedLayer.operands(kind, *saved),
            "wanted": tuple(found),
            **ctx.packing,
        }
        defined_by(recurrent_layer_backward, tuple(found.values()), **operands)
        return None, None, *map(found.get, range(len(saved)))


def fused_layer(
    kind: str,
    x: Tensor,
    states: Sequence[State],
    listed: Sequence[Sequence[Tensor]],
    lengths: Tensor | None = None,
) -> tuple[Tensor, list[State]]:
    """Records one layer as one op, or unrolls it if its input is empty or its operands' dtypes differ."""
    operands, device = [x, *_stacked(states), *(w for weights in listed for w in weights)], x.device.type
    if torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64:
        operands = [operand.to(torch.get_autocast_dtype(device)) for operand in operands]
    if len({operand.dtype for operand in operands}) > 1 or x.numel() == 0:
        return _unrolled_layer(kind, x, states, listed, lengths)
    outputs, *last = _FusedLayer.apply(kind, lengths, *operands)
    return outputs, _by_direction(last)


class _LstmGates(torch.autograd.Function):
    """Records what follows an LSTM cell's two matmuls as one op."""

    @staticmethod
    def forward(ctx: Any, input_gates: Tensor, hidden_gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        results = tuple(cell.new_empty(like.shape) for like in (cell, cell, input_gates))
        defined_by(lstm_gates, results, input_gates=input_gates, hidden_gates=hidden_gates, cell=cell)
        ctx.save_for_backward(input_gates, hidden_gates, cell, *results[1:])
        return results[0], results[1]

    @staticmethod
    def backward(ctx: Any, hidden_grad: Tensor, cell_grad: Tensor) -> Any:
        *operands, new_cell, saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            grads = hidden_grad, cell_grad
            return tuple(
                differentiable_gradients(lambda a, b, cell: _lstm_step(a + b, cell), operands, grads)
            )
        gates_grad, old_grad = defined_by(
            lstm_gates_backward,
            (torch.empty_like(saved), torch.empty_like(new_cell)),
            hidden_grad=hidden_grad,
            cell_grad=cell_grad,
            cell=operands[2],
            new_cell=new_cell,
            saved=saved,
        )
        return gates_grad, gates_grad, old_grad


class _GruGates(torch.autograd.Function):
    """Records what follows a GRU cell's two matmuls as one op."""

    @staticmethod
    def forward(ctx: Any, input_gates: Tensor, hidden_gates: Tensor, hidden: Tensor) -> Tensor:
        batch, features = hidden.shape
        results = hidden.new_empty(batch, features), hidden.new_empty(batch, 5 * features)
        defined_by(gru_gates, results, input_gates=input_gates, hidden_gates=hidden_gates, hidden=hidden)
        ctx.save_for_backward(input_gates, hidden_gates, hidden, results[1])
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        *operands, saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            return tuple(differentiable_gradients(lambda *given: gru_gates(*given)[0], operands, (grad,)))
        return defined_by(
            gru_gates_backward, tuple(x.new_empty(x.shape) for x in operands), grad=grad, saved=saved
        )


def _fused_cell(kind: str, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any) -> Any:
    """Records an LSTM or GRU cell as two linear layers and one op for the gates."""
    state = hx if kind == "lstm" else [hx]
    if any(part.shape != (input.shape[0], w_hh.shape[1]) for part in state):
        return NotImplemented  # PyTorch's own code then reports the error.
    if input.is_complex():  # The kernels for the gates are for real numbers.
        return _unrolled_cell(kind, input, hx, w_ih, w_hh, b_ih, b_hh)
    operands = linear(input, w_ih, b_ih), linear(state[0], w_hh, b_hh), state[-1]
    dtype = torch.promote_types(operands[0].dtype, state[-1].dtype)
    return (_LstmGates if kind == "lstm" else _GruGates).apply(*(x.to(dtype) for x in operands))


def _table(layer: Layer, cell: Callable[..., Any]) -> dict[OpOverload, Callable[..., Any]]:
    """Returns the decomposition of each recurrent op, given the functions for one layer and for one cell."""
    layers = {
        getattr(aten, kind).input: functools.partial(stack_of_layers, layer, kind)
        for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    }
    return layers | {
        getattr(aten, f"{kind}_cell").default: functools.partial(cell, kind) for kind in ("lstm", "gru")
    }


WHOLE = _table(fused_layer, _fused_cell)
UNROLLED = _table(_unrolled_layer, _unrolled_cell)
