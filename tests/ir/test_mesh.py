import pickle

import pytest

from meshwright.errors import MeshError
from meshwright.ir.mesh import Mesh

MESH = Mesh(dp=2, tp=3, ranks=[7, 1, 4, 0, 9, 2])


def test_sizes_by_name_and_by_index():
    assert (MESH["tp"], MESH[0], MESH[-1], MESH.size("dp", -1), MESH.size(), len(MESH)) == (3, 2, 3, 6, 6, 6)


def test_membership_and_coordinates():
    assert [item in MESH for item in (9, 3, "tp", "pp")] == [True, False, True, False]
    assert MESH.coordinates(9) == {"dp": 1, "tp": 1}


def test_groups_follow_the_order_of_the_axes():
    assert MESH.groups("tp") == [(7, 1, 4), (0, 9, 2)]
    assert MESH.groups(0) == [(7, 0), (1, 9), (4, 2)]
    assert MESH.groups("tp", "dp") == [(7, 0, 1, 9, 4, 2)]
    assert MESH.group(9, ["tp"]) == (0, 2, 9)


def test_submeshes():
    assert MESH.submesh(dp=-1) == Mesh(tp=3, ranks=[0, 9, 2])
    assert MESH.submesh(dp=0, tp=2).ranks == (4,)


def test_equality_takes_names_order_and_ranks():
    assert len({Mesh(a=2, b=3), Mesh(a=2, b=3, ranks=range(6))}) == 1
    assert Mesh(a=2, b=3) not in [Mesh(b=3, a=2), Mesh(a=2, c=3), Mesh(a=2, b=3, ranks=range(1, 7)), "a"]
    assert pickle.loads(pickle.dumps(MESH)) == MESH


def test_a_mesh_prints_as_it_is_written():
    assert str(Mesh(dp=2, tp=4)) == "Mesh(dp=2, tp=4)"
    assert str(MESH) == "Mesh(dp=2, tp=3, ranks=[7, 1, 4, 0, 9, 2])"


def test_ascending_keeps_the_groups_or_gives_up():
    assert Mesh(a=2, b=2, ranks=[3, 2, 1, 0]).ascending() == Mesh(a=2, b=2)
    assert Mesh(a=2, b=2, ranks=[0, 3, 2, 1]).ascending() is None


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Mesh(dp=0), "whole number"),
        (lambda: Mesh(dp=2.0), "whole number"),
        (lambda: Mesh(dp=True), "whole number"),
        (lambda: Mesh(dp=1 << 30), "at most"),
        (lambda: Mesh(dp=2, ranks=[0]), "2 different ranks"),
        (lambda: Mesh(dp=2, ranks=[1, 1]), "2 different ranks"),
        (lambda: Mesh(dp=2, ranks=[-1, 0]), "2 different ranks"),
        (lambda: Mesh(dp=2, ranks=[0, 1.5]), "list of whole numbers"),
        (lambda: Mesh(dp=2, ranks=2), "list of whole numbers"),
        (lambda: MESH["pp"], "no axis 'pp'"),
        (lambda: MESH[-3], "no axis -3"),
        (lambda: MESH.coordinates(3), "Rank 3 is not in"),
        (lambda: MESH.submesh(tp=3), "outside axis 'tp'"),
        (lambda: MESH.groups("tp", -1), "twice"),
        (lambda: MESH.size("tp", -1), "twice"),
        (lambda: MESH.group(9, ["pp"]), "no axis 'pp'"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(MeshError, match=message):
        mistake()
