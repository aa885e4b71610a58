"""What a plan says, and saves, of its passes."""

import pytest

import meshwright as mw
from tests.models import MLP, pairs
from tests.passes.subjects import Language, sentences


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
