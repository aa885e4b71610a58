"""Where in the files each tensor of a model lies. transformers renames some on loading, and fuses others."""

import copy
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from meshwright.checkpoint.huggingface.adapters import is_instance
from meshwright.checkpoint.weight_files import WeightFiles
from meshwright.distributed.slices import Region, select
from meshwright.errors import DataError

Members: TypeAlias = Mapping[str, Sequence[str]]  # The files' names that match each pattern of a converter.

# Older files hold buffers that models now compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.attn\.(masked_)?bias$")


@dataclass(frozen=True)
class Source:
    outline: Tensor  # On meta.
    read: Callable[[Region], Tensor]


def part_of(whole: Tensor, region: Region) -> Tensor:
    return whole[select(region, tuple(map(range, whole.shape)), torch.device("cpu")).index]


def find_sources(files: WeightFiles, model: nn.Module, names: Mapping[str, Tensor]) -> dict[str, Source]:
    """By the model's name for each tensor, or by the file's for one that has no place in the model."""
    if not is_instance(model, "transformers", "PreTrainedModel"):
        return {name: _stored(files, name) for name in files.outline}
    return _renamed_sources(files, model, names)


def is_expected_to_be_unused(name: str, model: nn.Module) -> bool:
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, name) for pattern in (*_OBSOLETE, *patterns))


def _stored(files: WeightFiles, name: str) -> Source:
    return Source(files.outline[name], lambda region: part_of(files.mapped(name), region))


def _renamed_sources(files: WeightFiles, model: Any, names: Mapping[str, Tensor]) -> dict[str, Source]:
    from transformers import core_model_loading as library
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, library.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, library.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    sources: dict[str, Source] = {}
    fused: dict[str, dict[str, list[str]]] = {}
    for key in sorted(files.outline, key=library.dot_natural_key):
        name, pattern = library.rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if name not in names:
            name, pattern = library.rename_source_key(key, [], [], model.base_model_prefix, names)
        if pattern is None:
            sources[name] = _stored(files, key)
        else:
            fused.setdefault(name, {}).setdefault(pattern, []).append(key)
    for name, members in fused.items():
        sources |= _Conversion(files, model, name, by_pattern[next(iter(members))], members).sources()
    return sources


@dataclass(frozen=True)
class _Conversion:
    files: WeightFiles
    model: Any
    name: str  # That of its first result.
    converter: Any
    members: Members

    def sources(self) -> dict[str, Source]:
        try:
            outlines = self._run(self.members, self.files.outline.__getitem__)
        except (RuntimeError, ValueError) as error:
            raise DataError(f"the parts of {self.name} are missing or misshapen: {error}") from error
        read = self._read_rows if self._stacks_rows() else self._read_whole
        return {name: Source(x, functools.partial(read, name, x)) for name, x in outlines.items()}

    def _run(self, members: Members, fetch: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, keys in members.items():
            for key in keys:
                converter.add_tensor(self.name, key, pattern, fetch(key))
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}

    def _stacks_rows(self) -> bool:
        """Whether each index of dim 0, such as an expert, comes from tensors of its own."""
        from transformers.core_model_loading import Concatenate, MergeModulelist

        first, *rest = self.converter.operations
        is_stack = isinstance(first, MergeModulelist) and first.dim == 0
        return is_stack and all(isinstance(op, Concatenate) and op.dim > 0 for op in rest)

    def _read_whole(self, name: str, outline: Tensor, region: Region) -> Tensor:
        return part_of(self._run(self.members, self.files.mapped)[name], region)

    def _read_rows(self, name: str, outline: Tensor, region: Region) -> Tensor:
        shard = torch.empty(tuple(map(len, region)), dtype=outline.dtype, device="cpu")
        for place, row in zip(shard.split(1), region[0]):
            members = {pattern: [keys[row]] for pattern, keys in self.members.items()}
            place.copy_(part_of(self._run(members, self.files.mapped)[name], (range(1), *region[1:])))
        return shard
