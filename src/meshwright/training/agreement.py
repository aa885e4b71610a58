"""How the ranks find out that they pass the same batch to the same program."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from meshwright.data.lazy_batch import for_runtime, is_unread
from meshwright.distributed.checksums import checksum, digest
from meshwright.distributed.handshakes import check_same_batch, differing_ranks
from meshwright.distributed.host_copies import to_host
from meshwright.errors import UsageError


def call_name(path: str) -> str:
    """Returns how messages name a call of the submodule at `path`, or of the model if that is empty."""
    return f"the call of {path}" if path else "the model's forward"


def read_on_host(
    signature: str, compared: Sequence[Any], wanted: Mapping[str, Tensor]
) -> tuple[int, dict[str, Tensor]]:
    """Returns the checksum of a batch's `compared` tensors, and host copies of the `wanted` ones on a GPU.

    It waits for the GPU once for both. A lazy tensor counts only by its identity, since the loader has
    already compared its rows.
    """
    read = [for_runtime(x) for x in compared if not is_unread(x) and not x.is_meta]
    digests = [digest(x.detach().to_dense()) for x in read]
    on_gpu = {key: for_runtime(x) for key, x in wanted.items() if x.is_cuda and not is_unread(x)}
    copies = to_host([*on_gpu.values(), *digests])
    described = [(x.reading.identity, x.field, x.casts) if is_unread(x) else x.shape for x in compared]
    return checksum(signature + repr(described), copies[len(on_gpu) :]), dict(zip(on_gpu, copies))


def check_same_call(batches: list[int], programs: list[int]) -> None:
    """Raises unless all ranks' checksums of the batch and of the program equal rank 0's."""
    check_same_batch(batches)
    if differing := differing_ranks(programs):
        raise UsageError(
            f"Ranks 0 and {differing[0]} run different programs. Build the model alike on every rank, "
            "unregistered tensors included, and change its mode or attributes on all of them."
        )
