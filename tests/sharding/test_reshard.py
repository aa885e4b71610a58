"""Any layout becomes any other, on every rank of the simulator."""

import itertools
import random

import pytest
import torch

from meshwright.distributed.reshard import Move, Transfer
from meshwright.ir.layout import Layout, cuts_over
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Reshard
from meshwright.sharding.reshard import route
from meshwright.verification.check_rule import collect, distribute
from meshwright.verification.simulator import Simulator

GRID = Mesh(a=2, b=3)


def by_count(hop):
    return 1.0


def check_reshards(shape, pairs, mesh, price=by_count):
    """All pairs run in one simulation, on whole numbers, so that every order of summing is exact."""
    whole = torch.randperm(torch.Size(shape).numel()).view(shape).double()
    jobs = [(distribute(whole, source, mesh), route(source, target, mesh, price)) for source, target in pairs]

    def carry_out(rank, x, hops):
        for hop in hops:
            move = Move(hop.kind, hop.axes, shape, hop.source, hop.target)
            transfer = Transfer(move, mesh, rank.number, rank.device, {})
            x = transfer.start(x, rank.transport, False)() if hop.kind.communicates else transfer.apply(x)
        return x

    results = Simulator(mesh).run(
        lambda rank: [carry_out(rank, shards[rank.number], hops) for shards, hops in jobs]
    )
    for position, (source, target) in enumerate(pairs):
        where = f"{source.describe(shape)} to {target.describe(shape)} on {mesh}"
        shards = {number: result[position] for number, result in results.items()}
        assert all(torch.equal(copy, whole) for copy in collect(shards, shape, target, mesh)), where
        operands = collect(jobs[position][0], shape, source, mesh)
        assert all(torch.equal(copy, whole) for copy in operands), f"the operand was overwritten: {where}"


def every_layout(shape, mesh, reduction=None):
    """Each axis on any dim, in any order, or pending, or unused."""
    places = [*range(len(shape)), "unused", *([reduction] if reduction else [])]
    layouts = []
    for axes, choice in itertools.product(
        itertools.permutations(mesh.axes), itertools.product(places, repeat=len(mesh.axes))
    ):
        spec = [tuple(a for a, place in zip(axes, choice) if place == dim) for dim in range(len(shape))]
        layouts.append(Layout.of(spec, shape, mesh, **{a: p for a, p in zip(axes, choice) if p == reduction}))
    return list(dict.fromkeys(layouts))


def random_layout(rng, shape, mesh):
    layout, reduction = Layout.replicated(len(shape)), rng.choice(["sum", "sum", "max", "min"])
    for axis in rng.sample(mesh.axes, len(mesh.axes)):
        chance = rng.random()
        if chance < 0.2:
            layout = layout.with_partial([*layout.partial, (axis, reduction)])
        elif chance < 0.9 and shape:
            dim = rng.randrange(len(shape))
            counts = range(1, shape[dim] + 1)
            digits = [(b, e) for b in counts for e in counts if e > 1 and shape[dim] % (b * e) == 0]
            for cut in cuts_over([axis], *rng.choice(digits), mesh) if digits else ():
                layout = layout.with_cut(dim, cut) or layout
    return layout


@pytest.mark.parametrize("mesh", [Mesh(a=4), Mesh(a=2, b=2), GRID], ids=str)
def test_an_awkward_tensor_between_every_pair_of_layouts(mesh):
    check_reshards((5, 7), list(itertools.product(every_layout((5, 7), mesh), repeat=2)), mesh)


@pytest.mark.parametrize("reductions", [("sum", "sum"), ("max", "max"), ("max", "sum")], ids="-".join)
def test_every_partial_layout_to_every_other(reductions):
    sources, targets = (every_layout((5, 7), GRID, reduction) for reduction in reductions)
    pairs = [(source, target) for source in sources for target in targets if source.partial]
    check_reshards((5, 7), pairs, GRID)


@pytest.mark.parametrize("seed", range(30))
def test_random_layouts_by_random_routes(seed):
    rng = random.Random(seed)
    sizes = rng.choice([(4,), (2, 2), (2, 3), (3, 2), (2, 2, 2)])
    count = torch.Size(sizes).numel()
    mesh = Mesh(ranks=rng.sample(range(count + 2), count), **dict(zip("abc", sizes)))
    shape = tuple(rng.choice([0, 1, 2, 5, 6, 12, 15, 18, 24]) for _ in range(rng.choice([0, 1, 1, 2, 2, 3])))
    pairs = [(random_layout(rng, shape, mesh), random_layout(rng, shape, mesh)) for _ in range(10)]
    check_reshards(shape, pairs, mesh, lambda hop: rng.random() ** 3)


@pytest.mark.parametrize(
    ("source", "pending", "target", "expected"),
    [
        (("a", None), {}, ("a", None), []),
        ((None, None), {}, ("a", "b"), [(Reshard.SLICE, ("a", "b"))]),
        (("a", "b"), {}, (None, None), [(Reshard.ALL_GATHER, ("a", "b"))]),
        (("a", None), {}, (None, "a"), [(Reshard.ALL_TO_ALL, ("a",))]),
        (("a", "b"), {}, ("b", "a"), [(Reshard.ALL_TO_ALL, ("a", "b"))]),
        ((None, None), {"a": "sum", "b": "sum"}, (None, None), [(Reshard.ALL_REDUCE, ("a", "b"))]),
        (("a", None), {"b": "sum"}, ("a", "b"), [(Reshard.REDUCE_SCATTER, ("b",))]),
    ],
)
def test_the_usual_reshards_take_one_step(source, pending, target, expected):
    hops = route(Layout.of(source, (6, 6), GRID, **pending), Layout.of(target, (6, 6), GRID), GRID, by_count)
    assert [(hop.kind, hop.axes) for hop in hops] == expected


def test_a_route_avoids_a_dear_collective():
    source, target = (Layout.of(spec, (6, 6), GRID) for spec in [("a", None), (None, "a")])
    hops = route(source, target, GRID, lambda hop: 9.0 if hop.kind is Reshard.ALL_TO_ALL else 1.0)
    assert [hop.kind for hop in hops] == [Reshard.ALL_GATHER, Reshard.SLICE]
