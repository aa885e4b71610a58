"""CUDA's softmax can widen its result, and its log-sigmoid keeps no buffer."""

import torch

from tests.rig.kernels import stand_in

aten = torch.ops.aten


@stand_in(aten._softmax.default)
def softmax(x, dim, half_to_float):
    return aten._softmax(x.float() if half_to_float else x, dim, False)


@stand_in(aten._log_softmax.default)
def log_softmax(x, dim, half_to_float):
    return aten._log_softmax(x.float() if half_to_float else x, dim, False)


@stand_in(aten._softmax_backward_data.default)
def softmax_backward(grad, out, dim, input_dtype):
    return aten._softmax_backward_data(grad, out, dim, grad.dtype).to(input_dtype)


@stand_in(aten._log_softmax_backward_data.default)
def log_softmax_backward(grad, out, dim, input_dtype):
    return aten._log_softmax_backward_data(grad, out, dim, grad.dtype).to(input_dtype)


@stand_in(aten.log_sigmoid_forward.default)
def log_sigmoid(x):
    return aten.log_sigmoid_forward(x)[0], x.new_empty(0)


@stand_in(aten.log_sigmoid_backward.default)
def log_sigmoid_backward(grad, x, buffer):
    return grad * torch.sigmoid(-x)
