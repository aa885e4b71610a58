"""Both transports by value. The native one is what NCCL runs."""

import functools

import pytest
import torch
import torch.distributed as dist

import meshwright as mw
from meshwright.distributed.collectives import COMBINE, NativeTransport, PairwiseTransport


def contents(rank, length):
    """Whole numbers of both signs, so that sums are exact and padding with zeros would show."""
    return torch.randint(-99, 50, (length,), generator=torch.Generator().manual_seed(rank)).float()


def collectives(is_native):
    mesh, rank = mw.Mesh(a=2, b=2), dist.get_rank()
    transport = NativeTransport(mesh) if is_native else PairwiseTransport(mesh, rank)
    for axes in (("a",), ("b",), ("a", "b")):
        group = sorted(mesh.group(rank, axes))
        own = group.index(rank)
        for counts in ([3, 3, 3, 3], [3, 2, 4, 1], [2, 0, 0, 5], [0, 0, 1, 0], [9001, 9000, 9000, 9002]):
            counts = counts[: len(group)]
            total = sum(counts)
            gathered = transport.all_gather(contents(rank, counts[own]), counts, axes)()
            assert torch.equal(gathered, torch.cat([contents(*pair) for pair in zip(group, counts)]))
            for reduction, combine in COMBINE.items():
                reduced = functools.reduce(combine, (contents(peer, total) for peer in group))
                assert torch.equal(transport.all_reduce(contents(rank, total), reduction, axes)(), reduced)
                piece = transport.reduce_scatter(contents(rank, total), counts, reduction, axes)()
                assert torch.equal(piece, reduced.split(counts)[own])
            sent = [counts[i:] + counts[:i] for i in range(len(group))]
            expected = [contents(peer, total).split(row)[own] for peer, row in zip(group, sent)]
            exchanged = transport.all_to_all(contents(rank, total), sent[own], list(map(len, expected)), axes)
            assert torch.equal(exchanged(), torch.cat(expected))


@pytest.mark.parametrize("is_native", [True, False], ids=["native", "pairwise"])
def test_even_uneven_empty_and_large_pieces(four_ranks, is_native):
    four_ranks.run(collectives, is_native)
