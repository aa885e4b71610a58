"""CUDA's fused LSTM and GRU cells. With no cuDNN, PyTorch's layers call them at each step."""

import torch

from tests.rig.kernels import stand_in

aten = torch.ops.aten


def _biased(gates, bias):
    return gates if bias is None else gates + bias


@stand_in(aten._thnn_fused_lstm_cell.default)
def lstm_cell(input_gates, hidden_gates, c, input_bias=None, hidden_bias=None):
    assert input_gates.dtype == hidden_gates.dtype == c.dtype
    gates = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).unflatten(1, (4, -1))
    active = gates.sigmoid()
    active[:, 2] = gates[:, 2].tanh()
    i, f, g, o = active.unbind(1)
    c = f * c + i * g
    return o * c.tanh(), c, active.flatten(1)


@stand_in(aten._thnn_fused_lstm_cell_backward_impl.default)
def lstm_cell_backward(dh, dc, c, new_c, workspace, has_bias):
    dh, dc = (torch.zeros_like(c) if grad is None else grad for grad in (dh, dc))
    i, f, g, o = workspace.chunk(4, 1)
    dc = dc + dh * o * (1 - new_c.tanh().square())
    parts = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g * g), dh * new_c.tanh() * o * (1 - o)
    gates = torch.cat(parts, 1)
    return gates, dc * f, gates.sum(0) if has_bias else None


@stand_in(aten._thnn_fused_gru_cell.default)
def gru_cell(input_gates, hidden_gates, h, input_bias=None, hidden_bias=None):
    assert input_gates.dtype == hidden_gates.dtype == h.dtype
    ir, iz, i_n = _biased(input_gates, input_bias).chunk(3, 1)
    hr, hz, hn = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (ir + hr).sigmoid(), (iz + hz).sigmoid()
    n = (i_n + r * hn).tanh()
    return (1 - z) * n + z * h, torch.cat([r, z, n, h, hn], 1)


@stand_in(aten._thnn_fused_gru_cell_backward.default)
def gru_cell_backward(grad, workspace, has_bias):
    r, z, n, h, hn = workspace.chunk(5, 1)
    dn = grad * (1 - z) * (1 - n * n)
    dr, dz = dn * hn * r * (1 - r), grad * (h - n) * z * (1 - z)
    gates = torch.cat([dr, dz, dn], 1), torch.cat([dr, dz, dn * r], 1)
    return *gates, grad * z, *(each.sum(0) if has_bias else None for each in gates)
