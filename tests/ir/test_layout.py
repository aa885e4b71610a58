import pytest
import torch

from meshwright.distributed.slices import shard_of
from meshwright.errors import HintError
from meshwright.ir.layout import Cut, Layout, is_one_range, local_start
from meshwright.ir.mesh import Mesh
from meshwright.ir.sizes import coordinate_symbol, evaluate, evaluate_shape, symbol

MESH = Mesh(a=2, b=3)
B = symbol("B")


def held(size, layout, sizes=None):
    return [shard_of(torch.arange(size), layout, MESH, rank, sizes or {}).tolist() for rank in MESH]


def piece(x, parts, index):
    pieces = x.chunk(parts)
    return pieces[index] if index < len(pieces) else x[:0]


@pytest.mark.parametrize("axes", [("a",), ("b",), ("a", "b"), ("b", "a")], ids="".join)
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_shards_are_torchs_chunks_of_chunks(axes, is_symbolic):
    for size in range(2, 14):
        shape = (B if is_symbolic else size,)
        layout = Layout.of((axes,), shape, MESH)
        for rank, ours in zip(MESH, held(size, layout, {B: size})):
            at, expected = MESH.coordinates(rank), torch.arange(size)
            for axis in axes:
                expected = piece(expected, MESH[axis], at[axis])
            assert ours == expected.tolist()
            bindings = {B: size} | {coordinate_symbol(axis): index for axis, index in at.items()}
            assert evaluate_shape(layout.local_shape(shape, MESH), bindings) == (len(ours),)
            if ours and is_one_range(layout.dims[0], MESH):
                assert evaluate(local_start(shape[0], layout.dims[0], MESH), bindings) == ours[0]


def test_a_blocked_cut_takes_a_piece_of_every_block():
    cuts = (Cut("a", 3, 2),)
    assert held(12, Layout((cuts,)))[::3] == [[0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 10, 11]]
    assert not is_one_range(cuts, MESH)


def test_a_cut_by_heads_never_splits_one():
    assert held(8, Layout(((Cut("b", 1, 2),),)))[:3] == [[0, 1, 2, 3], [4, 5, 6, 7], []]


def test_cuts_that_overlap_or_repeat_an_axis_do_not_join():
    layout = Layout.of(("a", None), (6, 6), MESH)
    assert layout.with_cut(0, Cut("b", 1, 3)) is None
    assert layout.with_cut(1, Cut("a", 1, 2)) is None
    assert layout.with_cut(0, Cut("b", 2, 3)) == Layout.of((("a", "b"), None), (6, 6), MESH)


def test_there_is_nothing_to_cut_in_a_dim_or_an_axis_of_one():
    assert Layout.of(("a", "b"), (1, 6), Mesh(a=2, b=1)) == Layout.replicated(2)


def test_a_layout_prints_its_axes_blocks_and_pending_reductions():
    layout = Layout(((Cut("dp", 1, B),), (), (Cut("tp", 3, 2),)), (("a", "sum"), ("b", "max")))
    assert layout.describe((B, 7, 12)) == "[B@dp, 7, 12@tp/3] partial(a, max b)"
    assert layout.spec == ("dp", None, "tp")
    assert layout.without(["tp", "b"]).describe((B, 7, 12)) == "[B@dp, 7, 12] partial(a)"


@pytest.mark.parametrize(
    ("spec", "pending", "message"),
    [(("a",), {}, "has 1 dims"), (("a", "a"), {}, "twice"), (("a", None), {"a": "sum"}, "twice")],
)
def test_mistakes(spec, pending, message):
    with pytest.raises(HintError, match=message):
        Layout.of(spec, (6, 6), MESH, **pending)
