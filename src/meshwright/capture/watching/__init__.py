"""Watches the model's Python run during capture, to learn what it reads and writes outside tensors.

Start at `watch`. `events` reports each instruction, `shadow` finds its operands, and `accesses` logs them.
"""
