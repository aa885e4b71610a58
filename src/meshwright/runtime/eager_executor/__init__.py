"""Runs a model's own Python on the sharded tensors of `runtime/eager/`, for what capture cannot take.

`executor.py` splits the batch, puts the weights of `weights.py` in place of the parameters, and calls the
model. Autograd then runs backward, and `gradients.py` reduces what reaches the weights.
"""
