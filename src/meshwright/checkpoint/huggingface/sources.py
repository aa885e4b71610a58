"""Finds each tensor of a model in its files. transformers renames some on loading, and fuses others."""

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
    """Where one tensor of the model comes from."""

    outline: Tensor  # Its shape and dtype, as a `meta` tensor.
    read: Callable[[Region], Tensor]  # Reads one region of it.


def part_of(full: Tensor, region: Region) -> Tensor:
    """Returns a region of a full CPU tensor."""
    return full[select(region, tuple(map(range, full.shape)), torch.device("cpu")).index]


def find_sources(files: WeightFiles, model: nn.Module, names: Mapping[str, Tensor]) -> dict[str, Source]:
    """Returns a source for each tensor in the files, by its name in the model.

    `names` has the model's tensors. A tensor that is not among them keeps the name that it has in the files.
    """
    if not is_instance(model, "transformers", "PreTrainedModel"):
        return {name: _stored(files, name) for name in files.outline}
    return _renamed_sources(files, model, names)


def is_expected_to_be_unused(name: str, model: nn.Module) -> bool:
    """Whether a tensor in the files is known to have no place in the model, and so needs no warning."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, name) for pattern in (*_OBSOLETE, *patterns))


def _stored(files: WeightFiles, name: str) -> Source:
    """Returns the source of a tensor that is stored just as the model holds it."""
    return Source(files.outline[name], lambda region: part_of(files.mapped(name), region))


def _renamed_sources(files: WeightFiles, model: Any, names: Mapping[str, Tensor]) -> dict[str, Source]:
    """As `find_sources`, applying the renamings and conversions that transformers has for the model."""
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
    """One of transformers' converters, with the stored tensors that it fuses or splits."""

    files: WeightFiles
    model: Any
    name: str  # That of its first result.
    converter: Any
    members: Members

    def sources(self) -> dict[str, Source]:
        """Returns a source for each result. A dry run on `meta` gives their names and shapes."""
        try:
            outlines = self._run(self.members, self.files.outline.__getitem__)
        except (RuntimeError, ValueError) as error:
            raise DataError(f"the parts of {self.name} are missing or misshapen: {error}") from error
        read = self._read_stacked if self._stacks_along_dim_0() else self._read_converted
        return {name: Source(x, functools.partial(read, name, x)) for name, x in outlines.items()}

    def _run(self, members: Members, fetch: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Runs the converter on the tensors that `fetch` returns, and returns its results by name."""
        converter = copy.deepcopy(self.converter)
        for pattern, keys in members.items():
            for key in keys:
                converter.add_tensor(self.name, key, pattern, fetch(key))
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}

    def _stacks_along_dim_0(self) -> bool:
        """Whether each index of dim 0, such as an expert, comes from tensors of its own."""
        from transformers.core_model_loading import Concatenate, MergeModulelist

        first, *rest = self.converter.operations
        is_stack = isinstance(first, MergeModulelist) and first.dim == 0
        return is_stack and all(isinstance(op, Concatenate) and op.dim > 0 for op in rest)

    def _read_converted(self, name: str, outline: Tensor, region: Region) -> Tensor:
        """Converts the full tensors, and returns a region of one result."""
        return part_of(self._run(self.members, self.files.mapped)[name], region)

    def _read_stacked(self, name: str, outline: Tensor, region: Region) -> Tensor:
        """Converts only the region's indices of dim 0, so that a rank reads only its own experts."""
        shard = torch.empty(tuple(map(len, region)), dtype=outline.dtype, device="cpu")
        for place, row in zip(shard.split(1), region[0]):
            members = {pattern: [keys[row]] for pattern, keys in self.members.items()}
            place.copy_(part_of(self._run(members, self.files.mapped)[name], (range(1), *region[1:])))
        return shard
