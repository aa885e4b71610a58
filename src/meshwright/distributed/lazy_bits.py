"""Resolves the lazy conjugate and negative bits, with which a tensor's memory does not hold its values."""

from torch import Tensor


def resolved(x: Tensor) -> Tensor:
    """Returns `x`, or a copy with the same values if it has a lazy bit, as `z.conj()` and `z.conj().imag` do.

    A program's values have no such bits, and backends send memory as it is.
    """
    return x.resolve_conj().resolve_neg() if x.is_conj() or x.is_neg() else x
