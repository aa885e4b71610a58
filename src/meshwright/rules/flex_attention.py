"""The sharding rule and the cost of FlexAttention."""

from meshwright.ir.program import Op
from meshwright.kernels.attention.flex import flex_attention, flex_attention_backward
from meshwright.rules.registry import rule
from meshwright.rules.rule import LooseDims, Rule, factors
from meshwright.rules.work import Attention, LocalShapes, Work


def _work(op: Op, shapes: LocalShapes) -> Work:
    """Returns the work of fused attention under a mask that skips no block. Backward runs forward again."""
    batch, heads, q_len, dim = shapes[op["q"]]
    _, kv_heads, kv_len, _ = shapes[op["k"]]
    passes = (False,) if op.target is flex_attention else (False, True)
    return Work(tuple(Attention(batch, heads, kv_heads, q_len, kv_len, dim, False, True, p) for p in passes))


@rule(flex_attention, flex_attention_backward, work=_work, is_matmul=True, is_hidden_from_fx=True)
def _flex_attention(op: Op) -> Rule:
    """Shards by batch and heads, along with the dims that the mods index by those."""
    heads = ("kv", "group")
    rows: LooseDims = ["batch", heads, None]
    q, kv, factor_of = [*rows, None], ["batch", "kv", None, None], {"b": "batch", "h": heads, None: None}
    operands: list[LooseDims] = [q, kv, kv, *([factor_of[dim] for dim in dims] for dims in op["mods"].dims)]
    sizes = {"kv": op["k"].shape[1]}
    if op.target is flex_attention:
        return factors(op, operands, [q, rows, rows][: len(op.outputs)], sizes=sizes)
    return factors(op, [q, rows, *operands], [operands[position] for position in op["wanted"]], sizes=sizes)
