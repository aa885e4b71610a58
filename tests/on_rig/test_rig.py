"""The rig catches each mistake that a GPU or NCCL would punish, and lets the right version pass."""

import copy
import datetime
import io

import pytest
import torch
import torch.distributed as dist

from tests.rig import counting


def ones(count=3):
    return torch.ones(count, device="cuda")


def counted_sum():
    x = ones()
    with counting() as counts:
        total = x.sum()
        dist.all_reduce(total)
        value = total.item()
    return value, counts.kernels, counts.collectives, counts.host_waits.total()


def test_it_counts_kernels_collectives_and_waits(rig):
    assert rig(2).run(counted_sum) == [(6.0, {"sum": 1}, {"all_reduce": 1}, 1)] * 2


def dispatch_is_cudas():
    with pytest.raises(RuntimeError, match="same device"):
        ones() + torch.ones(3)
    with torch.autocast("cuda", torch.bfloat16):
        product = ones()[None] @ ones()[:, None]
        assert (product.dtype, product.softmax(0).dtype) == (torch.bfloat16, torch.float32)
    torch.save(copy.deepcopy(ones()), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded.is_cuda and loaded.tolist() == [1, 1, 1]


def test_dispatch_is_cudas(rig):
    rig(1).run(dispatch_is_cudas)


def host_tensor_in_a_collective():
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(3))
    with pytest.raises(ValueError, match="must be CUDA"):
        dist.all_gather([torch.ones(3), torch.ones(3)], ones())
    dist.all_reduce(x := torch.ones(3), group=dist.new_group(backend="gloo"))
    assert x.tolist() == [2, 2, 2]


def use_before_wait():
    work = dist.all_reduce(x := ones(), async_op=True)
    with pytest.raises(RuntimeError, match=r"mul reads .* all_reduce may still be using"):
        x * 2
    work.wait()
    assert (x * 2).tolist() == [4, 4, 4]

    work = dist.all_to_all_single(ones(2), source := ones(2), async_op=True)
    assert source.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match=r"zero_ writes .* all_to_all may still be using"):
        source.zero_()
    work.wait()
    source.zero_()


def two_sends(order):
    messages = [ones(2) * 2, ones(5) * 5]
    if dist.get_rank() == 0:
        for message in messages:
            dist.isend(message, 1).wait()
        return
    landed = [ones(2), ones(5)]
    for index in order:
        dist.irecv(landed[index], 0).wait()
    assert all(map(torch.equal, landed, messages))


def sends_in_the_wrong_order():
    two_sends([0, 1])
    with pytest.raises(RuntimeError, match="NCCL pairs messages in the order"):
        two_sends([1, 0])


def both_send_first():
    peer, landed = 1 - dist.get_rank(), ones()
    with pytest.raises(RuntimeError, match="both send first"):
        dist.isend(ones(), peer)
    batch = [dist.P2POp(dist.isend, ones() * dist.get_rank(), peer), dist.P2POp(dist.irecv, landed, peer)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert landed.tolist() == [peer] * 3


def calls_that_differ():
    rank = dist.get_rank()
    with pytest.raises(RuntimeError, match="different calls"):
        dist.all_reduce(ones().to([torch.float32, torch.int32][rank]))
    with pytest.raises(RuntimeError, match="different calls"):
        dist.all_reduce(ones()) if rank else dist.broadcast(ones(), 0)
    with pytest.raises(RuntimeError, match="In all_to_all, ranks send"):
        dist.all_to_all_single(ones(), ones(), [1, 2], [1, 2])
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_reduce(torch.ones(3, device="cuda:0"), group=dist.new_group())


@pytest.mark.parametrize(
    "mistake",
    [
        host_tensor_in_a_collective,
        use_before_wait,
        sends_in_the_wrong_order,
        both_send_first,
        calls_that_differ,
    ],
)
def test_it_enforces_nccls_rules(rig, mistake):
    rig(2).run(mistake)


def subgroups():
    rank = dist.get_rank()
    row, column = (
        dist.new_subgroups_by_enumeration(ranks)[0] for ranks in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
    )
    dist.all_reduce(in_row := ones(1) * rank, group=row)
    dist.broadcast(in_column := ones(1) * rank, 2 + rank % 2, column)
    return in_row.item(), in_column.item()


def test_subgroups(rig):
    assert rig(4).run(subgroups) == [(1, 2), (1, 3), (5, 2), (5, 3)]


def groups_in_two_orders():
    groups = [dist.new_group(timeout=datetime.timedelta(seconds=2)) for _ in range(2)]
    with pytest.raises(RuntimeError, match=r"Timed out|closed"):
        for group in groups[:: 1 if dist.get_rank() else -1]:
            dist.all_reduce(ones(), group=group, async_op=True)


def test_groups_that_ranks_use_in_different_orders_deadlock(rig):
    rig(2).run(groups_in_two_orders)


def missing_stream_wait():
    main, side, x = torch.cuda.current_stream(), torch.cuda.Stream(), ones()
    with torch.cuda.stream(side):
        with pytest.raises(RuntimeError, match=r"mul reads .* ones may still be using"):
            x * 2
        side.wait_stream(main)
        early, done = x * 2, side.record_event(torch.cuda.Event())
        late = x * 3
    main.wait_event(done)
    assert (early + 1).tolist() == [3, 3, 3]
    with pytest.raises(RuntimeError, match="another stream"):
        late + 1
    with pytest.raises(RuntimeError, match="another stream"):
        x.zero_()
    side.synchronize()
    assert (late + x.zero_()).tolist() == [3, 3, 3]


def missing_wait_for_a_copy():
    on_host, copied = ones().to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()
    assert on_host.isnan().all()
    copied.synchronize()
    assert on_host.tolist() == [1, 1, 1]

    on_host.to("cuda", non_blocking=True)
    on_host.zero_()
    with pytest.raises(RuntimeError, match="Pinned memory was changed"):
        torch.cuda.synchronize()


@pytest.mark.parametrize("mistake", [missing_stream_wait, missing_wait_for_a_copy])
def test_it_catches_a_missing_wait(rig, mistake):
    rig(1).run(mistake)
