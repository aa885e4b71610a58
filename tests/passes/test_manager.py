from dataclasses import replace

import pytest
import torch

import meshwright as mw
from meshwright.ir.rewrite import scaled_op, with_setup_step
from meshwright.passes import Context, Kind, Pass, PassManager, Programs
from tests.models import MLP, pairs
from tests.passes.subjects import compiled

aten = torch.ops.aten


def idle(name, kind=Kind.COMPUTATION, **rules):
    class Idle(Pass):
        def run(self, programs, context):
            context.facts.setdefault("seen", []).append(self.name)
            return programs

    for attribute, value in {"name": name, "kind": kind, **rules}.items():
        setattr(Idle, attribute, value)
    return Idle()


def names(manager, done=()):
    order, left_out = manager.order(done)
    return [chosen.name for chosen in order], left_out


def test_fusions_come_last_in_their_declared_order_and_the_rest_stay_as_listed():
    passes = [
        idle("late", Kind.FUSION, fusion_order=2),
        idle("b"),
        idle("early", Kind.FUSION, fusion_order=1),
        idle("a"),
    ]
    assert names(PassManager(passes)) == (["b", "a", "early", "late"], {})


def test_every_pair_obeys_the_rules_not_only_neighbours():
    a, b, c = idle("a", may_precede={"b"}), idle("b", may_precede={"c"}), idle("c", may_precede=set())
    order, left_out = names(PassManager([a, b, c]))
    assert order == ["a", "b"]
    assert "a may not come before c" in left_out["c"]


def test_conflicts_and_repeats_are_reported():
    order, left_out = names(PassManager([idle("a"), idle("b", conflicts={"a"}), idle("a")]))
    assert order == ["a"]
    assert "conflicts" in left_out["b"] and "twice" in left_out["a"]


def test_without_solving_a_conflict_is_an_error():
    with pytest.raises(mw.MeshwrightError, match="overlap may not come before bucket"):
        mw.plan(MLP(), pairs(), passes=PassManager(["overlap", "bucket"], solve=False))


def test_a_pass_that_the_options_need_is_never_dropped():
    plan = mw.plan(MLP(), pairs(), microbatches=2, passes=[idle("jealous", conflicts={"microbatches"})])
    assert plan.passes == ["microbatches"]
    assert "conflicts" in plan.skipped_passes["jealous"]


def test_a_context_carries_over_to_the_next_manager():
    programs = compiled(MLP(), pairs(), passes=[]).stages[0][0]
    context = Context(mw.Mesh(dp=1), mw.Cluster.local(1), memory_limit=1 << 30)
    PassManager([idle("a"), idle("fuse", Kind.FUSION)]).run(programs, context)
    PassManager([idle("a"), idle("b"), idle("more", Kind.FUSION)]).run(programs, context)
    assert context.facts["seen"] == ["a", "fuse", "more"]
    assert context.skipped.keys() == {"a", "b"}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("buckets", "nearest names are bucket"),
        ({"name": "bucket", "max_bytes": "many"}, "'max_bytes' of pass 'bucket'"),
        ({"name": "bucket", "size": 1}, "Its options are max_bytes"),
        (3, "is no pass"),
        ("mixed_precision", "needs the option precision"),
    ],
)
def test_bad_passes(entry, message):
    with pytest.raises(mw.MeshwrightError, match=message):
        mw.plan(MLP(), pairs(), passes=[entry])


def test_a_pass_that_breaks_the_program_is_named():
    class Careless(Pass):
        name, kind = "careless", Kind.COMPUTATION

        def run(self, programs, context):
            return replace(programs, step=replace(programs.step, forward=programs.step.forward[1:]))

    with pytest.raises(mw.MeshwrightError, match=r"'careless' broke the program: .* before it is made"):
        mw.plan(MLP(), pairs(), passes=[Careless()])


