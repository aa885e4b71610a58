"""PyTorch to IR: runs the model and real autograd on tensors that have no data, and records each op."""
