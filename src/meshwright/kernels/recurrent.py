"""Kernels for a recurrent layer over a full sequence, and for one step of an LSTM or GRU cell."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from meshwright.torch_internals import runs_on_cuda, with_autograd

aten = torch.ops.aten


def recurrent_layer(
    kind: str, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], lengths: Tensor | None = None
) -> list[Tensor]:
    """Runs one layer of `torch.lstm`, `gru`, `rnn_tanh` or `rnn_relu`, as `kind` says.

    Returns the outputs and the last states. `x` is `[time, batch, features]`, and each state is
    `[directions, batch, features]`. With `lengths`, each row ends at its own, and its later outputs are zero.
    """
    return _layer_op(kind, x, states, weights, lengths)


def recurrent_layer_backward(
    kind: str,
    grads: Sequence[Tensor],
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    wanted: Sequence[int],
    lengths: Tensor | None = None,
) -> list[Tensor]:
    """Returns the gradients of the tensors at the positions `wanted` in `[x, *states, *weights]`.

    It runs forward again, since the size of what cuDNN and oneDNN save for their backward is not known.
    """
    return _layer_backward_op(kind, grads, x, states, weights, wanted, lengths)


def _run_layer(
    kind: str,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    lengths: Tensor | None,
    train: bool,
) -> list[Tensor]:
    # A CPU's low-precision kernels would round the state at every step.
    dtype = x.dtype if x.is_cuda else torch.promote_types(x.dtype, torch.float32)
    states, weights = ([each.to(dtype).contiguous() for each in group] for group in (states, weights))
    options = {"num_layers": 1, "dropout": 0.0, "train": train}
    options |= {"has_biases": any(w.ndim == 1 for w in weights), "bidirectional": states[0].shape[0] == 2}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")

        def run(*inputs: Tensor, states: Sequence[Tensor], **more: bool) -> Sequence[Tensor]:
            return getattr(torch, kind)(
                *inputs, states if kind == "lstm" else states[0], weights, **options, **more
            )

        if lengths is None:
            results = run(x.to(dtype), states=states, batch_first=False)
        else:
            results = _run_packed(run, x.to(dtype), states, lengths)
    return [result.to(x.dtype) for result in results]


def _run_packed(
    run: Callable[..., Sequence[Tensor]], x: Tensor, states: Sequence[Tensor], lengths: Tensor
) -> list[Tensor]:
    """Packs this rank's rows, runs the layer on them, and pads its outputs again."""
    packed = pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False)
    states = [state[:, packed.sorted_indices].contiguous() for state in states]
    data, *last = run(packed.data, packed.batch_sizes, states=states)
    outputs, _ = pad_packed_sequence(packed._replace(data=data), total_length=x.shape[0])
    return [outputs, *(state[:, packed.unsorted_indices] for state in last)]


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns contiguous copies. cuDNN gives the weights' gradients as views of one buffer."""
    return [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]


