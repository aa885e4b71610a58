"""A tensor goes from any layout on one mesh to any on another, and each byte crosses once."""

import itertools

import pytest
import torch

import meshwright as mw
from meshwright.distributed.cross_mesh import Crossing, Side
from meshwright.distributed.slices import shard_of
from meshwright.ir.layout import Layout
from meshwright.pipeline.cutting import spread
from meshwright.verification.simulator import Simulator
from tests.passes.subjects import HINTS, large

SHAPE = (5, 7)
WHOLE = torch.arange(35.0).view(SHAPE)


def layouts(mesh):
    for dims in itertools.product([None, 0, 1], repeat=len(mesh.axes)):
        spec = tuple(tuple(axis for axis, at in zip(mesh.axes, dims) if at == dim) for dim in range(2))
        yield Layout.of(spec, SHAPE, mesh)


def move(source, target):
    def task(rank):
        crossing = Crossing(SHAPE, source, target, rank.number, rank.device, {})
        if rank.number in target.mesh:
            return crossing.receive(WHOLE.dtype, rank.transport)()
        own = shard_of(WHOLE, source.layout, source.mesh, rank.number, {})
        return [wait() for wait in crossing.send(own, rank.transport)]

    simulator = Simulator(mw.Mesh(all=len(source.mesh) + len(target.mesh)))
    results = simulator.run(task)
    for number in target.mesh:
        assert torch.equal(results[number], shard_of(WHOLE, target.layout, target.mesh, number, {}))
    return simulator.sent


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (mw.Mesh(a=2, b=3), mw.Mesh(c=4, ranks=range(6, 10))),
        (mw.Mesh(a=2, b=2), mw.Mesh(a=3, b=2, ranks=range(4, 10))),
        (mw.Mesh(a=1), mw.Mesh(b=3, ranks=range(1, 4))),
    ],
    ids=str,
)
def test_every_pair_of_layouts(first, second):
    for source, target in itertools.product(layouts(first), layouts(second)):
        move(Side(first, source), Side(second, target))
        transit = spread(target, SHAPE, second)
        assert move(Side(first, source), Side(second, transit)).total() == WHOLE.nbytes


def test_replicas_share_the_sending():
    first, second = mw.Mesh(a=2), mw.Mesh(b=4, ranks=range(2, 6))
    sent = move(Side(first, Layout.replicated(2)), Side(second, Layout.of((None, "b"), SHAPE, second)))
    assert {sender for sender, _ in sent} == {0, 1}


def test_a_plan_sends_a_replicated_activation_in_parts():
    plan = large(mesh=mw.Mesh(pp=2, tp=4), hints=HINTS, microbatches=4)
    sends = {c.bytes for c in plan.collectives if c.op == "send" and c.count == 4}
    assert sends == {4 * 512 * 1024 * 2 // 4}
