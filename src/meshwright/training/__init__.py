"""The parallel module, and what a training loop does to it."""
