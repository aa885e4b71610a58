"""FlexAttention's `BlockMask` as one function, from which each rank builds the mask of its shard."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from meshwright.decompositions.flex_mods import trace_mask_mod
from meshwright.kernels.attention.flex import Mods, subscript
from meshwright.torch_internals import original_of

_NO_BLOCKS = 1 << 30  # The block size of PyTorch's mask that hides nothing, and suits any length.


class DeferredBlockMask(BlockMask):
    """Takes the arguments of `create_block_mask`, and builds its tables only if something reads them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original_of(create_block_mask)).bind(*args, **kwargs)
        given.apply_defaults()
        self._arguments = named = given.arguments
        self.mask_mod, self.seq_lengths = named["mask_mod"], (named["Q_LEN"], named["KV_LEN"])
        size = named["BLOCK_SIZE"]
        self.BLOCK_SIZE = (size, size) if isinstance(size, int) else size

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "kv_indices" in vars(self):
            raise AttributeError(name)
        vars(self).update(vars(original_of(create_block_mask)(**self._arguments)) | vars(self))
        return getattr(self, name)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._arguments["B"] or 1, self._arguments["H"] or 1, *self.seq_lengths)

    def to(self, device: torch.device | str) -> BlockMask:
        return DeferredBlockMask(**self._arguments | {"mask_mod": self.mask_mod, "device": device})


def has_blocks(mask: BlockMask) -> bool:
    """Whether the mask was made for certain lengths."""
    return tuple(mask.BLOCK_SIZE) != (_NO_BLOCKS, _NO_BLOCKS)


def as_function(mask: BlockMask) -> Callable[..., Tensor]:
    """Returns the mask as a `mask_mod`. If it has tables, that also hides the blocks that they omit."""
    if isinstance(mask, DeferredBlockMask) or not has_blocks(mask):
        return mask.mask_mod
    (height, width), listed = mask.BLOCK_SIZE, _listed_blocks(mask)

    def mask_mod(b: Any, h: Any, query: Any, key: Any) -> Tensor:
        b_at, h_at = (index if size > 1 else 0 for index, size in zip((b, h), listed.shape))
        return listed[b_at, h_at, query // height, key // width] & mask.mask_mod(b, h, query, key)

    return mask_mod


def _listed_blocks(mask: BlockMask) -> Tensor:
    """Returns `[batch, heads, query blocks, key blocks]`, true for the mask's partial and full blocks."""
    count, tables = -(-mask.seq_lengths[1] // mask.BLOCK_SIZE[1]), []
    partial, full = (mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices)
    for lengths, indices in (partial, full):
        if lengths is not None and indices is not None:
            is_used = torch.arange(indices.shape[-1], device=indices.device) < lengths.unsqueeze(-1)
            tables.append(torch.where(is_used, indices.long(), count))  # Unused entries go to a spare column.
    places = torch.cat(tables, -1)
    listed = places.new_zeros(*places.shape[:-1], count + 1, dtype=torch.bool).scatter(-1, places, True)
    return listed[(None,) * (4 - listed.ndim)]


@dataclass(frozen=True)
class MaskOutline:
    """A mask without its tensors. Masks in two batches that have equal outlines suit one program."""

    mods: Mods
    shape: tuple[int, ...]
    block_size: tuple[int, int]

    @classmethod
    def of(cls, mask: BlockMask) -> tuple["MaskOutline", list[Tensor]]:
        """Returns a mask's outline, and the tensors that `fill` needs to make it again."""
        mods, tensors = trace_mask_mod(as_function(mask), mask.kv_indices.device)
        return cls(mods, (1, 1, *mask.shape)[-4:], mask.BLOCK_SIZE), [x.detach() for x in tensors]

    def fill(self, tensors: Sequence[Tensor]) -> BlockMask:
        device = tensors[0].device if tensors else torch.device("cpu")
        _, mask_mod = self.mods.bind(tensors, (), subscript, device)
        return DeferredBlockMask(mask_mod, *self.shape, device, self.block_size)
