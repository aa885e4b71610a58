"""Weights on disk: checkpoints, export, and a model's initial weights."""
