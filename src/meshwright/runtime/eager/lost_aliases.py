"""Warns when two tensors that would share their memory on one device have come to differ.

`a.data = b` makes them share it. Between a sharded tensor and one in another layout it can only copy. That is
the same as long as one of the two is dropped or neither is written to, as when weights are swapped.
"""

import warnings
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from meshwright.distributed.call_sites import users_line
from meshwright.distributed.replicas import fingerprint

_EVERY_CALL_UP_TO = 16


class _WatchedTensor:
    """Tells whether a tensor's values have changed, without keeping its memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage, self._before = weakref.ref(tensor.untyped_storage()), fingerprint(tensor)
        self._empty = tensor.new_empty(0)
        self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def has_changed(self) -> bool:
        now = self._empty.clone().set_(self.storage(), *self._geometry)  # type: ignore[arg-type]
        return not torch.allclose(fingerprint(now), self._before, rtol=0, atol=0, equal_nan=True)


@dataclass
class _Pair:
    tensors: tuple[_WatchedTensor, _WatchedTensor]
    line: str
    calls: int = 0

    @property
    def is_watched(self) -> bool:
        return all(tensor.storage() is not None for tensor in self.tensors)


_pairs: list[_Pair] = []


def watch_copy(source: Tensor, copy: Tensor) -> None:
    """Notes that one local tensor was copied to another, where one device would have shared its memory."""
    if not source.is_meta:
        _pairs.append(_Pair((_WatchedTensor(source), _WatchedTensor(copy)), users_line()))


def warn_of_lost_writes() -> None:
    """Warns if both tensors of such a pair still exist, and one has been written to."""
    _pairs[:] = [pair for pair in _pairs if pair.is_watched]
    for pair in _pairs:
        pair.calls += 1
        # A check reads both tensors, so after the first few calls it is made only at powers of two.
        is_due = pair.calls <= _EVERY_CALL_UP_TO or pair.calls.bit_count() == 1
        if is_due and any(tensor.has_changed() for tensor in pair.tensors):
            _pairs.clear()
            warnings.warn(
                f"The assignment to .data at {pair.line} copied a tensor, since their layouts differ. "
                "One has changed since, and unlike on one device the other has not. Assign again after each "
                "change, or use copy_ or assign a clone if they are meant to be apart.",
                stacklevel=1,
            )
            return
