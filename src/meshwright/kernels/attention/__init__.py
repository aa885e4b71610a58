"""Attention on every device: fused, unfused, tiled and over a ring of ranks."""
