"""Decompositions of `pack_padded_sequence`, of recurrent modules on its result, and of `pad_packed_sequence`.

A packed sequence sorts its rows by length and interleaves them, so it cannot be split by batch. Each one is
therefore recorded twice: packed, for a model that reads its fields, and padded in the batch's order, for the
functions here. Whichever is not used is dead code. The lengths stay a tensor, and their sum and maximum are
counts, so one program suits all lengths.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from meshwright.decompositions.emitter import emitter_of
from meshwright.decompositions.graph import ReadsValues
from meshwright.decompositions.recurrent import fused_layer, stack_of_layers
from meshwright.ir.program import Value

aten = torch.ops.aten


class UnreadLengths:
    """Stands for `lengths.numpy()`, as passed to `pack_padded_sequence`. Any other use raises."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise ReadsValues

    __array__ = __bool__ = __eq__ = __ne__ = __getattr__ = __getitem__ = __iter__ = __len__ = _refuse


@dataclass(frozen=True)
class _Packing:
    """Where each element of a padded `[steps, batch]` tensor lies among the packed rows."""

    lengths: Tensor
    is_real: Tensor  # False for padding.
    places: Tensor  # For padding, any valid row.
    total: Any  # The number of packed rows.

    @classmethod
    def of(cls, lengths: Tensor, ranks: Tensor, steps: Any, total: Any) -> "_Packing":
        """`ranks` has each row's position in the order of falling lengths."""
        is_real = torch.arange(steps, device=lengths.device).unsqueeze(1) < lengths
        sizes = is_real.sum(1, keepdim=True)
        return cls(lengths, is_real, (sizes.cumsum(0) - sizes + ranks) * is_real, total)

    def filled(self, padded: Tensor, padding: float = 0) -> Tensor:
        return padded.masked_fill(~self.is_real[(..., *[None] * (padded.ndim - 2))], padding)

    def pack(self, padded: Tensor) -> Tensor:
        """Returns the packed rows of a tensor whose padding is zero."""
        return aten.index_put(padded.new_zeros(self.total, *padded.shape[2:]), [self.places], padded, True)

    def unpack(self, data: Tensor) -> Tensor:
        return self.filled(aten.index(data, [self.places]))


@dataclass(frozen=True)
class _Padded:
    """The padded form of a packed sequence's data, which holds until the data is written to."""

    tensor: Tensor
    packing: _Packing
    of_value: Value


def _value(tensor: Tensor) -> Value:
    emitter = emitter_of(tensor)
    assert emitter is not None
    return emitter.value_of(tensor)


def _data(padded: Tensor, packing: _Packing) -> Tensor:
    """Returns the packed rows, with a note of their padded form."""
    data = packing.pack(padded)
    vars(data)["padded"] = _Padded(padded, packing, _value(data))
    return data


def _padded(sequence: PackedSequence) -> tuple[Tensor, _Packing]:
    """Returns a sequence as `[steps, batch, ...]` with zeros for padding, however it was put together."""
    data, batch_sizes, _, ranks = sequence
    packing, own_ranks = vars(batch_sizes).get("packing", (None, None))
    if packing is None or own_ranks is not ranks:
        if ranks is None:
            rows = batch_sizes[0].item() if packing is None else packing.lengths.shape[0]
            ranks = torch.arange(rows, device=data.device)
        lengths = (ranks.unsqueeze(1) < batch_sizes.to(data.device)).sum(1)
        packing = _Packing.of(lengths, ranks, batch_sizes.shape[0], data.shape[0])
    note = vars(data).get("padded")
    is_current = note and note.packing is packing and note.of_value is _value(data)
    if note and is_current and note.tensor.requires_grad == data.requires_grad:
        return note.tensor, packing
    return packing.unpack(data), packing