# These are library ops so that a compiler keeps each as one call, and does not unroll it for each length.
@torch.library.custom_op("meshwright::recurrent_layer", mutates_args=())
def _layer_op(
    kind: str, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    outputs, *last = _run_layer(kind, x, states, weights, lengths, train=False)
    return [outputs.contiguous(), *_copies(last)]


@_layer_op.register_fake
def _layer_shapes(
    kind: str, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    directions, _, features = states[0].shape
    return [x.new_empty(*x.shape[:2], directions * features), *(s.new_empty(s.shape) for s in states)]


@torch.library.custom_op("meshwright::recurrent_layer_backward", mutates_args=())
def _layer_backward_op(
    kind: str,
    grads: Sequence[Tensor],
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    wanted: Sequence[int],
    lengths: Tensor | None,
) -> list[Tensor]:
    with with_autograd():
        leaves = [each.detach() for each in (x, *states, *weights)]
        sources = [leaves[position].requires_grad_() for position in wanted]
        first_weight = 1 + len(states)
        results = _run_layer(
            kind, leaves[0], leaves[1:first_weight], leaves[first_weight:], lengths, train=True
        )
        roots, seeds = zip(*((out, grad) for out, grad in zip(results, grads) if out.requires_grad))
        return _copies(torch.autograd.grad(roots, sources, seeds))


@_layer_backward_op.register_fake
def _gradient_shapes(
    kind: str,
    grads: Sequence[Tensor],
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    wanted: Sequence[int],
    lengths: Tensor | None,
) -> list[Tensor]:
    operands = [x, *states, *weights]
    return [x.new_empty(operands[position].shape) for position in wanted]


def lstm_gates(input_gates: Tensor, hidden_gates: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
    """Returns an LSTM cell's new hidden and cell states, and its four activated gates for backward."""
    if runs_on_cuda(cell):
        return aten._thnn_fused_lstm_cell(input_gates, hidden_gates, cell.contiguous())
    write, forget, candidate, read = (input_gates + hidden_gates).chunk(4, 1)
    write, forget, candidate, read = write.sigmoid(), forget.sigmoid(), candidate.tanh(), read.sigmoid()
    new_cell = forget * cell + write * candidate
    return read * new_cell.tanh(), new_cell, torch.cat([write, forget, candidate, read], 1)


def lstm_gates_backward(
    hidden_grad: Tensor, cell_grad: Tensor, cell: Tensor, new_cell: Tensor, saved: Tensor
) -> tuple[Tensor, ...]:
    """Returns the gradient that the input and hidden gates share, and that of the old cell state."""
    if runs_on_cuda(cell):
        operands = (x.contiguous() for x in (hidden_grad, cell_grad, cell, new_cell, saved))
        return aten._thnn_fused_lstm_cell_backward_impl(*operands, False)[:2]
    write, forget, candidate, read = saved.chunk(4, 1)
    squashed = new_cell.tanh()
    total = cell_grad + aten.tanh_backward(hidden_grad * read, squashed)
    gates = [
        aten.sigmoid_backward(total * candidate, write),
        aten.sigmoid_backward(total * cell, forget),
        aten.tanh_backward(total * write, candidate),
        aten.sigmoid_backward(hidden_grad * squashed, read),
    ]
    return torch.cat(gates, 1), total * forget


def gru_gates(input_gates: Tensor, hidden_gates: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
    """Returns a GRU cell's new state, and what backward needs.

    The latter is five tensors of the state's size, concatenated as CUDA's fused kernel does it.
    """
    if runs_on_cuda(hidden):
        return aten._thnn_fused_gru_cell(input_gates, hidden_gates, hidden.contiguous())
    of_input, of_hidden = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    reset, keep = ((of_input[gate] + of_hidden[gate]).sigmoid() for gate in (0, 1))
    candidate = (of_input[2] + reset * of_hidden[2]).tanh()
    saved = torch.cat([reset, keep, candidate, hidden, of_hidden[2]], 1)
    return candidate + keep * (hidden - candidate), saved


def gru_gates_backward(grad: Tensor, saved: Tensor) -> tuple[Tensor, ...]:
    """Returns the gradients of the input gates, of the hidden gates, and of the old state."""
    if runs_on_cuda(grad):
        return aten._thnn_fused_gru_cell_backward(grad.contiguous(), saved.contiguous(), False)[:3]
    reset, keep, candidate, hidden, recurrent_part = saved.chunk(5, 1)
    candidate_grad = aten.tanh_backward(grad * (1 - keep), candidate)
    shared = [
        aten.sigmoid_backward(candidate_grad * recurrent_part, reset),
        aten.sigmoid_backward(grad * (hidden - candidate), keep),
    ]
    return (
        torch.cat([*shared, candidate_grad], 1),
        torch.cat([*shared, candidate_grad * reset], 1),
        grad * keep,
    )
