"""Which ops Inductor may compile, and how it treats each."""

import enum
import functools
from typing import Any

import sympy
import torch

from meshwright.ir.liveness import may_alias
from meshwright.ir.mesh import Mesh
from meshwright.ir.primitives import cast
from meshwright.ir.program import Op, leaves
from meshwright.ir.sizes import Size, coordinate_symbol, evaluate
from meshwright.kernels import batch_norm as bn
from meshwright.kernels import recurrent
from meshwright.kernels import rms_norm as rms
from meshwright.kernels.linear import linear, linear_with_bias, matmul, outer_sum
from meshwright.kernels.loss import at_target, softmax_loss_backward, sum_exp
from meshwright.kernels.normalization import layer_norm_backward
from meshwright.rules.work import ATTENTIONS
from meshwright.torch_internals import OpOverload, schema

aten = torch.ops.aten


class Treatment(enum.Enum):
    VIEW = "changes only how a kernel indexes its operand"
    ELEMENTWISE = "joins its neighbours' kernel, and is cheap to compute again"
    REDUCTION = "joins its neighbours' kernel"
    LIBRARY = "keeps the kernel that torch gives it"
    OPAQUE = "is a kernel of ours, which Inductor calls as a torch.library op"


_ELEMENTWISE = (
    cast,
    at_target,
    softmax_loss_backward,
    *(bn.batch_normalize, bn.batch_norm_input_backward, bn.batch_norm_statistics, bn.running_statistics),
    *(rms.rms_normalize, rms.rms_norm_input_backward, rms.rms_norm_rstd),
    *(recurrent.lstm_gates, recurrent.lstm_gates_backward, recurrent.gru_gates, recurrent.gru_gates_backward),
    aten.cat.default,
    aten.constant_pad_nd.default,
    aten.full.default,
)
_REDUCTIONS = (
    sum_exp,
    layer_norm_backward,
    *(bn.batch_norm, bn.batch_norm_backward, bn.batch_norm_sums, bn.batch_norm_weight_backward),
    *(rms.rms_norm, rms.rms_norm_backward, rms.rms_norm_sum, rms.rms_norm_sums_backward),
    aten.sum.dim_IntList,
    aten.amax.default,
    aten.amin.default,
    aten.logsumexp.default,
    aten.native_layer_norm.default,
    aten._softmax.default,
    aten._softmax_backward_data.default,
    aten._log_softmax.default,
    aten._log_softmax_backward_data.default,
)
_MATMULS = (linear, linear_with_bias, matmul, outer_sum)
# Inductor wraps a negative index that torch would refuse, and scatters by atomic adds in no fixed order.
_INDEX_ARGUMENTS = frozenset({"index", "indices", "target"})
_UNTRACEABLE = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


@functools.cache
def treatment_of(target: Any) -> Treatment | None:
    """Returns None for what stays outside compiled code: collectives, users' own ops, and look-ups."""
    if target in _ELEMENTWISE:
        return Treatment.ELEMENTWISE
    if target in _REDUCTIONS:
        return Treatment.REDUCTION
    if target in _MATMULS:
        return Treatment.LIBRARY
    if target in ATTENTIONS:
        return Treatment.OPAQUE
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return None
    if may_alias(target):
        return Treatment.VIEW
    if not _INDEX_ARGUMENTS.isdisjoint(schema(target).types) or any(t in target.tags for t in _UNTRACEABLE):
        return None
    return Treatment.ELEMENTWISE if torch.Tag.pointwise in target.tags else Treatment.LIBRARY


class Fusable:
    """Tells whether an op may be compiled on every rank of a mesh."""

    def __init__(self, mesh: Mesh) -> None:
        self._last_rank = {coordinate_symbol(axis): mesh.size(axis) - 1 for axis in mesh.axes}
        self._have_work = functools.cache(lambda extents: not any(map(self._is_empty, extents)))

    def __call__(self, op: Op) -> bool:
        if treatment_of(op.target) is None or op.draws or op.talks or not self._have_work(op.extents):
            return False
        if any(value.dtype.is_complex for value in op.inputs + op.outputs):
            return False
        # A float that follows the sizes would be a constant of the compiled code.
        return all(leaf.is_integer for leaf in leaves(op.args.values()) if isinstance(leaf, sympy.Basic))

    def _is_empty(self, extent: Size) -> bool:
        """A rank with an empty shard runs unfused, so all must, or their replicas would round differently."""
        is_fixed = isinstance(extent, int) or extent.free_symbols <= self._last_rank.keys()
        return is_fixed and evaluate(extent, self._last_rank) == 0