def _pack(input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> Any:
    if (emitter := emitter_of(input)) is None:
        return NotImplemented
    x = input.transpose(0, 1) if batch_first else input
    lengths = lengths.tensor if type(lengths) is UnreadLengths else lengths
    lengths = torch.as_tensor(lengths, dtype=torch.int64).to(x.device, copy=True)
    steps, rows = x.shape[:2]
    if lengths.shape != (rows,) or not ((lengths > 0) & (lengths <= steps)).all():
        raise RuntimeError("pack_padded_sequence needs one length for each row, from 1 to the padded length.")
    if enforce_sorted and not (lengths == lengths.cummin(0).values).all():
        raise RuntimeError("`lengths` must be sorted in decreasing order. Pass `enforce_sorted=False`.")
    order = None if enforce_sorted else lengths.argsort(descending=True, stable=True)
    ranks = torch.arange(rows, device=x.device) if order is None else order.argsort()
    packing = _Packing.of(lengths, ranks, steps, lengths.sum().item())
    longest = torch.arange(lengths.max().item(), device=x.device)
    batch_sizes = emitter.on_host((longest.unsqueeze(1) < lengths).sum(1))
    unsorted = None if order is None else ranks
    vars(batch_sizes)["packing"] = packing, unsorted
    return PackedSequence(_data(packing.filled(x), packing), batch_sizes, order, unsorted)


def _pad(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
) -> Any:
    if (emitter := emitter_of(sequence.data)) is None:
        return NotImplemented
    longest = sequence.batch_sizes.shape[0]
    if total_length is not None and total_length < longest:
        return NotImplemented  # PyTorch's own code then reports the error.
    x, packing = _padded(sequence)
    x = packing.filled(x, padding_value)
    steps = longest if total_length is None else total_length
    if total_length is None or steps < x.shape[0]:
        x = x.index_select(0, torch.arange(steps, device=x.device))  # A slice would guard on the length.
    elif steps > x.shape[0]:
        x = torch.cat([x, x.new_full((steps - x.shape[0], *x.shape[1:]), padding_value)])
    x = x.contiguous()
    return x.transpose(0, 1) if batch_first else x, emitter.on_host(packing.lengths.clone())


def _recurrent_forward(self: nn.RNNBase, input: Any, hx: Any = None) -> Any:
    """Replaces the `forward` of `nn.RNN`, `GRU` and `LSTM`."""
    if not isinstance(input, PackedSequence) or emitter_of(input.data) is None:
        return NotImplemented
    self.check_input(input.data, input.batch_sizes)
    x, packing = _padded(input)
    kind, weights = self.mode.lower(), self.all_weights
    widths = [self.proj_size or self.hidden_size, *([self.hidden_size] if kind == "lstm" else [])]
    shapes: list[Any] = [(len(weights), x.shape[1], width) for width in widths]
    states = [x.new_zeros(shape) for shape in shapes] if hx is None else hx if kind == "lstm" else [hx]
    for state, shape in zip(states, shapes):
        self.check_hidden_size(state, shape)

    def dropped(x: Tensor, rate: float) -> Tensor:
        # The mask is drawn for the packed rows, as on one device.
        kept = x.new_empty(packing.total, x.shape[2], dtype=torch.bool).bernoulli_(1 - rate)
        return x * packing.unpack(kept) * (1 / (1 - rate) if rate < 1 else 0)

    outputs, *last = stack_of_layers(
        functools.partial(fused_layer, lengths=packing.lengths),
        kind,
        x,
        states if kind == "lstm" else states[0],
        [weight for of_direction in weights for weight in of_direction],
        self.num_layers,
        self.dropout,
        self.training,
        batch_first=False,
        dropped=dropped,
    )
    if vars(input.batch_sizes).get("packing", (None,))[0] is not packing:
        vars(input.batch_sizes)["packing"] = packing, input.unsorted_indices
    return input._replace(data=_data(outputs, packing)), tuple(last) if kind == "lstm" else last[0]


REDIRECTS: dict[Any, Callable[..., Any]] = {
    pack_padded_sequence: _pack,
    pad_packed_sequence: _pad,
    **dict.fromkeys((nn.RNN.forward, nn.GRU.forward, nn.LSTM.forward), _recurrent_forward),
}
