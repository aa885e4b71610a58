"""What a GPU holds beside the step's tensors."""

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.cost.communicators import COMMUNICATOR_BYTES, PEER_BYTES, communicator_bytes
from meshwright.cost.prediction import RESERVED_SHARE

WIDTH, LAYERS = 4096, 8
WEIGHTS = 4 * WIDTH * WIDTH * LAYERS
USABLE = int(mw.Cluster.load("1x1xH100").device(0).memory * (1 - RESERVED_SHARE))


class Layers(nn.Sequential):
    def forward(self, x):
        return super().forward(x).sum()


def plan(cluster="1x4xH100", **options):
    with torch.device("meta"):
        model = Layers(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
        return mw.plan(model, (torch.empty(8, WIDTH),), cluster=cluster, **{"search": False} | options)


@pytest.mark.parametrize("options", [{"mesh": mw.Mesh(dp=1)}, {"mesh": mw.Mesh(pp=2), "chunks": 2}])
def test_the_stock_adamw_holds_a_fifth_copy_of_the_weights_on_a_gpu(options):
    options = options | ({"schedule": "interleaved"} if "chunks" in options else {})
    stock, fused = plan(**options), plan(**options, optimizer="fused_adamw")
    share = WEIGHTS / len(options["mesh"])
    assert stock.peak_memory == pytest.approx(5 * share, rel=0.01)
    assert fused.peak_memory < 4.6 * share  # A stage also holds the gradients of one microbatch.
    assert stock.prediction.time["optimizer"] > 2 * fused.prediction.time["optimizer"]


def test_the_search_shards_a_model_whose_optimizer_would_not_fit():
    limit = int(4.8 * WEIGHTS / 2)  # Enough for four copies in two shards, and not for five.
    found = plan(search=True, memory_limit=limit)
    assert found.fits and found.prediction.memory["optimizer state"] < WEIGHTS


@pytest.mark.parametrize(
    ("sizes", "exchanges", "communicators", "peers"),
    [
        ({"dp": 1}, None, 0, 0),
        ({"fsdp": 16, "tp": 1}, None, 1, 0),
        ({"dp": 2, "fsdp": 2, "tp": 2}, None, 7, 0),
        ({"pp": 2}, None, 2, 0),
        ({"pp": 8, "tp": 8}, None, 5, 0),
        ({"ep": 64}, None, 1, 7),
        ({"ep": 4}, [], 1, 0),
        ({"x": 2, "y": 4, "z": 1}, [("y",), ("y", "z"), ("x",)], 3, 4),
    ],
)
def test_communicators_are_counted_by_the_mesh(sizes, exchanges, communicators, peers):
    expected = communicators * COMMUNICATOR_BYTES + peers * PEER_BYTES
    assert communicator_bytes(sizes, exchanges) == expected


@pytest.mark.parametrize(("sizes", "count"), [({"dp": 1}, 0), ({"dp": 2, "fsdp": 2}, 3), ({"pp": 2}, 2)])
def test_the_limit_leaves_room_for_communicators(sizes, count):
    assert plan(mesh=mw.Mesh(**sizes)).prediction.memory_limit == USABLE - count * COMMUNICATOR_BYTES


def test_the_limit_leaves_room_for_an_all_to_all_that_a_hint_causes():
    class Transposing(nn.Linear):
        def forward(self, x):
            rows = mw.shard(super().forward(x), "tp", None).softmax(1)
            return mw.shard(rows, None, "tp").softmax(0).square().sum()

    with torch.device("meta"):
        model, batch = Transposing(WIDTH, WIDTH), (torch.empty(WIDTH, WIDTH),)
    made = mw.plan(model, batch, cluster="1x4xH100", mesh=mw.Mesh(tp=4), search=False)
    assert "all_to_all" in {each.op for each in made.collectives}
    assert made.prediction.memory_limit == USABLE - COMMUNICATOR_BYTES - 3 * PEER_BYTES


def test_a_given_limit_is_used_as_it_is():
    assert plan(mesh=mw.Mesh(dp=4), memory_limit=10**10).prediction.memory_limit == 10**10
