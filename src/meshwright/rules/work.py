"""What an op costs a device, apart from any device: its arithmetic and its memory traffic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from meshwright.ir.program import Op, Value
from meshwright.kernels.attention.dropout import dropped_attention, dropped_attention_backward
from meshwright.kernels.attention.mask_form import BY_FORM
from meshwright.kernels.attention.tiled import TILED
from meshwright.kernels.attention.tiles import is_balanced
from meshwright.kernels.batch_norm import batch_norm, batch_norm_backward
from meshwright.kernels.indexing import embedding_shard, gather_shard, index
from meshwright.kernels.linear import linear, linear_with_bias, matmul, outer_sum
from meshwright.kernels.loss import loss_chunk_rows, projected_loss, softmax_loss_backward, sum_exp
from meshwright.kernels.moe.dispatch import WAVES
from meshwright.kernels.moe.experts import EXPERTS, experts_backward, experts_down, experts_outer_sum
from meshwright.kernels.recurrent import recurrent_layer, recurrent_layer_backward
from meshwright.kernels.rms_norm import rms_norm, rms_norm_backward
from meshwright.rules.registry import rule_for
from meshwright.rules.rule import Rule, RuleKind

aten = torch.ops.aten

LocalShape = tuple[int, ...]


class Matmul(NamedTuple):
    batch: int
    m: int
    n: int
    k: int

    @property
    def flops(self) -> float:
        return 2 * math.prod(self)


class Attention(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    causal: bool
    masked: bool
    backward: bool

    @property
    def flops(self) -> float:
        forward = (
            4 * self.batch * self.heads * self.q_len * self.kv_len * self.head_dim / (2 if self.causal else 1)
        )
        return forward * (2 if self.backward else 1)


class Stream(NamedTuple):
    nbytes: int
    access: str = "contiguous"
    elements: int = 0

    @property
    def flops(self) -> float:
        return 0


class Exchange(NamedTuple):
    """A collective that a kernel runs itself."""

    op: str
    nbytes: int  # As nccl-tests counts them.
    axes: tuple[str, ...]
    times: int = 1
    is_overlapped: bool = False  # Whether the kernel computes meanwhile.


@dataclass(frozen=True)
class Work:
    kernels: tuple[Matmul | Attention | Stream, ...]
    scratch: int = 0  # Bytes held only while the op runs.
    exchanges: tuple[Exchange, ...] = ()


_LOOK_UPS = (
    aten.embedding.default,
    aten.gather.default,
    aten.index_select.default,
    embedding_shard,
    gather_shard,
    index,
)


_UNFUSED = {linear_with_bias: linear, aten.addmm.default: aten.mm.default}
ATTENTIONS = {*BY_FORM, *BY_FORM.values(), dropped_attention, dropped_attention_backward, *TILED}
_PRODUCTS = {
    linear,
    matmul,
    outer_sum,
    aten.mm.default,
    aten.bmm.default,
    aten.convolution.default,
    aten.convolution_backward.default,
    recurrent_layer,
    recurrent_layer_backward,
    *EXPERTS,
    *ATTENTIONS,
}
# These read their operands once for the statistics, and once more for the result.
_TWO_PASSES = (batch_norm, batch_norm_backward)


def is_matmul(op: Op) -> bool:
    """Whether arithmetic, not memory traffic, is what the op costs."""
    return op.target in _PRODUCTS


def _projected_loss(op: Op, x: LocalShape, weight: LocalShape) -> Work:
    rows, (classes, features) = math.prod(x[:-1]), weight
    count = -(-rows // loss_chunk_rows(features))
    chunk = -(-rows // max(count, 1))
    narrow, wide = (chunk * classes * op[name].dtype.itemsize for name in ("x", "grad"))
    products = [(chunk, classes, features), (chunk, features, classes), (classes, features, chunk)]
    kernels: list[Matmul | Stream] = [
        Matmul(1, *sides) for sides, wanted in zip(products, (True, *op["wanted"])) if wanted
    ]
    kernels += [Stream(narrow + wide, "broadcast", chunk * classes)] * 2 + [Stream(2 * wide), Stream(wide)]
    kernels += [Stream(narrow)] * (1 + op["wanted"][2])
    wide_sum = classes * features * 4 if op["wanted"][1] and narrow != wide and count > 1 else 0
    return Work(tuple(kernels) * count, scratch=wide + narrow * (narrow != wide) + wide_sum)


def _recurrent_layer(op: Op, shapes: dict[Value, LocalShape]) -> Work:
    """The inputs of all steps are projected at once, and the state at each step."""
    (steps, rows, _), directions = shapes[op["x"]], shapes[op["states"][0]][0]
    matrices = [shapes[weight] for weight in op["weights"] if weight.ndim == 2]
    of_input, *of_state = matrices[: len(matrices) // directions]
    gates = rows * of_input[0] * op["x"].dtype.itemsize
    one_step: list[Matmul | Stream] = [Matmul(1, rows, *matrix) for matrix in of_state]
    one_step.append(Stream(3 * gates))
    one_direction: list[Matmul | Stream] = [Matmul(1, steps * rows, *of_input)]
    kernels = tuple(one_direction + one_step * steps) * directions
    if op.target is recurrent_layer:
        return Work(kernels, scratch=steps * gates)
    return Work(kernels * 3, scratch=3 * steps * gates * directions)  # Backward runs forward again.


def _experts(op: Op, shapes: dict[Value, LocalShape]) -> Work:
    """Routing is taken to be balanced."""
    placement, size = op.args.get("placement"), op.inputs[0].dtype.itemsize
    is_sum, is_down, is_backward = (
        op.target is t for t in (experts_outer_sum, experts_down, experts_backward)
    )
    weights = [shapes[op.output]] if is_sum else [shapes[op[n]] for n in ("up", "down") if n in op.args]
    choices, experts = math.prod(shapes[op["left" if is_sum else "index"]][:2]), weights[0][0]
    each = -(-choices * placement.peers // placement.total) if placement else -(-choices // experts)
    if is_sum:
        return Work((Matmul(experts, weights[0][1], math.prod(weights[0][2:]), each),))
    gate, travels = op["gate"], bool(placement and placement.axes)
    width, features = weights[0][1:] if is_down else (weights[0][2], weights[0][1] // gate.parts)
    rows, hidden = (experts * each * n * size for n in (width, features))
    steps = len(gate.backward.steps) + 5 if is_backward else len(gate.forward.steps) + 1 if is_down else 0
    kernels: list[Matmul | Stream] = [Matmul(experts, each, n, k) for _, n, k in weights]
    kernels += [Stream(2 * rows)] * (1 + is_backward) * (1 + travels)  # Sorting the rows, on each side.
    kernels += [Stream(rows)] * (is_down or is_backward)  # The sum over each token's choices.
    kernels += [Stream(5 * hidden // 2)] * steps
    exchanges = _token_exchanges(op, choices, width * size, experts) if travels else ()
    return Work(tuple(kernels), rows * (1 + travels) + hidden * min(steps, 3), exchanges)


def _token_exchanges(op: Op, rows: int, row_bytes: int, experts: int) -> tuple[Exchange, ...]:
    """Of the waves in which rows travel, all but one are beside another's matmul."""
    placement, is_backward = op["placement"], op.target is experts_backward
    ways = 2 if is_backward else 1  # Gradients go to the experts and come back.
    wave = Exchange("all_to_all", rows * row_bytes // WAVES, placement.axes, ways)
    sizes = []
    if is_backward:  # The gradients of the tokens' weights.
        sizes = [rows * op["shares"].dtype.itemsize]
    elif op.target is not experts_down:  # The tokens' weights, and before them each slot's count of tokens.
        slots = experts * WAVES * placement.peers
        sizes = [rows * op["weights"].dtype.itemsize, slots * torch.int64.itemsize]
    small = (Exchange("all_to_all", nbytes, placement.axes) for nbytes in sizes)
    return wave, wave._replace(times=ways * (WAVES - 1), is_overlapped=True), *small


def _attention(op: Op, shapes: dict[Value, LocalShape]) -> Work:
    (batch, heads, q_len, dim), (_, kv_heads, kv_len, _) = shapes[op["q"]], shapes[op["k"]]
    is_backward = "grad" in op.args
    if "survivors" not in op.args:
        flags = op["causal"], op["mask"] is not None or "recipe" in op.args, is_backward
        return Work((Attention(batch, heads, kv_heads, q_len, kv_len, dim, *flags),))
    scores = batch * heads * q_len * kv_len * max(op["q"].dtype.itemsize, 4)
    products, passes, held = (5, 11, 3) if is_backward else (2, 8, 2)  # As in attention_math.
    product = Matmul(batch * heads, q_len, kv_len, dim)
    return Work((product,) * products + (Stream(2 * scores),) * passes, scratch=held * scores)


def _tiled_attention(op: Op, shapes: dict[Value, LocalShape]) -> Work:
    """Each step of a balanced ring does an equal share of the work."""
    (batch, heads, length, dim), (_, kv_heads, _, value_dim) = shapes[op["q"]], shapes[op["v"]]
    axes, is_backward, size = op["axes"], "grad" in op.args, op["q"].dtype.itemsize
    steps, wide = op["pieces"] // 2 if axes else 1, max(size, 4)
    rows, block = batch * heads * length, batch * kv_heads * length * (dim + value_dim)
    tiles = Attention(
        batch, heads, kv_heads, length, length, dim, op["causal"], "recipe" in op.args, is_backward
    )
    sums = (rows * dim + block if is_backward else rows * value_dim) * wide
    moved = [rows * dim * size, block * size, rows * wide]
    moved += [rows * (dim + 2 * value_dim) * size, block * size] if is_backward else [rows * value_dim * size]
    exchanges = [Exchange("send", block * size, axes, steps - 1, is_overlapped=True)]
    exchanges += [Exchange("send", block * wide, axes, steps, is_overlapped=True)] * is_backward
    is_traded = bool(axes) and is_balanced(op["causal"], op.args.get("recipe"))
    exchanges += [Exchange("all_to_all", nbytes, axes) for nbytes in moved] * is_traded
    kernels = (tiles, Stream(3 * sums)) * steps + tuple(Stream(2 * nbytes) for nbytes in moved) * (
        1 + 2 * is_traded
    )
    return Work(
        kernels, sum(moved) + sums + block * (size + wide * is_backward), tuple(exchanges) if axes else ()
    )


def work_of(op: Op, inputs: Sequence[LocalShape], outputs: Sequence[LocalShape], is_strided: bool) -> Work:
    """For an op on shards of these shapes. `is_strided` says that some operand is not dense."""
    read = [math.prod(shape) * value.dtype.itemsize for shape, value in zip(inputs, op.inputs)]
    written = [math.prod(shape) * value.dtype.itemsize for shape, value in zip(outputs, op.outputs)]
    elements = max(map(math.prod, [*inputs, *outputs]))
    if op.target in _LOOK_UPS:
        return Work((Stream(2 * written[0] + read[1] if len(read) > 1 else 2 * written[0]),))
    if op.target in (sum_exp, softmax_loss_backward):
        wide = elements * op["top"].dtype.itemsize
        passes = (Stream(2 * wide, "broadcast", elements), Stream(2 * wide))
        if op.target is sum_exp:
            return Work((*passes, Stream(wide)), scratch=wide)
        return Work((*passes, passes[0]), scratch=0 if wide == written[0] else wide)
    if op.target in _TWO_PASSES:
        return Work((Stream(sum(read)), Stream(sum(read) + sum(written), "broadcast", elements)))
    if op.target in (rms_norm, rms_norm_backward):
        return Work((Stream(sum(read) + sum(written), "rows", elements),))
    if op.target in (recurrent_layer, recurrent_layer_backward):
        return _recurrent_layer(op, dict(zip(op.inputs, inputs)))
    if op.target in EXPERTS:
        return _experts(op, dict(zip(op.inputs + op.outputs, [*inputs, *outputs])))
    if op.target is projected_loss:
        return _projected_loss(op, *inputs[:2])
    if op.target in TILED:
        return _tiled_attention(op, dict(zip(op.inputs, inputs)))
    if op.target in ATTENTIONS:
        return _attention(op, dict(zip(op.inputs, inputs)))
    if op.target in _UNFUSED:
        op = replace(
            op,
            target=_UNFUSED[op.target],
            args={k: v for k, v in op.args.items() if k not in ("bias", "self")},
        )
        inputs = inputs[1:] if op.target is aten.mm.default else inputs[:-1]
    rule = rule_for(op)
    if rule and rule.kind is RuleKind.CONTRACTION:
        return Work(_products(op, rule, inputs, outputs))
    is_broadcast = any(1 < math.prod(shape) < elements for shape in inputs)
    is_rowwise = rule is not None and rule.kind is RuleKind.OTHER and math.prod(outputs[0]) == elements
    access = "rows" if is_rowwise else "broadcast" if is_broadcast or is_strided else "contiguous"
    return Work((Stream(sum(read) + sum(written), access, elements),))


def _products(
    op: Op, rule: Rule, inputs: Sequence[LocalShape], outputs: Sequence[LocalShape]
) -> tuple[Matmul, ...]:
    if op.target in (aten.convolution.default, aten.convolution_backward.default):
        is_forward = op.target is aten.convolution.default
        x, weight, out = (*inputs[:2], outputs[0]) if is_forward else (*inputs[1:3], inputs[0])
        image, grouped = (x, out) if op["transposed"] else (out, x)
        groups = max(grouped[1] // max(weight[1], 1), 1)
        pixels, depth = image[0] * math.prod(image[2:]), math.prod(weight[1:])
        count = 1 if is_forward else sum(op["output_mask"][:2])
        return (Matmul(groups, pixels, max(weight[0] // groups, 1), depth),) * count
    left, right, result = (
        {dim: size for dim, size in zip(dims, shape) if dim}
        for dims, shape in zip(rule.inputs + rule.outputs, [*inputs, *outputs])
    )
    batch = math.prod(size for dim, size in result.items() if dim in left and dim in right)
    m = math.prod(size for dim, size in result.items() if dim not in right)
    n = math.prod(size for dim, size in result.items() if dim not in left)
    return (Matmul(batch, m, n, math.prod(size for dim, size in left.items() if dim not in result)),)
