"""What a plan says, and saves, of its passes."""

from unittest import mock

import pytest

import meshwright as mw
from meshwright.compiler import auto_recompute as fitting
from tests.models import MLP, pairs
from tests.passes.subjects import Language, large, sentences


def test_the_text_shows_what_automatic_recomputation_chose(tmp_path):
    options = {"mesh": mw.Mesh(dp=2), "optimizer": "sgd"}
    model, batch = Language(), sentences([5] * 16)
    limit = mw.plan(model, batch, **options).peak_memory - 1
    plan = mw.plan(model, batch, memory_limit=limit, **options)
    assert plan.pass_options["recompute"] == {"selective": 1, "full": 0}
    plan.save(tmp_path / "plan.json")
    assert "0 full, 1 selective" in str(mw.Plan.load(tmp_path / "plan.json"))


def test_no_advice_to_shard_state_that_is_sharded():
    texts = [str(mw.plan(MLP(), pairs(), mesh=mw.Mesh(dp=2), zero=zero, memory_limit=1)) for zero in (0, 1)]
    assert ["to shard weights and their state" in text for text in texts] == [True, False]


def test_a_plan_that_could_not_be_loaded_is_not_saved(tmp_path):
    class Unknown(mw.passes.Pass):
        name, kind = "unknown", mw.passes.Kind.COMPUTATION

    with pytest.raises(mw.MeshwrightError, match="Register it"):
        mw.plan(MLP(), pairs(), passes=[Unknown()]).save(tmp_path / "plan.json")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options",
    [{"mesh": mw.Mesh(fsdp=8)}, {"zero": 1, "microbatches": 2, "precision": "bf16"}],
    ids=["fsdp", "microbatches"],
)
@pytest.mark.parametrize("share", [0.6, 0.9])
@pytest.mark.sampled(3)
def test_a_deep_model_recomputes_as_little_as_fits_in_few_tries(options, share):
    def plan(**more):
        return large(layers=20, rows=128, **options, **more)

    limit = plan().peak_memory * share
    with mock.patch.object(fitting, "run_passes", wraps=fitting.run_passes) as tries:
        found = plan(memory_limit=limit)
    levels = found.pass_options["recompute"]
    less = levels | (
        {"full": levels["full"] - 1} if levels["full"] else {"selective": levels["selective"] - 1}
    )
    assert (
        found.fits and plan(passes=[{"name": "recompute", **less}, *mw.passes.STANDARD]).peak_memory > limit
    )
    assert tries.call_count <= 3  # The skeleton, the level foreseen, and at most a neighbour.
