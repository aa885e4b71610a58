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

_CHECKS = 4  # A script that relies on the sharing writes in every step, so a few calls show it.


class _WatchedTensor:
    """Tells whether a tensor's values have changed, without keeping its memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage, self._before = weakref.ref(tensor.untyped_storage()), fingerprint(tensor)
        self._empty = tensor.new_empty(0)
        self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def has_changed(self) -> bool:
        now = self._empty.clone().set_(self.storage(), *self._geometry)  # type: ignore[call-overload]
        return not torch.allclose(fingerprint(now), self._before, rtol=0, atol=0, equal_nan=True)


@dataclass
class _Pair:
    tensors: tuple[_WatchedTensor, _WatchedTensor]
    line: str
    checks_left: int = _CHECKS

    @property
    def is_watched(self) -> bool:
        return self.checks_left > 0 and all(tensor.storage() is not None for tensor in self.tensors)


_pairs: list[_Pair] = []


def watch_copy(source: Tensor, copy: Tensor) -> None:
    """Notes that one local tensor was copied to another, where one device would have shared its memory."""
    if not source.is_meta:
        _pairs.append(_Pair((_WatchedTensor(source), _WatchedTensor(copy)), users_line()))


def warn_of_lost_writes() -> None:
    """Warns if both tensors of such a pair still exist, and one has been written to."""
    _pairs[:] = [pair for pair in _pairs if pair.is_watched]
    for pair in _pairs:
        pair.checks_left -= 1
        if any(tensor.has_changed() for tensor in pair.tensors):
            _pairs.clear()
            warnings.warn(
                f"The assignment to .data at {pair.line} copied a tensor, since their layouts differ. "
                "One has changed since, and unlike on one device the other has not. Assign again after each "
                "change, or use copy_ or assign a clone if they are meant to be apart.",
                stacklevel=1,
            )
            return
