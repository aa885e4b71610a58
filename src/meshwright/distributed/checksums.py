"""Checksums of text and tensors, by which ranks find out cheaply whether they hold the same thing."""

import zlib
from collections.abc import Iterable

import torch

from meshwright.files import bytes_of

_DIGEST_FROM, _DIGEST_WORDS = 1 << 20, 256


def checksum(text: str, tensors: Iterable[torch.Tensor] = ()) -> int:
    """Returns a CRC-32 of the text, and of each tensor's shape and values."""
    total = zlib.crc32(text.encode())
    for tensor in tensors:
        total = zlib.crc32(str(tensor.shape).encode(), total)
        if tensor.numel() and not tensor.is_meta:
            total = zlib.crc32(bytes_of(digest(tensor)).data, total)
    return total


def digest(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a small tensor as it is, and a large one hashed to one int32 for each KiB.

    That runs on the tensor's own device, so that a batch of images need not be copied to the host.
    """
    if tensor.nbytes < _DIGEST_FROM:
        return tensor
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
    padded = torch.cat([flat, flat.new_zeros(-len(flat) % (4 * _DIGEST_WORDS))])
    words = padded.view(torch.int32).view(-1, _DIGEST_WORDS)
    # Odd weights, so that any one change shows. Integers wrap around alike on every device.
    weights = torch.arange(1, 2 * _DIGEST_WORDS, 2, dtype=torch.int32, device=tensor.device) ** 3
    return words.mul_(weights).sum(1, dtype=torch.int32)
