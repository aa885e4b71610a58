"""Runs ops one at a time on sharded tensors, by the rules and reshard routes that the compiler uses.

`tensor.py` has `ShardedTensor`, the type of the parameters and gradients that users see. It hands each op to
`dispatch.py`, which chooses one of the other modules to run it. Those work on `LocalShard` records.
"""
