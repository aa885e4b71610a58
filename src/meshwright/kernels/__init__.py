"""Code that runs on tensors: the ops that a program calls besides ATen's own."""
