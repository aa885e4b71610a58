"""Captures users' own `autograd.Function`s and `torch.library` ops."""
