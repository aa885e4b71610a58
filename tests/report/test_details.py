"""What a report is drawn from must add up to the plan's own figures."""

import itertools
import json
import pickle
from collections import Counter

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.formatting import joined
from meshwright.report.tree import module_tree
from tests.models import COLUMN, Lambda, plain_plan

KINDS = ["flat", "microbatches", "pipeline", "zero-bubble", "one device"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_timeline_fills_the_step_and_memory_reaches_the_peak(plans, kind):
    plan = plans(kind)
    details, slack = plan.details, plan.step_time * 1e-6
    assert len(details.tracks) == plan.mesh.pp_size
    for track in details.tracks:
        assert track.turns[-1].end == pytest.approx(plan.step_time)
        assert all(one.end <= other.start + slack for one, other in itertools.pairwise(track.turns))
        for turn in track.turns:
            own = [
                span.end - span.start for span in details.tasks[turn.task] if span.activity != "collective"
            ]
            assert sum(own) == pytest.approx(turn.end - turn.start, abs=slack)
    assert max(sum(row[1:]) for track in details.tracks for row in track.memory) == plan.peak_memory


@pytest.mark.parametrize("kind", KINDS)
def test_every_collective_is_listed_once_with_a_cause(plans, kind):
    plan = plans(kind)
    listed, planned = Counter(), Counter()
    for counts, entries in ((listed, plan.details.traffic), (planned, plan.collectives)):
        for each in entries:
            counts[each.op, each.bytes, each.axes, each.time] += each.count
    assert listed == planned
    assert all(each.cause for each in plan.details.traffic)


def test_modules_and_collectives_share_out_the_predicted_time(plans):
    plan = plans("flat")
    time, root = plan.prediction.time, module_tree(plan)
    assert root.figures.compute == pytest.approx(time["compute"] + time["host"])
    assert root.figures.exposed == pytest.approx(time["communication"])
    assert sum(each.exposed for each in plan.details.traffic) == pytest.approx(time["communication"])
    assert root.figures.weights == plan.prediction.memory["weights"]
    assert root.figures.saved >= 4 * 6 * 512 * 2048 * 2  # Each layer's hidden features.


def test_causes_tell_weights_gradients_and_activations_apart(plans):
    causes = {(each.op, each.axes, each.cause.split()[0]) for each in plans("flat").details.traffic}
    assert causes >= {
        ("all_gather", ("fsdp",), "Weights"),
        ("reduce_scatter", ("fsdp",), "Gradients"),
        ("all_reduce", ("tp",), "Forward:"),
        ("all_reduce", ("tp",), "Backward:"),
    }


def test_joining_a_message_from_another_stage_is_named_as_that(plans):
    (gather,) = {
        each.cause
        for each in plans("pipeline").details.traffic
        if (each.op, each.axes) == ("all_gather", ("tp",))
    }
    assert "from another stage" in gather


def test_the_text_folds_only_the_siblings_that_are_alike():
    layers = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4)))
    plan = plain_plan(layers, (torch.randn(4, 8),), {"tp": 2}, {"[02].weight": COLUMN})
    text = " ".join(str(plan).split())
    assert "{0,2}.weight ('tp', None) {1,3}.weight (None, 'tp')" in text


def test_a_stage_is_described_by_the_blocks_that_it_holds():
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(4)))
    model = Lambda(lambda m, x: m.head(m.blocks(x)).sum(), head=nn.Linear(8, 8), blocks=blocks)
    stages = {"blocks.2.0": 0, "blocks.2.1": 1}
    text = str(mw.plan(model, (torch.randn(8, 8),), mesh=mw.Mesh(pp=2), stages=stages, search=False))
    assert "  blocks.{0-1}, part of blocks.2\n" in text and "  head, part of blocks.2, blocks.3\n" in text


def test_blocks_fold_and_unlike_siblings_do_not(plans):
    (layers,) = module_tree(plans("flat")).children
    assert [(block.label, block.copies) for block in layers.children] == [("0-3", 4)]
    assert joined(["a.0.b.7", "a.1.b.7", "a.3.b.7"]) == "a.{0-1,3}.b.7"


@pytest.mark.parametrize("kind", ["flat", "pipeline"])
def test_a_loaded_plan_reports_and_explains_alike(plans, kind, tmp_path):
    plan = plans(kind)
    plan.save(tmp_path / "plan.json")
    loaded = mw.Plan.load(tmp_path / "plan.json")
    assert loaded.details == plan.details == pickle.loads(pickle.dumps(plan._details)).get()
    assert loaded.report() == plan.report()
    assert list(map(loaded.explain, plan.layouts)) == list(map(plan.explain, plan.layouts))


def rewritten(plan, path, change):
    plan.save(path)
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))
    return mw.Plan.load(path)


def test_a_file_of_version_1_reports_what_it_has(plans, tmp_path):
    def as_version_1(data):
        data["version"] = 1
        del data["details"], data["rivals"], data["choices"], data["prediction"]["stages"]

    old = rewritten(plans("flat"), tmp_path / "old.json", as_version_1)
    page = old.report().html
    assert "kept no timeline" in page and "layers.{0-3}.down" in page and "[4096@tp, 1024]" in page
    assert "pinned by the hint" in old.explain("layers.0.up.weight")
    with pytest.raises(mw.MeshwrightError, match="version 1"):
        old.chrome_trace(tmp_path / "trace.json")


def test_damaged_details_are_refused(plans, tmp_path):
    with pytest.raises(mw.MeshwrightError, match="at details"):
        rewritten(plans("flat"), tmp_path / "plan.json", lambda data: data["details"]["tasks"].clear())


def test_the_chrome_trace_holds_the_schedule_and_the_streams(plans, tmp_path):
    plan = plans("pipeline")
    plan.chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert max(span["ts"] + span["dur"] for span in spans) == pytest.approx(plan.step_time * 1e6)
    forwards = [(span["pid"], span["args"]["microbatch"]) for span in spans if span["name"] == "forward"]
    assert forwards == list(itertools.product(range(2), range(4)))
    threads = {event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert threads == {"schedule", "compute", "collectives over tp", "collectives over dp"}
    on_the_wire = sum(span["dur"] for span in spans if span["cat"] == "collective")
    planned = sum(each.time * each.count for each in plan.collectives if each.op != "send")
    assert on_the_wire == pytest.approx(planned * 1e6, rel=0.01)  # The sums that come first are not drawn.
