"""Writes and reads named shards and byte strings, in a `torch.distributed.checkpoint` folder.

It uses planners of its own in place of state dicts, since one rank's shard may be several separate blocks of
the full tensor, as under a fused QKV weight.
"""

import io
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType, TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from meshwright.checkpoint.shards import StoredShard
from meshwright.errors import CheckpointError

Entries: TypeAlias = Mapping[str, StoredShard | bytes]

INDEX = ".metadata"
# The only globals that unpickling the index may load, by module.
_INDEX_CLASSES = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


def write_archive(folder: Path, entries: Entries, group: Any) -> None:
    """Writes all ranks' entries to `folder`. Call it on every rank of `group`.

    An entry that several ranks hold is written by only one of them.
    """
    warnings.filterwarnings("ignore", "torch.distributed is .* save in a single process")
    try:
        dcp.save(
            {}, storage_writer=_ArchiveWriter(folder), planner=_SavePlanner(entries), process_group=group
        )
    except dcp.CheckpointException as error:  # All ranks get it, and it is no `Exception`.
        rank, (cause, _) = min(error.failures.items())
        if not isinstance(cause, Exception):
            raise cause from None
        raise CheckpointError(f"rank {rank} could not write: {cause}") from error


def files_of_rank(folder: Path, rank: int) -> list[Path]:
    """Returns the archive's files that this rank wrote."""
    return [*folder.glob(f"__{rank}_*"), *([folder / INDEX] if rank == 0 else [])]


class _ArchiveWriter(dcp.FileSystemWriter):
    """PyTorch's writer, changed to keep off GPU 0, report a full disk, and put no path in the index."""

    def __init__(self, folder: Path) -> None:
        # Copying ahead synchronises the thread's current GPU, even for tensors on the host. In a new thread
        # that is GPU 0, on which every rank of the machine would then keep a context.
        super().__init__(folder, per_thread_copy_ahead=0)

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # `torch.save` hides a full disk behind an error of its own.
            raise error.__context__ or error from None

    def storage_meta(self) -> None:
        """Returns nothing. The default would put a `Path`, one more class to unpickle, in the index."""


class _SavePlanner(dcp.DefaultSavePlanner):
    """Plans one write for each byte string, and one for each box of each shard."""

    def __init__(self, entries: Entries) -> None:
        super().__init__(flatten_state_dict=False)
        self._entries = entries
        self._contents: dict[MetadataIndex, Tensor | io.BytesIO] = {}

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for name, entry in self._entries.items():
            if isinstance(entry, bytes):
                items.append(dcp.WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO))
                self._contents[items[-1].index] = io.BytesIO(entry)
                continue
            for offsets, box in entry.boxes():
                data = TensorWriteData(
                    _chunk(offsets, box), TensorProperties(box.dtype), torch.Size(entry.shape)
                )
                items.append(
                    dcp.WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data)
                )
                self._contents[items[-1].index] = box
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor | io.BytesIO:
        return self._contents[write_item.index]


def _chunk(offsets: tuple[int, ...], box: Tensor) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(offsets), box.shape)


class Archive:
    """An archive that is open for reading. Each rank reads on its own, and only what overlaps its shards."""

    def __init__(self, folder: Path) -> None:
        with (folder / INDEX).open("rb") as stream:
            index = _IndexUnpickler(stream).load()
        self.least_sizes = {INDEX: 0}  # By file: the end of the last entry in it.
        for place in index.storage_data.values():
            name = place.relative_path
            self.least_sizes[name] = max(self.least_sizes.get(name, 0), place.offset + place.length)
        self.entries: dict[str, Any] = index.state_dict_metadata
        self._reader = dcp.FileSystemReader(folder)
        self._reader.set_up_storage_reader(index, is_coordinator=False)

    def read_bytes(self, name: str) -> bytes:
        index, unused = MetadataIndex(name), torch.Size([0])  # Bytes have no offsets or lengths.
        planner = _LoadPlanner({})
        item = dcp.ReadItem(LoadItemType.BYTE_IO, index, unused, index, unused, unused)
        self._reader.read_data(dcp.LoadPlan([item]), planner).wait()
        return planner.contents

    def fill(self, shards: Mapping[str, StoredShard]) -> None:
        """Reads each named tensor into its shard, in place, however it was split when it was saved."""
        items: list[dcp.ReadItem] = []
        boxes: dict[MetadataIndex, Tensor] = {}
        for name, shard in shards.items():
            own = {offsets: box for offsets, box in shard.boxes() if box.numel()}
            chunks = [_chunk(offsets, box) for offsets, box in own.items()]
            items += create_read_items_for_chunk_list(name, self.entries[name], chunks)
            boxes |= {MetadataIndex(name, offsets): box for offsets, box in own.items()}
        self._reader.read_data(dcp.LoadPlan(items), _LoadPlanner(boxes)).wait()


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Directs reads into the given boxes, and keeps the last byte string in `contents`."""

    def __init__(self, boxes: Mapping[MetadataIndex, Tensor]) -> None:
        super().__init__()
        self._boxes, self.contents = boxes, b""

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._boxes[index]

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        self.contents = value.getvalue()


class _IndexUnpickler(pickle.Unpickler):
    """Loads only `_INDEX_CLASSES`, so that an index cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _INDEX_CLASSES.get(module, ()):
            raise CheckpointError(f"its index asks for {module}.{name}, which no index of mw.save holds.")
        return super().find_class(module, name)
