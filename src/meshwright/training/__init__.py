"""The parallel module, and what a training loop needs around it: optimizer checks, clipping and profiling."""
