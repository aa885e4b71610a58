"""Runs steps in which each rank has a batch of its own, as under DDP."""
