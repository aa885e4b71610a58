"""Rewrites PyTorch's ops, during capture, as the smaller set of ops that have sharding rules.

There are three levels. `composites.py` replaces ops above autograd, and so can give them its own gradients.
`aten.py` replaces ops below autograd, and keeps PyTorch's gradients. `canonical.py` rewrites synonyms as they
are added to the graph.
"""
