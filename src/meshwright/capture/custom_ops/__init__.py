"""Users' own `autograd.Function`s and `torch.library` ops under capture."""
