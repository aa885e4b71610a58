"""Attention on every device: fused, unfused, tiled and over a ring of ranks.

Start at `sdpa.py`, which picks a kernel. Tensors are `[batch, heads, length, dim]`, and `k` and `v` may have
fewer heads than `q`. `lse` is each query's log-sum-exp of its scores. A boolean mask is true where a query
may see a key.
"""
