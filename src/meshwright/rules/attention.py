"""How attention may be split, and which kernel a rank then runs."""

from typing import Any

from meshwright.ir.program import Op, Symbolic
from meshwright.kernels.attention.dropout import dropped_attention, dropped_attention_backward
from meshwright.kernels.attention.sdpa import attention, attention_backward
from meshwright.kernels.attention.tiled import tiled_attention, tiled_attention_backward
from meshwright.rules.registry import rule
from meshwright.rules.rule import OpShard, Rule, RuleKind, factors

_TILED = {attention: tiled_attention, attention_backward: tiled_attention_backward}


@rule(attention, attention_backward)
def _attention(op: Op) -> Rule:
    rows = ["batch", ("kv", "group"), "query"]
    q, out = [*rows, "dim"], [*rows, "value_dim"]
    k, v, mask = ["batch", "kv", "key", "dim"], ["batch", "kv", "key", "value_dim"], [*rows, "key"]
    named: dict[str, Any] = {"grad": out, "q": q, "k": k, "v": v, "mask": mask, "out": out, "lse": rows}
    inputs = [named[name] for name, given in op.args.items() if name in named and given is not None]
    recipe = op.args.get("recipe")
    # A mask's parts come last. They are small, and every rank has their whole length.
    inputs += (
        [[dict(enumerate(rows[:2])).get(at) for at in places] for places in recipe.places] if recipe else []
    )
    return factors(
        op,
        inputs,
        [out, rows] if op.target is attention else [q, k, v, mask],
        sizes={"kv": op["k"].shape[1]},
        pinned=["key", "dim", "value_dim", *(["query"] if op["causal"] else [])],
        ranged=["query"] if recipe else [],
        exchanged=frozenset({"query", "key"}),
        kind=RuleKind.ATTENTION,
        lower=lambda shard: _lowered(op, shard),
    )


def _lowered(op: Op, shard: OpShard) -> Op:
    has_recipe, length = "recipe" in op.args, op["q"].shape[2]
    kept = {name: given for name, given in op.args.items() if name not in ("mask", "mask_grad")}
    if shard.is_cut("key"):
        axes = (shard.cuts["key"][0].axis,)
        ring = {"pieces": 2 * shard.mesh.size(*axes), "axes": axes, "rank": Symbolic.RANK}
        return op.with_args(_TILED[op.target], **kept, length=length, **ring)
    if has_recipe and shard.is_cut("query"):
        return op.with_args(first_query=shard.start("query"))
    has_all_queries = any(cut.axis == "cp" for cut in shard.cuts.get("kv", ()))
    if has_recipe and has_all_queries and op["k"].shape[2] == length:  # The whole mask is never built.
        return op.with_args(_TILED[op.target], **kept, length=length, pieces=shard.mesh.size("cp"), axes=())
    return op


@rule(dropped_attention, dropped_attention_backward)
def _dropped_attention(op: Op) -> Rule:
    rows = ["batch", ("kv", "group"), "query"]
    q, out, scores = [*rows, "dim"], [*rows, "value_dim"], [*rows, "key"]
    k, v = ["batch", "kv", "key", "dim"], ["batch", "kv", "key", "value_dim"]
    inputs: dict[str, Any] = {"grad": out, "q": q, "k": k, "v": v, "out": out, "lse": rows}
    inputs |= {"mask": scores, "survivors": scores}
    outputs: list[Any] = [out, rows] if op.target is dropped_attention else [q, k, v, scores]
    pinned = ["key", "dim", "value_dim", *(["query"] if op["causal"] else [])]
    return factors(
        op, inputs, outputs, sizes={"kv": op["k"].shape[1]}, pinned=pinned, kind=RuleKind.ATTENTION
    )
