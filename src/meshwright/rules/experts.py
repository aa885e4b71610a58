"""How a layer of experts may be split: by tokens, by experts and by hidden features."""

from typing import Any

from meshwright.ir.program import Op, Symbolic
from meshwright.kernels.moe.dispatch import ExpertPlacement
from meshwright.kernels.moe.experts import EXPERTS, experts_backward, experts_down, experts_up
from meshwright.rules.registry import rule
from meshwright.rules.rule import OpShard, Rule, RuleKind, factors


@rule(*EXPERTS)
def _experts(op: Op) -> Rule:
    gate = op["gate"]
    wide = ("n", "part") if gate.is_interleaved else ("part", "n")
    tokens = ["token", None]
    rows, hidden, features = ([*tokens, width] for width in (None, wide, "n"))
    up, down, bias = ["expert", wide, None], ["expert", None, "n"], ["expert", wide]
    routes: list[Any] = [tokens, tokens, [], []]
    operands: list[Any]
    outputs: list[Any]
    if op.target is experts_up:
        operands = [tokens, up, *[bias] * (op["bias"] is not None), tokens, tokens]
        outputs, public = [hidden, rows, tokens, *routes], 0
    elif op.target is experts_down:
        operands, outputs, public = [hidden, down, tokens, tokens, *routes], [tokens], 1
    elif op.target is experts_backward:
        operands = [tokens, up, down, tokens, hidden, tokens, *routes]
        outputs, public = [tokens, tokens, hidden, rows, features], 2
    else:
        terms = {"up": ([hidden, rows], up), "down": ([rows, features], down), "bias": ([hidden], bias)}
        operands, outputs, public = [*terms[op["of"]][0], []], [terms[op["of"]][1]], 1

    def lower(shard: OpShard) -> Op:
        if not shard.is_cut("expert"):
            return op
        travelled = {cut.axis for cut in shard.cuts.get("token", ())}
        cuts = shard.cuts["expert"]
        axes = tuple(axis for axis in shard.mesh.axes if axis in travelled & {cut.axis for cut in cuts})
        placement = ExpertPlacement(shard.sizes["expert"], cuts, axes, shard.mesh.size(*axes) if axes else 1)
        return op.with_args(placement=placement, rank=Symbolic.RANK)

    return factors(
        op,
        operands,
        outputs,
        sizes={"part": gate.parts},
        pinned=["part"],
        ranged=["expert"],
        exchanged=frozenset({"token", "expert"}),
        private=range(public, len(outputs)),
        kind=RuleKind.CONTRACTION,
        lower=lower,
    )
