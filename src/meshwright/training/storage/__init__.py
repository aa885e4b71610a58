"""Weights on disk: filling a model from files, checkpoints and export."""
