"""Sharding rules of linear algebra, distances and Fourier transforms, which split by their batch dims."""

import torch

from meshwright.ir.program import Op
from meshwright.rules.registry import rule
from meshwright.rules.rule import FIRST, Rule, einsum, factors, numbered

aten = torch.ops.aten


@rule(
    aten.linalg_cholesky_ex.default,
    aten.cholesky_solve.default,
    aten.linalg_inv_ex.default,
    aten.linalg_solve_triangular.default,
    aten._linalg_solve_ex.default,
    aten.linalg_lu_solve.default,
    aten._linalg_det.default,
    aten._linalg_slogdet.default,
    aten._linalg_eigh.default,
    aten._linalg_svd.default,
    aten.linalg_qr.default,
    aten.linalg_matrix_exp.default,
)
def _each_matrix(op: Op) -> Rule | None:
    """Shards the leading dims. There is no rule unless all the tensors have the same ones."""
    batch = op.inputs[0].shape[:-2]
    values = op.inputs + op.outputs
    if any(value.shape[: len(batch)] != batch for value in values):
        return None
    # With another number of dims, an operand may be a batch of vectors or a broadcast matrix. Pivots, which
    # are in int32, always have one dim fewer.
    if any(value.ndim != len(batch) + 2 for value in op.inputs if value.dtype != torch.int32):
        return None
    dims = [[*numbered(len(batch)), *[None] * (value.ndim - len(batch))] for value in values]
    return factors(op, dims[: len(op.inputs)], dims[len(op.inputs) :], dense=True)


@rule(aten._cdist_forward.default, aten._euclidean_dist.default)
def _distances(op: Op) -> Rule:
    return einsum(op, "... p _, ... r _ -> ... p r", dense=True)


@rule(aten._cdist_backward.default)
def _distances_backward(op: Op) -> Rule:
    return einsum(op, "... p r, ... p _, ... r _, ... p r -> ... p _", dense=True)


@rule(aten._fft_r2c.default, aten._fft_c2r.default, aten._fft_c2c.default)
def _fourier(op: Op) -> Rule:
    dims = numbered(op.output.ndim, without=op["dim"])
    return factors(op, [dims], [dims], linear=FIRST)


@rule(aten.view_as_real.default, aten.view_as_complex.default)
def _real_and_imaginary(op: Op) -> Rule:
    notation = "... -> ... _" if op.target is aten.view_as_real.default else "... _ -> ..."
    return einsum(op, notation, linear=FIRST, dense=True)