def test_a_registered_pass_rewrites_setup_and_survives_in_a_saved_plan(tmp_path):
    @mw.passes.register
    class Scale(Pass):
        name, kind = "scale_at_setup", Kind.COMPUTATION
        factor: float = 1.0

        def run(self, programs, context):
            steps = {"up.weight": lambda value: scaled_op(aten.mul.Tensor, value, self.factor, "up")}
            return Programs(programs.step, with_setup_step(programs.setup, steps))

    model, batch = MLP(), pairs()
    assert mw.verify(model, batch, mw.plan(model, batch, passes=["scale_at_setup"]))
    mw.plan(model, batch, passes=[mw.passes.create("scale_at_setup", factor=2)]).save(tmp_path / "plan.json")
    with pytest.raises(mw.MeshwrightError, match="first to differ is the output of module up"):
        mw.verify(model, batch, mw.Plan.load(tmp_path / "plan.json"))


def test_programs_print_before_and_after_each_pass():
    seen = {}
    manager = PassManager(
        ["bucket"], watch=lambda name, before, after: seen.update({name: (str(before), str(after))})
    )
    mw.plan(MLP(), pairs(), mesh=mw.Mesh(dp=2), passes=manager)
    before, after = seen["bucket"]
    assert (before.count("all_reduce"), after.count("all_reduce")) == (5, 2)
    assert "f32[B@dp, 10] = mw.linear" in before


def test_a_watcher_sees_only_the_winner_of_a_search():
    seen = []
    manager = PassManager(["bucket"], watch=lambda name, before, after: seen.append(name))
    mw.plan(MLP(), pairs(), mesh=mw.Mesh(dp=2), passes=manager)
    assert seen == ["bucket"]


def test_an_fx_pass_runs_on_each_ranks_ops():
    calls = []

    def counted_gelu(x, approximate="none"):
        calls.append(tuple(x.shape))
        return torch.nn.functional.gelu(x)

    def swap(module):
        for node in module.graph.nodes:
            if node.target is aten.gelu.default:
                node.target = counted_gelu

    model, batch = MLP(), pairs()
    plan = mw.plan(model, batch, mesh=mw.Mesh(dp=2), passes=[mw.passes.from_fx("swap_gelu", swap)])
    assert mw.verify(model, batch, plan)
    assert sorted(calls) == [(2, 10), (3, 10)]


def test_a_needed_pass_outweighs_any_number_of_others():
    jealous = [idle(name, conflicts={"microbatches"}) for name in "ab"]
    plan = mw.plan(MLP(), pairs(), microbatches=2, passes=jealous)
    assert (plan.passes, plan.skipped_passes.keys()) == (["microbatches"], {"a", "b"})
    with pytest.raises(mw.MeshwrightError, match="microbatches conflicts with a"):
        mw.plan(MLP(), pairs(), microbatches=2, passes=PassManager(jealous, solve=False))


def test_automatic_recomputation_displaces_no_pass():
    plan = mw.plan(MLP(), pairs(), memory_limit=1, search=False, passes=[idle("a", conflicts={"recompute"})])
    assert plan.passes == ["a"]
    assert "conflicts" in plan.skipped_passes["recompute"]


def test_a_listed_pass_takes_its_settings_from_the_options(tmp_path):
    options = {"mesh": mw.Mesh(dp=2), "zero": 2, "precision": "fp16", "recompute": "full", "microbatches": 3}
    plan = mw.plan(MLP(), pairs(), passes=[], **options)
    again = mw.plan(MLP(), pairs(), passes=plan.passes, **options)
    assert again.prediction == plan.prediction
    again.save(tmp_path / "plan.json")
    assert mw.Plan.load(tmp_path / "plan.json").options.passes == again.options.passes


@pytest.mark.parametrize(
    ("entry", "options"),
    [({"name": "microbatches", "count": 2}, {"microbatches": 3}), ("recompute", {"recompute": "none"})],
)
def test_a_listed_pass_may_not_contradict_the_options(entry, options):
    with pytest.raises(mw.MeshwrightError, match="contradicts"):
        mw.plan(MLP(), pairs(), passes=[entry], **options)


def test_a_pass_may_only_prepare_and_is_checked_there_too():
    class Early(Pass):
        name, kind = "early", Kind.COMPUTATION
        lost: int = 0

        def prepare(self, captured, context):
            return replace(captured, forward=captured.forward[self.lost :])

    assert mw.plan(MLP(), pairs(), passes=[Early()]).passes == ["early"]
    with pytest.raises(mw.MeshwrightError, match=r"'early' broke the program: .* before it is made"):
        mw.plan(MLP(), pairs(), passes=[Early(lost=1)])
